"""Compares isoline's embeddings with sentence-transformers, ONNX Runtime and OpenVINO, in float32.

isoline is timed through HTTP, and the others in this process, each with its tokenizing. Run it in a
Python that has all three.
"""

import argparse
import base64
import importlib
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from serving import serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"
BATCH = 32  # sentence-transformers' default.
# How many texts, and their fewest and most words. Each word is one token.
TESTS = {"one query": (1, 10, 10), "sentences": (256, 5, 40), "passages": (32, 254, 254)}

Embed = Callable[[list[str]], Any]


def in_batches(run: Callable[[dict[str, Any]], Any]) -> Embed:
    """As sentence-transformers does: by length, padded, then pooled and normalized."""
    tokenizer = Tokenizer.from_pretrained(MODEL)
    tokenizer.no_truncation()
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> Any:
        order = sorted(range(len(texts)), key=lambda index: texts[index].count(" "))
        vectors = []
        for first in range(0, len(order), BATCH):
            batch = tokenizer.encode_batch([texts[i] for i in order[first : first + BATCH]])
            ids = np.array([each.ids for each in batch])
            mask = np.array([each.attention_mask for each in batch])
            hidden = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            sums = np.einsum("btd,bt->bd", hidden, mask.astype(np.float32))
            vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def load_peers() -> dict[str, Embed]:
    sentences, onnx, openvino = map(
        importlib.import_module, ("sentence_transformers", "onnxruntime", "openvino")
    )
    path = hf_hub_download(EXPORTED, "onnx/model.onnx")
    session = onnx.InferenceSession(path)
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return {
        "PyTorch": sentences.SentenceTransformer(MODEL, device="cpu").encode,
        "ONNX Runtime": in_batches(lambda inputs: session.run(None, inputs)[0]),
        "OpenVINO": in_batches(lambda inputs: compiled(inputs)[0]),
    }


def seconds_for(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # The last engine's threads spin for a while.
    times = []
    for _ in range(50 if len(texts) == 1 else 1):
        start = time.perf_counter()
        embed(texts)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    arguments, flags = parser.parse_known_args()
    vocabulary = Tokenizer.from_pretrained(MODEL).get_vocab()
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha())
    rng = random.Random(0)

    with serve(MODEL, *flags) as server:

        def ours(texts: list[str]) -> Any:
            body = {"input": texts, "encoding_format": "base64"}  # As the openai client asks.
            data = json.load(server.post(body, "/v1/embeddings"))["data"]
            return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

        engines = {"isoline": ours} | load_peers()
        for test, (count, fewest, most) in TESTS.items():
            texts = [
                " ".join(rng.choices(words, k=rng.randint(fewest, most))) for _ in range(count)
            ]
            vectors = {name: np.array(embed(texts)) for name, embed in engines.items()}
            times: dict[str, list[float]] = {name: [] for name in engines}
            for _ in range(arguments.rounds):
                for name, embed in engines.items():
                    times[name].append(seconds_for(embed, texts))
            for name, seconds in times.items():
                ratios = np.divide(seconds, times["isoline"])
                cosine = (vectors[name] * vectors["PyTorch"]).sum(axis=1).min()
                print(
                    f"{test:10} {name:13} {1000 * np.median(seconds):8.1f} ms, "
                    f"{np.median(ratios):.2f} times isoline's "
                    f"({ratios.min():.2f} to {ratios.max():.2f}); cosine {cosine:.5f}"
                )


if __name__ == "__main__":
    main()

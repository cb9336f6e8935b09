"""Measures how far each number format moves a trained model from transformers' float32.

The text is Python's language reference, which comes with Python. KL divergence is taken over the
format's likeliest tokens, with all the others as one more outcome.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import transformers

from peer_model import quantize_gguf, read_gguf, write_model
from serving import serve

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from harness import dialects

WINDOW, TOP = 256, 200
EXACT = "--dtype float32"  # Leaves the rounding of the weights as the only error.
AT_LOAD = [
    EXACT,
    "--dtype bfloat16",
    "--kv-cache-dtype int8",
    "--kv-cache-dtype fp8_e4m3",
    "--kv-cache-dtype fp8_e5m2",
    "-q fp8",
    f"-q int8 {EXACT}",
    "-q int8 --activation-bits 16",
    "-q int8",
    "-q int8 --kv-cache-dtype int8",
    f"-q int4 {EXACT}",
    "-q int4 --activation-bits 16",
    "-q int4",
    "-q int4 --kv-cache-dtype int8",
]
# Made by compressed-tensors, which here rounds to nearest with no calibration.
CHECKPOINTS = {
    "FP8, per tensor": dialects.preset("FP8"),
    "FP8, per channel": dialects.preset("FP8_DYNAMIC"),
    "FP8, in blocks": dialects.preset("FP8_BLOCK"),
    "INT8, per channel": dialects.preset("W8A8"),
    "INT4, groups of 64, asymmetric": dialects.one_scheme({}, dialects.integers(4, 64, False)),
    "NVFP4": dialects.preset("NVFP4A16"),
    "MXFP4": dialects.preset("MXFP4A16"),
}


@dataclass
class Prediction:
    """For each token of a window but the first: its logprob, and the likeliest tokens'."""

    actual: Any
    top_tokens: Any
    top_logprobs: Any


def windows_of(tokenizer: Any, count: int) -> list[list[int]]:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokens: list[int] = tokenizer.encode(text, verbose=False)
    return [tokens[start : start + WINDOW] for start in range(0, count * 4096, 4096)]


def load(folder: Path, dtype: Any = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def logprobs_of(model: Any, window: list[int]) -> Any:
    with torch.no_grad():
        return model(torch.tensor([window[:-1]])).logits[0].log_softmax(-1)


def by_transformers(model: Any, windows: list[list[int]]) -> Iterator[Prediction]:
    for window in windows:
        rows = logprobs_of(model, window)
        top = rows.topk(TOP)
        yield Prediction(rows[range(len(rows)), window[1:]], top.indices, top.values)


def by_isoline(folder: Path, flags: str, windows: list[list[int]]) -> Iterator[Prediction]:
    with serve(folder, "--max-logprobs", str(TOP), *flags.split()) as server:
        for window in windows:
            body = {"prompt": window, "max_tokens": 1, "prompt_logprobs": TOP}
            rows = json.load(server.post(body))["choices"][0]["prompt_logprobs"][1:]
            tops = [sorted(row.items(), key=lambda item: item[1]["rank"])[:TOP] for row in rows]
            actual = [row[str(t)]["logprob"] for row, t in zip(rows, window[1:], strict=True)]
            yield Prediction(
                torch.tensor(actual),
                torch.tensor([[int(token) for token, _ in top] for top in tops]),
                torch.tensor([[entry["logprob"] for _, entry in top] for top in tops]),
            )


def report(name: str, predictions: Iterator[Prediction], exact: list[Any]) -> None:
    def with_rest(logprobs: Any) -> Any:
        top = logprobs.double().exp()
        return torch.cat([top, 1 - top.sum(-1, keepdim=True)], -1).clamp(min=1e-9)

    divergences, surprises = [], []
    for prediction, rows in zip(predictions, exact, strict=True):
        p = with_rest(rows.gather(-1, prediction.top_tokens))
        divergences.append((p * (p / with_rest(prediction.top_logprobs)).log()).sum(-1))
        surprises.append(-prediction.actual)
    divergence, perplexity = torch.cat(divergences).mean(), torch.cat(surprises).mean().exp()
    print(f"| {name} | {divergence:.5f} | {perplexity:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", type=Path, help="the folder of llama-quantize, for Q8_0 and Q4_0")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    parser.add_argument("--only", default="", help="measure only the rows whose names hold this")
    arguments = parser.parse_args()
    folder = Path(arguments.model)
    if not folder.is_dir():
        wanted = ["*.json", "*.safetensors"]
        folder = Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=wanted))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    windows = windows_of(tokenizer, arguments.windows)
    model = load(folder)
    exact = [logprobs_of(model, window) for window in windows]
    print("| Format | KL divergence | Perplexity |\n|---|---|---|")
    for flags in AT_LOAD:
        if arguments.only in flags:
            report(f"`{flags}`", by_isoline(folder, flags, windows), exact)

    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "source.gguf")
        for kind in ("Q8_0", "Q4_0") if arguments.peer else ():
            write_model(load(folder), source)
            read_gguf(quantize_gguf(arguments.peer.resolve(), source, kind), model)
            report(f"{kind} weights, in transformers", by_transformers(model, windows), exact)
        for index, (label, recipe) in enumerate(CHECKPOINTS.items()):
            if arguments.only in label:
                made = Path(name, str(index))
                recipe.apply(load(folder, "auto"), made)
                report(label, by_isoline(made, f"--tokenizer {folder}", windows), exact)


if __name__ == "__main__":
    main()

"""Measures how far isoline and llama.cpp are from transformers' float32, on the same GGUF files.

The text and the measure are those of quality.py. llama.cpp reports the second half of each window.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import torch

from peer_model import quantize_gguf
from quality import TOP, WINDOW, Prediction, by_isoline, load, logprobs_of, report

FIRST = WINDOW // 2


def by_peer(peer: Path, model: Path, count: int) -> tuple[list[list[int]], list[Prediction]]:
    """Its windows of tokens, and what it predicts. It saves logprobs in 16 bits."""
    text, saved = model.with_suffix(".txt"), model.with_suffix(".logits")
    text.write_text(" ".join(" ".join(topics[name] for name in sorted(topics)).split())[:100_000])
    flags = f"-m {model} -f {text} -c {WINDOW} --chunks {count} --kl-divergence-base {saved}"
    flags += " -ub 16"  # A larger batch goes to BLAS in floats, and not to the kernels that decode.
    subprocess.run([peer / "llama-perplexity", *flags.split()], check=True, capture_output=True)
    with saved.open("rb") as file:
        vocabulary = int(np.fromfile(file, "<i4", 5)[3])
        windows = np.fromfile(file, "<i4", count * WINDOW).reshape(count, WINDOW).tolist()
        row = np.dtype(
            [("step", "<f4"), ("least", "<f4"), ("codes", "<u2", -(-vocabulary // 2) * 2)]
        )
        stored = np.fromfile(file, row).reshape(count, -1)
    predictions = []
    for window, rows in zip(windows, stored, strict=True):
        logprobs = torch.tensor(rows["least"][:, None] + rows["step"][:, None] * rows["codes"])
        top = logprobs.topk(TOP)
        actual = logprobs[range(len(logprobs)), window[FIRST + 1 :]]
        predictions.append(Prediction(actual, top.indices, top.values))
    return windows, predictions


def second_halves(predictions: Iterator[Prediction]) -> Iterator[Prediction]:
    return (Prediction(*(part[FIRST:] for part in astuple(each))) for each in predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("source", type=Path, help="the model, converted to GGUF in 16 bits")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q6_K", "Q4_K_M", "IQ4_XS", "Q2_K"])
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    wanted = ["*.json", "*.safetensors"]
    model = load(Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=wanted)))

    print("| Type and engine | KL divergence | Perplexity |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        source = Path(name, "source.gguf")
        source.symlink_to(arguments.source.resolve())
        exact: list[torch.Tensor] = []
        for kind in arguments.types:
            path = quantize_gguf(arguments.peer.resolve(), source, kind)
            windows, theirs = by_peer(arguments.peer, path, arguments.windows)
            exact = exact or [logprobs_of(model, window)[FIRST:] for window in windows]
            report(f"{kind}, llama.cpp", iter(theirs), exact)
            report(f"{kind}, isoline", second_halves(by_isoline(path, "", windows)), exact)


if __name__ == "__main__":
    main()

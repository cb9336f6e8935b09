"""Measures the time until the server is ready, and its peak memory, from a warm disk cache.

The checkpoint is written here, with one shape and random BF16 weights. Like the published Qwen3
checkpoints, it stores a copy of its tied head and has a tokenizer as large as its vocabulary.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from peer_model import write_q4_k_m
from serving import BINARY, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
SEQUENCES, PROMPT, REPLY = 16, 96, 32


def write_tokenizer(size: int, path: Path) -> None:
    """Every byte, and then words that each add a letter to an earlier one."""
    tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = (word for n in itertools.count(2) for word in itertools.product("etaoin", repeat=n))
    merges = [
        ("".join(word[:-1]), word[-1]) for word in itertools.islice(words, size - len(tokens))
    ]
    tokens += [left + right for left, right in merges]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(path))


def write_checkpoint(shape: Path, folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    write_tokenizer(config.vocab_size, folder / "tokenizer.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--gguf", action="store_true", help="a Q4_K_M file in place of safetensors")
    arguments, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.gguf:
            write_q4_k_m(arguments.shape, folder / "model.gguf")
        else:
            write_checkpoint(arguments.shape, folder)
        os.sync()
        seconds = []
        for _ in range(arguments.rounds):
            with serve(folder, *flags) as server:
                seconds.append(server.seconds_to_ready)
        with serve(folder, *flags) as server:
            peak_when_ready = server.peak_memory()
            server.token_times(SEQUENCES, PROMPT, REPLY)
            peak = server.peak_memory()
        load = ["--max-num-seqs", str(SEQUENCES), "--max-model-len", str(PROMPT + REPLY)]
        report = subprocess.check_output([str(BINARY), "inspect", name, "--json", *load, *flags])

    memory = json.loads(report)["memory"]
    weights, cache = memory["weights"] / 1e6, memory["cache"] / 1e6
    print(f"Ready in {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"Peak memory when ready: {peak_when_ready / 1e6:.0f} MB")
    print(f"Peak memory with {SEQUENCES} sequences of {PROMPT + REPLY} tokens: {peak / 1e6:.0f} MB")
    print(
        f"  weights {weights:.0f}, cache {cache:.0f}, the rest {peak / 1e6 - weights - cache:.0f}"
    )


if __name__ == "__main__":
    main()

"""Times compiling against copying, a compiled model's start, and its decoding when mapped.

The checkpoint is written here, with random BF16 weights. The disk must hold it twice.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from serving import BINARY, serve
from startup import write_tokenizer

SHAPE = Path(__file__).parent / "shapes/qwen3-8b"
SHARD_BYTES = 2 << 30
SHORT = ["--max-model-len", "4096", "--spec-method", "none"]


def write_checkpoint(shape: Path, folder: Path) -> None:
    """A shard at a time, each tensor a stretch of one pool of random numbers."""
    config = transformers.AutoConfig.from_pretrained(shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    pool = (torch.randn(1 << 24) * 0.02).bfloat16()
    shards: list[dict[str, torch.Size]] = [{}]
    for name, tensor in model.named_parameters():
        if 2 * sum(size.numel() for size in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor.shape
    places: dict[str, str] = {}
    for index, sizes in enumerate(shards):
        tensors = {
            name: pool.repeat(size.numel() // len(pool) + 1)[: size.numel()].view(size)
            for name, size in sizes.items()
        }
        save_file(tensors, folder / f"model-{index}.safetensors")
        places |= dict.fromkeys(sizes, f"model-{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config.save_pretrained(folder)
    write_tokenizer(config.vocab_size, folder / "tokenizer.json")


def timed(script: str, source: Path, output: Path) -> float:
    """From a source that has just been read, until all is on the disk."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    subprocess.run(["cat", *source.iterdir()], stdout=subprocess.DEVNULL, check=True)
    start = time.perf_counter()
    subprocess.run(script.split(), check=True)
    os.sync()
    return time.perf_counter() - start


def report_serving(folder: Path, rounds: int) -> None:
    seconds = []
    for _ in range(1 + rounds):
        with serve(folder, *SHORT) as server:
            seconds.append(server.seconds_to_ready)
    warm = seconds[1:]
    print(f"  ready in {statistics.median(warm):.2f} s ({min(warm):.2f} to {max(warm):.2f})")


def report_mapping(folder: Path, rounds: int) -> None:
    eager = ["--safetensors-load-strategy", "eager"]
    with serve(folder, *SHORT, *eager) as copied, serve(folder, *SHORT) as mapped:
        shares = [mapped.decode_rate(1, 1, 8) / copied.decode_rate(1, 1, 8) for _ in range(rounds)]
    spread = f"{min(shares):.0%} to {max(shares):.0%}"
    print(f"  mapped weights decode at {statistics.median(shares):.1%} of copied ones ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        source, output = Path(name, "source"), Path(name, "output")
        source.mkdir()
        write_checkpoint(arguments.shape, source)
        copying = timed(f"cp -r --reflink=never {source} {output}", source, output)
        print(f"Copying takes {copying:.1f} s", flush=True)
        for quantization in ["none", "int4", "fp8"]:
            command = f"{BINARY} compile {source} -o {output} -q {quantization}"
            seconds = timed(command, source, output)
            print(f"-q {quantization}: {seconds:.1f} s, {seconds / copying:.2f} times that")
            report_serving(output, arguments.rounds)
            size = sum(path.stat().st_size for path in output.iterdir())
            if 2.5 * size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                report_mapping(output, 3 * arguments.rounds)


if __name__ == "__main__":
    main()

"""Counts what the CUDA kernels do on an H100, without one. No figure here is a speed.

The launches of a step come from an idle emulated GPU. Registers come from the machine code for
sm_90a, as do one warp's instructions and operations in a turn of each kernel's main loop.
"""

import argparse
import collections
import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import files
from pathlib import Path

from serving import BINARY, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-8b"
SMS, REGISTERS, SHARED_BYTES, THREADS = 132, 65536, 228 * 1024, 2048
# Of one warp's instruction.
FLOPS = {"HMMA.16816": 4096, "IMMA.16832": 8192, "IMMA.16816": 4096}
FLOPS |= {f"HGMMA.64x{n}x16": 2 * 16 * n * 16 for n in (32, 64, 128, 256)}


def idle_gpu(**more: object) -> dict[str, str]:
    settings = {"IDLE": 1, "SMS": SMS, "MIB": 80_000} | more
    variables = {f"ISOLINE_EMULATED_{name}": str(value) for name, value in settings.items()}
    variables["CUDA_VISIBLE_DEVICES"] = "0"
    return variables | {"LD_LIBRARY_PATH": str(BINARY.parent / "emulator")}


def flops_of(instructions: list[str]) -> int:
    return sum(n for line in instructions for name, n in FLOPS.items() if name in line)


@dataclass
class Kernel:
    registers: int
    turns: list[list[str]]  # The shortest and longest of its main loop, if it uses tensor cores.


def turn(lines: list[str], labels: dict[str, int], first: int, last: int, sign: int) -> list[str]:
    """Of the ways through a loop that multiply the most, the shortest, or with -1 the longest."""
    ways: dict[int, list[str]] = {last: [lines[last]]}
    for i in reversed(range(first, last)):
        targets = [labels[name] for name in re.findall(r"\bBRA.*`\((\S+)\)", lines[i])]
        if not re.match(r"(/\*\w+\*/\s+)(BRA `|EXIT|BPT)", lines[i]):
            targets.append(i + 1)
        if rests := [ways[target] for target in targets if target in ways]:
            rest = min(rests, key=lambda way: (-flops_of(way), sign * len(way)))
            ways[i] = [lines[i], *rest] if lines[i].endswith(";") else rest
    return ways.get(first, [])


def main_loop(lines: list[str]) -> list[list[str]]:
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    loops = [
        (labels[target], i)
        for i, line in enumerate(lines)
        for target in re.findall(r"\bBRA.*`\((\S+)\)", line)
        if flops_of(body := lines[labels[target] : i]) and re.search(r"BAR|SYNCS", "".join(body))
    ]
    if not loops:
        return []
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    return [turn(lines, labels, first, last, sign) for sign in (1, -1)]


def disassemble() -> dict[str, Kernel]:
    [program] = (f.locate() for f in files("nvidia-cuda-nvdisasm") or () if f.name == "nvdisasm")
    cubin = BINARY.parent / "nvcc/kernels.compute_90a.cubin"
    text = subprocess.check_output([program, cubin], text=True)
    info = re.findall(r"EIATTR_REGCOUNT.*?index@\((\w+)\).*?\.word\s+(0x\w+)", text, re.DOTALL)
    bodies = dict(re.findall(r"(?ms)^\.text\.(\w+):\n(.*?)^//---", text + "\n//---"))
    return {
        name: Kernel(int(count, 16), main_loop([s.strip() for s in bodies[name].splitlines()]))
        for name, count in info
    }


def report(title: str, launches: list[str], kernels: dict[str, Kernel]) -> None:
    # A launch outside a CUDA graph waits for all before it.
    chains = [int(launch.split()[-1]) for launch in launches]
    print(
        f"\n{title}: {len(launches)} launches, {max(chains) + chains.count(0)} of them in a chain"
    )
    print(f"{'':30}launches  blocks  blocks/SM  warps/SM  instructions   flops")
    for launch, count in collections.Counter(tuple(s.split()[:-1]) for s in launches).items():
        name, *sizes = launch
        blocks, threads, shared = map(int, sizes)
        kernel = kernels[name]
        registers = threads * -(-kernel.registers // 8) * 8
        fit = min(REGISTERS // registers, SHARED_BYTES // (shared + 1024), THREADS // threads, 32)
        warps = min(fit, blocks / SMS) * threads / 32
        line = f"{name:30}{count:8}{blocks:8}{fit:11}{warps:10.1f}"
        if kernel.turns:
            shortest, longest = kernel.turns
            line += f"{len(shortest):6} to {len(longest):4}{flops_of(shortest):8}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, default=4)
    arguments, flags = parser.parse_known_args()
    flags += ["--device", "cuda", "--load-format", "dummy", "--self-check", "off"]
    flags += ["--hf-overrides", json.dumps({"num_hidden_layers": arguments.layers})]
    kernels = disassemble()
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ.update(idle_gpu(LAUNCHES=log.name))
        with serve(arguments.shape, *flags, "--skip-tokenizer-init") as server:
            for sequences, prompt, reply in ((1, 1000, 2), (64, 1000, 40), (1, 4096, 1)):
                log.read()
                server.token_times(sequences, prompt, reply)
                steps = [step.splitlines() for step in re.split(r"(?m)^(?=embedding)", log.read())]
                title = f"Decoding {sequences} at {prompt}" if reply > 1 else f"Prefill of {prompt}"
                report(title, steps[-1 - reply // 2 * (sequences > 1)], kernels)


if __name__ == "__main__":
    main()

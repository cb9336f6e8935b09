"""Compares isoline with a llama.cpp-like peer, on one shape and random weights.

isoline is timed through its HTTP server, sampling included. The peer is timed inside its own
llama-batched-bench, without sampling, at whichever of its settings is fastest for each test.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from peer_model import quantize_gguf, write_gguf
from serving import Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
# ik_llama.cpp's switches: repacked weights, huge pages, and attention without its fused kernel.
SETTINGS = ((), ("-thp",), ("-rtr",), ("-rtr", "-thp"), ("-rtr", "-thp", "-no-fa"))
# Each of our formats, and the peer's that it is held to.
FORMATS = {"bfloat16": None, "int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Test:
    name: str
    sequences: int
    prompt: int
    steps: int  # Of decoding. With none, the prefill is what is timed.

    def time_isoline(self, server: Server) -> float:
        if self.steps == 0:
            return server.prefill_rate(self.prompt)
        return server.decode_rate(self.sequences, self.prompt, self.steps)


TESTS = [
    Test("prefill 512", sequences=1, prompt=512, steps=0),
    Test("decode", sequences=1, prompt=16, steps=64),
    Test("decode, 16 sequences", sequences=16, prompt=16, steps=32),
]


@dataclass(frozen=True)
class Peer:
    program: Path
    model: Path
    threads: int
    settings: tuple[tuple[str, ...], ...] = SETTINGS

    def time(self, test: Test, switches: tuple[str, ...]) -> float:
        """Tokens per second, or zero if this peer does not know the switches."""
        # It runs each combination in turn. The last is timed, and a short one warms it up.
        lengths = (
            f"-npp {test.prompt} -ntg 1,{test.steps}"
            if test.steps
            else f"-npp 16,{test.prompt} -ntg 1"
        )
        shape = f"{lengths} -npl {test.sequences} -c 2048"
        command = [str(self.program), "-m", str(self.model), "-t", str(self.threads)]
        result = subprocess.run(
            [*command, *shape.split(), *switches],
            cwd=self.model.parent,  # It leaves a log there.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("|")]
        if result.returncode == 0 and rows:
            return float(rows[-1][8 if test.steps else 6])
        if not switches:
            raise RuntimeError(f"the peer failed:\n{result.stdout[-2000:]}")
        return 0

    def fastest_settings(self, test: Test) -> list[tuple[str, ...]]:
        """The best two, since one run is too noisy to tell them apart."""
        return sorted(self.settings, key=lambda switches: -self.time(test, switches))[:2]


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


def compare(test: Test, server: Server, peer: Peer, rounds: int) -> str:
    ours: list[float] = []
    theirs: dict[tuple[str, ...], list[float]] = {each: [] for each in peer.fastest_settings(test)}
    test.time_isoline(server)
    for _ in range(rounds):
        ours.append(test.time_isoline(server))
        for switches, rates in theirs.items():
            rates.append(peer.time(test, switches))
    best = max(theirs, key=lambda switches: statistics.median(theirs[switches]))
    ratio = statistics.median(ours) / statistics.median(theirs[best])
    cells = [test.name, describe(ours), describe(theirs[best]), " ".join(best), f"{ratio:.2f}"]
    return f"| {' | '.join(cells)} |"


def compare_format(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    model = folder / "bfloat16.gguf"
    flags = ["--load-format", "dummy", "--threads", str(arguments.threads)]
    if kind := FORMATS[name]:
        flags += ["--quantization", name]
        model = quantize_gguf(arguments.peer, model, kind)
    os.sync()
    peer = Peer(arguments.peer / "llama-batched-bench", model, arguments.threads)
    with serve(arguments.shape, *flags) as server:
        for test in TESTS:
            print(f"| {name} {compare(test, server, peer, arguments.rounds)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of the peer's programs")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a Qwen3 config")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.peer = arguments.peer.resolve()
    for program in ("llama-batched-bench", "llama-quantize"):
        if not (arguments.peer / program).is_file():
            parser.error(f"{arguments.peer / program} does not exist")

    print("| Weights | Tokens per second | isoline | Peer | Peer's switches | Ratio |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(arguments.shape, Path(folder, "bfloat16.gguf"))
        for name in arguments.formats:
            compare_format(name, arguments, Path(folder))


if __name__ == "__main__":
    main()

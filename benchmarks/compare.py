"""Compares isoline with a llama.cpp-like peer, on one shape and random weights.

isoline is timed through its HTTP server, sampling included. The peer is timed inside its own
benchmarks, without sampling, at whichever of its settings is fastest for each test.
"""

import argparse
import os
import random
import re
import shlex
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from peer_model import quantize_gguf, write_gguf
from serving import SECONDS_TO_IDLE, Server, describe, median_ratio, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
# ik_llama.cpp's switches: repacked weights, huge pages, and attention without its fused kernel.
SETTINGS = ((), ("-thp",), ("-rtr",), ("-rtr", "-thp"), ("-rtr", "-thp", "-no-fa"))
# Each of our formats, and the peer's that it is held to.
FORMATS = {"bfloat16": None, "int8": "Q8_0", "int4": "Q4_0"}
# Both engines serve the same file of these.
GGUF_FORMATS = ["Q4_K_M", "Q6_K", "Q8_0", "IQ4_XS"]
DEPTH, CHUNK, STEPS_AT_DEPTH = 4096, 512, 8
# Decoding at depth takes a round at each of these.
DEPTHS = range(DEPTH - CHUNK, DEPTH + CHUNK + 1, 128)
# A virtual machine is slower while its host takes back the memory of a peer that has just exited.
BYTES_RECLAIMED_A_SECOND = 1.5e9
PREFIX = random.choices(range(1000), k=DEPTHS[-1])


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
    Test("decode", sequences=1, prompt=16, steps=32),
    Test("decode, 4 sequences", sequences=4, prompt=16, steps=32),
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
        row = self.last_row(f"{lengths} -npl {test.sequences} -c 2048", switches)
        return float(row[8 if test.steps else 6]) if row else 0

    def sweep(self, shape: str, switches: tuple[str, ...]) -> Iterator[list[str]]:
        """Each row of llama-sweep-bench as it comes. The peer is stopped until the next is asked
        for, so `shape` should give it untimed steps between two rows."""
        program = self.program.with_name("llama-sweep-bench")
        with subprocess.Popen(
            self.command(program, shape, switches),
            cwd=self.model.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    if re.match(r"\| *\d", line):
                        process.send_signal(signal.SIGSTOP)
                        yield line.split("|")
                        process.send_signal(signal.SIGCONT)
                if process.wait() != 0:
                    raise RuntimeError(f"{program} failed")
            finally:
                process.kill()

    def prefill_at_depth(self, switches: tuple[str, ...]) -> float:
        shape = f"-c {DEPTH + CHUNK} -ub {CHUNK} -n 1 --sweep-stride {DEPTH // CHUNK}"
        return {int(row[3]): float(row[5]) for row in self.sweep(shape, switches)}[DEPTH]

    def decode_at_depths(self, switches: tuple[str, ...]) -> Iterator[tuple[int, float]]:
        shape = f"-c {DEPTHS[-1] + 32} -ub 32 -n {STEPS_AT_DEPTH}"
        for row in self.sweep(f"{shape} --sweep-stride {DEPTHS.step // 32}", switches):
            if int(row[3]) in DEPTHS:
                yield int(row[3]), float(row[7])

    def command(self, program: Path, shape: str, switches: tuple[str, ...]) -> list[str]:
        model = ["-m", str(self.model), "-t", str(self.threads)]
        return [str(program), *model, *shape.split(), *switches]

    def last_row(self, shape: str, switches: tuple[str, ...]) -> list[str]:
        result = subprocess.run(
            self.command(self.program, shape, switches),
            cwd=self.model.parent,  # It leaves a log there.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        rows = [line.split("|") for line in result.stdout.splitlines() if line.startswith("|")]
        if result.returncode == 0 and rows:
            return rows[-1]
        if not switches:
            raise RuntimeError(f"the peer failed:\n{result.stdout[-2000:]}")
        return []

    def fastest_settings(self, test: Test) -> list[tuple[str, ...]]:
        """The best two, since one run is too noisy to tell them apart."""
        if len(self.settings) <= 2:
            return list(self.settings)
        return sorted(self.settings, key=lambda switches: -self.time(test, switches))[:2]


def compare(test: Test, server: Server, peer: Peer, rounds: int) -> str:
    ours: list[float] = []
    theirs: dict[tuple[str, ...], list[float]] = {each: [] for each in peer.fastest_settings(test)}
    test.time_isoline(server)
    for _ in range(rounds):
        for switches, rates in theirs.items():
            rates.append(peer.time(test, switches))
        time.sleep(peer.model.stat().st_size / BYTES_RECLAIMED_A_SECOND)
        ours.append(test.time_isoline(server))
    best = max(theirs, key=lambda switches: statistics.median(theirs[switches]))
    return row_of(test.name, ours, theirs[best], best)


def prefill_at_depth(server: Server) -> float:
    return CHUNK / server.token_times(1, CHUNK, 1, PREFIX[:DEPTH])[0][0]


def decode_at_depth(server: Server, depth: int = DEPTH) -> float:
    (times,) = server.token_times(1, 1, STEPS_AT_DEPTH + 1, PREFIX[:depth])
    return STEPS_AT_DEPTH / (times[-1] - times[0])


def compare_at_depth(server: Server, peer: Peer, rounds: int) -> list[str]:
    """isoline finds the first tokens in its cache, and the peer computes them in every sweep."""
    server.token_times(1, 1, 1, PREFIX)
    switches = peer.fastest_settings(TESTS[0])[0]
    prefills, decodes = [], []
    for _ in range(rounds):
        prefills.append((peer.prefill_at_depth(switches), prefill_at_depth(server)))
        # Ours follows at once, since a shared machine's memory bandwidth changes within seconds.
        for depth, theirs in peer.decode_at_depths(switches):
            decodes.append((theirs, decode_at_depth(server, depth)))
            time.sleep(SECONDS_TO_IDLE)
    return [
        row_of(f"{name} at {DEPTH}", [b for _, b in pairs], [a for a, _ in pairs], switches)
        for name, pairs in (("prefill", prefills), ("decode", decodes))
    ]


def row_of(name: str, ours: list[float], theirs: list[float], switches: tuple[str, ...]) -> str:
    ratio = median_ratio(ours, theirs)
    cells = [name, describe(ours), describe(theirs), " ".join(switches), f"{ratio:.2f}"]
    return f"| {' | '.join(cells)} |"


def compare_format(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    model = folder / "bfloat16.gguf"
    ours, flags = arguments.shape, ["--load-format", "dummy"]
    if name in GGUF_FORMATS:
        ours = model = quantize_gguf(arguments.quantizer or arguments.peer, model, name)
        flags = ["--spec-method", "none"]
    elif kind := FORMATS[name]:
        flags += ["--quantization", name]
        model = quantize_gguf(arguments.peer, model, kind)
    os.sync()
    settings = tuple(tuple(shlex.split(each)) for each in arguments.switches) or SETTINGS
    peer = Peer(arguments.peer / "llama-batched-bench", model, arguments.threads, settings)
    with serve(ours, *flags, "--threads", str(arguments.threads)) as server:
        for test in TESTS:
            print(f"| {name} {compare(test, server, peer, arguments.rounds)}", flush=True)
        if arguments.depth_rounds:
            for row in compare_at_depth(server, peer, arguments.depth_rounds):
                print(f"| {name} {row}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder of the peer's programs")
    parser.add_argument(
        "--formats", nargs="+", choices=[*FORMATS, *GGUF_FORMATS], default=list(FORMATS)
    )
    parser.add_argument(
        "--quantizer", type=Path, help="llama.cpp's folder, since a fork's mixes hold its own types"
    )
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a Qwen3 config")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--depth-rounds", type=int, default=3, help="0 to leave that test out")
    parser.add_argument(
        "--switches", action="append", default=[], help="one setting of the peer's, in place of all"
    )
    arguments = parser.parse_args()
    arguments.peer = arguments.peer.resolve()
    for program in ("llama-batched-bench", "llama-quantize", "llama-sweep-bench"):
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

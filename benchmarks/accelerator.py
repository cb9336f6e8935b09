"""Times a PJRT plug-in's compiling, and looks for work in a step that should not be there."""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from serving import BINARY, Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
STEPS = 32


def start(flags: list[str]) -> str:
    command = [str(BINARY), "serve", str(SHAPE), *flags, "--compile-only", "--self-check", "off"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return ", ".join(re.findall(r"\d+ buckets|loaded in \S+ s|\d+ compiled and \d+ found", log))


def own_seconds(server: Server) -> float:
    """The processor time of the thread that schedules, launches and samples."""
    threads = Path(f"/proc/{server.pid}/task").iterdir()
    own = [each for each in threads if (each / "comm").read_text() == "isoline-engine\n"]
    return sum(int((each / "schedstat").read_text().split()[0]) for each in own) / 1e9


def report_steps(flags: list[str], tokens: int, rounds: int) -> None:
    sizes = f"--max-model-len 128 --max-num-seqs 1 --num-gpu-blocks-override {tokens // 16}"
    with serve(SHAPE, *flags, *sizes.split(), "--threads", "1") as server:
        server.decode_rate(1, 1, 2)
        before = own_seconds(server)
        step = 1 / statistics.median(server.decode_rate(1, 1, STEPS) for _ in range(rounds))
        host = (own_seconds(server) - before) / rounds / (STEPS + 1)
    print(f"Cache of {tokens} tokens: {step * 1e3:.0f} ms a step, {host * 1e3:.2f} on the host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("plugin", help="the plug-in's library")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, more = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as cache:
        flags = ["--load-format", "dummy", "--pjrt-plugin", arguments.plugin]
        flags += ["--program-cache", cache, *more]
        sizes = ["--max-model-len", "4096", "--max-num-seqs", "16", "--kv-cache-memory", "1G"]
        print(f"Cold: {start([*flags, *sizes])}\nWarm: {start([*flags, *sizes])}", flush=True)

        # A copy of the cache would show as time that grows with it.
        for tokens in [128, 32_768]:
            report_steps(flags, tokens, arguments.rounds)


if __name__ == "__main__":
    main()

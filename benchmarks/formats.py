"""Sets isoline with some flags against isoline without them, through the server."""

import argparse
import shlex
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from compare import DEPTH, SHAPE, TESTS, decode_at_depth, prefill_at_depth
from serving import SECONDS_TO_IDLE, Server, serve

RATES: dict[str, Callable[[Server], float]] = {test.name: test.time_isoline for test in TESTS} | {
    f"prefill at {DEPTH}": prefill_at_depth,
    f"decode at {DEPTH}": decode_at_depth,
}


def from_idle(rate: Callable[[Server], float], server: Server) -> float:
    time.sleep(SECONDS_TO_IDLE)
    return rate(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.")
    parser.add_argument("--with", dest="changed", required=True, help="such as --with='-q fp8'")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="run only the tests whose names hold this")
    arguments, flags = parser.parse_known_args()
    flags += ["--load-format", "dummy"]
    with (
        serve(arguments.shape, *flags) as plain,
        serve(arguments.shape, *flags, *shlex.split(arguments.changed)) as changed,
    ):
        for name, rate in RATES.items():
            if arguments.only not in name:
                continue
            ratios = [
                from_idle(rate, changed) / from_idle(rate, plain)
                for _ in range(1 + arguments.rounds)
            ][1:]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{name}: {statistics.median(ratios):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()

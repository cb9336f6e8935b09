"""Sets one of isoline's weight formats against its own BF16, through the server."""

import argparse
import statistics
from pathlib import Path

from compare import SHAPE, TESTS
from serving import serve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantization")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    dummy = ["--load-format", "dummy"]
    with (
        serve(arguments.shape, *dummy) as plain,
        serve(arguments.shape, *dummy, "-q", arguments.quantization) as quantized,
    ):
        for test in TESTS[:2]:
            ratios = [
                test.time_isoline(quantized) / test.time_isoline(plain)
                for _ in range(1 + arguments.rounds)
            ][1:]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{test.name}: {statistics.median(ratios):.2f} ({spread})", flush=True)


if __name__ == "__main__":
    main()

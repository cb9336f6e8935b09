"""Times the host's part of a decoding step, against an emulated GPU that computes nothing.

The model has Qwen3-8B's layers, heads and vocabulary, and is narrow: the host never sees a width.
"""

import argparse
import json
import os

from gpu_counts import SHAPE, idle_gpu
from serving import describe, serve

NARROW = {"hidden_size": 128, "intermediate_size": 128}
PROMPT, STEPS = 1024, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, flags = parser.parse_known_args()
    flags += ["--device", "cuda", "--load-format", "dummy", "--self-check", "off"]
    os.environ.update(idle_gpu())
    with serve(SHAPE, *flags, "--hf-overrides", json.dumps(NARROW)) as server:
        for sequences in (1, 16, 64):
            rates = [server.decode_rate(sequences, PROMPT, STEPS) for _ in range(arguments.rounds)]
            times = [1e6 * sequences / rate for rate in rates]
            print(f"{sequences} sequences: {describe(times)} microseconds a step", flush=True)


if __name__ == "__main__":
    main()

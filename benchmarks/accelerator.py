"""Times a PJRT plug-in's compiling, and looks for work in a step that should not be there."""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from serving import BINARY

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
# As many launches and arguments as the shape itself, and next to nothing to compute.
THIN = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "head_dim": 2}
DECODE = "--prompt-tokens 0 --batch-sizes 1 --depths 0 --max-model-len 128 --self-check off --json"


def start(flags: list[str]) -> str:
    command = [str(BINARY), "serve", *flags, "--compile-only", "--self-check", "off"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return ", ".join(re.findall(r"\d+ buckets|loaded in \S+ s|\d+ compiled and \d+ found", log))


def step_seconds(flags: list[str], steps: int) -> float:
    command = [str(BINARY), "bench", *flags, *DECODE.split(), "--decode-tokens", str(steps)]
    report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return 1 / float(report["results"][0]["tokens_per_second"]["median"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("plugin", help="the plug-in's library")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, more = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as cache:
        flags = [str(SHAPE), "--load-format", "dummy", "--pjrt-plugin", arguments.plugin]
        flags += ["--program-cache", cache, *more]
        sizes = ["--max-model-len", "4096", "--max-num-seqs", "16", "--kv-cache-memory", "1G"]
        print(f"Cold: {start([*flags, *sizes])}\nWarm: {start([*flags, *sizes])}", flush=True)

        thin = [*flags, "--hf-overrides", json.dumps(THIN)]
        seconds = statistics.median(step_seconds(thin, 100) for _ in range(arguments.rounds))
        print(f"A step with nothing to compute: {seconds * 1e3:.2f} ms")
        # A copy of the cache would show as time that grows with it.
        for label, size in [("128 tokens", "8"), ("32,768 tokens", "2048")]:
            sized = [*flags, "--num-gpu-blocks-override", size]
            seconds = statistics.median(step_seconds(sized, 8) for _ in range(arguments.rounds))
            print(f"A step with a cache of {label}: {seconds * 1e3:.0f} ms", flush=True)


if __name__ == "__main__":
    main()

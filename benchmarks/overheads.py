"""Measures what serving costs beside the bare engine, and what a cached prefix saves."""

import argparse
import json
import random
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import BINARY, Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
STEPS = 16
PREFIX, SUFFIX = 4000, 16


def token_times(server: Server, prompt: list[int], reply: int) -> list[float]:
    body = {"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True}
    lines = server.post({**body, "stream": True})
    return [time.perf_counter() for line in lines if line.startswith(b"data: {")]


def served_rate(server: Server, users: int) -> float:
    """Each user streams on its own connection. Timed while all of them are decoding."""
    start = threading.Barrier(users)

    def user(_: int) -> list[float]:
        start.wait()
        return token_times(server, [random.randrange(1000)], STEPS + 2)

    with ThreadPoolExecutor(users) as pool:
        streams = list(pool.map(user, range(users)))
    last = max(streams, key=lambda times: times[0])
    shared = [moment for moment in last if moment <= min(times[-1] for times in streams)]
    return users * (len(shared) - 1) / (shared[-1] - shared[0])


def bare_rate(shape: Path, flags: list[str], users: int) -> float:
    command = [str(BINARY), "bench", str(shape), *flags, "--json", "--self-check", "off"]
    command += ["--prompt-tokens", "0", "--depths", "0", "--repeats", "1"]
    command += ["--decode-tokens", str(STEPS), "--batch-sizes", str(users)]
    report = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return float(report["results"][0]["tokens_per_second"]["median"])


def first_token(server: Server, prefix: list[int]) -> float:
    start = time.perf_counter()
    return token_times(server, prefix + random.choices(range(1000), k=SUFFIX), 1)[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=15)
    arguments, flags = parser.parse_known_args()
    flags += ["--load-format", "dummy"]

    with serve(arguments.shape, *flags, "--disable-log-stats") as server:
        for users in (1, 16):
            served_rate(server, users)  # The cache's pages are touched, as in bench's warm-up.
            shares = [
                served_rate(server, users) / bare_rate(arguments.shape, flags, users)
                for _ in range(arguments.rounds)
            ]
            spread = f"{min(shares):.0%} to {max(shares):.0%}"
            print(f"{users} users: {statistics.median(shares):.0%} of bench ({spread})", flush=True)

        prefix = random.choices(range(1000), k=PREFIX)
        cold = first_token(server, prefix)
        warm = statistics.median(first_token(server, prefix) for _ in range(arguments.rounds))
    print(f"First token: {cold:.2f} s cold, {warm:.3f} s cached, {cold / warm:.0f} times sooner")


if __name__ == "__main__":
    main()

"""Measures what a step with drafts costs, in plain decoding steps, on random weights.

From that it works out the speedup if each draft were accepted with a given chance.
"""

import argparse
import json
import re
import statistics
import time
import urllib.request
from pathlib import Path

from serving import Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
CHANCES = (0.5, 0.7, 0.9)
TOKENS = range(1000, 1008)
# Among so few tokens an n-gram always matches.
REQUEST = {"prompt": [*TOKENS] * 8, "allowed_token_ids": [*TOKENS], "ignore_eos": True}


def accepted(server: Server) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics") as reply:
        found = re.search(
            r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", reply.read().decode(), re.M
        )
    return float(found[1]) if found else 0


def seconds_per_step(server: Server, tokens: int) -> float:
    """Between the first token and the last."""
    before = accepted(server)
    body = REQUEST | {"temperature": 100, "seed": 1, "max_tokens": tokens, "stream": True}
    times = [time.perf_counter() for line in server.post(body) if line.startswith(b"data: {")]
    return (times[-1] - times[0]) / (tokens - 1 - (accepted(server) - before))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--method", choices=["ngram", "mtp"], default="ngram")
    parser.add_argument("--drafts", type=int, nargs="+", default=[4])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=9)
    arguments, flags = parser.parse_known_args()
    flags += ["--load-format", "dummy"]
    print(f"| Drafts | Cost | {' | '.join(f'Speedup at {chance:.0%}' for chance in CHANCES)} |")
    with serve(arguments.shape, *flags) as plain:
        for drafts in arguments.drafts:
            config = {"method": arguments.method, "num_speculative_tokens": drafts}
            config |= {"adaptive": False, "prompt_lookup_min": 1}
            with serve(arguments.shape, *flags, "-sc", json.dumps(config)) as drafting:
                costs = [
                    seconds_per_step(drafting, arguments.tokens)
                    / seconds_per_step(plain, arguments.tokens)
                    for _ in range(1 + arguments.rounds)
                ][1:]
            cost = statistics.median(costs)
            gains = (sum(chance**i for i in range(drafts + 1)) / cost for chance in CHANCES)
            cells = [str(drafts), f"{cost:.2f} ({min(costs):.2f} to {max(costs):.2f})"]
            print(f"| {' | '.join(cells + [f'{gain:.2f}' for gain in gains])} |", flush=True)


if __name__ == "__main__":
    main()

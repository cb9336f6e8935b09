"""Measures what speculation gains on a trained model, and what it costs where it cannot gain."""

import argparse
import json
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from serving import Server, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "A contour line joins the places on a map that lie at one height. Where the lines crowd "
    "together the slope is steep, and where they spread apart the ground is nearly flat. A walker "
    "who follows one line never climbs and never descends. Rivers cross the lines at right angles, "
    "and each crossing bends a line into a point that faces upstream. Surveyors once found these "
    "heights with chains and levels; today an aircraft measures them with a laser."
)
CODE = """def mean_height(points):
    total = 0
    for point in points:
        if point.height is None:
            raise ValueError("a point has no height")
        total += point.height * point.weight
    weights = sum(point.weight for point in points)
    if weights == 0:
        return None
    return total / weights
"""
Fields = dict[str, object]
GREEDY: Fields = {"temperature": 0}
TASKS: dict[str, tuple[str, Fields]] = {
    "quoting": (f"Repeat this text exactly, word for word:\n\n{PASSAGE}", GREEDY),
    "editing": (f"Rename `total` to `result` in this code:\n\n```python\n{CODE}```", GREEDY),
    "chat": ("What should I pack for a day in the mountains?", GREEDY),
    "chat, sampled": ("Tell me a story about a lighthouse.", {"temperature": 0.8, "seed": 1}),
}
# Among so few tokens there is always a match, and it is nearly always wrong.
WORST: Fields = {"temperature": 100, "seed": 1, "allowed_token_ids": list(range(1000, 1008))}


def reply(server: Server, prompt: str, fields: Fields, users: int) -> tuple[float, list[str]]:
    """Tokens per second once the prompt is in the cache, and the texts."""
    body = {"messages": [{"role": "user", "content": prompt}], "n": users, **fields}
    server.post(body | {"max_tokens": 1}, "/v1/chat/completions").read()
    start = time.perf_counter()
    answer = json.load(server.post(body | {"max_tokens": 128}, "/v1/chat/completions"))
    rate = answer["usage"]["completion_tokens"] / (time.perf_counter() - start)
    return rate, [choice["message"]["content"] for choice in answer["choices"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--config", default='{"method": "ngram"}', help="as --speculative-config")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, flags = parser.parse_known_args()
    tests = [(name, prompt, fields, 1) for name, (prompt, fields) in TASKS.items()]
    tests += [(f"worst case, {users} at once", "Hello", WORST, users) for users in (1, 8)]
    with ExitStack() as stack:
        on, off = (
            stack.enter_context(serve(Path(arguments.model), *flags, "-sc", config))
            for config in (arguments.config, '{"method": "none"}')
        )
        for name, prompt, fields, users in tests:
            gains = []
            for _ in range(arguments.rounds):
                (fast, said), (plain, expected) = (
                    reply(s, prompt, fields, users) for s in (on, off)
                )
                if said != expected:
                    raise RuntimeError(f"speculation changed the reply in '{name}'")
                gains.append(fast / plain)
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            print(f"| {name} | {statistics.median(gains):.2f} ({spread}) |", flush=True)


if __name__ == "__main__":
    main()

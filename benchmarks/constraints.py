"""Measures what a constraint adds to each token, with a vocabulary of Qwen3's size.

The cost would drown in the noise of a real step, so it is timed on a model of almost no weights,
and then set against a step of the real shape. The vocabulary is a trained one, filled up with
pairs of its own tokens.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import hf_hub_download

from serving import Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 400


def rows_of(row: Mapping[str, object]) -> dict[str, object]:
    return {"json": {"type": "array", "items": row, "minItems": 10_000}}


def record(text: Mapping[str, object]) -> dict[str, object]:
    fields = {
        "id": {"type": "integer", "minimum": 0, "maximum": 9999},
        "when": {"type": "string", "format": "date-time"},
        "kind": {"enum": ["open", "closed"]},
        "note": text,
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


CONSTRAINTS = {
    "Records with free text": rows_of(record({"type": "string"})),
    "Records with text of up to 40 characters": rows_of(
        record({"type": "string", "maxLength": 40})
    ),
    "Only strings of up to 100 characters": rows_of({"type": "string", "maxLength": 100}),
    "A string of up to 65,536 characters": rows_of({"type": "string", "maxLength": 65536}),
    "A regular expression": {"regex": r"([A-Z][a-z]+( [a-z]+){3,12}\. ){1000}"},
}


def write_small_model(shape: Path, folder: Path) -> None:
    config = json.loads((shape / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads(Path(hf_hub_download(TRAINED, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    common = list(vocabulary)[len(tokenizer["added_tokens"]) : 4000]
    while len(vocabulary) < config["vocab_size"]:
        vocabulary.setdefault("".join(random.choices(common, k=2)), len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def seconds_per_token(server: Server, seed: int, constraint: object) -> float:
    """Compiling is included."""
    body = {"prompt": [1], "max_tokens": TOKENS, "ignore_eos": True, "seed": seed}
    start = time.perf_counter()
    reply = json.load(server.post({**body, "structured_outputs": constraint}))
    return (time.perf_counter() - start) / int(reply["usage"]["completion_tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    random.seed(0)

    with serve(arguments.shape, "--load-format", "dummy") as server:
        step = 1 / statistics.median(server.decode_rate(1, 1, 32) for _ in range(arguments.rounds))
    print(f"A step takes {1000 * step:.1f} ms")
    with tempfile.TemporaryDirectory() as name:
        write_small_model(arguments.shape, Path(name))
        with serve(Path(name), "--load-format", "dummy", "--threads", "1") as server:
            for title, constraint in CONSTRAINTS.items():
                cost = statistics.median(
                    seconds_per_token(server, seed, constraint)
                    - seconds_per_token(server, seed, None)
                    for seed in range(arguments.rounds)
                )
                print(f"{title}: {1000 * cost:+.2f} ms, {cost / step:+.1%}")


if __name__ == "__main__":
    main()

"""Reads whole rows of logits through the server, and compares them."""

import dataclasses
import functools
import random
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

from harness.checkpoints import load_model
from harness.editing import write_config
from harness.program import Server, refusal

FLOAT32_TOLERANCE = 1e-4  # Of the logits' standard deviation.
LONG = 270  # Attention splits a sequence at every 256th position.
SMALL_VOCABULARY = 67  # For long sequences, whose rows would otherwise be megabytes of JSON.

torch.set_num_threads(1)  # On a busy machine, its threads spend their time waiting for each other.


@dataclasses.dataclass
class Trace:
    """A prompt and its continuation. Row i holds the logprobs that follow token i."""

    tokens: list[int]
    rows: np.ndarray


def random_prompt(length):
    return random.Random(length).choices(range(SMALL_VOCABULARY), k=length)


def serve(model, *flags, env=None):
    return Server(model, "--max-logprobs", -1, *flags, env=env)


def traces(server, prompts, new_tokens=12, **fields):
    """Continues the prompts in one request. The first new token ends prefill; the rest decode."""
    body = {
        "prompt": prompts,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": -1,
        "prompt_logprobs": -1,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        **fields,
    }
    return [_read(choice) for choice in server.call("/v1/completions", **body)["choices"]]


def trace(server, prompt, new_tokens=12, **fields):
    return traces(server, [prompt], new_tokens, **fields)[0]


def prefill(server, tokens, **fields):
    """The rows for these tokens, none of them from a decoding step."""
    return trace(server, tokens[:-1], new_tokens=1, **fields).rows


def _read(choice):
    rows = [
        {int(token): entry["logprob"] for token, entry in row.items()}
        for row in (choice["prompt_logprobs"] or [None])[1:]
    ] + [
        {int(label.removeprefix("token_id:")): logprob for label, logprob in row.items()}
        for row in choice["logprobs"]["top_logprobs"]
    ]
    return Trace(
        tokens=choice["prompt_token_ids"] + choice["token_ids"],
        rows=np.array([[row[token] for token in range(len(row))] for row in rows]),
    )


def transformers_logits(folder, tokens, dtype="float32"):
    """The logits that follow each token but the last."""
    model = load_model(folder, getattr(torch, dtype))
    with torch.no_grad():
        return model(torch.tensor([tokens[:-1]])).logits[0].double().numpy()


def errors(rows, exact):
    """Each logit's error as a share of their spread. A constant added to a row does not count."""
    assert rows.shape == exact.shape
    rows, exact = (values - values.mean(axis=1, keepdims=True) for values in (rows, exact))
    return np.abs(rows - exact) / exact.std()


def assert_accurate(actual, exact, folder, dtype):
    """Holds a trace to float32 logits: tightly in float32, else as transformers holds itself."""
    ours = errors(actual.rows, exact)
    if dtype == "float32":
        print(f"{dtype}: worst error {ours.max():.2e}")
        assert ours.max() <= FLOAT32_TOLERANCE
        return
    theirs = errors(transformers_logits(folder, actual.tokens, dtype), exact)
    print(
        f"{dtype}: worst error {ours.max():.2e} against {theirs.max():.2e}, "
        f"mean {ours.mean():.2e} against {theirs.mean():.2e}"
    )
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


def assert_identical(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.tokens == other.tokens
        np.testing.assert_array_equal(one.rows, other.rows, strict=True)


@functools.cache
def instruction_sets():
    """The values of ISOLINE_ISA that this machine runs, as the program lists them."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), "qwen3")
        message = refusal(folder, "--load-format", "dummy", env={"ISOLINE_ISA": "list"})
    return re.search(r"can run only: (.+)", message)[1].split(", ")

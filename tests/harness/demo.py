"""Drives `isoline run`, and states independently what it should find."""

import json
import runpy
import sys
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from harness.program import ROOT, run
from harness.steering import EOS, encode, logits_of

PROMPT = "To be, or not to be"
LOGITS = ["--check-accuracy-mode", "logit-matching"]
TOKENS = ["--check-accuracy-mode", "token-matching"]
FLOAT32 = ["--torch-dtype", "float32"]
TOP_K = [None, 1000, 50, 5]


def demo(model, *flags, prompt=PROMPT, seq_len=32, status=0, cwd=None):
    """Runs `isoline run`, which must exit with `status`."""
    result = run(
        "run", "--model-path", model, "--prompt", prompt, "--seq-len", seq_len, *flags, cwd=cwd
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def expected_outputs_script(*arguments):
    """Runs the script in this process, where torch is already imported."""
    path = str(ROOT / "scripts/expected_outputs.py")
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]):
        runpy.run_path(path, run_name="__main__")


def greedy_outputs(model, seq_len=32, runner_up_at=()):
    """The tensors of an expected-outputs file. Some steps may take the second likeliest token."""
    tokens = encode(PROMPT)
    steps = []
    while len(tokens) < seq_len:
        logits = logits_of(model, tokens)[-1]
        ranked = [token for token in logits.topk(3).indices.tolist() if token != EOS]
        tokens.append(ranked[1 if len(steps) in runner_up_at else 0])
        steps.append(logits)
    return {"logits": torch.stack(steps)[:, None], "sequences": torch.tensor([tokens])}


def expecting(folder, tensors):
    """Saves expected outputs, and returns the flags that check against them in float32."""
    path = folder / "expected.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return ["--expected-outputs-path", path, *FLOAT32]


def top_k_error(expected, actual, k, masked=(EOS,), atol=1e-5):
    """NxD Inference's error for one row of logits."""
    expected, actual = (np.delete(np.asarray(x, np.float64), masked) for x in (expected, actual))
    _, shift = np.polyfit(expected, actual, 1)
    top = np.argsort(-expected)[:k]
    return (np.abs(actual - shift - expected)[top].max() - atol) / np.abs(expected[top]).max()


def json_after(heading, output):
    start = output.index("{", output.index(heading))
    return json.JSONDecoder().raw_decode(output, start)[0]


def worst_errors(output):
    """The printed summary's worst error and its place, by k."""
    errors = json_after("Complete Error Summary", output)["max_top_k_errors"]
    return {None if k == "null" else int(k): worst for k, worst in errors.items()}


def lines_starting(prefixes, output):
    return [line for line in output.split("\n") if line.startswith(prefixes)]

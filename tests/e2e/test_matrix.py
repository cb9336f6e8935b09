"""Every pair of features works together: as the reference backend does, and to the same bits."""

import dataclasses

import pytest
import torch

from harness import pairwise
from harness.checkpoints import save_checkpoint
from harness.logits import (
    assert_accurate,
    assert_identical,
    instruction_sets,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
)


@dataclasses.dataclass
class Choice:
    """What one value of an axis adds to a run."""

    checkpoint: dict = dataclasses.field(default_factory=dict)  # Arguments of save_checkpoint.
    flags: tuple = ()
    env: dict = dataclasses.field(default_factory=dict)


DTYPES = ["bfloat16", "float16", "float32"]
WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}

# These decide the answer.
MODEL_AXES = {
    "family": {name: Choice({"family": name}) for name in ["llama", "qwen2", "qwen3"]},
    "stored": {name: Choice({"dtype": getattr(torch, name)}) for name in DTYPES},
    "dtype": {name: Choice(flags=("--dtype", name)) for name in DTYPES},
    "head": {"own": Choice(), "tied": Choice({"tie_word_embeddings": True})},
    "attention": {"full": Choice(), "window": Choice(WINDOW)},
}
# These must not change a bit of it. The first value of each is the baseline.
EXECUTION_AXES = {
    "isa": {name: Choice(env={"ISOLINE_ISA": name}) for name in instruction_sets()},
    "threads": {count: Choice(flags=("--threads", count)) for count in [1, 2, 3]},
    "chunk": {size: Choice(flags=("--max-num-batched-tokens", size)) for size in [512, 13]},
}
IMPOSSIBLE = [{"family": "llama", "attention": "window"}]

AXES = MODEL_AXES | EXECUTION_AXES
CELLS = pairwise.cover({axis: list(values) for axis, values in AXES.items()}, IMPOSSIBLE)
BASELINE = {axis: next(iter(values)) for axis, values in EXECUTION_AXES.items()}


def combine(cell):
    total = Choice()
    for axis, value in cell.items():
        total.checkpoint |= AXES[axis][value].checkpoint
        total.flags += AXES[axis][value].flags
        total.env |= AXES[axis][value].env
    return total


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: "-".join(map(str, cell.values())))
def test_cell(tmp_path, cell):
    run, baseline = combine(cell), combine(cell | BASELINE)
    save_checkpoint(tmp_path, **run.checkpoint)
    prompts = [random_prompt(length) for length in (70, 5)]

    with serve(tmp_path, *run.flags, env=run.env) as server:
        together = traces(server, prompts)
    with serve(tmp_path, *baseline.flags, env=baseline.env) as server:
        assert_identical(together, [trace(server, prompt) for prompt in prompts])
    with serve(tmp_path, "--device", "reference") as server:
        exact = prefill(server, together[0].tokens)
    assert_accurate(together[0], exact, tmp_path, cell["dtype"])

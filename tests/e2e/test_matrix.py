"""Every pair of features works together: as the reference backend does, and to the same bits."""

import dataclasses

import pytest
import torch

from harness import pairwise
from harness.adapters import ENDS, PROJECTIONS, lora_flags, save_adapter
from harness.checkpoints import FAMILY_SHAPES, save_checkpoint
from harness.compiled import compile_model
from harness.dialects import DIALECTS
from harness.logits import (
    assert_identical,
    instruction_sets,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
)
from harness.mixtures import MIXTURES, STEERING, choose_all_experts, sizes_for
from harness.rounding import Rounding, assert_explained, integer_layers, linear_names
from harness.twins import make_twins


@dataclasses.dataclass
class Choice:
    """What one value of an axis adds to a run."""

    checkpoint: dict = dataclasses.field(default_factory=dict)  # Arguments of save_checkpoint.
    flags: tuple = ()
    env: dict = dataclasses.field(default_factory=dict)


DTYPES = ["bfloat16", "float16", "float32"]
WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
# One for each way in which the kernels hold a weight, and those made at load.
STORED_FORMATS = [
    "ct-fp8-channel",
    "ct-fp8-block",
    "ct-w8a8-asymmetric",
    "ct-w8-48-asymmetric",
    "ct-w4-128",
    "ct-w4-24-asymmetric",
    "ct-w4-group-order",
    "ct-nvfp4",
    "ct-mxfp4",
]
LOAD_FORMATS = ["fp8", "int8", "int4"]
ADAPTERS = {
    "base": None,
    "lora": {"r": 11, "target_modules": PROJECTIONS + ENDS},
    "dora": {"use_dora": True, "modules_to_save": ["norm"]},
}

# These decide the answer.
MODEL_AXES = {
    "family": {
        name: Choice({"family": name}) for name in ["llama", "qwen2", "qwen3", *FAMILY_SHAPES]
    },
    "stored": {name: Choice({"dtype": getattr(torch, name)}) for name in DTYPES},
    "dtype": {name: Choice(flags=("--dtype", name)) for name in DTYPES},
    "head": {"own": Choice(), "tied": Choice({"tie_word_embeddings": True})},
    "attention": {"full": Choice(), "window": Choice(WINDOW)},
    "format": {name: Choice() for name in ["plain", *STORED_FORMATS]}
    | {name: Choice(flags=("--quantization", name)) for name in LOAD_FORMATS},
    "bits": {"usual": Choice()} | {n: Choice(flags=("--activation-bits", n)) for n in [8, 16]},
    "cache": {
        name: Choice(flags=("--kv-cache-dtype", name)) for name in ["auto", "fp8_e4m3", "fp8_e5m2"]
    },
    "adapter": {name: Choice() for name in ADAPTERS},
}
# These must not change a bit of it. The first value of each is the baseline.
EXECUTION_AXES = {
    "isa": {name: Choice(env={"ISOLINE_ISA": name}) for name in instruction_sets()},
    "threads": {count: Choice(flags=("--threads", count)) for count in [1, 2, 3]},
    "chunk": {size: Choice(flags=("--max-num-batched-tokens", size)) for size in [512, 13]},
    "ranks": {
        f"{tensor}x{pipeline}": Choice(flags=("-tp", tensor, "-pp", pipeline))
        for tensor, pipeline in [(1, 1), (3, 1), (2, 2)]
    },
    "source": {name: Choice() for name in ["checkpoint", "compiled"]},
}
IMPOSSIBLE = [
    {"family": name, "attention": "window"}
    for name in ["llama", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
]
# Qwen3.5's mixture meets every format, and has every kind of matrix that these have.
NEEDLESS = [
    {"family": family, "format": name}
    for family in ["qwen3_moe", "qwen3_next", "qwen3_5_text"]
    for name in MODEL_AXES["format"]
]

AXES = MODEL_AXES | EXECUTION_AXES
CELLS = pairwise.cover({axis: list(values) for axis, values in AXES.items()}, IMPOSSIBLE, NEEDLESS)
BASELINE = {axis: next(iter(values)) for axis, values in EXECUTION_AXES.items()}


def combine(cell):
    total = Choice()
    for axis, value in cell.items():
        total.checkpoint |= AXES[axis][value].checkpoint
        total.flags += AXES[axis][value].flags
        total.env |= AXES[axis][value].env
    return total


def save(folder, weights, checkpoint):
    """Returns a checkpoint that transformers can run, and the layers with integer weights."""
    if weights in STORED_FORMATS:
        changes = {"tie_word_embeddings": False} | checkpoint
        if checkpoint["family"] in FAMILY_SHAPES:
            changes |= sizes_for(DIALECTS[weights])
        twins = make_twins(DIALECTS[weights], folder, **changes)
        return twins.plain, integer_layers(twins)
    save_checkpoint(folder, **checkpoint)
    layers = linear_names(folder) if weights.startswith("int") else ()
    return folder, tuple(name for name in layers if not name.endswith(STEERING))


def rounding_of(cell, layers):
    if cell["bits"] != "usual":
        return Rounding(cell["dtype"], layers, cell["bits"], cell["cache"])
    return Rounding(cell["dtype"], () if cell["dtype"] == "float32" else layers, 8, cell["cache"])


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: "-".join(map(str, cell.values())))
def test_cell(tmp_path, cell):
    run, baseline = combine(cell), combine(cell | BASELINE)
    folder = tmp_path / "model"
    plain, layers = save(folder, cell["format"], run.checkpoint)
    prompts = [random_prompt(length) for length in (70, 5)]
    adapter, lora, fields = None, (), {}
    if config := ADAPTERS[cell["adapter"]]:
        if cell["adapter"] == "dora" and cell["family"] in MIXTURES:  # peft has none for experts.
            config = config | {"target_modules": PROJECTIONS[:4]}
        adapter = save_adapter(tmp_path / "adapter", plain, **config)
        lora, fields = lora_flags({"tuned": adapter}), {"model": "tuned"}
        lora += ("--max-lora-rank", 32)  # peft doubles the rank where it stacks gate and up.

    model = [folder, *run.flags, *lora]
    if cell["source"] == "compiled":  # It keeps all that decides the answer.
        execution = combine({axis: cell[axis] for axis in EXECUTION_AXES})
        model = [compile_model(folder, tmp_path / "compiled", *model[1:]), *execution.flags]
    with serve(*model, env=run.env) as server:
        together = traces(server, prompts, **fields)
    with serve(folder, *baseline.flags, *lora, env=baseline.env) as server:
        assert_identical(together, [trace(server, prompt, **fields) for prompt in prompts])
    if cell["family"] in MIXTURES:
        choose_all_experts(folder, plain)
        with serve(folder, *run.flags, *lora, env=run.env) as server:
            together = traces(server, prompts, **fields)
    reference = ("--device", "reference", *AXES["format"][cell["format"]].flags)
    with serve(folder, *reference, *lora) as server:
        exact = prefill(server, together[0].tokens, **fields)
    rounding = dataclasses.replace(rounding_of(cell, layers), adapter=adapter)
    assert_explained(together[0], exact, plain, rounding)

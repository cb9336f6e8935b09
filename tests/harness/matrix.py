"""The axes along which a model can vary, and the files for a choice of each."""

import dataclasses
from pathlib import Path

import torch

from harness.adapters import ENDS, PROJECTIONS, lora_flags, save_adapter
from harness.checkpoints import save_checkpoint
from harness.dialects import DIALECTS
from harness.families import DENSE_FAMILIES, FAMILIES, MIXTURES, TEXT_FAMILIES
from harness.mixtures import STEERING, ranks_for, sizes_for
from harness.rounding import Rounding, integer_layers, linear_names
from harness.twins import make_twins, twin_at_load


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
    "family": {name: Choice({"family": name}) for name in TEXT_FAMILIES},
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
IMPOSSIBLE = [
    {"family": name, "attention": "window"} for name in TEXT_FAMILIES if not FAMILIES[name].window
] + [
    {"family": name, "format": stored}
    for name in TEXT_FAMILIES
    for stored in STORED_FORMATS
    if FAMILIES[name].conv1d
]


def with_every_family(cells):
    """A family that none of these cells has gets a copy of the first."""
    present = {cell["family"] for cell in cells}
    return cells + [cells[0] | {"family": name} for name in TEXT_FAMILIES if name not in present]


def combine(cell, axes=MODEL_AXES):
    total = Choice()
    for axis, value in cell.items():
        total.checkpoint |= axes[axis][value].checkpoint
        total.flags += axes[axis][value].flags
        total.env |= axes[axis][value].env
    return total


def rounding_of(cell, layers):
    bits = 8 if cell["bits"] == "usual" else cell["bits"]
    is_exact = cell["bits"] == "usual" and cell["dtype"] == "float32"
    run = 128 if cell["format"] == "ct-w4-128" else 32
    return Rounding(cell["dtype"], () if is_exact else layers, bits, cell["cache"], run=run)


def _save(folder, weights, checkpoint):
    """Returns a checkpoint that transformers can run, and the layers with integer weights."""
    if weights in STORED_FORMATS:
        changes = {"tie_word_embeddings": False} | checkpoint
        if checkpoint["family"] not in DENSE_FAMILIES:
            changes |= sizes_for(DIALECTS[weights])
        changes |= ranks_for(DIALECTS[weights], FAMILIES[checkpoint["family"]].shape)
        twins = make_twins(DIALECTS[weights], folder, **changes)
        return twins.plain, integer_layers(twins)
    save_checkpoint(folder, **checkpoint)
    layers = linear_names(folder) if weights.startswith("int") else ()
    return folder, tuple(name for name in layers if not name.endswith(STEERING))


@dataclasses.dataclass
class Model:
    folder: Path
    plain: Path  # The same weights, in a form that transformers can run.
    integer_layers: tuple
    adapter: Path | None = None
    lora: tuple = ()  # Flags.
    fields: dict = dataclasses.field(default_factory=dict)  # Of a request.


def prepare(scratch, cell):
    folder, choice = (
        scratch / "model",
        combine({axis: cell[axis] for axis in cell if axis in MODEL_AXES and axis != "cache"}),
    )
    model = Model(folder, *_save(folder, cell["format"], choice.checkpoint))
    if config := ADAPTERS[cell["adapter"]]:
        if cell["adapter"] == "dora" and cell["family"] in MIXTURES:  # peft has none for experts.
            config = config | {"target_modules": PROJECTIONS[:4]}
        if "modules_to_save" in config:
            config = config | {"modules_to_save": list(FAMILIES[cell["family"]].saved)}
        if fused := FAMILIES[cell["family"]].fused:
            targets = config.get("target_modules", PROJECTIONS)
            config = config | {"target_modules": [*targets, *fused]}
        model.adapter = save_adapter(scratch / "adapter", model.plain, **config)
        # peft doubles the rank where it stacks gate and up.
        model.lora = (*lora_flags({"tuned": model.adapter}), "--max-lora-rank", 32)
        model.fields = {"model": "tuned"}
    # Other weights amplify rounding at other tokens, so transformers must run those served.
    if cell["format"] in LOAD_FORMATS:
        model.plain = twin_at_load(folder, cell["format"])
    return model

"""Makes a quantized checkpoint, and a twin that holds its tool's reading of it in float32."""

import copy
import dataclasses
import importlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

from harness.checkpoints import skeleton, tiny_model, tiny_tokenizer
from harness.compiled import Weights, compile_model
from harness.editing import editing_json, editing_tensors
from harness.mixtures import ROUTER, SHARED_GATE, stored_part, with_linear_layers
from harness.quantizers.layers import WEIGHTS, linears, stored_tensors

# transformers does not load these families' experts from a gate_proj, up_proj and down_proj each.
UNMERGED = ["gemma4_text", "gpt_oss", "minimax_m2", "mistral4", "mixtral"]


class Recipe:
    """`tool` is a module of harness.quantizers, less its "by_", with a function if not quantize."""

    def __init__(self, tool, model=None, **options):
        module, _, function = tool.partition(".")
        self.module, self.function = f"harness.quantizers.by_{module}", function or "quantize"
        self.model = model or {}  # Arguments of uneven_model.
        self.options = options

    # GPTQModel sets HF_HUB_CACHE as it is imported, which every later server would inherit.
    @mock.patch.dict(os.environ)
    def apply(self, model, folder):
        quantize = getattr(importlib.import_module(self.module), self.function)
        torch.set_num_threads(1)  # Some tools change it.
        torch.manual_seed(0)
        with torch.no_grad():
            return quantize(model.requires_grad_(False), folder, **copy.deepcopy(self.options))


@dataclasses.dataclass
class Twins:
    quantized: Path
    plain: Path


def uneven_model(family="qwen3", dtype=torch.bfloat16, spared=(ROUTER, SHARED_GATE), **config):
    """Rows and columns differ in size, so that a neighbour's scale is plainly the wrong one."""
    model = with_linear_layers(tiny_model(family, **config), spared).requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for linear in linears(model, skip=()).values():
        rows, columns = (0.4 + torch.rand(n, generator=generator) for n in linear.weight.shape)
        linear.weight *= rows[:, None] * columns
        # Rows of one sign have the least and greatest zero points, at both ends of a packed word.
        for row, sign in [(0, 1), (3, 1), (4, 1), (5, -1), (15, 1)]:
            linear.weight[row : row + 1] = sign * linear.weight[row : row + 1].abs()
    return model.to(dtype)


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def save_twin(model, folder, weights, stored):
    """`stored` comes before the model's own tensors, since some tools round norms and biases."""
    replaced = {f"{layer}.weight": weight for layer, weight in weights.items()}
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    model.save_pretrained(folder)
    tensors = stored_tensors(folder)
    if (family := model.config.model_type) in UNMERGED:
        tensors, stored = (
            {name.replace(".block_sparse_moe.", ".mlp."): one for name, one in each.items()}
            for each in (tensors, stored)
        )
    for name, weight in replaced.items():  # Or the tool was driven wrongly.
        assert 0 < (weight - tensors[name]).norm() < tensors[name].float().norm() / 3, name
    tensors = {name: widened((tensors | stored | replaced)[name]).contiguous() for name in tensors}
    if family in UNMERGED:
        shapes = skeleton(model.config).state_dict()
        stacks = {name: torch.zeros(shapes[name].shape) for name in shapes if ".experts." in name}
        for name in [name for name in tensors if ".experts." in name]:
            stored_part(stacks, name, family).copy_(tensors.pop(name))
        tensors |= stacks
    safetensors.torch.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def make_twins(recipe, folder, **changes):
    """Writes `folder` and `folder`.float32. `changes` are further arguments of uneven_model."""
    model = uneven_model(**recipe.model | changes)
    weights = recipe.apply(copy.deepcopy(model), folder)
    tiny_tokenizer().save_pretrained(folder)
    plain = folder.with_name(f"{folder.name}.float32")
    return Twins(folder, save_twin(model, plain, weights, stored_tensors(folder)))


def twin_at_load(folder, method):
    """Writes `folder`.float32, with the weights that `--quantization method` makes of `folder`."""
    compiled = compile_model(folder, folder.with_name(f"{folder.name}.{method}"), "-q", method)
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}.float32"))
    family = json.loads((folder / "config.json").read_text())["model_type"]
    with editing_tensors(plain / WEIGHTS) as tensors:
        tensors |= {name: widened(tensor) for name, tensor in tensors.items()}
        for name, weight in Weights(compiled).quantized().items():
            stored = stored_part(tensors, name, family)
            assert 0 < (weight - stored).norm() < stored.norm() / 3, name
            stored.copy_(weight)
    with editing_json(plain / "config.json") as config:
        config["dtype"] = "float32"
    return plain

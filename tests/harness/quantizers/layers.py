"""Walks and saves the linear layers of a model."""

import safetensors.torch
import torch

from harness.editing import editing_json

WEIGHTS = "model.safetensors"


def linears(model, skip=("lm_head",)):
    """The linear layers by name, but for those whose name holds one of `skip`."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not any(part in name for part in skip)
    }


def stored_tensors(folder):
    return {
        name: tensor.clone()  # Or it would change with the file.
        for name, tensor in safetensors.torch.load_file(folder / WEIGHTS).items()
    }


def tensors_of(layer, tensors):
    """One layer's tensors, by the last part of their names."""
    tensors = {name.replace(".block_sparse_moe.", ".mlp."): one for name, one in tensors.items()}
    return {
        name.removeprefix(f"{layer}."): tensor
        for name, tensor in tensors.items()
        if name.startswith(f"{layer}.")
    }


def save_layers(model, folder, layers, config):
    """Saves the model with each of these layers' tensors in place of its weight."""
    model.save_pretrained(folder)
    tensors = stored_tensors(folder)
    for layer, parts in layers.items():
        del tensors[f"{layer}.weight"]
        tensors |= {f"{layer}.{name}": part.contiguous().clone() for name, part in parts.items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    if config:
        with editing_json(folder / "config.json") as stored:
            stored["quantization_config"] = config

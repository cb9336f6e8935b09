"""Our own packer, for dialects whose tools need a GPU or Neuron's SDK. No tool vouches for it."""

import torch

from harness.editing import editing_tensors
from harness.quantizers.layers import WEIGHTS, linears, save_layers

FP8 = torch.float8_e4m3fn


def round_weight(weight, block, limit=448, dtype=FP8, scale_dtype=torch.float32):
    """Codes, scales and their product. `block` is "tensor", "channel", or rows and columns."""
    weight = weight.float()
    rows, columns = weight.shape
    height, width = {"tensor": (rows, columns), "channel": (1, columns)}.get(block, block)
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)
    scale = (largest[0] / limit).to(scale_dtype)
    each = scale.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
    if dtype == FP8:
        codes = (weight / each).clamp(-limit, limit)
    else:  # As torch's qint8, which Neuron uses. Dividing would send some halves the other way.
        codes = (weight * (1 / each)).round().clamp(-128, 127)
    return codes.to(dtype), scale, codes.to(dtype).float() * each


def quantize(model, folder, config, name, block, skip=("lm_head",), more=None, **rounding):
    """`name` is the scale's. `more` maps the ends of other scales' names to their rough size."""
    layers, weights = {}, {}
    for layer, linear in linears(model, skip).items():
        codes, scale, weights[layer] = round_weight(linear.weight, block, **rounding)
        if block == "tensor":
            scale = scale.reshape(() if codes.dtype == FP8 else (1,))
        layers[layer] = {"weight": codes, name: scale}
    save_layers(model, folder, layers, config)
    with editing_tensors(folder / WEIGHTS) as tensors:
        for ending, size in (more or {}).items():
            owner, _, part = ending.rpartition(".")
            for module, _ in model.named_modules():
                if module.endswith(owner) if owner else module in layers:
                    tensors[f"{module}.{part}"] = size * (1 + torch.rand(()))
    return weights

"""transformers' own `fp8` method. Its loader wants a GPU, and its converters do not."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from harness.quantizers.layers import linears, save_layers, tensors_of


def quantize(model, folder, skip=("lm_head",), **options):
    config = FineGrainedFP8Config(modules_to_not_convert=list(skip), **options)
    quantizer = SimpleNamespace(quantization_config=config)
    layers, weights = {}, {}
    for name, linear in linears(model, skip).items():
        converted = Fp8Quantize(quantizer).convert({f"{name}.weight": linear.weight})
        parts = layers[name] = tensors_of(name, converted)
        weights[name] = Fp8Dequantize(quantizer)._dequantize_one(
            parts["weight"], parts["weight_scale_inv"], torch.float32
        )
        if config.weight_block_size is None:  # As FP8Linear declares it.
            parts["weight_scale_inv"] = parts["weight_scale_inv"].reshape(())
        if config.activation_scheme == "static":
            parts["activation_scale"] = torch.tensor(0.02)
    save_layers(model, folder, layers, config.to_dict())
    return weights

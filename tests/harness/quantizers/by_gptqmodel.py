"""GPTQModel's solver, packer, reader and config, a layer at a time."""

import json

import torch
from gptqmodel.nn_modules.qlinear import PackableQuantLinear
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.gptq import GPTQ
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)

from harness.quantizers.layers import linears, save_layers

PARTS = ["qweight", "qzeros", "scales", "g_idx"]
OVERRIDABLE = ["bits", "group_size", "sym", "desc_act"]


def quantize(model, folder, side_file=False, **options):
    config = QuantizeConfig(offload_to_disk=False, act_group_aware=False, **options)
    is_v1 = config.format == "gptq"
    layers, weights = {}, {}
    for name, linear in linears(model, [] if config.lm_head else ["lm_head"]).items():
        if config.dynamic_get(name) is False:
            continue
        own = {key: config.dynamic_get(name, key, getattr(config, key)) for key in OVERRIDABLE}
        packed = _solve(linear, own)
        if is_v1:
            convert_gptq_v2_to_v1_format_module(packed, config)
        layers[name] = {part: getattr(packed, part).clone() for part in PARTS}
        weights[name] = read(layers[name], linear.weight.shape, own["bits"], is_v1)
    save_layers(model, folder, layers, None if side_file else config.to_dict())
    if side_file:
        (folder / "quantize_config.json").write_text(json.dumps(config.to_dict()))
    return weights


def read(parts, shape, bits, is_v1):
    layer = TorchLinear(bits, -1, False, False, shape[1], shape[0])  # g_idx gives the groups.
    for part in PARTS:
        setattr(layer, part, parts[part].clone())
    layer.scales = layer.scales.float()
    if is_v1:
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    return PackableQuantLinear.dequantize_weight(layer).T


def _solve(linear, options):
    solver = GPTQ(linear, QuantizeConfig(offload_to_disk=False, act_group_aware=False, **options))
    solver.quantizer.configure(perchannel=True)
    # Inputs of uneven size, so that activation order shuffles the columns.
    width = linear.in_features
    solver.add_batch(torch.randn(1, 8 * width, width) * (0.5 + torch.rand(width)), None)
    linear.weight.data, scales, zeros, g_idx, *_ = solver.quantize()
    has_bias = linear.bias is not None
    packed = TorchLinear(in_features=width, out_features=len(scales), bias=has_bias, **options)
    packed.pack_original(linear, scales, zeros, g_idx)
    return packed

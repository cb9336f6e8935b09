"""compressed-tensors. llm-compressor, its usual driver, needs older torch and transformers."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from harness.editing import editing_json, editing_tensors
from harness.quantizers.layers import WEIGHTS, linears, stored_tensors, tensors_of


def quantize(model, folder, groups, ignore=("lm_head",), kv_cache=None, layout=None):
    """`groups` maps a preset's name to its targets, or any other name to a scheme."""
    config = QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    arguments = {}
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _set_activation_scales(module, scheme.input_activations)
            if scheme.weights:
                _set_weight_scales(module, scheme.weights)
                arguments[name] = scheme.weights
    compressor = ModelCompressor.from_pretrained_model(model, layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tensors = stored_tensors(folder)
    return {name: _read(tensors_of(name, tensors), args) for name, args in arguments.items()}


def quantize_in_activation_order(model, folder, groups):
    """`actorder: group`, which the tool no longer writes. The columns are shuffled around it."""
    [weights] = [group["weights"] for group in groups.values()]
    bits, places = weights["num_bits"], {}
    for name, linear in linears(model).items():
        order = torch.randperm(linear.in_features)
        linear.weight.data = linear.weight[:, order]
        places[name] = order.argsort()
    shuffled = quantize(model, folder, groups)
    with editing_tensors(folder / WEIGHTS) as tensors:
        stored = {name.replace(".block_sparse_moe.", ".mlp."): name for name in tensors}
        for name, place in places.items():
            packed = stored[f"{name}.weight_packed"]
            codes = unpack_from_int32(tensors[packed], bits, shuffled[name].shape)
            tensors[packed] = pack_to_int32(codes[:, place], bits).contiguous()
            tensors[packed.replace("_packed", "_g_idx")] = (place // weights["group_size"]).int()
    with editing_json(folder / "config.json") as config:
        [group] = config["quantization_config"]["config_groups"].values()
        group["weights"]["actorder"] = "group"
    return {name: shuffled[name][:, place] for name, place in places.items()}


def _set_weight_scales(module, args):
    weight = module.weight
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)
        for sign in (-1, 1)
    )
    overall = getattr(module, "weight_global_scale", None)
    if overall is not None:
        overall.copy_(generate_gparam(low.min(), high.max()))
    _set(module, "weight", *calculate_qparams(low, high, args, overall))


def _set_activation_scales(module, args):
    """Ranges are drawn, not measured: each differs, and some are narrow enough to saturate."""
    for name in ["input", "k", "v"]:
        if (scale := getattr(module, f"{name}_scale", None)) is not None:
            high = 1.5 + 3 * torch.rand(scale.shape)
            _set(module, name, *calculate_qparams(-high / 2, high, args))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.copy_(generate_gparam(torch.tensor(-4.0), torch.tensor(4.0)))


def _set(module, name, scale, zero_point):
    for part, value in [("scale", scale), ("zero_point", zero_point)]:
        if (parameter := getattr(module, f"{name}_{part}", None)) is not None:
            parameter.copy_(value.reshape(parameter.shape))


def _read(parts, args):
    """The steps of the tool's decompressors, which would round FP4 weights to bfloat16."""
    scale, zero_point = parts["weight_scale"], parts.get("weight_zero_point")
    if (packed := parts.get("weight_packed")) is None:
        codes = parts["weight"]
    elif args.type == "float":
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    else:
        codes = unpack_from_int32(packed, args.num_bits, parts["weight_shape"])
        if zero_point is not None:
            zero_point = unpack_from_int32(zero_point, args.num_bits, scale.shape, packed_dim=0)
    if scale.dtype == torch.uint8:
        scale = decompress_mx_scale(scale)
    overall = parts.get("weight_global_scale")
    return dequantize(codes, scale.float(), zero_point, args, torch.float32, global_scale=overall)

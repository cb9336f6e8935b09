"""NVIDIA's Model Optimizer."""

import copy
from unittest import mock

import torch

from harness.editing import editing_json
from harness.quantizers.layers import linears, stored_tensors, tensors_of

# It decorates one function with torch.jit.script, which torch has dropped.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}


def quantize(model, folder, preset, skip=(), kv_cache=False, only=None, nvfp4=()):
    """It announces itself twice. `only` keeps one, "config" or "side file", as older ones did.

    Layers whose name holds one of `nvfp4` get such weights, whatever the preset.
    """
    config = copy.deepcopy(getattr(mtq, preset))
    for part in nvfp4:
        config["quant_cfg"] += [
            {"quantizer_name": f"*{part}*weight_quantizer", "cfg": NVFP4},
            {"quantizer_name": f"*{part}*input_quantizer", "enable": False},
        ]
    config["quant_cfg"] += [{"quantizer_name": f"*{part}*", "enable": False} for part in skip]
    if kv_cache:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    shapes = {name: one.weight.shape for name, one in linears(model, ["lm_head", *skip]).items()}
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, config, lambda model: model(torch.arange(40)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    if only == "config":
        (folder / "hf_quant_config.json").unlink()
    if only == "side file":
        with editing_json(folder / "config.json") as stored:
            del stored["quantization_config"]
    tensors = stored_tensors(folder)
    return {name: _read(tensors_of(name, tensors), shape) for name, shape in shapes.items()}


def _read(parts, shape):
    scale = parts["weight_scale"]
    if "weight_scale_2" in parts:
        return NVFP4QTensor(shape, torch.float32, parts["weight"]).dequantize(
            scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
        )
    codes = FP8QTensor(shape, torch.float32, parts["weight"])
    if scale.dim() == 4:
        return codes.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return codes.dequantize(scale=scale.reshape(-1, 1))

"""Intel's AutoRound, rounding to nearest."""

import gc
import json
import shutil
import tempfile
from unittest import mock

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from harness.checkpoints import tiny_tokenizer
from harness.quantizers.layers import linears, stored_tensors, tensors_of


def quantize(model, folder, layout="auto_round", **options):
    shapes = {name: linear.weight.shape for name, linear in linears(model, skip=()).items()}
    # It collects garbage after every layer, which would take most of the time.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(gc, "collect"):
        model.save_pretrained(f"{scratch}/source")
        model = type(model).from_pretrained(f"{scratch}/source")
        # When saving memory, it leaves the head as it is and says that it quantized it.
        options |= {"iters": 0, "disable_opt_rtn": True, "low_cpu_mem_usage": False}
        tool = AutoRound(model, tiny_tokenizer(), **options)
        _, output = tool.quantize_and_save(f"{scratch}/output", format=layout)
        shutil.copytree(output, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = config.get("packing_format", config["quant_method"])
    tensors = stored_tensors(folder)
    return {
        name: _read(tensors_of(name, tensors), shape, tool.layer_config[name], packing)
        for name, shape in shapes.items()
        if f"{name}.qweight" in tensors
    }


def _read(parts, shape, settings, packing):
    bits, size = settings["bits"], settings["group_size"]
    qweight, qzeros, scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
    if packing.endswith("awq"):
        return dequantize_gemm(qweight, qzeros, scales, bits, size).T
    reader = qlinear_torch_zp if packing.endswith("gptq") else qlinear_torch
    # It cannot read the ragged last group that it writes, so each input gets a group of its own.
    layer = reader.QuantLinear(bits, 1, shape[1], shape[0], bias=False)
    group = torch.arange(shape[1]) // size
    layer.qweight, layer.qzeros, layer.scales = qweight, qzeros[group], scales[group]
    return layer(torch.eye(shape[1])).T  # These layers show their weights only by multiplying.

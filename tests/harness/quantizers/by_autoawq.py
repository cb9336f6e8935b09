"""AutoAWQ's rounding, packer, reader and config, without its search for channel scales."""

from types import SimpleNamespace

from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm

from harness.quantizers.layers import linears, save_layers


def quantize(model, folder, group_size, skip=None):
    config = AwqConfig(q_group_size=group_size, modules_to_not_convert=skip)
    layers, weights = {}, {}
    for name, linear in linears(model, ["lm_head", *(skip or [])]).items():
        size = linear.in_features if group_size == -1 else group_size
        settings = SimpleNamespace(w_bit=4, group_size=size, zero_point=True)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, linear.weight)
        linear.weight.data = rounded
        packed = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
        layers[name] = packed.state_dict()
        weights[name] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, size
        ).T
    save_layers(model, folder, layers, config.to_transformers_dict())
    return weights

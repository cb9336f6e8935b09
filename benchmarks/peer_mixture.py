"""Writes a mixture of experts for llama.cpp's kin, as random codes in the formats of Q4_0.

There is no room for such a model in 16 bits, so it cannot go through the peer's quantizer. As that
would, this keeps the head in Q6_K and the routers in float32.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from peer_model import add_metadata

Kind = gguf.GGMLQuantizationType
RANDOM = np.random.default_rng(0)
EMBEDDING_SIZE = 32  # As in isoline's dummy weights: it keeps the tokens' routes apart.


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType = Kind.Q4_0
    size: float | None = None  # The root mean square; by default, that of unit gain.

    def draw(self) -> Any:
        size = self.size or self.shape[-1] ** -0.5
        if self.kind == Kind.F32:
            noise = RANDOM.standard_normal(self.shape, np.float32)
            return noise * np.float32(size) if self.size is None else np.full_like(noise, size)
        length, width = gguf.GGML_QUANT_SIZES[self.kind]
        count = math.prod(self.shape) // length
        blocks = np.frombuffer(bytearray(RANDOM.bytes(count * width)), np.float16)
        blocks = blocks.reshape(count, width // 2)
        # Where a block's scale is, and the spread of what it multiplies.
        place, spread = (0, 4.6) if self.kind == Kind.Q4_0 else (-1, 1370)
        blocks[:, place] = size / spread
        blocks[::2, place] *= -1  # The codes' mean is not zero.
        return blocks.view(np.uint8)


def _constant(size: int, value: float = 1) -> Tensor:
    return Tensor((size,), Kind.F32, value)


def _attention(config: dict[str, Any], gated: bool) -> dict[str, Tensor]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "attn_q.weight": Tensor((queries * (2 if gated else 1), hidden)),
        "attn_k.weight": Tensor((keys, hidden)),
        "attn_v.weight": Tensor((keys, hidden)),
        "attn_q_norm.weight": _constant(head),
        "attn_k_norm.weight": _constant(head),
        "attn_output.weight": Tensor((hidden, queries)),
    }


def _delta_net(config: dict[str, Any]) -> dict[str, Tensor]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "attn_qkv.weight": Tensor((channels, hidden)),
        "attn_gate.weight": Tensor((values, hidden)),
        "ssm_conv1d.weight": Tensor((channels, config["linear_conv_kernel_dim"]), Kind.F32),
        "ssm_dt.bias": _constant(heads),
        "ssm_a": _constant(heads, -1),
        "ssm_beta.weight": Tensor((heads, hidden)),
        "ssm_alpha.weight": Tensor((heads, hidden)),
        "ssm_norm.weight": _constant(config["linear_value_head_dim"]),
        "ssm_out.weight": Tensor((hidden, values)),
    }


def _mixture(config: dict[str, Any]) -> dict[str, Tensor]:
    hidden, experts = config["hidden_size"], config["num_experts"]
    width = config["moe_intermediate_size"]
    tensors = {
        "ffn_gate_inp.weight": Tensor((experts, hidden), Kind.F32),
        "ffn_gate_exps.weight": Tensor((experts, width, hidden)),
        "ffn_up_exps.weight": Tensor((experts, width, hidden)),
        "ffn_down_exps.weight": Tensor((experts, hidden, width)),
    }
    if shared := config.get("shared_expert_intermediate_size"):
        tensors |= {
            "ffn_gate_inp_shexp.weight": Tensor((hidden,), Kind.F32),
            "ffn_gate_shexp.weight": Tensor((shared, hidden)),
            "ffn_up_shexp.weight": Tensor((shared, hidden)),
            "ffn_down_shexp.weight": Tensor((hidden, shared)),
        }
    return tensors


def _tensors(config: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    table, norm = (config["vocab_size"], config["hidden_size"]), _constant(config["hidden_size"])
    interval = config.get("full_attention_interval")
    yield "token_embd.weight", Tensor(table, size=EMBEDDING_SIZE)
    yield "output_norm.weight", norm
    yield "output.weight", Tensor(table, Kind.Q6_K)
    for index in range(config["num_hidden_layers"]):
        recurrent = interval and (index + 1) % interval
        layer = _delta_net(config) if recurrent else _attention(config, gated=bool(interval))
        second_norm = "post_attention_norm" if interval else "ffn_norm"
        layer |= {"attn_norm.weight": norm, f"{second_norm}.weight": norm} | _mixture(config)
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in layer.items())


def _describe_hybrid(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    heads = config["linear_num_value_heads"]
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_rope_dimension_count(int(config["head_dim"] * config["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_full_attention_interval(config["full_attention_interval"])


def write_mixture(config: dict[str, Any], path: Path) -> None:
    hybrid = "full_attention_interval" in config
    writer = gguf.GGUFWriter(path, "qwen35moe" if hybrid else "qwen3moe")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    add_metadata(writer, config | {"intermediate_size": config["moe_intermediate_size"]})
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if hybrid:
        _describe_hybrid(writer, config)
    for name, tensor in _tensors(config):
        length, width = gguf.GGML_QUANT_SIZES[tensor.kind]
        size = math.prod(tensor.shape) // length * width
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, tensor.kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, tensor in _tensors(config):
        writer.write_tensor_data(tensor.draw())
    writer.close()

"""Writes a mixture of experts for llama.cpp's kin, as random codes in the formats of Q4_0.

There is no room for such a model in 16 bits, so it cannot go through the peer's quantizer. As that
would, this keeps the head in Q6_K and the routers in float32.
"""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from peer_model import add_metadata
from peer_tensors import Kind, Tensor, constant

Config = dict[str, Any]
Layer = dict[str, Tensor]
EMBEDDING_SIZE = 32  # As in isoline's dummy weights: it keeps the tokens' routes apart.


def _norms(size: int, *names: str) -> Layer:
    return {f"{name}.weight": constant(size) for name in names}


def _mlp(hidden: int, width: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Layer:
    return {
        f"ffn_gate{suffix}.weight": Tensor((*stack, width, hidden)),
        f"ffn_up{suffix}.weight": Tensor((*stack, width, hidden)),
        f"ffn_down{suffix}.weight": Tensor((*stack, hidden, width)),
    }


def _attention(config: Config, gated: bool = False) -> Layer:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "attn_q.weight": Tensor((queries * (2 if gated else 1), hidden)),
        "attn_k.weight": Tensor((keys, hidden)),
        "attn_v.weight": Tensor((keys, hidden)),
        "attn_output.weight": Tensor((hidden, queries)),
    }


def _delta_net(config: Config) -> Layer:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "attn_qkv.weight": Tensor((channels, hidden)),
        "attn_gate.weight": Tensor((values, hidden)),
        "ssm_conv1d.weight": Tensor((channels, config["linear_conv_kernel_dim"]), Kind.F32),
        "ssm_dt.bias": constant(heads),
        "ssm_a": constant(heads, -1),
        "ssm_beta.weight": Tensor((heads, hidden)),
        "ssm_alpha.weight": Tensor((heads, hidden)),
        "ssm_norm.weight": constant(config["linear_value_head_dim"]),
        "ssm_out.weight": Tensor((hidden, values)),
    }


def _experts(config: Config) -> Layer:
    hidden, experts = config["hidden_size"], config["num_experts"]
    router = {"ffn_gate_inp.weight": Tensor((experts, hidden), Kind.F32)}
    return router | _mlp(hidden, config["moe_intermediate_size"], "_exps", (experts,))


def _qwen_layer(config: Config, index: int) -> Layer:
    hidden, interval = config["hidden_size"], config.get("full_attention_interval")
    layer = _norms(hidden, "attn_norm", "post_attention_norm" if interval else "ffn_norm")
    if interval and (index + 1) % interval:
        layer |= _delta_net(config)
    else:
        layer |= _attention(config, gated=bool(interval))
        layer |= _norms(config["head_dim"], "attn_q_norm", "attn_k_norm")
    if shared := config.get("shared_expert_intermediate_size"):
        layer |= {"ffn_gate_inp_shexp.weight": Tensor((hidden,), Kind.F32)}
        layer |= _mlp(hidden, shared, "_shexp")
    return layer | _experts(config)


def _gpt_oss_layer(config: Config, _: int) -> Layer:
    layer = _attention(config) | _experts(config)
    for name, tensor in list(layer.items()):
        layer[name.replace("weight", "bias")] = Tensor(tensor.shape[:-1], Kind.F32, 0.01)
    layer["attn_sinks.weight"] = constant(config["num_attention_heads"])
    return layer | _norms(config["hidden_size"], "attn_norm", "post_attention_norm")


def _slides(config: Config) -> list[bool]:
    return [(index + 1) % 6 != 0 for index in range(config["num_hidden_layers"] - 1)] + [False]


def _gemma4_layer(config: Config, index: int) -> Layer:
    hidden, experts = config["hidden_size"], config["num_experts"]
    if not (slides := _slides(config)[index]):
        config = config | {"head_dim": config["global_head_dim"]}
        config["num_key_value_heads"] = config["num_global_key_value_heads"]
    layer = _attention(config) | _mlp(hidden, config["intermediate_size"]) | _experts(config)
    for name in ["ffn_gate_exps", "ffn_up_exps", *["attn_v"] * (not slides)]:
        del layer[f"{name}.weight"]
    both = Tensor((experts, 2 * config["moe_intermediate_size"], hidden))
    layer |= {"ffn_gate_up_exps.weight": both, "layer_output_scale.weight": constant(1)}
    layer |= {"ffn_gate_inp.scale": constant(hidden), "ffn_down_exps.scale": constant(experts)}
    layer |= _norms(config["head_dim"], "attn_q_norm", "attn_k_norm")
    layer |= _norms(hidden, "attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2")
    return layer | _norms(hidden, "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2")


def _latent_layer(config: Config, index: int) -> Layer:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    queries, rank, values = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    turned, unturned = config["qk_rope_head_dim"], config["qk_nope_head_dim"]
    layer = {
        "attn_q_a.weight": Tensor((queries, hidden)),
        "attn_q_b.weight": Tensor((heads * (unturned + turned), queries)),
        "attn_kv_a_mqa.weight": Tensor((rank + turned, hidden)),
        "attn_kv_b.weight": Tensor((heads * (unturned + values), rank)),
        "attn_output.weight": Tensor((hidden, heads * values)),
    }
    layer |= _norms(queries, "attn_q_a_norm") | _norms(rank, "attn_kv_a_norm")
    layer |= _norms(hidden, "attn_norm", "ffn_norm")
    if index == 0:
        return layer | _mlp(hidden, config["intermediate_size"])
    layer |= {"exp_probs_b.bias": constant(config["num_experts"], 0.01)}
    return layer | _experts(config) | _mlp(hidden, config["moe_intermediate_size"], "_shexp")


def _qwen_keys(config: Config) -> Config:
    if "full_attention_interval" not in config:
        return {}
    heads = config["linear_num_value_heads"]
    return {
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        "rope.dimension_count": int(config["head_dim"] * config["partial_rotary_factor"]),
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.inner_size": heads * config["linear_value_head_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.time_step_rank": heads,
        "ssm.group_count": config["linear_num_key_heads"],
        "full_attention_interval": config["full_attention_interval"],
    }


def _gpt_oss_keys(config: Config) -> Config:
    return {"attention.sliding_window": config["sliding_window"]}


def _gemma4_keys(config: Config) -> Config:
    local, full, slides = config["head_dim"], config["global_head_dim"], _slides(config)
    heads = [config["num_global_key_value_heads"], config["num_key_value_heads"]]
    sizes = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    return (
        dict.fromkeys(sizes, full)
        | {f"{key}_swa": local for key in sizes}
        | {
            "attention.head_count_kv": [heads[each] for each in slides],
            "attention.sliding_window": config["sliding_window"],
            "attention.sliding_window_pattern": slides,
            "embedding_length_per_layer_input": 0,
        }
    )


def _latent_keys(config: Config) -> Config:
    return {
        "attention.key_length": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length": config["v_head_dim"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": True,
        "expert_gating_func": 2,  # A sigmoid.
    }


# By model_type: the peer's name for it, its further metadata, and a layer's tensors.
ARCHITECTURES: dict[str, tuple[str, Callable[[Config], Config], Callable[[Config, int], Layer]]] = {
    "qwen3_moe": ("qwen3moe", _qwen_keys, _qwen_layer),
    "qwen3_5_moe_text": ("qwen35moe", _qwen_keys, _qwen_layer),
    "gpt_oss": ("gpt-oss", _gpt_oss_keys, _gpt_oss_layer),
    "gemma4_text": ("gemma4", _gemma4_keys, _gemma4_layer),
    "glm4_moe_lite": ("deepseek2", _latent_keys, _latent_layer),
}


def _with_qwens_keys(config: Config) -> Config:
    others = {
        "moe_intermediate_size": "intermediate_size",
        "intermediate_size": "moe_intermediate_size",
        "num_experts": "n_routed_experts",
        "num_experts_per_tok": "top_k_experts",
        "head_dim": "v_head_dim",
    }
    return {key: config.get(other) for key, other in others.items()} | config


def _as_gpt_oss_is_published(name: str, tensor: Tensor) -> Tensor:
    if tensor.kind == Kind.F32:
        return tensor
    return dataclasses.replace(tensor, kind=Kind.MXFP4 if "_exps" in name else Kind.BF16)


def write_mixture(config: Config, path: Path) -> None:
    config = _with_qwens_keys(config)
    architecture, keys_of, layer_of = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    add_metadata(writer, config)
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    for key, value in keys_of(config).items():
        kinds = gguf.GGUFValueType
        kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
        writer.kv_data[0].pop(f"{architecture}.{key}", None)
        writer.add_key_value(f"{architecture}.{key}", value, kind)

    table = (config["vocab_size"], config["hidden_size"])
    tensors = {"token_embd.weight": Tensor(table, size=EMBEDDING_SIZE)}
    tensors |= {"output.weight": Tensor(table, Kind.Q6_K)} | _norms(table[1], "output_norm")
    if "global_head_dim" in config:
        tensors["rope_freqs.weight"] = constant(config["global_head_dim"] // 2)
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"blk.{index}.{name}": one for name, one in layer_of(config, index).items()}
    if "quantization_config" in config:
        tensors = {name: _as_gpt_oss_is_published(name, one) for name, one in tensors.items()}
    for name, tensor in tensors.items():
        length, width = gguf.GGML_QUANT_SIZES[tensor.kind]
        size = math.prod(tensor.shape) // length * width
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, tensor.kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.draw())
    writer.close()

"""Lets the quantizers, and comparisons in few bits, work on mixtures of experts."""

import math
import re

import torch

from harness.editing import editing_json
from harness.families import TOP_K_KEYS

ROUTER = ".mlp.gate"
SHARED_GATE = ".shared_expert_gate"
STEERING = (ROUTER, SHARED_GATE, ".in_proj_a", ".in_proj_b", ".in_proj_ba", ".router.proj")
STEERING += (".block_inject_weight",)
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


def choose_all_experts(*folders):
    """Rounding can turn a near-tie between experts either way, which no tolerance would cover."""
    for folder in folders:
        with editing_json(folder / "config.json") as config:
            text = config.get("text_config", config)
            keys = ["num_experts", "num_local_experts", "n_routed_experts"]
            experts = next(text[key] for key in keys if text.get(key))
            text |= dict.fromkeys(text.keys() & TOP_K_KEYS, experts)
            if "n_group" in text:
                text["topk_group"] = text["n_group"]


def stored_part(tensors, name, family):
    """A view of the tensor that the program has this name for, wherever transformers saved it."""
    if name in tensors:
        return tensors[name].T if family == "gpt2" and ".c_" in name else tensors[name]
    module, expert, projection, kind = EXPERT.fullmatch(name).groups()
    stack = f"{module}.{'down' if projection == 'down' else 'gate_up'}_proj"
    stack += "_bias" * (kind == "bias")
    if stack not in tensors:
        old = {"gate": "w1", "up": "w3", "down": "w2"}[projection]
        return tensors[f"{module}.{expert}.{old}.weight".replace(".mlp.", ".block_sparse_moe.")]
    part = tensors[stack][int(expert)]
    if family == "gpt_oss":
        return part.t() if projection == "down" else part.t()[projection == "up" :: 2]
    return part if projection == "down" else part.chunk(2)[projection == "up"]


def ranks_for(recipe, shape):
    """Likewise the other widths that some families' linear layers take in."""
    if not (hidden := recipe.model.get("hidden_size")):
        return {}
    keys = ["q_lora_rank", "kv_lora_rank", "hidden_size_per_layer_input", "hc_lowrank"]
    ranks = {key: hidden for key in keys if shape.get(key)}
    heads = recipe.model.get("num_attention_heads", 6)
    size = recipe.model.get("head_dim", 22)
    ranks |= {key: size for key in ["v_head_dim", "global_head_dim"] if key in shape}
    if "ple_embed_dim" in shape:  # Four heads share it, and the indexer's holds the rotation.
        ranks |= {"ple_embed_dim": math.lcm(hidden, 4)}
        ranks |= {"indexer_head_dim": max(size, shape["indexer_head_dim"])}
    if "kv_lora_rank" in shape:
        ranks |= {"num_key_value_heads": heads, "head_dim": shape["head_dim"]}
    return ranks


def sizes_for(recipe):
    """Sizes of experts and of DeltaNet that the recipe's packer takes, as it takes the MLP's."""
    if not (hidden := recipe.model.get("hidden_size")):
        return {}
    sizes = {"moe_intermediate_size": hidden, "shared_expert_intermediate_size": hidden}
    if hidden % 32 == 0:
        heads = {"linear_num_value_heads": 32, "linear_value_head_dim": hidden // 32}
        return sizes | heads | {"linear_key_head_dim": 32}
    return sizes


class _Experts(torch.nn.ModuleList):
    def __init__(self, stacked):
        family = "gpt_oss" if hasattr(stacked, "down_proj_bias") else None
        tensors = stacked.state_dict(prefix=".experts.")

        def linear(name):
            bias = stored_part(tensors, f"{name}.bias", family) if family else None
            return _linear(stored_part(tensors, f"{name}.weight", family), bias)

        names = ["gate_proj", "up_proj", "down_proj"]
        super().__init__(
            torch.nn.ModuleDict({name: linear(f".experts.{expert}.{name}") for name in names})
            for expert in range(len(stacked.down_proj))
        )

    def forward(self, x, chosen, shares):
        """Only for calibration, in which every expert sees every token."""
        silu = torch.nn.functional.silu
        each = [one.down_proj(silu(one.gate_proj(x)) * one.up_proj(x)) for one in self]
        picked = torch.stack(each, dim=1).take_along_dim(chosen[..., None], dim=1)
        return (picked * shares[..., None]).sum(dim=1)


class _Spared(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight

    def forward(self, x):
        return x @ self.weight.T


def _linear(weight, bias=None):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach().contiguous().clone())
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias.detach().contiguous().clone())
    return layer


def with_linear_layers(model, spared):
    """Makes a Linear, which is what tools look for, of each matrix whose name does not end so.

    A router that is not spared can then be saved, but not run.
    """
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            model.set_submodule(name, _Experts(module))
        elif name.endswith(ROUTER):
            model.set_submodule(name, module if ROUTER in spared else _linear(module.weight))
        elif name.endswith(spared):
            model.set_submodule(name, _Spared(module))
    return model

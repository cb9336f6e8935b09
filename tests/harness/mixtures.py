"""Lets the quantizers, and comparisons in few bits, work on mixtures of experts."""

import torch

from harness.editing import editing_json

ROUTER = ".mlp.gate"
SHARED_GATE = ".shared_expert_gate"
STEERING = (ROUTER, SHARED_GATE, ".in_proj_a", ".in_proj_b", ".in_proj_ba")


def choose_all_experts(*folders):
    """Rounding can turn a near-tie between experts either way, which no tolerance would cover."""
    for folder in folders:
        with editing_json(folder / "config.json") as config:
            text = config.get("text_config", config)
            text["num_experts_per_tok"] = text.get("num_experts") or text["num_local_experts"]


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
        super().__init__(
            torch.nn.ModuleDict(
                {"gate_proj": _linear(gate), "up_proj": _linear(up), "down_proj": _linear(down)}
            )
            for gate, up, down in zip(
                *stacked.gate_up_proj.chunk(2, dim=1), stacked.down_proj, strict=True
            )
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


def _linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.detach().clone())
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

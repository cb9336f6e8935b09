"""Flags for each way to speculate, and a head for multi-token prediction with its reference."""

import json
import tempfile
from pathlib import Path

import torch

from harness.checkpoints import load_model, tiny_model
from harness.editing import editing_tensors
from harness.families import WRAPPERS
from harness.quantizers.layers import WEIGHTS, stored_tensors
from harness.watching import metric


def speculating(method, **keys):
    """With a fixed number of drafts, so that what runs does not depend on the clock."""
    return "--speculative-config", json.dumps({"method": method, "adaptive": False} | keys)


OFF = speculating("none")


def draft_counts(server):
    """Rounds of drafts, drafts checked, and drafts taken."""
    names = ("drafts", "draft_tokens", "accepted_tokens")
    return tuple(int(metric(server, f"spec_decode_num_{name}_total")) for name in names)


class Predictor:
    """transformers drops these tensors, so the layer is that of a one-layer model of its own."""

    def __init__(self, family, **config):
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        self.whole = tiny_model(WRAPPERS.get(family, family), seed=5, **config | one_layer)
        width = self.whole.config.hidden_size
        generator = torch.Generator().manual_seed(6)
        self.own = {
            "fc": torch.randn(width, 2 * width, generator=generator) / (2 * width) ** 0.5,
            "pre_fc_norm_embedding": torch.randn(width, generator=generator) / 3,
            "pre_fc_norm_hidden": torch.randn(width, generator=generator) / 3,
        }

    def add_to(self, folder, dtype=torch.float32):
        with tempfile.TemporaryDirectory() as scratch:
            self.whole.save_pretrained(scratch)
            stored = stored_tensors(Path(scratch))
        added = {f"mtp.{name}.weight": tensor for name, tensor in self.own.items()}
        for name, tensor in stored.items():
            if "embed_tokens" not in name and "lm_head" not in name:
                added["mtp." + name.removeprefix("model.").removeprefix("language_model.")] = tensor
        with editing_tensors(folder / WEIGHTS) as tensors:
            tensors |= {name: tensor.to(dtype) for name, tensor in added.items()}
        self.folder = folder
        return self

    def _norm(self, x, name):
        squares = x.square().mean(-1, keepdim=True)
        return x * torch.rsqrt(squares + self.whole.config.rms_norm_eps) * (1 + self.own[name])

    @torch.no_grad()
    def guesser(self, tokens, allowed):
        """Gives a function from a length and a count to the greedy drafts after that length."""
        model = load_model(self.folder)
        states = model.model(torch.tensor([tokens])).last_hidden_state[0]
        table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight

        @torch.no_grad()
        def guess(length, count):
            ahead, hidden = tokens[1:length], states[: length - 1]
            for _ in range(count):
                parts = (
                    self._norm(table[ahead], "pre_fc_norm_embedding"),
                    self._norm(hidden, "pre_fc_norm_hidden"),
                )
                inputs = torch.cat(parts, dim=-1) @ self.own["fc"].T
                last = self.whole.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1:]
                ahead = [*ahead, allowed[(last @ head[allowed].T).argmax()]]
                hidden = torch.cat([hidden, last])
            return ahead[length - 1 :]

        return guess

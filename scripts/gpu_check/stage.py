"""What a stage has to work with: a scratch folder, models without files, and its findings."""

import dataclasses
import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

QWEN3_8B: Config = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
}
# No size is a multiple of a tile.
TINY: Config = QWEN3_8B | {
    "num_hidden_layers": 2,
    "hidden_size": 78,
    "intermediate_size": 149,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "vocab_size": 331,
}
TINY_HYBRID: Config = TINY | {
    "model_type": "qwen3_5_moe_text",
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 0.5,
    "head_dim": 28,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 19,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 69,
    "shared_expert_intermediate_size": 35,
}
QWEN3_5_35B: Config = TINY_HYBRID | {
    "num_hidden_layers": 40,
    "layer_types": 10
    * ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
}


class Skipped(Exception):
    """A tool is missing, so nothing was checked."""


@dataclasses.dataclass
class Stage:
    folder: Path
    is_small: bool

    def config(self, **changes: Any) -> Config:
        return TINY if self.is_small else QWEN3_8B | changes

    def model(self, config: Config) -> list[object]:
        """The arguments for a model of this shape, with seeded weights."""
        folder = self.folder / f"model-{len(list(self.folder.iterdir()))}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return [folder, "--load-format", "dummy", "--skip-tokenizer-init"]

    def adapter(self, config: Config, rank: int = 16) -> Path:
        """A LoRA on all seven projections of a dense model. Every weight is 2**-7, in BF16."""
        hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        sizes = {"self_attn.q": (queries, hidden), "self_attn.o": (hidden, queries)}
        sizes |= {f"self_attn.{name}": (keys, hidden) for name in "kv"}
        sizes |= {"mlp.gate": (mlp, hidden), "mlp.up": (mlp, hidden), "mlp.down": (hidden, mlp)}
        index, end = {}, 0
        for layer in range(config["num_hidden_layers"]):
            for module, (outputs, inputs) in sizes.items():
                for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    name = f"base_model.model.model.layers.{layer}.{module}_proj.lora_{part}.weight"
                    offsets = [end, end := end + 2 * shape[0] * shape[1]]
                    index[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        folder = self.folder / "adapter"
        folder.mkdir()
        header = json.dumps(index).encode()
        data = len(header).to_bytes(8, "little") + header + b"\x00\x3c" * (end // 2)
        (folder / "adapter_model.safetensors").write_bytes(data)
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 1, "target_modules": "all-linear"}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        return folder

    def record(self, **facts: Any) -> None:
        """They reach the report even if the stage then fails or runs out of time."""
        with (self.folder / "findings").open("a") as file:
            print(json.dumps(facts), file=file)

    def findings(self) -> dict[str, Any]:
        path = self.folder / "findings"
        lines = path.read_text().splitlines() if path.exists() else []
        return {name: fact for line in lines for name, fact in json.loads(line).items()}

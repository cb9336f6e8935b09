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

    def record(self, **facts: Any) -> None:
        """They reach the report even if the stage then fails or runs out of time."""
        with (self.folder / "findings").open("a") as file:
            print(json.dumps(facts), file=file)

    def findings(self) -> dict[str, Any]:
        path = self.folder / "findings"
        lines = path.read_text().splitlines() if path.exists() else []
        return {name: fact for line in lines for name, fact in json.loads(line).items()}

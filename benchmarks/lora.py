"""Measures what adapters cost, beside their share of the bytes and operations.

The adapters are written here, with random weights on all seven projections.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from serving import BINARY

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
RANK, ADAPTERS, SEQUENCES = 32, 8, 16


def projections(config: dict[str, int]) -> dict[str, tuple[int, int]]:
    """Outputs and inputs, by module."""
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    layers = range(config["num_hidden_layers"])
    return {f"model.layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}


def write_adapter(shapes: dict[str, tuple[int, int]], folder: Path) -> None:
    tensors = {}
    for module, (outputs, inputs) in shapes.items():
        for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            name = f"base_model.model.{module}.lora_{part}.weight"
            tensors[name] = torch.randn(shape, dtype=torch.bfloat16) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def isoline(*arguments: object) -> Any:
    command = [str(BINARY), *map(str, arguments), "--load-format", "dummy", "--json"]
    return json.loads(subprocess.check_output(command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to isoline.")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--decode-tokens", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=15)
    arguments, flags = parser.parse_known_args()

    config = json.loads((arguments.shape / "config.json").read_text())
    shapes = projections(config)
    added = sum(RANK * (outputs + inputs) for outputs, inputs in shapes.values())
    operations = added / sum(outputs * inputs for outputs, inputs in shapes.values())
    # A step reads only a few rows of an embedding that is not also the head.
    unread = (
        0 if config["tie_word_embeddings"] else 2 * config["vocab_size"] * config["hidden_size"]
    )
    read = isoline("inspect", arguments.shape, *flags)["memory"]["weights"] - unread

    with tempfile.TemporaryDirectory() as folder:
        write_adapter(shapes, Path(folder))
        flags += ["--enable-lora", "--max-lora-rank", str(RANK), "--self-check", "off"]
        flags += ["--depths", "0", "--repeats", str(arguments.repeats), "--max-model-len", "1024"]
        flags += ["--decode-tokens", str(arguments.decode_tokens)]
        for count, sequences, prompt in ((1, 1, arguments.prompt_tokens), (ADAPTERS, SEQUENCES, 0)):
            work = ["--batch-sizes", sequences, "--prompt-tokens", prompt]
            modules = [f"copy{i}={folder}" for i in range(count)]  # Each is packed on its own.
            report = isoline("bench", arguments.shape, *flags, *work, "--lora-modules", *modules)
            for result in report["results"]:
                share = operations if result["phase"] == "prefill" else count * 2 * added / read
                title = f"{result['phase']}, {sequences} sequences, {count} adapters"
                print(f"{title}: {result['adapter_cost']:+.1%} for a share of {share:.1%}")


if __name__ == "__main__":
    main()

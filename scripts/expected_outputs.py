#!/usr/bin/env python3
"""Writes the file that `isoline run --expected-outputs-path` reads. Needs torch and transformers.

expected_outputs.py generate MODEL --prompt TEXT --seq-len 1024 -o expected.safetensors
expected_outputs.py convert goldens.pt -o expected.safetensors
"""

import argparse
import pickle
import sys
from collections import OrderedDict
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file


def generate(model_name: str, prompt: str, length: int, dtype: str) -> dict[str, torch.Tensor]:
    """Takes the likeliest token that does not end the sequence, and keeps the raw logits."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=getattr(torch, dtype)
    )
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    steps = length - inputs["input_ids"].shape[1]
    if steps < 1:
        sys.exit(f"the prompt has {length - steps} tokens, and --seq-len is only {length}")

    declared = model.generation_config.eos_token_id
    ends = {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id}
    # A new config, so that the checkpoint's penalties and sampling settings play no part.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=steps,
        suppress_tokens=sorted(ends - {None}) or None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    output = model.generate(**inputs)
    return {"logits": torch.stack(output.logits), "sequences": output.sequences}


class Ignored:
    """Stands in for the cache that generate() returns, whose classes change between releases."""


def load(path: Path) -> object:
    """Reads a torch.save file without letting it run code of its own."""

    def as_dict(*_fields: object) -> OrderedDict[str, object]:
        return OrderedDict()  # The loader fills in the items, which it will do only for a dict.

    stand_ins = [
        (as_dict if name.endswith("Output") else Ignored, name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if name.startswith("transformers.")
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def convert(path: Path) -> dict[str, torch.Tensor]:
    """Reads a saved result of generate(). It prefers the raw logits, if they were kept."""
    try:
        output = load(path)
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if isinstance(output, dict) and "sequences" in output:
        for key in ("logits", "scores"):
            if output.get(key) is not None:
                return {"logits": torch.stack(tuple(output[key])), "sequences": output["sequences"]}
    sys.exit(f"{path} does not hold the `sequences` and `scores` of a call to generate()")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    generating = commands.add_parser("generate", help="run a model in transformers")
    generating.add_argument("model", help="a folder, or a name on the hub")
    generating.add_argument("--prompt", required=True)
    generating.add_argument("--seq-len", type=int, default=128, help="prompt plus output")
    generating.add_argument(
        "--torch-dtype", choices=["float32", "bfloat16", "float16"], default="float32"
    )
    converting = commands.add_parser("convert", help="convert a torch.save file")
    converting.add_argument("file", type=Path)
    for command in (generating, converting):
        command.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    if arguments.command == "generate":
        tensors = generate(
            arguments.model, arguments.prompt, arguments.seq_len, arguments.torch_dtype
        )
    else:
        tensors = convert(arguments.file)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, arguments.output)


if __name__ == "__main__":
    main()

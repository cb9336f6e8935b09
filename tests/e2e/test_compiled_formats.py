"""Every format that was ever released still opens, and means what it did.

Never rewrite a folder under formats/. For a new format, run this file: it adds the missing one.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness.adapters import lora_flags, peft_logits, save_adapter
from harness.checkpoints import save_checkpoint
from harness.compiled import MANIFEST, compile_model
from harness.dialects import DIALECTS
from harness.editing import editing_json
from harness.logits import (
    FLOAT32_TOLERANCE,
    errors,
    prefill,
    random_prompt,
    serve,
    transformers_logits,
)
from harness.twins import make_twins

FORMATS = Path(__file__).parent / "formats"
TOKENS = random_prompt(7)
SMALL = {"num_hidden_layers": 1, "tie_word_embeddings": True}
EXACT = ["--dtype", "float32", "--skip-tokenizer-init"]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    "model", sorted(FORMATS.glob("*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_it_gives_the_logits_stored_beside_it(model, device):
    with serve(model, "--device", device, "--self-check", "full") as server:
        for name, expected in np.load(model.with_suffix(".npz")).items():
            rows = prefill(server, TOKENS, model=None if name == "base" else name)
            assert errors(rows, expected).max() <= FLOAT32_TOLERANCE


def test_the_current_format_is_among_them(tiny_checkpoint, tmp_path):
    manifest = json.loads((compile_model(tiny_checkpoint, tmp_path) / MANIFEST).read_text())
    kept = [json.loads(path.read_text())["format"] for path in FORMATS.glob(f"*/*/{MANIFEST}")]
    assert set(kept) == set(range(1, manifest["format"] + 1))


def add_current_format(scratch):
    """The logits are transformers' and peft's, but for weights that only isoline quantizes so."""

    def keep(name, source, logits, *flags):
        for file in [*source.glob("tokenizer*"), *source.glob("*.jinja")]:
            file.unlink()
        compile_model(source, scratch / "kept" / name, *EXACT, *flags)
        np.savez(scratch / "kept" / name, **{k: v.astype("f4") for k, v in logits.items()})

    for name in ["ct-fp8-small-block", "ct-w4-group-order", "ct-nvfp4"]:
        twins = make_twins(DIALECTS[name], scratch / name, **SMALL)
        keep(name, twins.quantized, {"base": transformers_logits(twins.plain, TOKENS)})
    source = save_checkpoint(scratch / "plain", **SMALL)
    adapter = save_adapter(scratch / "adapter", source, r=2, target_modules=["q_proj"])
    logits = {
        "base": transformers_logits(source, TOKENS),
        "tuned": peft_logits(source, adapter, TOKENS),
    }
    with editing_json(adapter / "adapter_config.json") as config:
        config["base_model_name_or_path"] = None
    keep("bfloat16", source, logits, *lora_flags({"tuned": adapter}))
    with serve(source, *EXACT, "-q", "int4", "--device", "reference") as server:
        keep("int4", source, {"base": prefill(server, TOKENS)}, "-q", "int4")
    version = json.loads((scratch / "kept/int4" / MANIFEST).read_text())["format"]
    shutil.copytree(scratch / "kept", FORMATS / str(version))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        add_current_format(Path(folder))

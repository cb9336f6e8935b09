"""Every format that was ever released still opens, and means what it did.

Never rewrite a folder under formats/. For a new format, make `add_newest_format` compile what needs
it, and run this file.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness.compiled import MANIFEST, compile_model
from harness.ggufs import QUANTIZED, rewrite, save_gguf, with_types
from harness.logits import FLOAT32_TOLERANCE, errors, prefill, random_prompt, serve

FORMATS = Path(__file__).parent / "formats"
TOKENS = random_prompt(7)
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


def format_of(folder):
    return json.loads((folder / MANIFEST).read_text())["format"]


def compile_newest(scratch):
    """A model with every type of GGUF, and its twin as the gguf package reads it."""
    shape = {"hidden_size": 256, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 3}
    source = save_gguf(scratch, "llama", num_attention_heads=2, tie_word_embeddings=True, **shape)
    source = rewrite(source, scratch / "bare.gguf", {"tokenizer.ggml.model": "none"})
    small, large = QUANTIZED[:5], ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL"]
    path, twin = with_types(source, scratch / "mixed.gguf", [*large, *small, "MXFP4"])
    return compile_model(path, scratch / "gguf", *EXACT), twin


def test_a_model_takes_the_oldest_format_that_holds_it_and_each_is_kept(tiny_checkpoint, tmp_path):
    assert format_of(compile_model(tiny_checkpoint, tmp_path / "plain")) == 1
    kept = {format_of(folder) for folder in FORMATS.glob("*/*/")}
    assert kept == set(range(1, format_of(compile_newest(tmp_path)[0]) + 1))


def add_newest_format(scratch):
    compiled, twin = compile_newest(scratch)
    (FORMATS / str(format_of(compiled))).mkdir()
    kept = shutil.copytree(compiled, FORMATS / str(format_of(compiled)) / compiled.name)
    with serve(twin, *EXACT, "--device", "reference") as server:
        np.savez(kept, base=prefill(server, TOKENS).astype("f4"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        add_newest_format(Path(folder))

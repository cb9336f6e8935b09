"""Every format that was ever released still opens, and means what it did.

Never rewrite a folder under formats/. For a new format, make `compile_newest` compile what needs
it, and run this file.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from harness.checkpoints import save_checkpoint
from harness.compiled import MANIFEST, compile_model
from harness.logits import FLOAT32_TOLERANCE, errors, prefill, random_prompt, serve
from harness.twins import twin_at_load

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
    """A model in both rotated formats, and its twin as the docs say to read it."""
    source = save_checkpoint(scratch / "source", intermediate_size=330, num_hidden_layers=1)
    compiled = compile_model(source, scratch / "int4", "-q", "int4", *EXACT)
    return compiled, twin_at_load(source, "int4")


@pytest.mark.parametrize("name", ["1/bfloat16", "1/int4", "2/gguf", "3/int4"])
def test_a_model_takes_the_oldest_format_that_holds_it(name, tmp_path):
    assert format_of(compile_model(FORMATS / name, tmp_path)) == format_of(FORMATS / name)


def test_each_format_is_kept(tmp_path):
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

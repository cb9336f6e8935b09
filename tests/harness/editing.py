"""Changes the files of a checkpoint folder."""

import contextlib
import json

import safetensors.torch

from harness.checkpoints import SHAPE


def write_config(folder, family, **config):
    """Writes these keys as they are spelled here, where transformers would respell them."""
    (folder / "config.json").write_text(json.dumps({"model_type": family, **SHAPE, **config}))


@contextlib.contextmanager
def editing_json(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))


@contextlib.contextmanager
def editing_tensors(path):
    tensors = safetensors.torch.load(path.read_bytes())
    yield tensors
    path.write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

"""Changes the files of a checkpoint folder."""

import contextlib
import json

import safetensors.torch

from harness.checkpoints import SHAPE, with_one_vocabulary
from harness.families import FAMILIES


def write_config(folder, family, **config):
    """Writes these keys as they are spelled here, where transformers would respell them."""
    keys = {"model_type": family} | SHAPE | FAMILIES[family].shape | config
    (folder / "config.json").write_text(json.dumps(with_one_vocabulary(keys)))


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


def repeat_language_model(tensors, times=3):
    """Renames Qwen3.5's tensors as some releases of transformers 5 saved them."""
    for name in list(tensors):
        new = name.replace("language_model.", "language_model." * times)
        tensors[new.replace("model.visual.", "model.language_model.visual.")] = tensors.pop(name)

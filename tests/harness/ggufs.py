"""GGUF files: converted by llama.cpp, and then rewritten with the gguf package."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

from harness.accelerator import CACHE
from harness.checkpoints import save_checkpoint

LLAMA_CPP = CACHE / "llama.cpp-0.3.38"
TYPE = gguf.GGMLQuantizationType
QUANTIZED = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
VOCABULARY = 320  # That of the tokenizer, since some converters cut off the rest.
# llama-quantize leaves these alone.
NEVER_QUANTIZED = ("ffn_gate_inp", "ssm_conv1d", "position_embd", ".bias")


@functools.cache
def _converter():
    assert LLAMA_CPP.exists(), "scripts/test installs the converter"
    command = [sys.executable, "-P", Path(__file__).with_name("gguf_converter.py")]
    env = os.environ | {"PYTHONPATH": f"{LLAMA_CPP}:{LLAMA_CPP}/gguf-py"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)


def convert(folder, path, *flags, outtype="f32", is_tiny=True):
    arguments = [folder, "--outfile", path, "--outtype", outtype, *flags]
    print(json.dumps([list(map(str, arguments)), is_tiny]), file=_converter().stdin, flush=True)
    failure = json.loads(_converter().stdout.readline())
    assert failure is None, failure
    return path


def save_gguf(scratch, family, *flags, **config):
    """Writes the folder `model`, and returns its conversion."""
    save_checkpoint(scratch / "model", family, torch.float32, vocab_size=VOCABULARY, **config)
    return convert(scratch / "model", scratch / "model.gguf", *flags)


def rewrite(source, path, keys=None, change=None, **options):
    """A key of None is left out. change(name, array) gives an array and its type, or None."""
    reader = gguf.GGUFReader(source)
    keys = dict(keys or {})
    own = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", own), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in {"general.architecture", *keys}:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        stored = (tensor.data, tensor.tensor_type)
        if changed := change(tensor.name, *stored) if change else stored:
            writer.add_tensor(tensor.name, changed[0], raw_dtype=changed[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@functools.cache
def _blocks(kind, columns):
    """Random bytes that happen to be blocks of unit gain, so that every bit of them matters."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.random.default_rng(kind.value).integers(256, size=(40_000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind) * columns**0.5
        spread, mean = values.std(axis=1), np.abs(values.mean(axis=1))
    return blocks[(spread > 0.6) & (spread < 1.4) & (mean < 0.5)]


def with_types(source, path, names):
    """Its matrices take these types in turn, with random contents. Also gives a twin in F32."""
    generator, turn = np.random.default_rng(0), iter(range(10**6))

    def quantize(name, array, stored):
        if array.ndim == 1 or any(part in name for part in NEVER_QUANTIZED):
            return array, stored
        kind = TYPE[names[next(turn) % len(names)]]
        length = gguf.GGML_QUANT_SIZES[kind][0]
        if length == 1 or array.shape[-1] % length != 0:
            plain = kind if length == 1 else TYPE.F16
            return gguf.quantize(np.array(array), plain), plain
        blocks = generator.choice(_blocks(kind, array.shape[-1]), array.size // length)
        return blocks.reshape(*array.shape[:-1], -1), kind

    def widen(_, array, stored):
        return gguf.dequantize(array, stored), TYPE.F32

    rewrite(source, path, change=quantize)
    return path, rewrite(path, path.with_suffix(".f32"), change=widen)

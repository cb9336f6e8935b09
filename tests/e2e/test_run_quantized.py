"""`isoline run` with inference_demo's flags for quantization."""

import json

import pytest
import torch

from harness.demo import LOGITS, demo, expecting, greedy_outputs, worst_errors
from harness.logits import FLOAT32_TOLERANCE
from harness.program import run
from harness.quantizers.by_ourselves import FP8, round_weight
from harness.quantizers.layers import linears
from harness.rounding import Rounding
from harness.steering import load_reference

# What a tensor's or a channel's largest weight becomes.
LIMITS = {
    ("int8", "tensor"): 127.5,
    ("int8", "channel"): 127,
    ("f8e4m3", "tensor"): 240,
    ("f8e4m3", "channel"): 240,
}


def assert_quantizes(checkpoint, folder, flags, dtype, block, skip=()):
    model = load_reference(checkpoint)
    codes = {"int8": torch.int8, "f8e4m3": FP8}[dtype]
    for linear in linears(model, ["lm_head", *skip]).values():
        linear.weight.data = round_weight(linear.weight, block, LIMITS[dtype, block], codes)[2]
    expected = expecting(folder, greedy_outputs(model, seq_len=20))
    path = folder / "quantized"
    flags = ["--quantized", "--quantized-checkpoints-path", path, *flags, *LOGITS, *expected]
    output = demo(checkpoint, *flags, seq_len=20).stdout
    assert worst_errors(output)[None]["error"] < FLOAT32_TOLERANCE
    assert not path.exists()


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "block"), LIMITS)
def test_type_and_dtype(tiny_checkpoint, tmp_path, dtype, block):
    flags = ["--quantization-type", f"per_{block}_symmetric", "--quantization-dtype", dtype]
    assert_quantizes(tiny_checkpoint, tmp_path, flags, dtype, block)


def test_default_is_int8_per_tensor(tiny_checkpoint, tmp_path):
    assert_quantizes(tiny_checkpoint, tmp_path, [], "int8", "tensor")


@pytest.mark.parametrize("nested", [False, True])
def test_modules_to_not_convert(tiny_checkpoint, tmp_path, nested):
    skip = ["layers.0.self_attn", "down_proj"]
    listed = {"modules_to_not_convert": skip}
    path = tmp_path / "modules.json"
    path.write_text(json.dumps({"model": listed} if nested else listed))
    flags = ["--quantization-type", "per_channel_symmetric", "--modules-to-not-convert-file", path]
    assert_quantizes(tiny_checkpoint, tmp_path, flags, "int8", "channel", skip)


def test_kv_cache_quant_rounds_the_cache_to_e4m3(tiny_checkpoint, tmp_path):
    plain = greedy_outputs(load_reference(tiny_checkpoint), seq_len=20)
    tokens = plain["sequences"][0].tolist()
    logits = torch.tensor(Rounding(cache="fp8").logits(tiny_checkpoint, tokens)).float()
    rounded = plain | {"logits": logits[-len(plain["logits"]) :, None]}
    # The tokens are those of the unrounded cache, so they may differ. The logits may not.
    flags = [*LOGITS, *expecting(tmp_path, rounded), "--divergence-difference-tol", 100]
    output = demo(tiny_checkpoint, *flags, "--kv-cache-quant", seq_len=20).stdout
    assert "Test passes logit validation." in output
    demo(tiny_checkpoint, *flags, seq_len=20, status=1)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flag", "value", "word"),
    [
        ("--quantization-type", "blockwise_symmetric", "--quantization-type"),
        ("--quantization-dtype", "int3", "--quantization-dtype"),
        ("--modules-to-not-convert-file", "absent.json", "absent.json"),
    ],
)
def test_refusals(tiny_checkpoint, tmp_path, flag, value, word):
    flags = ["--quantized", "--quantized-checkpoints-path", "out", flag, value]
    result = run("run", "--model-path", tiny_checkpoint, "--prompt", "a", *flags, cwd=tmp_path)
    assert result.returncode in (1, 2)
    assert word in result.stderr

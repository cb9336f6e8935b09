"""`--kv-cache-dtype`: the cache holds keys and values as torch's float8 types round them."""

import re

import pytest

from harness.checkpoints import save_checkpoint
from harness.dialects import copy_of, twins_of
from harness.editing import editing_tensors
from harness.inspecting import report_of
from harness.logits import (
    LONG,
    SMALL_VOCABULARY,
    assert_identical,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.quantizers.layers import WEIGHTS, stored_tensors
from harness.rounding import Rounding, assert_explained, assert_rounds_as

TYPES = ["fp8_e4m3", "fp8_e5m2"]
# Where each dialect keeps the scales of keys and of values, under a layer's self_attn.
SPELLINGS = {
    "ct-kv-tensor": ["k_scale", "v_scale"],
    "ct-kv-head": ["k_scale", "v_scale"],
    "modelopt-kv": ["k_proj.k_scale", "v_proj.v_scale"],
    "fp8-kv-output-scale": ["k_proj.output_scale", "v_proj.output_scale"],
    "fp8-kv-one-scale": ["kv_scale", "kv_scale"],
}


def scales_of(folder, spelling):
    tensors = stored_tensors(folder)
    return {
        layer: [tensors[f"model.layers.{layer}.self_attn.{name}"].float() for name in spelling]
        for layer in range(3)
    }


def traced(folder, *flags):
    with serve(folder, *flags) as server:
        return trace(server, random_prompt(20), new_tokens=4)


@pytest.mark.sanitize
@pytest.mark.parametrize("cache", ["fp8", *TYPES])
def test_without_stored_scales(tiny_checkpoint, cache):
    assert_rounds_as(tiny_checkpoint, tiny_checkpoint, Rounding(cache=cache))


@pytest.mark.parametrize("cache", TYPES)
def test_across_blocks_and_splits_with_a_window(tmp_path, cache):
    window = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    small = {"vocab_size": SMALL_VOCABULARY, "num_hidden_layers": 2, "head_dim": 6}
    save_checkpoint(tmp_path, **window, **small)
    assert_rounds_as(tmp_path, tmp_path, Rounding(cache=cache), LONG)


@pytest.mark.parametrize("cache", TYPES)
@pytest.mark.parametrize("name", SPELLINGS)
def test_stored_scales_in_each_spelling(name, cache):
    twins = twins_of(name)
    scales = scales_of(twins.quantized, SPELLINGS[name])
    assert_rounds_as(twins.quantized, twins.plain, Rounding(cache=cache, scales=scales))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("cache", "factor"),
    [("fp8_e4m3", 2**-3), ("fp8_e5m2", 2**-10), ("fp8_e4m3", 2**14), ("fp8_e5m2", 2**22)],
    ids=["e4m3 saturates", "e5m2 saturates", "e4m3 subnormals", "e5m2 subnormals"],
)
def test_ends_of_the_range(tmp_path, cache, factor):
    with editing_tensors(copy_of("ct-kv-head", tmp_path) / WEIGHTS) as tensors:
        tensors |= {key: one * factor for key, one in tensors.items() if re.search("[kv]_sc", key)}
    rounding = Rounding(cache=cache, scales=scales_of(tmp_path, SPELLINGS["ct-kv-head"]))
    assert_rounds_as(tmp_path, twins_of("ct-kv-head").plain, rounding)


@pytest.mark.parametrize("cache", TYPES)
def test_beside_bfloat16(tiny_checkpoint, cache):
    actual = traced(tiny_checkpoint, "--kv-cache-dtype", cache)
    exact = transformers_logits(tiny_checkpoint, actual.tokens)
    assert_explained(actual, exact, tiny_checkpoint, Rounding("bfloat16", cache=cache))


def test_auto_keeps_the_dtypes_cache_though_scales_are_stored():
    folder = twins_of("ct-kv-tensor").quantized
    assert_identical([traced(folder, "--kv-cache-dtype", "auto")], [traced(folder)])
    sizes = [
        report_of(folder, "--kv-cache-dtype", cache)["memory"]["cache"]
        for cache in ["auto", *TYPES]
    ]
    assert sizes == [2 * sizes[1], sizes[1], sizes[1]]


def test_reference_device_ignores_it(tiny_checkpoint):
    flags = ("--device", "reference")
    actual = traced(tiny_checkpoint, *flags, "--kv-cache-dtype", "fp8")
    assert_identical([actual], [traced(tiny_checkpoint, *flags)])

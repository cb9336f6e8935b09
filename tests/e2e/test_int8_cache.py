"""`--kv-cache-dtype int8`: attention in integers, with a scale for each token and head."""

import pytest

from harness.checkpoints import save_checkpoint
from harness.compiled import compile_model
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
from harness.rounding import Rounding, assert_explained, assert_rounds_as

INT8 = ("--kv-cache-dtype", "int8")


def traced(folder, *flags, length=20):
    with serve(folder, *flags) as server:
        return trace(server, random_prompt(length), new_tokens=4)


@pytest.mark.sanitize
@pytest.mark.parametrize("head_dim", [22, 64, 130])
def test_rounds_as_documented(tmp_path, head_dim):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head_dim}
    save_checkpoint(tmp_path, num_hidden_layers=1, **heads)
    assert_rounds_as(tmp_path, tmp_path, Rounding(cache="int8"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_across_blocks_and_segments_with_a_window(tmp_path, dtype):
    window = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    save_checkpoint(tmp_path, vocab_size=SMALL_VOCABULARY, **window)
    actual = traced(tmp_path, *INT8, "--dtype", dtype, "--self-check", "full", length=LONG)
    exact = transformers_logits(tmp_path, actual.tokens)
    assert_explained(actual, exact, tmp_path, Rounding(dtype, cache="int8"))


def test_vllms_name_and_a_compiled_model_give_the_same(tiny_checkpoint, tmp_path):
    expected = [traced(tiny_checkpoint, *INT8)]
    assert_identical([traced(tiny_checkpoint, "--kv-cache-dtype", "int8_per_token_head")], expected)
    assert_identical([traced(compile_model(tiny_checkpoint, tmp_path / "out", *INT8))], expected)


def test_takes_a_byte_for_each_element_and_four_for_each_head(tmp_path):
    save_checkpoint(tmp_path, head_dim=128)
    plain, small = (report_of(tmp_path, *flags)["memory"]["cache"] for flags in [(), INT8])
    assert small * 2 * 128 == plain * (128 + 4)

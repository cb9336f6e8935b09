"""`--quantization` on a checkpoint of 16 or 32 bits."""

import gguf
import pytest
import torch

from harness.checkpoints import tiny_tokenizer
from harness.dialects import WORDS
from harness.editing import editing_tensors, write_config
from harness.inspecting import report_of
from harness.logits import (
    assert_accurate,
    assert_identical,
    errors,
    prefill,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.program import refusal, run
from harness.quantizers.by_ourselves import round_weight
from harness.quantizers.layers import WEIGHTS, linears
from harness.twins import save_twin, uneven_model

METHODS = ["fp8", "int8", "int4"]
GGML = gguf.GGMLQuantizationType
PEERS = {"int8": GGML.Q8_0, "int4": GGML.Q4_0}
HEADS = {"int8": GGML.Q8_0, "int4": GGML.Q6_K}  # llama-quantize gives the head more bits.
QWEN3_SMALLEST = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
REFERENCE = ("--device", "reference")
PROMPT = random_prompt(40)
UP = "model.layers.1.mlp.up_proj.weight"


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def room(weights, kind):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return weights / block * size


def traced(folder, *flags):
    with serve(folder, *flags) as server:
        return trace(server, PROMPT, new_tokens=4)


def assert_cpu_matches_reference(folder, *flags):
    actual = traced(folder, *flags, "--dtype", "float32")
    with serve(folder, *flags, *REFERENCE) as server:
        assert_accurate(actual, prefill(server, actual.tokens), folder, "float32")
    return actual


@pytest.mark.parametrize("stored", ["bfloat16", "float16", "float32"])
def test_fp8_is_torchs_rounding_of_each_channel_and_spares_the_head(tmp_path, stored):
    model = uneven_model("qwen2", getattr(torch, stored))
    weights = {name: round_weight(one.weight, "channel")[2] for name, one in linears(model).items()}
    twin = save_twin(model, tmp_path / "twin", weights, {})
    actual = traced(save(model, tmp_path / "model"), "--quantization", "fp8", *REFERENCE)
    assert_identical([actual], [traced(twin, *REFERENCE)])


@pytest.mark.parametrize("method", PEERS)
def test_integers_err_within_a_bit_of_llama_cpps(tmp_path, method):
    """Random weights are too few to say which is better."""
    model = uneven_model(**WORDS)
    folder = save(model, tmp_path / "model")
    weights = {
        name: torch.tensor(
            gguf.dequantize(gguf.quantize(one.weight.float().numpy(), PEERS[method]), PEERS[method])
        )
        for name, one in linears(model, skip=()).items()
    }
    peer = save_twin(model, tmp_path / "peer", weights, {})
    actual = traced(folder, "-q", method, *REFERENCE)
    exact = transformers_logits(folder, actual.tokens)
    theirs = errors(transformers_logits(peer, actual.tokens), exact).mean()
    assert theirs / 2 < errors(actual.rows, exact).mean() < theirs * 2


@pytest.mark.parametrize("method", PEERS)
def test_integers_take_at_most_a_twentieth_more_room_than_llama_cpps(tmp_path, method):
    write_config(tmp_path, "qwen3", **QWEN3_SMALLEST)
    report = report_of(tmp_path, "--load-format", "dummy", "-q", method)
    head = QWEN3_SMALLEST["vocab_size"] * QWEN3_SMALLEST["hidden_size"]
    theirs = room(report["sizes"]["parameters"] - head, PEERS[method]) + room(head, HEADS[method])
    assert report["memory"]["weights"] <= 1.05 * theirs


@pytest.mark.sanitize
@pytest.mark.parametrize("tied", [False, True], ids=["own head", "tied head"])
@pytest.mark.parametrize("method", METHODS)
def test_odd_sizes_and_a_row_of_zeros(tmp_path, method, tied):
    model = uneven_model(tie_word_embeddings=tied)
    model.get_parameter(UP)[7] = 0  # Its scale would be 0, and its codes 0 / 0.
    actual = assert_cpu_matches_reference(save(model, tmp_path), "-q", method)
    assert 1e-3 < errors(actual.rows, transformers_logits(tmp_path, actual.tokens)).mean() < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_dummy_weights_are_quantized_too(tmp_path, method):
    write_config(tmp_path, "llama")
    actual = assert_cpu_matches_reference(tmp_path, "--load-format", "dummy", "-q", method)
    with serve(tmp_path, "--load-format", "dummy", *REFERENCE) as server:
        assert errors(actual.rows, prefill(server, actual.tokens)).mean() > 1e-3


@pytest.mark.sanitize
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("method", METHODS)
def test_non_finite_weight_is_not_rounded_into_a_number(tmp_path, method, value):
    with editing_tensors(save(uneven_model(), tmp_path) / WEIGHTS) as tensors:
        tensors[UP][3, 5] = value
    assert UP in refusal(tmp_path, "-q", method)


def test_method_that_needs_a_quantized_checkpoint(tiny_checkpoint):
    assert "awq" in refusal(tiny_checkpoint, "-q", "awq")


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--quantization", "int3"), ("--activation-bits", 4), ("--kv-cache-dtype", "int4")],
)
def test_unknown_value(tiny_checkpoint, flag, value):
    result = run("inspect", tiny_checkpoint, flag, value)
    assert result.returncode != 0
    assert flag in result.stderr

"""A quantized checkpoint means what the tool that wrote it meant, and needs no flag."""

import json
import shutil

import pytest
from safetensors.torch import save_file

from harness.dialects import DIALECTS, DOWN, copy_of, twins_of
from harness.editing import editing_json, editing_tensors
from harness.gpu import PORTABLE, UNCHECKED, emulated
from harness.inspecting import formats_of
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
from harness.program import refusal
from harness.quantizers.layers import WEIGHTS, stored_tensors
from harness.rounding import Rounding, assert_explained, integer_layers

PROMPT = random_prompt(21)
# These need no tool that is slow to import.
QUICK = [
    "ct-mixed",
    "ct-nvfp4",
    "ct-mxfp4",
    "ct-w4-channel",
    "ct-w4-group-order",
    "ct-w8a8-asymmetric",
    "fp8-block-ragged",
]
EVERY = [pytest.param(name, marks=[pytest.mark.sanitize] * (name in QUICK)) for name in DIALECTS]


def traced(folder, *flags, env=None):
    with serve(folder, *flags, env=env) as server:
        return trace(server, PROMPT, new_tokens=4)


def assert_default_path_is_close(folder, twins):
    actual = traced(folder)
    dtype = json.loads((folder / "config.json").read_text())["dtype"]
    exact = transformers_logits(twins.plain, actual.tokens)
    assert_explained(actual, exact, twins.plain, Rounding(dtype, integer_layers(twins)))


@pytest.mark.parametrize("name", EVERY)
def test_weights_are_exactly_the_tools(name):
    twins = twins_of(name)
    actual, expected = (traced(f, "--device", "reference") for f in (twins.quantized, twins.plain))
    assert_identical([actual], [expected])


@pytest.mark.parametrize("name", DIALECTS)
def test_a_gpu_gives_the_cpus_bits(name):
    folder = twins_of(name).quantized
    actual = traced(folder, *PORTABLE, *UNCHECKED, env=emulated())
    assert_identical([actual], [traced(folder)])


@pytest.mark.parametrize("name", EVERY)
def test_float32_matches_transformers(name):
    twins = twins_of(name)
    actual = traced(twins.quantized, "--dtype", "float32")
    assert_accurate(actual, transformers_logits(twins.plain, actual.tokens), twins.plain, "float32")


@pytest.mark.parametrize("name", EVERY)
def test_default_path_errs_no_more_than_its_rounding_explains(name):
    assert_default_path_is_close(twins_of(name).quantized, twins_of(name))


@pytest.mark.parametrize("name", ["ct-fp8-channel", "ct-w4-24-asymmetric", "ct-mxfp4"])
def test_that_bound_catches_one_layer_with_its_neighbours_scales(name, tmp_path):
    with editing_tensors(copy_of(name, tmp_path) / WEIGHTS) as tensors:
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"].roll(1, 0)
    with pytest.raises(AssertionError):
        assert_default_path_is_close(tmp_path, twins_of(name))
    traced(tmp_path)  # So it was the bound that failed, and not the server.


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", ["ct-w8a8-dynamic", "ct-w4-128", "ct-mxfp4", "gptq-act-order"])
def test_activations_keep_as_many_bits_as_asked(name, bits):
    twins = twins_of(name)
    actual = traced(twins.quantized, "--dtype", "float32", "--activation-bits", bits)
    exact = transformers_logits(twins.plain, actual.tokens)
    rounding = Rounding("float32", integer_layers(twins), bits)
    assert_explained(actual, exact, twins.plain, rounding)
    if (name, bits) == ("ct-w8a8-dynamic", 16):  # For 8-bit weights, 16 bits take all three digits.
        assert_identical([actual], [traced(twins.quantized, "--dtype", "float32")])
        return
    one_bit_more = rounding.errors(twins.plain, actual.tokens, gain=0.5)
    assert errors(actual.rows, exact).mean() > one_bit_more.mean()


def test_activations_have_eight_bits_by_default():
    folder = twins_of("ct-w4-128").quantized
    default, eight, sixteen = (
        traced(folder, *flags)
        for flags in [(), ("--activation-bits", 8), ("--activation-bits", 16)]
    )
    assert_identical([default], [eight])
    assert (default.rows != sixteen.rows).any()


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "ct-w8a8-asymmetric", "ct-nvfp4"])
def test_stored_activation_scales_change_nothing(name, tmp_path):
    with editing_tensors(copy_of(name, tmp_path) / WEIGHTS) as tensors:
        scales = [key for key in tensors if ".input_" in key and key.endswith("_scale")]
        tensors |= {key: tensors[key] / 64 for key in scales}
    assert scales
    assert_identical([traced(tmp_path)], [traced(twins_of(name).quantized)])


@pytest.mark.parametrize(("name", "bits"), [("gptq-v1-zero-0", 4), ("gptq-v1-8-bit", 8)])
def test_v1_samples_hold_the_zero_point_that_wraps_around(name, bits):
    """Otherwise a reader that added one to each slot, and not to the word, would have passed."""
    first_slots = stored_tensors(twins_of(name).quantized)[f"{DOWN}.qzeros"][:, 0] % 2**bits
    assert (first_slots == 2**bits - 1).all()


def move_to_compression_config(config):
    config["compression_config"] = config.pop("quantization_config")


def setting(**keys):
    return lambda config: config["quantization_config"].update(keys)


def dropping(*keys):
    return lambda config: [config["quantization_config"].pop(key) for key in keys]


def overlap_targets(config):
    """As the recipe had them. The tool now saves targets that do not overlap."""
    groups = config["quantization_config"]["config_groups"]
    groups["group_1"]["targets"] = ["re:.*(gate|down)_proj", "re:self_attn"]  # Not at the start.


RESPELLINGS = {
    "name before pattern before class": ("ct-mixed", overlap_targets),
    "compression_config": ("ct-w4-128", move_to_compression_config),
    "no sparsity or transform": ("ct-w4-128", dropping("sparsity_config", "transform_config")),
    "dense sparsity": ("ct-fp8-channel", setting(sparsity_config={"format": "dense"})),
    "v1 by default": ("gptq-v1-zero-0", dropping("format", "checkpoint_format")),
    "v2 as format": ("gptq-v2", dropping("checkpoint_format")),
    "v2 as checkpoint_format": ("gptq-v2", dropping("format")),
    "GEMM": ("awq-24", setting(version="GEMM")),
    "no packing_format": ("auto-round-gptq", dropping("packing_format")),
    "auto_round:gptq": ("auto-round-gptq", setting(packing_format="auto_round:gptq")),
    "auto_round": ("auto-round-v2", setting(packing_format="auto_round")),
    "auto_round:awq": ("auto-round-awq", setting(packing_format="auto_round:awq")),
    "blocks as a list": ("auto-round-mixed", setting(block_name_to_quantize=["model.layers"])),
}


@pytest.mark.parametrize(("name", "respell"), RESPELLINGS.values(), ids=RESPELLINGS)
def test_older_spelling_changes_nothing(name, respell, tmp_path):
    with editing_json(copy_of(name, tmp_path) / "config.json") as config:
        respell(config)
    assert_identical([traced(tmp_path)], [traced(twins_of(name).quantized)])


@pytest.mark.parametrize("name", ["ct-mixed", "gptq-act-order", "modelopt-nvfp4"])
def test_a_layers_tensors_may_lie_in_different_shards(name, tmp_path):
    tensors = stored_tensors(copy_of(name, tmp_path))
    (tmp_path / WEIGHTS).unlink()
    shard_of = {key: f"{place % 3}.safetensors" for place, key in enumerate(sorted(tensors))}
    for shard in set(shard_of.values()):
        save_file(
            {key: tensors[key] for key in tensors if shard_of[key] == shard}, tmp_path / shard
        )
    (tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_identical([traced(tmp_path)], [traced(twins_of(name).quantized)])


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("fp8-block", "fp8"),
        ("fbgemm", "fbgemm_fp8"),
        ("ct-fp8-channel", "compressed-tensors"),
        ("modelopt-side-file", "modelopt"),
        ("gptq-v1", "gptq"),
        ("gptq-side-file", "gptq_marlin"),
        *(("gptq-v1", method) for method in ["auto_gptq", "marlin", "moe_wna16"]),
        ("awq-24", "awq"),
        *(("awq-24", method) for method in ["awq_marlin", "auto_awq", "marlin", "moe_wna16"]),
        ("auto-round-awq", "auto-round"),
        ("auto-round-awq", "inc"),
        ("modelopt-nvfp4", "modelopt_fp4"),
    ],
)
def test_flag_may_name_the_checkpoints_method_and_no_other(name, method):
    folder = twins_of(name).quantized
    assert_identical([traced(folder, "--quantization", method)], [traced(folder)])
    for other in ["int4", *(["awq", "auto_awq"] if "gptq" in name else ["gptq", "auto_gptq"])]:
        assert other in refusal(folder, "-q", other)


@pytest.mark.parametrize("method", ["marlin", "moe_wna16"])
def test_a_name_for_packed_integers_fits_no_other_checkpoint(tiny_checkpoint, method):
    assert "disagrees with the checkpoint" in refusal(twins_of("fp8-block").quantized, "-q", method)
    assert "this one is not quantized" in refusal(tiny_checkpoint, "-q", method)


@pytest.mark.parametrize(
    "name",
    ["ct-mixed", "ct-nvfp4", "fp8-block", "gptq-dynamic-head", "awq-24", "auto-round-mixed"],
)
def test_dummy_weights_take_the_configs_format(name, tmp_path):
    folder = twins_of(name).quantized
    shutil.copy(folder / "config.json", tmp_path)
    dummy = ("--load-format", "dummy")
    assert formats_of(tmp_path, *dummy) == formats_of(folder)

    actual = traced(tmp_path, *dummy, "--dtype", "float32")
    with serve(tmp_path, *dummy, "--device", "reference") as server:
        assert_accurate(actual, prefill(server, actual.tokens), tmp_path, "float32")
    assert actual.rows.std() > 0.1

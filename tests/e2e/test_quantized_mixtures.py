"""Every quantized format works on experts, on DeltaNet and on the narrow projections."""

import re

import pytest

from harness.checkpoints import save_checkpoint
from harness.dialects import (
    DIALECTS,
    MODELOPT,
    UNEVEN_EXPERTS,
    WORDS,
    compressed,
    integers,
    scheme,
)
from harness.editing import editing_json, editing_tensors, repeat_language_model
from harness.logits import (
    SMALL_VOCABULARY,
    assert_accurate,
    assert_identical,
    errors,
    prefill,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.mixtures import ROUTER, SHARED_GATE, STEERING, choose_all_experts, sizes_for
from harness.program import refusal
from harness.quantizers.by_ourselves import round_weight
from harness.quantizers.layers import WEIGHTS, linears, stored_tensors
from harness.rounding import Rounding, assert_explained, integer_layers
from harness.steering import variant
from harness.twins import Recipe, Twins, make_twins, save_twin, uneven_model

REFERENCE = ("--device", "reference")
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 3,
    "num_experts_per_tok": 2,
}
# What each tool's packer cannot take, for want of rows.
TOO_NARROW = {"compressed_tensors": (), "ourselves": (), "transformers": STEERING}


def traced(folder, *flags):
    with serve(folder, *flags) as server:
        return trace(server, random_prompt(21), new_tokens=3)


def twins_for(recipe, folder, family="qwen3_5_moe_text", **changes):
    spared = TOO_NARROW.get(recipe.module.rpartition(".by_")[2], (ROUTER, SHARED_GATE))
    changes = SMALL | sizes_for(recipe) | {"family": family, "spared": spared} | changes
    return make_twins(recipe, folder / "model", **changes)


def quantized_layers(twins):
    return {name.rpartition(".")[0] for name in stored_tensors(twins.quantized) if "scale" in name}


def assert_means_its_twin(twins):
    assert any(".experts.2." in name for name in quantized_layers(twins))
    actual = traced(twins.quantized, "--dtype", "float32")
    assert_accurate(actual, transformers_logits(twins.plain, actual.tokens), twins.plain, "float32")


def assert_default_path_is_close(twins):
    choose_all_experts(twins.quantized, twins.plain)
    actual = traced(twins.quantized)
    exact = transformers_logits(twins.plain, actual.tokens)
    assert_explained(actual, exact, twins.plain, Rounding("bfloat16", integer_layers(twins)))


@pytest.mark.parametrize("name", DIALECTS)
def test_dialect(tmp_path, name):
    family = "qwen3_moe" if name in MODELOPT else "qwen3_5_moe_text"  # It must know the family.
    changes = {"layer_types": None} if name in MODELOPT else {}
    assert_means_its_twin(twins_for(DIALECTS[name], tmp_path, family, **changes))


@pytest.mark.parametrize("spared", [(), STEERING], ids=["narrow quantized", "narrow plain"])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
def test_each_expert_and_narrow_projection_may_have_its_own_format(tmp_path, family, spared):
    twins = twins_for(UNEVEN_EXPERTS, tmp_path, family, spared=spared)
    assert any(name.endswith(STEERING) for name in quantized_layers(twins)) == (not spared)
    assert_identical([traced(twins.quantized, *REFERENCE)], [traced(twins.plain, *REFERENCE)])
    assert_means_its_twin(twins)
    assert_default_path_is_close(twins)


def test_auto_round_on_a_wrapper(tmp_path):
    twins = twins_for(Recipe("auto_round", WORDS, group_size=32), tmp_path, "qwen3_5_moe")
    assert "model.language_model.layers.0.linear_attn.in_proj_a" in quantized_layers(twins)
    assert_means_its_twin(twins)
    assert_default_path_is_close(twins)


@pytest.fixture(scope="module")
def mixed_precision(tmp_path_factory):
    """As NVIDIA publishes mixtures: NVFP4 in the experts, and FP8 in the attention."""
    recipe = Recipe("modelopt", WORDS, preset="FP8_DEFAULT_CFG", only="config", nvfp4=["experts"])
    return twins_for(recipe, tmp_path_factory.mktemp("mixed"), "qwen3_moe", layer_types=None)


def relisted(twins, folder, change):
    """A copy whose `quantized_layers` are what `change` makes of those that name each matrix."""
    with editing_json(variant(twins.quantized, folder, {}) / "config.json") as config:
        settings = config["quantization_config"]
        settings["quantized_layers"] = change(settings["quantized_layers"])
    return folder


def by_parent(layers, ending=r"\.\d+\.\w+_proj$"):
    return {re.sub(ending, "", name): entry for name, entry in layers.items()}


LISTINGS = {
    "each matrix": lambda layers: layers,
    "all experts at once": by_parent,
    "each expert and the attention": lambda layers: by_parent(layers, r"\.\w+_proj$"),
    "the nearest wins": lambda layers: (
        {"model.layers.0.mlp.experts": {"quant_algo": "FP8"}} | layers
    ),
    "lower case": lambda layers: {
        name: entry | {"quant_algo": entry["quant_algo"].lower()} for name, entry in layers.items()
    },
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_modelopt_may_list_a_module_for_the_matrices_in_it(mixed_precision, tmp_path, listing):
    folder = relisted(mixed_precision, tmp_path, LISTINGS[listing])
    assert_means_its_twin(Twins(folder, mixed_precision.plain))
    assert_identical([traced(folder, *REFERENCE)], [traced(mixed_precision.plain, *REFERENCE)])


def test_modelopts_entry_for_one_layers_experts_covers_no_others(mixed_precision, tmp_path):
    def change(layers):
        layers = by_parent(layers)
        layers["model.layers.1.mlp.expert"] = layers.pop("model.layers.1.mlp.experts")
        return layers

    message = refusal(relisted(mixed_precision, tmp_path, change))
    assert "the config does not quantize model.layers.1.mlp.experts." in message


def test_quantized_tensors_may_repeat_language_model_in_their_names(tmp_path):
    groups, ignore = {"group_0": scheme(integers(4, 32))}, ["lm_head", "re:model.visual.*"]
    twins = twins_for(compressed(WORDS, groups=groups, ignore=ignore), tmp_path, "qwen3_5_moe")
    with editing_tensors(twins.quantized / WEIGHTS) as tensors:
        repeat_language_model(tensors)
    assert_means_its_twin(twins)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_5_moe_text"])
def test_config_may_name_modules_as_the_other_class_does(tmp_path, family):
    prefixes = ["model.language_model.layers", "model.layers"]
    ours, other = prefixes if family == "qwen3_5_moe" else reversed(prefixes)
    groups = {"group_0": scheme(integers(4, 32), targets=[f"re:{ours}.*_proj$"])}
    ignore = ["lm_head", f"{ours}.0.linear_attn.out_proj", f"{ours}.1.mlp.experts.0.up_proj"]
    recipe = compressed(WORDS, groups=groups, ignore=ignore)
    twins = twins_for(recipe, tmp_path, family)
    assert_means_its_twin(twins)
    text = (twins.quantized / "config.json").read_text()
    assert ours in text
    renamed = variant(
        twins.quantized, tmp_path / "renamed", {"config.json": text.replace(ours, other)}
    )
    assert_identical([traced(renamed)], [traced(twins.quantized)])


def test_ignore_list_may_name_fused_modules_and_lie_in_the_text_config(tmp_path):
    recipe = Recipe(
        "ourselves",
        config={"quant_method": "fp8", "ignored_layers": ["lm_head", "linear_attn.in_proj_ba"]},
        name="weight_scale",
        block="tensor",
        skip=["lm_head", "visual", "in_proj_a", "in_proj_b"],
    )
    twins = twins_for(recipe, tmp_path, "qwen3_5_moe")
    with editing_json(twins.quantized / "config.json") as config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    assert_means_its_twin(twins)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
def test_fp8_at_load_is_torchs_rounding_and_spares_what_steers(tmp_path, family):
    model = uneven_model(family, spared=STEERING, **SMALL)
    weights = {name: round_weight(one.weight, "channel")[2] for name, one in linears(model).items()}
    twin = save_twin(model, tmp_path / "twin", weights, {})
    model.save_pretrained(variant(twin, tmp_path / "model", {}))
    assert_identical(
        [traced(tmp_path / "model", "-q", "fp8", *REFERENCE)], [traced(twin, *REFERENCE)]
    )


def test_integers_at_load_err_as_their_width_suggests(tmp_path):
    choose_all_experts(save_checkpoint(tmp_path, "qwen3_5_moe", vocab_size=SMALL_VOCABULARY))
    means = {}
    for method in ["int8", "int4"]:
        actual = traced(tmp_path, "-q", method, "--dtype", "float32")
        with serve(tmp_path, "-q", method, *REFERENCE) as server:
            assert_accurate(actual, prefill(server, actual.tokens), tmp_path, "float32")
        means[method] = errors(actual.rows, transformers_logits(tmp_path, actual.tokens)).mean()
    assert 8 < means["int4"] / means["int8"] < 32
    assert means["int4"] < 0.5

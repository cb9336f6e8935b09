"""Pictures mean what transformers means by them: in each family, quantized, and with adapters."""

import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from harness.adapters import PROJECTIONS, UPDATING, adapted, base_model, load_adapter, save_adapter
from harness.dialects import integers, one_scheme
from harness.editing import editing_json, editing_tensors, repeat_language_model
from harness.families import VISION_FAMILIES
from harness.inspecting import formats_of, report_of
from harness.logits import FLOAT32_TOLERANCE, errors, serve
from harness.quantizers.by_ourselves import round_weight
from harness.quantizers.layers import WEIGHTS, linears, stored_tensors
from harness.steering import variant
from harness.twins import Recipe, save_twin
from harness.vision import (
    chat_trace,
    noise,
    processed,
    save_vision_checkpoint,
    tiny_processor,
    user,
    video,
    vision_logits,
    vision_model,
)

PLAINLY_DIFFERENT = 100 * FLOAT32_TOLERANCE
WRAPPED = transformers.AutoModelForImageTextToText
EXACT, ODD, TALL, SPECK = noise(32, 24), noise(45, 27, 1), noise(9, 61, 2), noise(5, 3, 3)
LARGE = noise(100, 75, 4)  # Attention splits its 432 patches at the 256th.
FRAMES = [noise(32, 16, seed) for seed in range(16)]  # Five are sampled.

# Messages, and the processor's arguments for them.
SCENES = {
    "one image": ([user(EXACT, "what?")], {"images": [EXACT]}),
    "odd sizes": ([user("a", ODD, TALL, "b", SPECK)], {"images": [ODD, TALL, SPECK]}),
    "many patches": ([user(LARGE, "what?")], {"images": [LARGE]}),
    "turns with a video": (
        [user(ODD, "a"), {"role": "assistant", "content": "b"}, user(video(FRAMES, 6), "c", TALL)],
        {
            "images": [ODD, TALL],
            "videos": [np.stack(FRAMES)],
            "video_metadata": [VideoMetadata(total_num_frames=len(FRAMES), fps=6)],
        },
    ),
}


def traced(server, scene="one image", **fields):
    return chat_trace(server, SCENES[scene][0], new_tokens=4, **fields)


def expected(model, actual, scene="one image"):
    messages, media = SCENES[scene]
    return vision_logits(model, processed(messages, **media), actual.tokens)


def assert_matches(server, reference, scene="one image", **fields):
    actual = traced(server, scene, **fields)
    exact = expected(reference, actual, scene)
    assert errors(actual.rows, exact).max() <= FLOAT32_TOLERANCE
    return exact


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: save_vision_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def servers(saved):
    flags = ("--enable-lora", "--self-check", "full", "--threads", 1)
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda family: stack.enter_context(serve(saved(family), *flags, env=UPDATING))
        )


@pytest.mark.parametrize("scene", list(SCENES)[:-1])
def test_images(saved, servers, scene):
    assert_matches(servers("qwen3_vl"), vision_model(saved("qwen3_vl")), scene)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_family(saved, servers, family):
    assert_matches(servers(family), vision_model(saved(family)), "turns with a video")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_reference_device(saved, family):
    with serve(saved(family), "--device", "reference") as server:
        assert_matches(server, vision_model(saved(family)), "odd sizes")


@pytest.mark.sanitize
def test_head_that_only_the_outer_config_ties(tmp_path):
    save_vision_checkpoint(tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight" not in stored_tensors(tmp_path)
    with serve(tmp_path, "--threads", 2, "--max-num-batched-tokens", 7) as server:
        assert_matches(server, vision_model(tmp_path))


def test_names_that_repeat_language_model_and_put_the_tower_under_it(saved, tmp_path):
    with editing_tensors(variant(saved("qwen3_5"), tmp_path, {}) / WEIGHTS) as tensors:
        repeat_language_model(tensors)
    with serve(tmp_path) as server:
        assert_matches(server, vision_model(saved("qwen3_5")))


def test_bfloat16_as_stored_errs_no_more_than_transformers(tmp_path):
    with serve(save_vision_checkpoint(tmp_path, dtype=torch.bfloat16)) as server:
        assert "qwen3_vl, bfloat16" in server.log
        actual = traced(server, "odd sizes")
    exact = expected(vision_model(tmp_path), actual, "odd sizes")
    ours = errors(actual.rows, exact)
    theirs = errors(expected(vision_model(tmp_path, "bfloat16"), actual, "odd sizes"), exact)
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_inspect_counts_the_tower_or_sets_it_aside(saved, family):
    tensors = stored_tensors(saved(family))
    tower = {name for name in tensors if ".visual." in name}
    whole, text = report_of(saved(family)), report_of(saved(family), "--language-model-only")
    assert (whole["set_aside"], set(text["set_aside"])) == ({}, tower)
    assert whole["sizes"].pop("vision_parameters") == sum(tensors[name].numel() for name in tower)
    assert whole["sizes"] == text["sizes"]
    assert whole["formats"][:-1] == text["formats"]
    assert whole["formats"][-1]["group"] == "vision tower"
    assert whole["memory"]["weights"] > text["memory"]["weights"]


def fp8(*skip):
    config = {"quant_method": "fp8", "ignored_layers": list(skip)}
    return Recipe("ourselves", config=config, name="weight_scale", block="tensor", skip=skip)


RECIPES = {
    "fp8 language model": fp8("lm_head", "visual"),
    "fp8 tower too": fp8("lm_head"),
    "int4 language model": one_scheme({}, integers(4), ignore=["lm_head", "re:.*visual.*"]),
    "int4 tower too": one_scheme({}, integers(4, symmetric=False)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_quantized_checkpoint_means_its_twin(saved, tmp_path, name):
    model, folder = vision_model(saved("qwen3_vl"), "bfloat16"), tmp_path / "quantized"
    weights = RECIPES[name].apply(copy.deepcopy(model), folder)
    assert any(".visual." in layer for layer in weights) == ("tower" in name)
    tiny_processor().save_pretrained(folder)
    twin = save_twin(model, tmp_path / "twin", weights, stored_tensors(folder))
    with serve(folder, "--dtype", "float32") as server:
        assert_matches(server, vision_model(twin))


def test_fp8_experts_that_are_stacked_and_transposed_with_their_scales(saved, tmp_path):
    """As Qwen publishes them. A block's rows must divide the 69 of an expert."""
    model, block = vision_model(saved("qwen3_vl_moe")), (23, 16)
    plain = ["lm_head", "visual", "self_attn", "mlp.gate"]
    settings = {"quant_method": "fp8", "weight_block_size": block, "ignored_layers": plain}
    with editing_json(variant(saved("qwen3_vl_moe"), tmp_path, {}) / "config.json") as config:
        config["quantization_config"] = settings
    with editing_tensors(tmp_path / WEIGHTS) as tensors:
        for name, stack in model.named_parameters():
            if ".experts." in name:
                rounded = (round_weight(expert, block) for expert in stack.data)
                codes, scales, stack.data = map(torch.stack, zip(*rounded, strict=True))
                tensors[name] = codes.mT.contiguous()
                tensors[f"{name}_scale_inv"] = scales.mT.contiguous()
    with serve(tmp_path, "--dtype", "float32") as server:
        assert_matches(server, model)


def test_quantization_at_load_spares_the_tower(saved):
    folder = saved("qwen3_vl")
    model = vision_model(folder)
    for linear in linears(model, ["lm_head", "visual"]).values():
        linear.weight.data = round_weight(linear.weight.data, "channel")[2]
    with serve(folder, "-q", "fp8") as server:
        assert_matches(server, model)
    assert formats_of(folder, "-q", "int4")[-1] == formats_of(folder)[-1]


def assert_adapts(server, adapter, model):
    """The base model goes first, so that an encoding of the image is there to be misused."""
    without = traced(server)
    load_adapter(server, "tuned", adapter, load_inplace=True)
    exact = assert_matches(server, model, model="tuned")
    assert errors(without.rows, exact)[:-3].max() > PLAINLY_DIFFERENT


ADAPTERS = {
    "language model": {"target_modules": PROJECTIONS},
    "all-linear": {"target_modules": "all-linear"},
    "dora on the tower alone": {"target_modules": ["qkv", "linear_fc2"], "use_dora": True},
    "saved merger": {"modules_to_save": ["merger"]},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter(saved, servers, tmp_path, name):
    save_adapter(tmp_path, saved("qwen3_vl"), kind=WRAPPED, **ADAPTERS[name])
    model = adapted(vision_model(saved("qwen3_vl")), tmp_path).get_base_model()
    assert_adapts(servers("qwen3_vl"), tmp_path, model)


def test_adapter_that_was_trained_on_the_text_class(saved, servers, tmp_path):
    folder = saved("qwen3_5")
    save_adapter(tmp_path, folder, target_modules="all-linear")
    model = vision_model(folder)
    model.model.language_model = adapted(base_model(folder), tmp_path).get_base_model().model
    assert_adapts(servers("qwen3_5"), tmp_path, model)

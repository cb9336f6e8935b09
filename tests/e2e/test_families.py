"""Every family, and every detail of a config, gives transformers' logits."""

import copy
import shutil

import numpy as np
import pytest
import torch

from harness.checkpoints import save_checkpoint
from harness.compiled import compile_model
from harness.editing import editing_json, editing_tensors, write_config
from harness.families import DENSE_FAMILIES, FAMILIES, Detail
from harness.logits import (
    FLOAT32_TOLERANCE,
    LONG,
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
from harness.program import refusal
from harness.steering import variant

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
PLAINLY_DIFFERENT = 100 * FLOAT32_TOLERANCE
SHORT = 20

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 3 for pair in range(11)],
    "long_factor": [1.5 + 2 * pair for pair in range(11)],
}
PHI = {"original_max_position_embeddings": 512, "hidden_size": 132}


def scaled(keys, **base):
    return Detail({"rope_scaling": keys}, base)


def yarn_option(**options):
    return "qwen3", scaled(YARN | options, rope_scaling=YARN)


# These are of code that all families share, so one family stands for the rest.
DETAILS = {
    "norm epsilon": ("llama", Detail({"rms_norm_eps": 0.1})),
    "theta": ("qwen2", Detail({"rope_theta": 1e6})),
    "linear scaling": ("llama", scaled({"type": "linear", "factor": 2.5})),
    "llama3 scaling": ("llama", scaled(LLAMA3, rope_theta=5e5)),
    "llama3 band": (
        "llama",
        scaled(LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 9.0}, rope_scaling=LLAMA3),
    ),
    "yarn": ("qwen2", scaled(YARN, rope_theta=1e6)),
    "yarn betas": yarn_option(beta_fast=8.0, beta_slow=3.0),
    "yarn attention factor": yarn_option(attention_factor=0.8),
    "yarn mscale": yarn_option(mscale=2.0, mscale_all_dim=0.5),
    "yarn untruncated": yarn_option(truncate=False),
    "yarn factor from the lengths": ("qwen3", scaled(YARN | {"factor": None})),
    "yarn without a trained length": (
        "qwen3",
        scaled({"type": "yarn", "factor": 4.0}, rope_scaling=YARN),
    ),
    "longrope": ("phi3", scaled(LONGROPE, **PHI)),
} | {
    f"{family} {name}": (family, detail)
    for family, row in FAMILIES.items()
    for name, detail in row.details.items()
}

SHAPES = {
    "odd hidden size": {"hidden_size": 77},
    "one key head for all": {"num_key_value_heads": 1},
    "a key head each": {"num_key_value_heads": 6},
    "the smallest head": {"head_dim": 2},
    "whole vectors": {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128},
}


def assert_matches_transformers(folder, length, dtype="float32"):
    for device in ["reference", "cpu"] if dtype == "float32" else ["cpu"]:
        with serve(folder, "--device", device, "--dtype", dtype) as server:
            actual = trace(server, random_prompt(length))
        assert_accurate(actual, transformers_logits(folder, actual.tokens), folder, dtype)
    return actual


def short_trace(folder):
    with serve(folder) as server:
        return [trace(server, random_prompt(SHORT))]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_family_matches_transformers(tmp_path, family, dtype):
    save_checkpoint(tmp_path, family, getattr(torch, dtype))
    assert_matches_transformers(tmp_path, LONG, dtype)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        ("bfloat16", "float32"),
        ("bfloat16", "float16"),
        ("float16", "float32"),
        ("float16", "bfloat16"),
        ("float32", "bfloat16"),
        ("float32", "float16"),
    ],
)
def test_weights_of_one_type_run_as_another(tmp_path, stored, dtype):
    save_checkpoint(tmp_path, "qwen2", getattr(torch, stored))
    assert_matches_transformers(tmp_path, 60, dtype)


@pytest.mark.parametrize(("family", "detail"), DETAILS.values(), ids=DETAILS)
def test_detail_is_honoured_in_either_spelling(tmp_path, family, detail):
    base = {"vocab_size": SMALL_VOCABULARY} | detail.base
    config = base | detail.keys
    save_checkpoint(tmp_path, family, **copy.deepcopy(config))
    actual = assert_matches_transformers(tmp_path, LONG)

    write_config(tmp_path, family, torch_dtype="bfloat16", **config)
    with serve(tmp_path, "--dtype", "float32") as server:
        assert_identical([trace(server, random_prompt(LONG))], [actual])

    # Otherwise a program that ignored the detail would have passed.
    write_config(tmp_path, family, **base)
    without = transformers_logits(tmp_path, actual.tokens)
    assert errors(actual.rows, without).max() > PLAINLY_DIFFERENT


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_shape_matches_transformers(tmp_path, shape):
    save_checkpoint(tmp_path, "qwen3", **shape)
    assert_matches_transformers(tmp_path, 60)


@pytest.mark.parametrize("family", [name for name, row in FAMILIES.items() if row.defaults])
def test_absent_keys_take_transformers_defaults(tmp_path, family):
    defaults = FAMILIES[family].defaults
    save_checkpoint(tmp_path, family, **{"hidden_size": 84} | defaults.base | defaults.keys)
    with editing_json(tmp_path / "config.json") as config:
        for key in defaults.keys:
            del config[key]
    assert_matches_transformers(tmp_path, SHORT)


def save_longrope(folder, scaling=None, **config):
    """It was trained on 128 positions, and stretched to 1,024."""
    config = PHI | {"original_max_position_embeddings": 128} | config
    scaling = LONGROPE | (scaling or {})
    return save_checkpoint(
        folder, "phi3", rope_scaling=scaling, vocab_size=SMALL_VOCABULARY, **config
    )


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    return save_longrope(tmp_path_factory.mktemp("longrope"))


def traced(folder, length, *flags):
    with serve(folder, "--dtype", "float32", *flags) as server:
        return trace(server, random_prompt(length))


@pytest.mark.parametrize(
    ("scaling", "config"),
    [
        ({}, {}),
        ({"attention_factor": 0.8}, {}),
        ({}, {"head_dim": 44, "hidden_size": 264, "partial_rotary_factor": 0.5}),
    ],
    ids=["usual", "attention factor", "partial rotary"],
)
def test_longrope_matches_transformers_past_its_original_length(tmp_path, scaling, config):
    save_longrope(tmp_path, scaling, **config)
    for device, limit in [("cpu", 1024), ("reference", 300)]:
        actual = traced(tmp_path, LONG, "--device", device, "--max-model-len", limit)
        assert_accurate(actual, transformers_logits(tmp_path, actual.tokens), tmp_path, "float32")


@pytest.mark.parametrize("flags", [(), ("--max-model-len", "auto"), ("--max-model-len", 128)])
def test_longrope_keeps_its_short_factors_and_original_length_by_default(longrope, flags):
    with serve(longrope, "--dtype", "float32", *flags) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 128
        actual = trace(server, random_prompt(116))
    assert_accurate(actual, transformers_logits(longrope, actual.tokens), longrope, "float32")


def test_longrope_gives_a_short_prompt_the_long_factors_if_the_limit_is_longer(longrope, tmp_path):
    """transformers goes by each prompt's length, so a token's result depends on what follows."""
    actual = traced(longrope, SHORT, "--max-model-len", 129)
    save_longrope(tmp_path, {"short_factor": LONGROPE["long_factor"]})
    assert_accurate(actual, transformers_logits(tmp_path, actual.tokens), tmp_path, "float32")
    short = transformers_logits(longrope, actual.tokens)
    assert errors(actual.rows, short).max() > PLAINLY_DIFFERENT


def test_longrope_changes_nothing_as_a_reply_crosses_the_original_length(longrope):
    with serve(longrope, "--max-model-len", 200, "--no-enable-prefix-caching") as server:
        actual = trace(server, random_prompt(120), new_tokens=20)
        np.testing.assert_array_equal(prefill(server, actual.tokens), actual.rows)


def test_longrope_ends_at_its_stretched_length(longrope):
    assert "has only 1024 positions" in refusal(longrope, "--max-model-len", 1025)


def test_longrope_keeps_its_factors_when_the_cache_is_too_small(longrope):
    small = ("--kv-cache-memory-bytes", 150_000)  # One block, of 64 tokens.
    assert_identical([traced(longrope, SHORT, *small)], [traced(longrope, SHORT)])
    assert "not enough memory" in refusal(longrope, *small, "--max-model-len", 1024)


def test_a_compiled_longrope_model_chooses_its_factors_at_each_start(longrope, tmp_path):
    compile_model(longrope, tmp_path, "--max-model-len", 1024)
    for given, limit in [((), 1024), (("--max-model-len", 128), 128)]:
        expected = traced(longrope, SHORT, "--max-model-len", limit)
        assert_identical([traced(tmp_path, SHORT, *given)], [expected])


def test_longrope_may_have_its_first_name(longrope, tmp_path):
    with editing_json(variant(longrope, tmp_path, {}) / "config.json") as config:
        del config["rope_parameters"]
        config["rope_scaling"] = LONGROPE | {"type": "su"}
    assert_identical(short_trace(tmp_path), short_trace(longrope))


@pytest.mark.parametrize("factors", [None, [2.0] * 10, [0.0] * 11], ids=["none", "few", "zero"])
def test_bad_long_factors_are_refused(longrope, tmp_path, factors):
    with editing_json(variant(longrope, tmp_path, {}) / "config.json") as config:
        config["rope_parameters"]["long_factor"] = factors
    assert "long_factor" in refusal(tmp_path, "--max-model-len", 129)


def test_scaling_added_to_a_transformers_5_config_keeps_its_theta(tmp_path):
    """Qwen's model cards say to add rope_scaling. transformers 5 then forgets the theta."""
    both = save_checkpoint(tmp_path / "both", rope_theta=1e6)
    with editing_json(both / "config.json") as config:
        config["rope_scaling"] = YARN
    merged = save_checkpoint(tmp_path / "merged", rope_theta=1e6, rope_scaling=dict(YARN))
    assert_identical(short_trace(both), short_trace(merged))


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_tied_head_matches_transformers(tmp_path, family):
    save_checkpoint(tmp_path, family, tie_word_embeddings=True)
    with editing_tensors(tmp_path / "model.safetensors") as tensors:
        assert HEAD not in tensors
    assert_matches_transformers(tmp_path, SHORT)


@pytest.fixture
def tied(tmp_path):
    return save_checkpoint(tmp_path, tie_word_embeddings=True)


def test_stored_copy_of_a_tied_head_is_set_aside(tied):
    expected = short_trace(tied)
    with editing_tensors(tied / "model.safetensors") as tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()
    with serve(tied) as server:
        assert_identical([trace(server, random_prompt(SHORT))], expected)
        assert f"{HEAD} (a copy of model.embed_tokens.weight)" in server.log


def test_stored_head_that_differs_unties(tied):
    tokens = random_prompt(SHORT)
    before = transformers_logits(tied, tokens)
    with editing_tensors(tied / "model.safetensors") as tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1, -1] += 1  # The last element that a comparison reaches.
    assert errors(transformers_logits(tied, tokens), before).max() > PLAINLY_DIFFERENT
    assert_matches_transformers(tied, SHORT)


def test_tied_matrix_may_be_stored_as_the_head(tied):
    """safetensors' save_model keeps whichever of two tied names sorts first."""
    with editing_tensors(tied / "model.safetensors") as tensors:
        tensors[HEAD] = tensors.pop(EMBEDDING)
    assert_matches_transformers(tied, SHORT)


def test_shards_change_nothing(tmp_path, tiny_checkpoint):
    save_checkpoint(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert_identical(short_trace(tmp_path), short_trace(tiny_checkpoint))


def test_single_file_wins_over_the_shards_of_an_earlier_save(tmp_path, tiny_checkpoint):
    save_checkpoint(tmp_path, max_shard_size="60KB", seed=1)
    shutil.copy(tiny_checkpoint / "model.safetensors", tmp_path)
    assert_matches_transformers(tmp_path, SHORT)


def test_mixed_types_are_not_rounded_by_default(tmp_path):
    save_checkpoint(tmp_path, dtype=torch.float32)
    with editing_tensors(tmp_path / "model.safetensors") as tensors:
        for name, dtype in [("q_proj", torch.bfloat16), ("up_proj", torch.float16)]:
            tensors.update({key: value.to(dtype) for key, value in tensors.items() if name in key})
    [actual] = short_trace(tmp_path)
    assert_accurate(actual, transformers_logits(tmp_path, actual.tokens), tmp_path, "float32")


def test_stored_rotary_frequencies_are_set_aside(tmp_path):
    save_checkpoint(tmp_path, "llama")
    with editing_tensors(tmp_path / "model.safetensors") as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(11)
    assert_matches_transformers(tmp_path, SHORT)

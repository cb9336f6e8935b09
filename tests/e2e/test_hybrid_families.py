"""Mixtures of experts and hybrids, and every detail of their configs, give transformers' logits."""

import copy
import json
import re

import numpy as np
import pytest
import torch

from harness.checkpoints import load_model, save_checkpoint
from harness.editing import editing_json, editing_tensors, repeat_language_model, write_config
from harness.families import DENSE_FAMILIES, MIXTURES, TEXT_FAMILIES, WRAPPERS
from harness.inspecting import report_of
from harness.logits import (
    FLOAT32_TOLERANCE,
    SMALL_VOCABULARY,
    assert_accurate,
    assert_identical,
    errors,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.mixtures import choose_all_experts
from harness.program import refusal
from harness.quantizers.layers import WEIGHTS, stored_tensors
from harness.steering import variant

FAMILIES = [name for name in [*TEXT_FAMILIES, *WRAPPERS] if name not in DENSE_FAMILIES]
MOE, NEXT, DENSE, BOTH = "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"
PROMPT = random_prompt(70)  # Longer than a cache block, and than a chunk of transformers' DeltaNet.
PLAINLY_DIFFERENT = 100 * FLOAT32_TOLERANCE
UNUSED = r"^mtp\.|\.indexer\.|\.layer_multipliers|\.ngram_heads_"
SMALL = {"vocab_size": SMALL_VOCABULARY}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
MROPE = {"mrope_section": [3, 2, 2], "mrope_interleaved": True}


def traced(folder, *flags):
    with serve(folder, "--dtype", "float32", *flags) as server:
        return trace(server, PROMPT, new_tokens=6)


def assert_matches_transformers(folder, *flags):
    actual = traced(folder, *flags)
    assert_accurate(actual, transformers_logits(folder, actual.tokens), folder, "float32")
    return actual


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder for each family. The wrappers have a head for speculation, as on the hub."""
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    for family, folder in folders.items():
        save_checkpoint(folder, family, **SMALL)
    for family in WRAPPERS:
        layer = "model.language_model.layers.1."
        with editing_tensors(folders[family] / WEIGHTS) as tensors:
            for name in [name for name in tensors if name.startswith(layer)]:
                tensors[name.replace(layer, "mtp.layers.0.")] = tensors[name].clone()
            tensors |= {"mtp.fc.weight": torch.ones(78, 156), "mtp.norm.weight": torch.ones(78)}
    return folders


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.sanitize] * (f == NEXT)) for f in FAMILIES]
)
def test_float32_matches_transformers(saved, family, device):
    assert_matches_transformers(saved[family], "--device", device)


@pytest.mark.parametrize("family", FAMILIES)
def test_as_stored_errs_no_more_than_transformers(saved, tmp_path, family):
    folder = variant(saved[family], tmp_path, {})
    if family in MIXTURES:
        # A near-tie between experts may spoil some tokens, here as there, but not the typical one.
        actual = traced(folder, "--dtype", "auto")
        exact = transformers_logits(folder, actual.tokens)
        ours, theirs = actual.rows, transformers_logits(folder, actual.tokens, "bfloat16")
        assert np.median(errors(ours, exact)) <= np.median(errors(theirs, exact))
        choose_all_experts(folder)
    actual = traced(folder, "--dtype", "auto")
    assert_accurate(actual, transformers_logits(folder, actual.tokens), folder, "bfloat16")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_counted_or_set_aside(saved, family):
    report, tensors = report_of(saved[family]), stored_tensors(saved[family])
    unused = {name for name in tensors if re.search(UNUSED, name)}
    assert (report["family"], set(report["set_aside"])) == (family, unused)
    counted = report["sizes"]["parameters"] + report["sizes"].get("vision_parameters", 0)
    assert counted == sum(tensors[name].numel() for name in set(tensors) - unused)


# Keys as transformers 4 spells them. These need no other tensors.
SETTINGS = {
    "shares that add up to one": (MOE, {"norm_topk_prob": True}),
    "shares that do not": (NEXT, {"norm_topk_prob": False}),
    "one expert for a token": (BOTH, {"num_experts_per_tok": 1}),
    "window in every layer": (
        MOE,
        {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 2},
    ),
    "theta": (NEXT, {"rope_theta": 1e7}),
    "whole rotary": (DENSE, {"partial_rotary_factor": 1.0}),
    "yarn on part of a head": (NEXT, {"rope_scaling": YARN}),
    "yarn on three axes": (BOTH, {"rope_scaling": YARN | MROPE}),
    "nested share of rotary": (DENSE, {"rope_parameters": {"partial_rotary_factor": 0.3}}),
    "norm epsilon": (DENSE, {"rms_norm_eps": 0.1}),
}
SHAPES = {
    "sparse step": (MOE, {"decoder_sparse_step": 2}),
    "dense layers": (MOE, {"mlp_only_layers": [0, 2], "attention_bias": True}),
    "both": (NEXT, {"decoder_sparse_step": 2, "mlp_only_layers": [1], "num_hidden_layers": 4}),
    "keys that Qwen3.5 ignores": (BOTH, {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "interval": (NEXT, {"full_attention_interval": 3, "attention_bias": True}),
    "default interval": (DENSE, {"num_hidden_layers": 5}),
    "two taps": (NEXT, {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 6}),
    "seven taps": (DENSE, {"linear_conv_kernel_dim": 7, "linear_num_key_heads": 1}),
    "one tap": (DENSE, {"linear_conv_kernel_dim": 1}),
    "published heads": (DENSE, {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "more experts than a panel": (MOE, {"num_experts": 67, "moe_intermediate_size": 5}),
}


@pytest.mark.parametrize(("family", "keys"), SETTINGS.values(), ids=SETTINGS)
def test_setting_is_honoured(saved, tmp_path, family, keys):
    write_config(variant(saved[family], tmp_path, {}), family, **SMALL | keys)
    actual = assert_matches_transformers(tmp_path)
    # Otherwise a program that ignored it would have passed.
    without = transformers_logits(saved[family], actual.tokens)
    assert errors(actual.rows, without).max() > PLAINLY_DIFFERENT


@pytest.mark.parametrize(("family", "keys"), SHAPES.values(), ids=SHAPES)
def test_shape_matches_transformers_in_either_spelling(tmp_path, family, keys):
    if {"num_hidden_layers", "full_attention_interval"} & set(keys):
        keys = keys | {"layer_types": None}
    save_checkpoint(tmp_path, family, **copy.deepcopy(SMALL | keys))
    actual = assert_matches_transformers(tmp_path)
    write_config(tmp_path, family, torch_dtype="bfloat16", **SMALL | keys)
    assert_identical([traced(tmp_path)], [actual])


def test_qwen4_exp_ends_where_its_indexer_would_drop_keys(tmp_path):
    save_checkpoint(tmp_path, "qwen4_exp_text", indexer_budget=76, **SMALL)
    assert len(assert_matches_transformers(tmp_path).tokens) == 76
    with serve(tmp_path) as server:
        assert server.post("/v1/completions", {"prompt": [3] * 77}).status_code == 400
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}
    assert "sparse indexer" in refusal(tmp_path, "--max-model-len", 77, env=env)


def test_its_hashes_must_be_those_of_its_config(saved, tmp_path):
    with editing_json(variant(saved["qwen4_exp_text"], tmp_path, {}) / "config.json") as config:
        config["seed"] += 1
    assert "layer_multipliers is not what config.json gives" in refusal(tmp_path)


def test_the_wrapper_decides_whether_the_head_is_tied(tmp_path):
    save_checkpoint(tmp_path, "qwen3_5", tie_word_embeddings=True, **SMALL)
    assert "lm_head.weight" not in stored_tensors(tmp_path)
    assert not load_model(tmp_path).config.text_config.tie_word_embeddings
    assert_matches_transformers(tmp_path)
    with editing_json(tmp_path / "config.json") as config:
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = False, True
    assert "has no tensor lm_head.weight" in refusal(tmp_path)


@pytest.mark.parametrize("times", [2, 3])
@pytest.mark.parametrize("family", WRAPPERS)
def test_names_may_repeat_language_model(saved, tmp_path, family, times):
    with editing_tensors(variant(saved[family], tmp_path, {}) / WEIGHTS) as tensors:
        repeat_language_model(tensors, times)
    assert_identical([traced(tmp_path)], [assert_matches_transformers(saved[family])])


def test_a_tied_head_is_found_under_such_names(tmp_path):
    expected = assert_matches_transformers(
        save_checkpoint(tmp_path, "qwen3_5", tie_word_embeddings=True, **SMALL)
    )
    with editing_tensors(tmp_path / WEIGHTS) as tensors:
        repeat_language_model(tensors)
    assert_identical([traced(tmp_path)], [expected])


def test_a_tensor_under_both_names_is_refused(saved, tmp_path):
    name = "model.language_model.norm.weight"
    with editing_tensors(variant(saved["qwen3_5"], tmp_path, {}) / WEIGHTS) as tensors:
        other = tensors[name] + 1
        repeat_language_model(tensors)
        tensors[name] = other
    assert "language_model.norm.weight" in refusal(tmp_path)


def test_end_token_may_be_named_only_in_the_text_config(saved, tmp_path):
    folder = variant(saved["qwen3_5"], tmp_path, {"generation_config.json": None})
    with editing_json(folder / "config.json") as config:
        config["text_config"]["eos_token_id"] = 41
    with serve(folder) as server:
        reply = server.complete(PROMPT, max_tokens=3, logit_bias={"41": 100})
    assert (reply["token_ids"], reply["finish_reason"]) == ([41], "stop")


def test_overrides_reach_the_text_config(saved, tmp_path):
    original = saved["qwen3_5_moe"]
    with editing_json(variant(original, tmp_path, {}) / "config.json") as config:
        config["text_config"]["rope_parameters"] |= YARN
        config["text_config"]["num_experts_per_tok"] = 2
    expected = assert_matches_transformers(tmp_path)
    keys = {"rope_parameters": YARN, "num_experts_per_tok": 2}
    for overrides in [keys, {"text_config": keys}]:
        assert_identical([traced(original, "--hf-overrides", json.dumps(overrides))], [expected])


REFUSALS = [
    (MOE, {"num_experts_per_tok": 8}, "num_experts_per_tok is 8, of 7"),
    (MOE, {"num_experts": 6}, "num_local_experts differs from num_experts"),
    (MOE, {"partial_rotary_factor": 0.5}, "partial_rotary_factor is supported only as 1"),
    (MOE, {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
    (MOE, {"mlp_only_layers": [1]}, "has no tensor model.layers.1.mlp.gate_proj"),
    (NEXT, {"num_experts": 2**22}, "num_experts times the number of layers"),
    (NEXT, {"linear_num_key_heads": 4}, "linear_num_key_heads is 4, which does not divide 6"),
    (NEXT, {"linear_conv_kernel_dim": 3}, "conv1d.weight has shape [166, 1, 4]"),
    (NEXT, {"linear_conv_kernel_dim": 9999}, "linear_conv_kernel_dim is 9999"),
    (NEXT, {"rope_parameters": MROPE}, "rope_parameters.mrope_"),
    (NEXT, {"model_type": BOTH}, "has no tensor model.layers.0.linear_attn.in_proj_qkv.weight"),
    (DENSE, {"layer_types": ["sliding_attention"] * 3}, "layer_types holds sliding_attention"),
    (DENSE, {"attn_output_gate": False}, "attn_output_gate must be true"),
    (DENSE, {"output_gate_type": "sigmoid"}, "output_gate_type must be silu"),
    (DENSE, {"rope_parameters": {"partial_rotary_factor": 0.25}}, "no whole number of pairs"),
    (
        DENSE,
        {"rope_scaling": MROPE | {"mrope_interleaved": False}},
        "mrope_interleaved must be true",
    ),
    (DENSE, {"rope_scaling": {"mrope_section": [4, 3]}}, "mrope_section must be three"),
    ("qwen3_5", {"hidden_act": "gelu"}, "text_config.hidden_act is gelu"),
]


@pytest.mark.parametrize(("family", "keys", "words"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal_names_the_cause(saved, tmp_path, family, keys, words):
    with editing_json(variant(saved[family], tmp_path, {}) / "config.json") as config:
        config.get("text_config", config).update(keys)
    assert words in refusal(tmp_path).replace("'", "")

"""What llama.cpp's converter makes of each family gives the logits of transformers."""

import itertools

import numpy as np
import pytest
import torch

from harness.adapters import lora_flags, peft_logits, save_adapter
from harness.checkpoints import save_checkpoint
from harness.editing import editing_json, editing_tensors
from harness.families import YARN
from harness.ggufs import VOCABULARY, convert, save_gguf
from harness.images import save_image_checkpoint
from harness.logits import (
    FLOAT32_TOLERANCE,
    errors,
    prefill,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.speculation import Predictor, draft_counts, speculating
from harness.vision import END, IMAGE, START, chat_trace, noise, save_vision_checkpoint, user

TOKENS = [token % VOCABULARY for token in random_prompt(70)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1.0, 3.0] * 3}
NO_MTP = ["--no-mtp"]
SQUARE = {"hidden_size": 132}  # These converters take a head to be its share of this.
ONE_TABLE = {"ple_layer_ids": [3], "seed": 7}
# A family, its config and the converter's flags. The format cannot say all that a config can.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama fused": (
        "llama",
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        "--fuse-qkv",
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "ministral3": ("ministral3", {}),
    "granite": ("granite", SQUARE),
    "smollm3": ("smollm3", {}),
    "phi3": ("phi3", SQUARE | {"original_max_position_embeddings": 1024, "sliding_window": 37}),
    "phi3 long": (
        "phi3",
        {"hidden_size": 96, "head_dim": 16, "partial_rotary_factor": 0.75}
        | {"original_max_position_embeddings": 32, "rope_scaling": LONGROPE},
    ),
    "qwen2": ("qwen2", {"rope_scaling": YARN | {"factor": 32.0}}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", {}, *NO_MTP),
    "qwen4_exp": ("qwen4_exp_text", ONE_TABLE, *NO_MTP),
    "qwen3_5": ("qwen3_5_text", {}, *NO_MTP),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, *NO_MTP, "--fuse-gate-up-exps"),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 22}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", {}),
    "gemma4 dense": (
        "gemma4_text",
        {"enable_moe_block": False, "num_experts": None, "top_k_experts": None}
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "gpt2": ("gpt2", {"n_inner": None, "n_ctx": 1024}),
    "glm4_moe": ("glm4_moe", {}, *NO_MTP),
    "glm4_moe_lite": ("glm4_moe_lite", {}, *NO_MTP),
    "deepseek_v3": (
        "deepseek_v3",
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "scoring_func": "sigmoid"},
    ),
    "minimax_m2": ("minimax_m2", {"rotary_dim": 10, "head_dim": 20}),
}


def assert_matches(path, expected, *flags, **fields):
    with serve(path, "--max-model-len", 100, *flags) as server:
        assert errors(prefill(server, TOKENS, **fields), expected).max() <= FLOAT32_TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_it_matches_transformers(tmp_path, case):
    family, config, *flags = CASES[case]
    path = save_gguf(tmp_path, family, *flags, **config)
    assert_matches(path, transformers_logits(tmp_path / "model", TOKENS))


def test_mistral4_matches_transformers(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "mistral4", torch.float32, vocab_size=VOCABULARY)
    with editing_json(folder / "config.json") as config:  # As it is published.
        config["rope_parameters"]["llama_4_scaling_beta"] = 0.1
        config["architectures"] = ["Mistral3ForConditionalGeneration"]
    assert_matches(convert(folder, tmp_path / "model.gguf"), transformers_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("case", "targets"),
    [("llama", ["q_proj", "k_proj"]), ("qwen3_5", ["in_proj_qkv", "in_proj_z", "out_proj"])],
)
def test_an_adapter_meets_the_rows_that_it_was_trained_on(tmp_path, case, targets):
    family, config, *flags = CASES[case]
    path = save_gguf(tmp_path, family, *flags, **config)
    adapter = save_adapter(tmp_path / "adapter", tmp_path / "model", target_modules=targets)
    expected = peft_logits(tmp_path / "model", adapter, TOKENS)
    assert_matches(path, expected, *lora_flags({"tuned": adapter}), model="tuned")


@pytest.mark.parametrize(("outtype", "dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
def test_a_plain_file_is_served_in_its_own_type(tmp_path, outtype, dtype):
    folder = save_checkpoint(tmp_path / "m", "llama", getattr(torch, dtype), vocab_size=VOCABULARY)
    path = convert(folder, tmp_path / "model.gguf", outtype=outtype)
    with serve(folder) as original, serve(path) as converted:
        np.testing.assert_array_equal(prefill(converted, TOKENS), prefill(original, TOKENS))


def test_an_mtp_head_guesses_as_it_does_in_safetensors(tmp_path):
    folder = save_checkpoint(tmp_path / "m", "qwen3_5", torch.float32, vocab_size=VOCABULARY)
    Predictor("qwen3_5", vocab_size=VOCABULARY).add_to(folder)
    counts = []
    for model in [folder, convert(folder, tmp_path / "model.gguf")]:
        with serve(model, *speculating("mtp", num_speculative_tokens=3)) as server:
            trace(server, TOKENS, new_tokens=90, allowed_token_ids=[7, 19, 40])
            counts.append(draft_counts(server))
    assert counts[0] == counts[1]
    assert 0 < counts[0][2] < counts[0][1]


def converted_with_tower(folder, *flags):
    (files := folder.with_name("files")).mkdir()
    convert(folder, files / "mmproj-F32.gguf", "--mmproj")
    return convert(folder, files / "model-F32.gguf", *flags)


def assert_sees_alike(folder, path, *flags):
    messages = [user("What is ", noise(50, 30), "?")]
    with serve(folder, *flags) as original, serve(path, *flags) as converted:
        ours, expected = (chat_trace(s, messages, logit_bias={}) for s in (converted, original))
    assert ours.tokens == expected.tokens
    assert errors(ours.rows, expected.rows).max() <= FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3_vl", {}, []),
        ("qwen3_vl_moe", {"norm_topk_prob": True}, []),
        ("qwen3_5_moe", {}, NO_MTP),
        ("qwen4_exp", ONE_TABLE, NO_MTP),
    ],
)
def test_qwens_tower_is_read_from_the_mmproj_file(tmp_path, family, config, options):
    folder = save_vision_checkpoint(tmp_path / "model", family, text=config)
    with editing_tensors(folder / "model.safetensors") as tensors:
        for name in tensors if family == "qwen3_vl_moe" else []:  # As it is published.
            if ".experts." in name:
                tensors[name] = tensors[name].mT.contiguous()
    flags = ["--mm-processor-kwargs", '{"min_pixels": 256, "max_pixels": 16384}']
    assert_sees_alike(folder, converted_with_tower(folder, *options), *flags)


def name_image_tokens(folder, *published):
    for file, (old, new) in itertools.product(
        folder.glob("*.j*"), zip([START, END, IMAGE], published, strict=True)
    ):
        file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma4", {"use_bidirectional_attention": None}),
        ("gemma4", CASES["gemma4 dense"][1]),
        ("gemma4_unified", {}),
    ],
)
def test_gemma4s_encoders_are_read_from_the_mmproj_file(tmp_path, family, config):
    sizes = dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY + 8)
    folder = save_image_checkpoint(tmp_path / "model", family, pad_token_id=0, **sizes, **config)
    name_image_tokens(folder, "<|image>", "<image|>", "<|image|>")
    # The converter takes only what is published: a tied head, and audio beside the images.
    with editing_tensors(folder / "model.safetensors") as tensors:
        del tensors["lm_head.weight"]
    with editing_json(folder / "config.json") as saved:
        saved["tie_word_embeddings"] = saved["text_config"]["tie_word_embeddings"] = True
        saved["audio_config"] = {"audio_embed_dim": 8} if family == "gemma4_unified" else None
    flags = ["--mm-processor-kwargs", '{"max_soft_tokens": 70}']
    assert_sees_alike(folder, converted_with_tower(folder), *flags)


def test_gemma3s_tower_is_read_from_the_mmproj_file(tmp_path):
    config = CASES["gemma3"][1] | {"vocab_size": VOCABULARY + 4}  # With the tokens of images.
    folder = save_image_checkpoint(tmp_path / "model", "gemma3", **config)
    name_image_tokens(folder, "<start_of_image>", "<end_of_image>", "<image_soft_token>")
    with editing_tensors(folder / "model.safetensors") as tensors:
        for name in [name for name in tensors if name.startswith("vision_tower.")]:
            tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)
        (name,) = (name for name in tensors if "input_projection" in name)
        tensors[name] = tensors[name].half().float()  # The converter always stores it in F16.
    assert_sees_alike(folder, converted_with_tower(folder))


def test_a_tower_is_used_only_if_it_can_be_no_other_models(tmp_path):
    folder = save_image_checkpoint(tmp_path / "model", "idefics3")
    with editing_json(folder / "config.json") as config:  # As it is published.
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    path = converted_with_tower(folder)
    assert_sees_alike(folder, path)
    path.with_name("another-F32.gguf").touch()
    with serve(path) as server:
        reply = server.post("/v1/chat/completions", {"messages": [user(noise(9, 9))]})
    assert reply.status_code == 400

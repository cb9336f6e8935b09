"""No field of transformers' config classes is passed over without a reason."""

import copy
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from harness.encoders import ENCODERS
from harness.families import FAMILIES
from harness.program import run

HARMLESS = {
    "only training uses it": "attention_dropout initializer_range router_aux_loss_coef",
    "it says what transformers returns, or how": """
        output_hidden_states output_router_logits return_dict use_cache chunk_size_feed_forward
    """,
    "only a classifier reads it": """
        id2label label2id problem_type
    """,
    "the tokenizer begins a prompt, and nothing is padded": "bos_token_id pad_token_id",
    "serving reads it, but inspecting has no need to": "eos_token_id",
    "the family decides it": "is_encoder_decoder",
    "it says who wrote the file": "transformers_version",
    "the tensors say what they are": "dtype",
}
HARMLESS_TO_ENCODERS = {
    "only training uses it": """
        attention_probs_dropout_prob hidden_dropout_prob classifier_dropout dropout qa_dropout
        seq_classif_dropout embedding_dropout mlp_dropout initializer_cutoff_factor
        deterministic_flash_attn
    """,
    "it concerns the head for masked tokens, which is left out": """
        tie_word_embeddings decoder_bias sparse_prediction sparse_pred_ignore_index
    """,
    "only a classifier reads it": "classifier_activation classifier_bias classifier_pooling",
    "the tokenizer puts it around a text": "cls_token_id sep_token_id",
    "it says how the saved table was first filled": "sinusoidal_pos_embds",
}
# With these, the keys that matter only to some layers all matter.
SETTINGS = {"num_hidden_layers": 4, "use_sliding_window": True, "mlp_only_layers": [0]}
SETTINGS |= {"num_experts": 10, "sliding_window": 64, "max_window_layers": 1}
SETTINGS |= {"enable_moe_block": True, "top_k_experts": 2, "num_local_experts": 8}
SETTINGS |= {"ple_layer_ids": [1], "indexer_budget": 64, "eos_token_id": 2}
SETTINGS |= {"n_routed_experts": 16, "first_k_dense_replace": 1}


def fields_of(config):
    return [field.name for field in dataclasses.fields(config)]


def small_config(family):
    """As a dictionary, and the path to each of its fields."""
    parts = {"vision_config": {}} if family in ("gemma4", "gemma4_unified") else {}
    config = transformers.AutoConfig.for_model(
        family.replace("kimi_k2", "deepseek_v3", family == "kimi_k2"), **parts
    )
    parts = {(): config} | {(name,): getattr(config, name) for name in config.sub_configs}
    whole, paths = config.to_dict() | {"model_type": family}, []
    for prefix, part in parts.items():
        if part is None:
            continue
        own = whole[prefix[0]] if prefix else whole
        own |= {key: value for key, value in SETTINGS.items() if key in fields_of(part)}
        for key in ["layer_types", "mlp_layer_types", "per_layer_config"]:
            own.pop(key, None)
        if "num_experts" in own:
            own.pop("num_local_experts", None)
            own["moe_intermediate_size"] = 64
        # In a part, it only repeats the whole's.
        paths += [(*prefix, key) for key in fields_of(part) if not prefix or key != "architectures"]
    if "out_hidden_size" in (tower := whole.get("vision_config") or {}):
        tower["out_hidden_size"] = whole["text_config"]["hidden_size"]
    if "deepstack_visual_indexes" in tower:
        tower["deepstack_visual_indexes"] = [0]
    if family == "glm4_moe":  # By default, half of its head is an odd size.
        whole["head_dim"] = 128
    if "image_size" in tower:
        tower["image_size"] = 32 * tower["patch_size"]
    return whole, paths


@pytest.mark.parametrize("family", [*FAMILIES, *ENCODERS])
def test_every_field_is_read_or_harmless(tmp_path, family):
    """A field is read if a value of no possible type is refused by that field's name."""
    config, paths = small_config(family)

    def inspect_with(path):
        changed = copy.deepcopy(config)
        if path:
            (changed[path[0]] if path[1:] else changed)[path[-1]] = [[None]]
        folder = tmp_path / ".".join(["model", *path])
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(changed))
        return run("inspect", folder, "--load-format", "dummy", "--skip-tokenizer-init")

    clean = inspect_with(())
    assert clean.returncode == 0, clean.stderr
    own = HARMLESS_TO_ENCODERS if family in ENCODERS else FAMILIES[family].harmless
    harmless = " ".join([*HARMLESS.values(), *own.values()]).split()
    paths = [path for path in paths if not set(path) & set(harmless)]
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(paths, pool.map(inspect_with, paths), strict=True))
    assert [
        path for path, one in results.items() if one.returncode != 1 or path[-1] not in one.stderr
    ] == []


def test_every_supported_family_has_a_row(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "none"}')
    listed = run("inspect", tmp_path, "--load-format", "dummy").stderr.partition("families are ")[2]
    assert sorted(listed.strip().split(", ")) == sorted([*FAMILIES, *ENCODERS])

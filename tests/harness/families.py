"""Every model_type that the program supports. A row here is all that one needs in the tests."""

from dataclasses import dataclass, field


@dataclass
class Detail:
    """Config keys as transformers 4 spells them, and the config that they are a change to."""

    keys: dict
    base: dict = field(default_factory=dict)


@dataclass
class Family:
    shape: dict = field(default_factory=dict)  # What its tiny config adds to checkpoints.SHAPE.
    window: bool = False  # Whether its attention can slide.
    fused: tuple = ()  # Projections that an adapter targets, beyond the usual seven.
    saved: tuple = ("norm",)  # What an adapter with modules_to_save trains whole.
    defaults: Detail | None = None  # Keys that a config may omit, and the values that they take.
    details: dict = field(default_factory=dict)  # By name. Each must change the logits.
    harmless: dict = field(default_factory=dict)  # Keys that nothing need read, by the reason.
    tower: dict | None = None  # If it takes pictures, what it adds to vision.TOWER.
    text: str | None = None  # The row of its language model, if that is also served alone.
    alias: bool = False  # It runs another row's code, so only its own keys are tested.
    on_pjrt: bool = True  # If not, that backend refuses one of its ops.
    conv1d: bool = False  # Its linear layers are GPT-2's, which the quantizers pass over.


EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 69}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "partial_rotary_factor": 0.5,
    "head_dim": 28,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 19,
}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 45}
HYBRID_DEFAULTS = {"head_dim": 256, "rope_parameters": None}
QUARTER = {"partial_rotary_factor": 0.25}  # transformers saves it in rope_parameters.
WINDOW = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 0}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
DEEPSTACK = {"deepstack_visual_indexes": [1, 0]}
UNTIED = {"tie_word_embeddings": False}
SMALL_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 69}
GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = GROUPED | {
    "num_key_value_heads": 6,
    "head_dim": 6,
    "q_lora_rank": 27,
    "kv_lora_rank": 38,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
LATENT_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
MISTRALS_YARN = {"rope_parameters": YARN | MSCALE | {"llama_4_scaling_beta": 0.3}}
GEMMA4 = UNTIED | {
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
}
QWEN4 = HYBRID_EXPERTS | {
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 17,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 36,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 3,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 28,
    "indexer_budget": 512,
    "indexer_compress_ratio": 4,
}
INDEXER = {
    "the indexer is left out": """
        indexer_n_heads indexer_kv_heads indexer_head_dim indexer_compress_ratio
    """
}
ONLY_TRAINING = {"only training uses it": "pretraining_tp router_jitter_noise"}
NO_MTP = {"the tensors say whether there is an MTP head": "num_mtp_layers"}
LEFT_OUT = "only an encoder that is left out uses it"
GEMMA4_MEDIA = {LEFT_OUT: "audio_config audio_token_id boa_token_id eoa_token_index video_token_id"}

FAMILIES = {
    "deepseek_v3": Family(
        LATENT | {"n_group": 4, "topk_group": 2},
        fused=LATENT_PROJECTIONS,
        details={
            "yarn": Detail({"rope_scaling": YARN | MSCALE}),
            "yarn's amplitude": Detail({"rope_scaling": YARN | {"mscale": 1.0}}),
            "rotary in halves": Detail({"rope_interleave": False}),
            "shares that do not add up": Detail({"norm_topk_prob": False}),
            "another number of groups": Detail({"n_group": 3, "topk_group": 1}),
        },
        harmless=ONLY_TRAINING | NO_MTP,
        on_pjrt=False,
    ),
    "gemma3": Family(alias=True, harmless={"the pooling head is left out": "vision_use_head"}),
    "gemma3_text": Family(
        UNTIED | {"sliding_window": 21, "sliding_window_pattern": 2, "query_pre_attn_scalar": 13},
        defaults=Detail({"head_dim": 256, "rope_parameters": None, "tie_word_embeddings": True}),
        details={
            "cap": Detail({"final_logit_softcapping": 2.0}),
            "scaling of the full layers": Detail(
                {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
            ),
            "local theta": Detail({"rope_local_base_freq": 300.0}),
            "global theta": Detail({"rope_theta": 300.0}),
            "pattern": Detail({"sliding_window_pattern": 3}),
        },
    ),
    "gemma4": Family(
        alias=True,
        harmless=GEMMA4_MEDIA | {"the tower has a table of positions": "max_position_embeddings"},
    ),
    "gemma4_text": Family(
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3}
        | {"moe_intermediate_size": 69, "hidden_size_per_layer_input": 10}
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        fused=("per_layer_input_gate", "per_layer_projection"),
        details={"window": Detail({"sliding_window": 22})},
    ),
    "gemma4_unified": Family(alias=True, harmless=GEMMA4_MEDIA),
    "gemma4_unified_text": Family(
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        details={"no cap": Detail({"final_logit_softcapping": None})},
    ),
    "glm4_moe": Family(
        GROUPED | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
        details={"whole rotary": Detail({"partial_rotary_factor": 1.0})},
        harmless=NO_MTP,
    ),
    "glm4_moe_lite": Family(
        LATENT | {"q_lora_rank": None},
        fused=LATENT_PROJECTIONS,
        harmless=ONLY_TRAINING,
        on_pjrt=False,
    ),
    "gpt2": Family(
        UNTIED
        | {"hidden_size": 84, "n_embd": 84, "n_layer": 3, "n_head": 6, "n_inner": 149}
        | {"n_positions": 1024, "layer_norm_epsilon": 1e-2},
        fused=("c_attn", "c_proj", "c_fc", "wte"),
        details={
            "unscaled": Detail({"scale_attn_weights": False}),
            "scaled by layer": Detail({"scale_attn_by_inverse_layer_idx": True}),
            "activation": Detail({"activation_function": "silu"}),
        },
        harmless={
            "only training uses it": "attn_pdrop embd_pdrop resid_pdrop",
            "it changes only the rounding": "reorder_and_upcast_attn",
            "only a head that is refused reads it": """
                summary_activation summary_first_dropout summary_proj_to_labels summary_type
                summary_use_proj
            """,
        },
        conv1d=True,
    ),
    "gpt_oss": Family(
        SMALL_EXPERTS
        | {"sliding_window": 21, "swiglu_limit": 0.9}
        | {"rope_parameters": YARN | {"truncate": False}},
        details={"limit": Detail({"swiglu_limit": 7.0})},
    ),
    "granite": Family(
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
        | {"attention_multiplier": 0.17, "logits_scaling": 1.3}
    ),
    "idefics3": Family(alias=True, harmless=ONLY_TRAINING),
    "kimi_k2": Family(alias=True, harmless=ONLY_TRAINING | NO_MTP),
    "kimi_k25": Family(
        alias=True,
        harmless=ONLY_TRAINING
        | NO_MTP
        | {
            LEFT_OUT: """
                vision_config projection_hidden_size projection_layer_norm_eps image_token_id
                video_token_id vision_start_token_id vision_end_token_id
            """
        },
    ),
    "minimax_m2": Family(
        SMALL_EXPERTS,
        details={"partial rotary": Detail({"rotary_dim": 10}, base={"head_dim": 20})},
        harmless=ONLY_TRAINING,
    ),
    "ministral3": Family(MISTRALS_YARN, details={"window": Detail({"sliding_window": 37})}),
    "mistral3": Family(
        alias=True,
        harmless={
            LEFT_OUT: """
                vision_config image_token_index projector_hidden_act vision_feature_layer
                multimodal_projector_bias spatial_merge_size
            """
        },
    ),
    "mistral4": Family(
        LATENT | MISTRALS_YARN | {"head_dim": 16},
        fused=LATENT_PROJECTIONS,
        harmless=ONLY_TRAINING,
        on_pjrt=False,
    ),
    "mixtral": Family(
        SMALL_EXPERTS, details={"window": Detail({"sliding_window": 37})}, harmless=ONLY_TRAINING
    ),
    "smollm3": Family(
        UNTIED | {"no_rope_layer_interval": 2},
        details={
            "listed layers": Detail({"no_rope_layers": [0, 1, 1]}),
            "window": Detail({"use_sliding_window": True, "sliding_window": 37}),
        },
    ),
    "smolvlm": Family(alias=True, harmless=ONLY_TRAINING),
    "llama": Family(
        defaults=Detail({"head_dim": 14, "num_key_value_heads": 6, "rms_norm_eps": 1e-6}),
        details={
            "attention bias": Detail({"attention_bias": True}),
            "mlp bias": Detail({"mlp_bias": True}),
        },
        harmless={"only training uses it": "pretraining_tp"},
    ),
    "ministral": Family(
        alias=True, details={"layers": Detail(ALTERNATING, {"sliding_window": 37})}
    ),
    "mistral": Family(
        window=True,
        defaults=Detail(
            {"num_key_value_heads": 8, "sliding_window": 4096},
            base={"hidden_size": 96, "num_attention_heads": 16},
        ),
        details={"window": Detail({"sliding_window": 37}, base={"sliding_window": None})},
    ),
    "phi3": Family(
        window=True,
        fused=("qkv_proj", "gate_up_proj"),
        defaults=Detail({"head_dim": 14, "num_key_value_heads": 6, "rms_norm_eps": 1e-5}),
        details={
            "window": Detail({"sliding_window": 37}),
            "partial rotary": Detail({"partial_rotary_factor": 0.75}, base={"head_dim": 24}),
        },
        harmless={"only training uses it": "embd_pdrop resid_pdrop"},
    ),
    "qwen2": Family(
        window=True,
        defaults=Detail({"head_dim": 14, "tie_word_embeddings": False, "hidden_act": "silu"}),
        details={
            "window": Detail(WINDOW),
            "window from a layer on": Detail({"max_window_layers": 2}, base=WINDOW),
            "window switched off": Detail({"use_sliding_window": False}, base=WINDOW),
        },
    ),
    "qwen3": Family(
        window=True,
        defaults=Detail({"head_dim": 128, "attention_bias": False, "rope_parameters": None}),
        details={
            "attention bias": Detail({"attention_bias": True}),
            "window of one more": Detail({"sliding_window": 38}, base=WINDOW),
            "window wider than a split": Detail({"sliding_window": 259}, base=WINDOW),
            "window by layer type": Detail(ALTERNATING, base=WINDOW),
        },
    ),
    "qwen3_moe": Family(EXPERTS, window=True),
    "qwen3_next": Family(
        HYBRID_EXPERTS, defaults=Detail(HYBRID_DEFAULTS | {"norm_topk_prob": True}, QUARTER)
    ),
    "qwen3_5_text": Family(HYBRID, defaults=Detail(HYBRID_DEFAULTS, QUARTER)),
    "qwen3_5_moe_text": Family(HYBRID_EXPERTS),
    "qwen3_5": Family(HYBRID, tower={}, text="qwen3_5_text"),
    "qwen3_5_moe": Family(HYBRID_EXPERTS, tower={}, text="qwen3_5_moe_text"),
    "qwen4_exp": Family(QWEN4, tower={}, text="qwen4_exp_text", harmless=INDEXER),
    "qwen4_exp_text": Family(
        QWEN4,
        fused=("input_mix_weight_up", "key_proj"),
        saved=("q_norm",),
        details={"gate": Detail({"output_gate_type": "silu"}), "end": Detail({"eos_token_id": 9})},
        harmless=INDEXER,
        on_pjrt=False,
    ),
    "qwen3_vl": Family(tower=DEEPSTACK),
    "qwen3_vl_moe": Family(EXPERTS, tower=DEEPSTACK),
}

VISION_FAMILIES = [name for name, row in FAMILIES.items() if row.tower is not None]
TEXT_FAMILIES = [name for name, row in FAMILIES.items() if row.tower is None and not row.alias]
WRAPPERS = {name: row.text for name, row in FAMILIES.items() if row.text}
TOP_K_KEYS = ["num_experts_per_tok", "top_k_experts"]
MIXTURES = [name for name, row in FAMILIES.items() if row.shape.keys() & TOP_K_KEYS]
HYBRIDS = [name for name, row in FAMILIES.items() if "linear_num_key_heads" in row.shape]
DENSE_FAMILIES = [name for name in TEXT_FAMILIES if name not in MIXTURES + HYBRIDS]

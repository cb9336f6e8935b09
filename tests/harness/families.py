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
    defaults: Detail | None = None  # Keys that a config may omit, and the values that they take.
    details: dict = field(default_factory=dict)  # By name. Each must change the logits.
    harmless: dict = field(default_factory=dict)  # Keys that nothing need read, by the reason.
    tower: dict | None = None  # If it takes pictures, what it adds to vision.TOWER.
    text: str | None = None  # The row of its language model, if that is also served alone.
    alias: bool = False  # It runs another row's code, so only its own keys are tested.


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

FAMILIES = {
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
    "qwen3_vl": Family(tower=DEEPSTACK),
    "qwen3_vl_moe": Family(EXPERTS, tower=DEEPSTACK),
}

VISION_FAMILIES = [name for name, row in FAMILIES.items() if row.tower is not None]
TEXT_FAMILIES = [name for name, row in FAMILIES.items() if row.tower is None and not row.alias]
WRAPPERS = {name: row.text for name, row in FAMILIES.items() if row.text}
MIXTURES = [name for name, row in FAMILIES.items() if "num_experts_per_tok" in row.shape]
HYBRIDS = [name for name, row in FAMILIES.items() if "linear_num_key_heads" in row.shape]
DENSE_FAMILIES = [name for name in TEXT_FAMILIES if name not in MIXTURES + HYBRIDS]

"""A recipe for each way in which quantized checkpoints are written."""

import functools
import shutil
import tempfile
from pathlib import Path

import torch

from harness.twins import Recipe, make_twins

# Without one of these, no size is a multiple of anything. Most packers need more than that.
WORDS = {"hidden_size": 96, "intermediate_size": 288, "head_dim": 16, "vocab_size": 352}
WHOLE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64, "num_attention_heads": 4}
RAGGED = {"hidden_size": 138, "intermediate_size": 270}  # Two and three blocks of 128.
HALF = {"dtype": torch.float16}
BIASED = {"family": "qwen2"}
TIED = {"family": "llama", "tie_word_embeddings": True}

DOWN = "model.layers.0.mlp.down_proj"
UP = "model.layers.1.mlp.up_proj"
KEYS = "model.layers.2.self_attn.k_proj"  # Fused with its neighbours, unless their formats differ.


def compressed(model=None, **options):
    return Recipe("compressed_tensors", model, **options)


def preset(name, model=None, **options):
    return compressed(model, groups={name: ["Linear"]}, **options)


def integers(bits, size=None, symmetric=True, **more):
    strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy, **more}


def floats(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


def scheme(weights, activations=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def one_scheme(model, weights, activations=None, **options):
    return compressed(model, groups={"group_0": scheme(weights, activations)}, **options)


def static_int8(symmetric):
    return integers(8, symmetric=symmetric, strategy="tensor")


COMPRESSED_TENSORS = {
    "ct-fp8-tensor": preset("FP8", BIASED),
    "ct-fp8-channel": preset("FP8_DYNAMIC", TIED),
    "ct-fp8-block": preset("FP8_BLOCK", RAGGED),
    "ct-fp8-small-block": one_scheme(HALF, floats("block", block_structure=[24, 40])),
    "ct-fp8-head": preset("FP8_DYNAMIC", ignore=["re:.*down_proj$", KEYS]),
    "ct-w8a8-dynamic": preset("W8A8", BIASED),
    "ct-w8a8-static": one_scheme({}, static_int8(True), static_int8(True)),
    "ct-w8a8-asymmetric": one_scheme({}, integers(8, symmetric=False), static_int8(False)),
    "ct-w4-128": preset("W4A16", WHOLE),
    "ct-w4-24-asymmetric": one_scheme(WORDS | BIASED, integers(4, 24, False)),
    "ct-w4-16-head": one_scheme(WORDS | {"vocab_size": 331}, integers(4, 16, False), ignore=[]),
    "ct-w4-channel": one_scheme({}, integers(4, symmetric=False)),
    "ct-w4-weight-order": one_scheme(WORDS, integers(4, 32, actorder="weight")),
    "ct-w4-group-order": Recipe(
        "compressed_tensors.quantize_in_activation_order",
        WORDS,
        groups={"group_0": scheme(integers(4, 48, False))},
    ),
    "ct-w8-48-asymmetric": one_scheme(WORDS | HALF, integers(8, 48, False)),
    "ct-w8-channel": one_scheme(TIED, integers(8)),
    "ct-mixed": compressed(
        WORDS,
        groups={
            "by_class": scheme(integers(4, 32)),
            "by_regex": scheme(integers(8, 48, False), targets=["re:.*(gate|down)_proj"]),
            "by_name": scheme(floats("channel"), floats("token", dynamic=True), [DOWN, KEYS]),
        },
        ignore=["lm_head", UP],
    ),
    "ct-nvfp4": preset("NVFP4", WORDS | {"intermediate_size": 176}),
    "ct-nvfp4-a16": preset("NVFP4A16", WORDS | BIASED),
    "ct-mxfp4": preset("MXFP4A16", WORDS),
    "ct-mxfp8": preset("MXFP8A16", WORDS),
    "ct-embedding": compressed(
        WORDS, groups={"group_0": scheme(integers(4, 32), targets=["Linear", "Embedding"])}
    ),
    "ct-kv-tensor": preset("FP8_DYNAMIC", kv_cache=floats("tensor")),
    "ct-kv-head": preset("FP8_DYNAMIC", kv_cache=floats("attn_head")),
}

MODELOPT = {
    "modelopt-tensor": Recipe("modelopt", preset="FP8_DEFAULT_CFG", only="config", skip=[UP]),
    "modelopt-side-file": Recipe(
        "modelopt", BIASED, preset="FP8_DEFAULT_CFG", only="side file", skip=["layers.1."]
    ),
    "modelopt-channel": Recipe("modelopt", preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-block": Recipe("modelopt", WHOLE, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-nvfp4": Recipe("modelopt", WORDS, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-kv": Recipe("modelopt", preset="FP8_DEFAULT_CFG", kv_cache=True),
}

TRANSFORMERS = {
    "fp8-block": Recipe("transformers", WHOLE, skip=["lm_head", UP]),
    "fp8-block-ue8m0": Recipe("transformers", WORDS, weight_block_size=(16, 48), scale_fmt="ue8m0"),
    "fp8-tensor-inv": Recipe("transformers", weight_block_size=None, activation_scheme="static"),
}

GPTQ = {
    "gptq-v1": Recipe("gptqmodel", WORDS | HALF, group_size=128, desc_act=False),
    "gptq-v1-zero-0": Recipe("gptqmodel", WORDS, group_size=32, sym=False, desc_act=False),
    "gptq-v1-8-bit": Recipe("gptqmodel", WORDS, bits=8, group_size=64, sym=False, desc_act=True),
    "gptq-v2": Recipe("gptqmodel", WORDS | BIASED, group_size=16, sym=False, format="gptq_v2"),
    "gptq-act-order": Recipe("gptqmodel", WORDS | HALF, group_size=64, sym=False, desc_act=True),
    "gptq-odd-sizes": Recipe("gptqmodel", group_size=32, sym=False, format="gptq_v2"),
    "gptq-side-file": Recipe("gptqmodel", WORDS | TIED, group_size=-1, side_file=True),
    "gptq-dynamic-head": Recipe(
        "gptqmodel",
        WORDS | {"vocab_size": 1184},  # So wide that a panel's columns are read row by row.
        group_size=32,
        lm_head=True,
        dynamic={
            r"-:model\.layers\.1\.mlp\.up": {},
            r"+:.*\.2\.self_attn\.k_proj": {"bits": 8, "group_size": 16},
            r".*\.2\.": {"group_size": 64, "sym": False, "desc_act": True},
            "mlp": {"bits": 8},  # Matches nothing, as patterns are anchored.
        },
    ),
}

AWQ = {
    "awq-128": Recipe("autoawq", WHOLE | HALF, group_size=128),
    "awq-24": Recipe("autoawq", WORDS | HALF | BIASED, group_size=24, skip=["k_proj"]),
    "awq-channel": Recipe("autoawq", WORDS | HALF, group_size=-1),
    "awq-wide": Recipe(
        "autoawq", WORDS | HALF | {"intermediate_size": 4416, "num_hidden_layers": 1}, group_size=32
    ),
}

MIXED = {
    DOWN: {"bits": 8, "group_size": 64},
    UP: {"bits": 16},
    "2.self_attn.[kv]_proj": {"bits": 8},  # The tool would double a backslash when saving.
}

AUTO_ROUND = {
    "auto-round-gptq": Recipe("auto_round", WORDS, group_size=128),
    "auto-round-v2": Recipe(
        "auto_round", WORDS | BIASED, layout="auto_round:gptqmodel", group_size=48, sym=False
    ),
    "auto-round-awq": Recipe("auto_round", WORDS, group_size=32, sym=False),
    "auto-round-8-bit": Recipe("auto_round", WORDS, bits=8, group_size=32),
    "auto-round-mixed": Recipe(
        "auto_round", WORDS, group_size=32, layer_config=MIXED | {"lm_head": {"bits": 4}}
    ),
    "auto-round-as-gptq": Recipe(
        "auto_round", WORDS, layout="auto_gptq", group_size=32, layer_config=MIXED
    ),
    "auto-round-as-awq": Recipe("auto_round", WORDS, layout="auto_awq", group_size=32),
}


def fp8(block, activations="dynamic", name="weight_scale", model=None, config=None, **options):
    config = {"quant_method": "fp8", "activation_scheme": activations, **(config or {})}
    return Recipe("ourselves", model, config=config, name=name, block=block, **options)


def neuron(block, limit, **options):
    """It announces nothing, and its FP8 stops at 240."""
    return Recipe("ourselves", config=None, name="scale", block=block, limit=limit, **options)


OURS = {
    "fp8-tensor": fp8("tensor", config={"ignored_layers": ["lm_head", UP]}, skip=["lm_head", UP]),
    "fp8-tensor-static": fp8("tensor", "static", more={"input_scale": 0.01}),
    "fp8-block-ragged": fp8(
        (128, 128),
        name="weight_scale_inv",
        model=RAGGED,
        config={"fmt": "e4m3", "weight_block_size": [128, 128]},
        scale_dtype=torch.bfloat16,
    ),
    "fp8-kv-output-scale": fp8(
        "tensor",
        "static",
        config={"kv_cache_scheme": "static"},
        more={"input_scale": 0.01, "k_proj.output_scale": 0.003, "v_proj.output_scale": 0.005},
    ),
    "fp8-kv-one-scale": fp8("tensor", more={"self_attn.kv_scale": 0.004}),
    "fbgemm": Recipe(
        "ourselves",
        config={
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": ["lm_head", KEYS],
        },
        name="weight_scale",
        block="channel",
        skip=["lm_head", KEYS],
    ),
    "neuron-fp8-tensor": neuron("tensor", 240),
    "neuron-fp8-channel": neuron("channel", 240, skip=["lm_head", "self_attn"]),
    "neuron-int8-tensor": neuron("tensor", 127.5, dtype=torch.int8),
    "neuron-int8-channel": neuron("channel", 127, dtype=torch.int8, skip=[]),
}

DIALECTS = COMPRESSED_TENSORS | MODELOPT | TRANSFORMERS | GPTQ | AWQ | AUTO_ROUND | OURS
# For a mixture of at least three experts.
UNEVEN_EXPERTS = compressed(
    WORDS,
    groups={
        "by_class": scheme(integers(4, 32)),
        "one_expert": scheme(integers(8, 48, False), targets=[r"re:.*experts\.1\."]),
        "one_matrix": scheme(floats("channel"), targets=[r"re:.*experts\.0\.up_proj"]),
    },
    ignore=["lm_head", r"re:.*experts\.2\.(gate|down)_proj"],
)


_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def twins_of(name):
    """A dialect's checkpoint and its twin, made once. Copy them before changing them."""
    return make_twins(DIALECTS[name], Path(_SCRATCH.name, name))


def copy_of(name, folder):
    return shutil.copytree(twins_of(name).quantized, folder, dirs_exist_ok=True)

"""An adapter means what peft means by it, on any base."""

import contextlib
import shutil

import pytest
import torch

from harness.adapters import (
    CONFIG,
    ENDS,
    PROJECTIONS,
    TENSORS,
    UPDATING,
    adapted,
    base_model,
    load_adapter,
    peft_logits,
    save_adapter,
)
from harness.checkpoints import save_checkpoint
from harness.dialects import DIALECTS
from harness.editing import editing_json, editing_tensors
from harness.logits import (
    FLOAT32_TOLERANCE,
    SMALL_VOCABULARY,
    assert_identical,
    errors,
    random_prompt,
    serve,
    trace,
)
from harness.rounding import Rounding, assert_explained, integer_layers
from harness.twins import make_twins

PROMPT = random_prompt(21)
PLAINLY_DIFFERENT = 100 * FLOAT32_TOLERANCE
MODEL = {"family": "qwen3", "attention_bias": True, "vocab_size": SMALL_VOCABULARY}
DEVICES = {"float32": ("--dtype", "float32"), "reference": ("--device", "reference"), "usual": ()}
TYING = {"ensure_weight_tying": True}
# Out of order, from both ends of the vocabulary, and some of them in the prompt.
TOKENS, OTHER_TOKENS = [PROMPT[9], SMALL_VOCABULARY - 1, 0, PROMPT[2]], [PROMPT[5], PROMPT[2]]


def training(indices, **more):
    return {"trainable_token_indices": indices, "target_modules": ["q_proj"], **more}


# Arguments of save_adapter.
FEATURES = {
    "all projections": {},
    "peft's own targets": {"target_modules": None},
    "rank 1 on one of a fused pair": {"r": 1, "target_modules": ["k_proj", "up_proj"]},
    "rank 71": {"r": 71, "lora_alpha": 60.5},
    "rslora": {"use_rslora": True, "lora_alpha": 3, "rank_pattern": {"o_proj": 2}},
    # The first that matches wins, and "proj" is no whole name.
    "patterns": {
        "rank_pattern": {"proj": 4, r"1\.self_attn\.[kv]_proj": 9, "k_proj": 2, "^up_proj": 3},
        "alpha_pattern": {r"^model.layers.0.*": 3, "down_proj": 11, "gate_proj|q_proj": 2},
    },
    "some layers": {"layers_to_transform": [0, 2], "target_modules": [*PROJECTIONS, "lm_head"]},
    "layer 0 alone": {"layers_to_transform": 0, "layers_pattern": "layers"},
    "excluded by name": {"exclude_modules": ["1.mlp.up_proj", "o_proj"]},
    "excluded by regex": {"exclude_modules": r".*\.[01]\.self_attn\..*"},
    "regex": {"target_modules": r".*\.[12]\.(mlp\.gate|self_attn\.v)_proj|lm_head"},
    "all-linear": {"target_modules": "all-linear"},
    "a weight as a parameter": {"target_modules": [], "target_parameters": ["up_proj.weight"]},
    "dora": {"use_dora": True, "bias": "lora_only"},
    "all biases": {"bias": "all", "target_modules": ["q_proj", "down_proj"]},
    "lora_bias": {"lora_bias": True, "bias": "lora_only"},
    "saved norms": {"modules_to_save": ["norm", "input_layernorm", "k_norm"]},
    "saved q_norm and projection": {
        "modules_to_save": ["q_norm", "k_proj"],
        "target_modules": ["q_proj"],
    },
    "saved mlp": {"modules_to_save": ["mlp"], "target_modules": "all-linear"},
    "rows of a projection": training({"1.mlp.up_proj": TOKENS}),
    "tokens and a saved head": training(TOKENS, modules_to_save=["lm_head"]),
    "bfloat16": {"dtype": torch.bfloat16},
    "float16 pickle": {"dtype": torch.float16, "pickled": True, "use_dora": True},
}
# These mean one thing with a head of its own, and may mean another with a tied one.
AT_THE_ENDS = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"], "lora_bias": True},
    "pickle of both ends": {"target_modules": ENDS, "pickled": True},
    "dora at both ends": {"target_modules": ENDS, "use_dora": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved ends": {"modules_to_save": ENDS},
    "embedding, kept tied": {"target_modules": ["embed_tokens", "q_proj"], **TYING},
    "head, kept tied": {"target_modules": ["lm_head", "q_proj"], **TYING},
    "saved embedding, kept tied": {"modules_to_save": ["embed_tokens"], **TYING},
    "saved head, kept tied": {"modules_to_save": ["lm_head"], **TYING},
    "tokens": training(TOKENS),
    "tokens in a bfloat16 pickle": training(TOKENS, dtype=torch.bfloat16, pickled=True),
    "tokens of the embedding": training({"model.embed_tokens": TOKENS}),
    "tokens of the head": training({"lm_head": TOKENS}),
    "the same tokens at both ends": training(dict.fromkeys(ENDS, TOKENS)),
    "other tokens at each end": training({"embed_tokens": TOKENS, "lm_head": OTHER_TOKENS}),
    "tokens under an adapted head": training(TOKENS, target_modules=["lm_head"]),
    "tokens, kept tied": training(TOKENS, **TYING),
    "tokens of the head, kept tied": training({"lm_head": TOKENS}, **TYING),
}
FEATURES |= AT_THE_ENDS
BASES = {"bfloat16": None, "tied": None, "fp8": "ct-fp8-block", "int4": "ct-w4-24-asymmetric"}
CASES = [(base, name) for base in BASES for name in (AT_THE_ENDS if base == "tied" else FEATURES)]


class Base:
    """A checkpoint, the weights that it stands for, and servers that take any adapter for it."""

    def __init__(self, name, folder, stack):
        config = MODEL | {"tie_word_embeddings": name == "tied"}
        if BASES[name]:
            twins = make_twins(DIALECTS[BASES[name]], folder, **config)
            self.plain, self.integers = twins.plain, integer_layers(twins)
        else:
            self.plain, self.integers = save_checkpoint(folder, **config), ()
        lora = ("--enable-lora", "--max-lora-rank", 71, "--self-check", "full", "--threads", 1)
        self.servers = {
            device: stack.enter_context(serve(folder, *lora, *flags, env=UPDATING))
            for device, flags in DEVICES.items()
        }

    def trace(self, adapter, device="float32"):
        server = self.servers[device]
        load_adapter(server, "tuned", adapter, load_inplace=True)
        return trace(server, PROMPT, new_tokens=4, model="tuned")

    def assert_matches_peft(self, adapter):
        actual = self.trace(adapter)
        exact = peft_logits(self.plain, adapter, actual.tokens)
        assert errors(actual.rows, exact).max() <= FLOAT32_TOLERANCE
        assert errors(self.trace(adapter, "reference").rows, exact).max() <= FLOAT32_TOLERANCE

        # Otherwise a program that ignored the adapter would have passed.
        without = trace(self.servers["float32"], PROMPT, new_tokens=4)
        assert errors(without.rows, exact)[: len(PROMPT)].max() > PLAINLY_DIFFERENT


@pytest.fixture(scope="module")
def base(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Base(request.param, tmp_path_factory.mktemp("base"), stack)


def on(*bases):
    return pytest.mark.parametrize("base", bases, indirect=True)


@pytest.mark.parametrize(("base", "feature"), CASES, indirect=["base"], scope="module")
def test_feature_matches_peft(base, feature, tmp_path):
    base.assert_matches_peft(save_adapter(tmp_path, base.plain, **FEATURES[feature]))


@on(*BASES)
@pytest.mark.parametrize("feature", ["rank 71", "dora", "lora_bias", "dora at both ends"])
def test_default_path_errs_no_more_than_its_rounding_explains(base, feature, tmp_path):
    actual = base.trace(save_adapter(tmp_path, base.plain, **FEATURES[feature]), "usual")
    exact = peft_logits(base.plain, tmp_path, actual.tokens)
    assert_explained(
        actual, exact, base.plain, Rounding("bfloat16", base.integers, adapter=tmp_path)
    )


@on("bfloat16", "tied")
@pytest.mark.parametrize("end", ENDS)
def test_a_matrix_that_was_trained_beside_its_adapter_replaces_the_models(base, end, tmp_path):
    save_adapter(tmp_path, base.plain, target_modules=[end], use_dora=True)
    with editing_tensors(tmp_path / TENSORS) as tensors:
        [name] = (name for name in tensors if name.endswith("base_layer.weight"))
        tensors[name] = tensors[name].roll(1, 0)
    base.assert_matches_peft(tmp_path)


@on("bfloat16", "tied")
def test_trained_tokens_replace_rows_of_the_embedding_that_is_saved_beside_them(base, tmp_path):
    draft = save_adapter(tmp_path / "draft", base.plain, **training(TOKENS))
    model = adapted(base_model(base.plain), draft)
    model.get_input_embeddings().original_module.weight.data.mul_(1.5)
    model.save_pretrained(tmp_path / "whole", save_embedding_layers=True)
    base.assert_matches_peft(tmp_path / "whole")


@on("bfloat16", "int4")
def test_tokens_that_were_not_trained_keep_their_bits(base, tmp_path):
    without = trace(base.servers["usual"], PROMPT, new_tokens=4)
    unused = sorted(set(range(SMALL_VOCABULARY)) - set(without.tokens))
    save_adapter(tmp_path, base.plain, **training(unused))
    with editing_tensors(tmp_path / TENSORS) as tensors:
        tensors |= {name: 0 * one for name, one in tensors.items() if "lora_B" in name}
    assert_identical([base.trace(tmp_path, "usual")], [without])


@on("bfloat16")
@pytest.mark.parametrize("wrapped", ["model.language_model.layers", "language_model.model.layers"])
@pytest.mark.parametrize("naming", ["target_modules", "exclude_modules"])
def test_layers_may_lie_under_language_model(base, wrapped, naming, tmp_path):
    full_names = [f"model.layers.{layer}.mlp.up_proj" for layer in (0, 2)]
    options = {naming: full_names, "alpha_pattern": {full_names[1]: 2}}
    plain = save_adapter(tmp_path / "plain", base.plain, **options)
    moved = shutil.copytree(plain, tmp_path / "moved")
    (moved / CONFIG).write_text((plain / CONFIG).read_text().replace("model.layers", wrapped))
    with editing_tensors(moved / TENSORS) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.layers", wrapped)] = tensors.pop(name)
    assert_identical([base.trace(moved)], [base.trace(plain)])


@on("bfloat16")
def test_the_short_config_of_an_old_peft_is_enough(base, tmp_path):
    with editing_json(save_adapter(tmp_path, base.plain, r=8, lora_alpha=8) / CONFIG) as config:
        for key in config.keys() - {"peft_type", "target_modules"}:
            del config[key]
    base.assert_matches_peft(tmp_path)


@on("bfloat16")
@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica"])
def test_a_start_that_leaves_the_base_alone_is_accepted(base, start, tmp_path):
    base.assert_matches_peft(save_adapter(tmp_path, base.plain, r=4, init_lora_weights=start))

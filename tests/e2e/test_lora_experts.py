"""On experts and Gated DeltaNet too, an adapter means what peft means by it."""

import contextlib
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

from harness.adapters import (
    CONFIG,
    PROJECTIONS,
    TENSORS,
    UPDATING,
    load_adapter,
    lora_flags,
    peft_logits,
    post_adapter,
    save_adapter,
)
from harness.checkpoints import ANY_SIZE, SHAPE, save_checkpoint, tiny_model
from harness.editing import editing_json, editing_tensors
from harness.families import EXPERTS
from harness.logits import FLOAT32_TOLERANCE, SMALL_VOCABULARY, errors, random_prompt, serve, trace
from harness.prefixes import COLD, FIELDS, PATH
from harness.program import Server
from harness.quantizers.by_ourselves import round_weight

PROMPT = random_prompt(21)
PLAINLY_DIFFERENT = 100 * FLOAT32_TOLERANCE
WEIGHTS = "model.safetensors"
TEXT_ONLY, WRAPPED = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
MODELS = {
    "moe": {"family": "qwen3_moe"},
    "square": {"family": "qwen3_moe", "moe_intermediate_size": SHAPE["hidden_size"] // 2},
    "next": {"family": "qwen3_next", "mlp_only_layers": [1]},
    "3.5": {"family": "qwen3_5_moe_text"},
}
ATTENTION, MLP = PROJECTIONS[:4], PROJECTIONS[4:]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
GATE_UP, DOWN = STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ROUTER = "mlp.gate.weight"
SHARED = [f"shared_expert.{name}" for name in MLP] + ["shared_expert_gate"]
NORMS = ["norm", "input_layernorm", "q_norm"]  # All are zero-centred, but for linear_attn.norm.


def parameters(*names, **more):
    return {"target_modules": [], "target_parameters": list(names), **more}


EVERYTHING = parameters(*STACKS, ROUTER, target_modules=ATTENTION + DELTA_NET + SHARED)
# Arguments of save_adapter.
FEATURES = {
    "attention": {"target_modules": ATTENTION},
    "delta net": {"target_modules": DELTA_NET},
    "narrow projections, by dora": {"target_modules": DELTA_NET[2:4], "use_dora": True},
    "interleaved delta net": {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]},
    "shared expert": {"target_modules": SHARED},
    "router": parameters(ROUTER),
    "saved router": {"target_modules": ["q_proj"], "modules_to_save": ["mlp.gate"]},
    "saved norms": {"target_modules": ["q_proj"], "modules_to_save": NORMS},
    "both stacks": parameters(*STACKS),
    "gate and up": parameters(GATE_UP),
    "down": parameters(DOWN),
    "stacks by layer": parameters(f"0.{GATE_UP}", f"2.{DOWN}", f"2.{GATE_UP}"),
    "stacks with patterns": parameters(
        *STACKS, rank_pattern={GATE_UP: 2}, alpha_pattern={f"2.{DOWN}": 3}, use_rslora=True
    ),
    # peft turns these into target_parameters where transformers 4 had a linear for each expert.
    "projections by name": {},
    "all-linear": {"target_modules": "all-linear"},
    "everything": EVERYTHING,
}
CASES = {
    "moe": ["gate and up", "down", "stacks by layer", "projections by name", "all-linear"],
    "square": ["both stacks"],
    "fp8": ["projections by name"],
    "next": ["interleaved delta net", "projections by name", "all-linear"],
    "3.5": [
        *("attention", "delta net", "narrow projections, by dora", "shared expert", "router"),
        *("saved router", "saved norms", "both stacks", "stacks with patterns"),
        *("projections by name", "all-linear"),
    ],
}


def save_fp8(folder, plain):
    """Quantizes every projection of `plain`, which is left with the values of the codes."""
    shutil.copytree(plain, folder)
    with editing_tensors(folder / WEIGHTS) as codes, editing_tensors(plain / WEIGHTS) as values:
        names = [name for name in codes if name.endswith("_proj.weight")]
        assert any(".experts." in name for name in names)
        for name in names:
            codes[name], codes[f"{name}_scale_inv"], values[name] = round_weight(
                codes[name], (32, 32)
            )
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    return folder


def save_wrapped(folder):
    """The weights of "3.5", in the class that has a vision tower."""
    text = tiny_model(**MODELS["3.5"], vocab_size=SMALL_VOCABULARY)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config.to_dict(),
        vision_config=tower | {"out_hidden_size": SHAPE["hidden_size"]},
    )
    model = WRAPPED.from_config(config, **ANY_SIZE)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.to(torch.bfloat16).save_pretrained(folder)


class Base:
    """A checkpoint, the weights that it stands for, and a server that takes any adapter for it."""

    def __init__(self, name, folder, stack):
        config = MODELS[{"fp8": "moe", "wrapped": "3.5"}.get(name, name)]
        served = self.plain = save_checkpoint(folder / name, vocab_size=SMALL_VOCABULARY, **config)
        if name == "fp8":
            served = save_fp8(folder / "codes", self.plain)
        if name == "wrapped":
            save_wrapped(served)
        flags = ("--enable-lora", "--dtype", "float32", "--self-check", "full", "--threads", 1)
        self.server = stack.enter_context(serve(served, *flags, env=UPDATING))
        self.without = trace(self.server, PROMPT, new_tokens=4)

    def assert_matches_peft(self, adapter, reference=None):
        """`reference` gives peft's logits for some tokens, if not for this base and adapter."""
        load_adapter(self.server, "tuned", adapter, load_inplace=True)
        actual = trace(self.server, PROMPT, new_tokens=4, model="tuned")
        exact = (reference or functools.partial(peft_logits, self.plain, adapter))(actual.tokens)
        assert errors(actual.rows, exact).max() <= FLOAT32_TOLERANCE
        # Otherwise a program that ignored the adapter would have passed.
        assert errors(self.without.rows, exact)[: len(PROMPT)].max() > PLAINLY_DIFFERENT

    def refused(self, adapter):
        response = post_adapter(self.server, "bad", adapter, load_inplace=True)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: Base(name, tmp_path_factory.mktemp("base"), stack))


def save_unstacked(folder, base, targets):
    """As peft saves an adapter under transformers 4, where experts and routers are linears."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in safetensors.torch.load_file(base / WEIGHTS).items():
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            for part, shape in {"A": (5, weight.shape[1]), "B": (weight.shape[0], 5)}.items():
                noise = torch.randn(shape, generator=generator) / (3 * shape[1]) ** 0.5
                tensors[f"base_model.model.{module}.lora_{part}.weight"] = noise
    assert any(".experts.0." in name for name in tensors)
    safetensors.torch.save_file(tensors, folder / TENSORS)
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 7, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


def drop_tensors(folder, part):
    with editing_tensors(folder / TENSORS) as tensors:
        for name in [name for name in tensors if part in name]:
            del tensors[name]
    return folder


@pytest.mark.parametrize(("base", "feature"), [(b, f) for b in CASES for f in CASES[b]])
def test_feature_matches_peft(bases, base, feature, tmp_path):
    bases(base).assert_matches_peft(save_adapter(tmp_path, bases(base).plain, **FEATURES[feature]))


@pytest.mark.parametrize(("base", "targets"), [("moe", [*PROJECTIONS, "gate"]), ("fp8", MLP)])
def test_each_expert_may_have_tensors_of_its_own(bases, base, targets, tmp_path):
    bases(base).assert_matches_peft(save_unstacked(tmp_path, bases(base).plain, targets))


@pytest.mark.parametrize(
    ("base", "release"),
    [("moe", "0.18.1"), ("square", None), ("square", "0.18.1"), ("square", "0.19.0")],
)
def test_stacks_of_an_older_peft_lie_the_other_way(bases, base, release, tmp_path):
    """Until 0.19.1 peft took a stack's outputs for its inputs. If square, no shape shows that."""
    new = save_adapter(tmp_path / "new", bases(base).plain, **parameters(*STACKS))
    old = shutil.copytree(new, tmp_path / "old")
    experts = EXPERTS["num_experts"]
    with editing_tensors(old / TENSORS) as tensors, editing_json(old / CONFIG) as config:
        config["peft_version"] = release
        for a, b in [(name, name.replace("_A", "_B")) for name in tensors if "lora_A" in name]:
            down, up = (
                tensors[a].unflatten(0, (experts, -1)),
                tensors[b].unflatten(1, (-1, experts)),
            )
            tensors[a] = up.permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[b] = down.permute(2, 1, 0).flatten(1, 2).contiguous()
    bases(base).assert_matches_peft(old, functools.partial(peft_logits, bases(base).plain, new))


@pytest.mark.parametrize(("trained", "served"), [("3.5", "wrapped"), ("wrapped", "3.5")])
def test_the_class_that_is_served_need_not_be_the_one_trained(bases, trained, served, tmp_path):
    plain, kind = bases(trained).plain, WRAPPED if trained == "wrapped" else TEXT_ONLY
    save_adapter(tmp_path, plain, kind=kind, modules_to_save=NORMS[1:], **EVERYTHING)
    names = safetensors.torch.load_file(tmp_path / TENSORS)
    assert {"language_model" in name for name in names} == {trained == "wrapped"}
    reference = functools.partial(peft_logits, plain, tmp_path, kind=kind)
    bases(served).assert_matches_peft(tmp_path, reference)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--threads 3", marks=pytest.mark.sanitize),
        "--quantization int4 --max-num-batched-tokens 13 --threads 2",
    ],
)
def test_adapters_and_the_base_share_a_batch_and_keep_their_bits(bases, flags, tmp_path):
    plain = bases("3.5").plain
    adapters = {
        name: save_adapter(tmp_path / name, plain, seed, r=3 + seed, **FEATURES[name])
        for seed, name in enumerate(["everything", "down", "router"])
    }
    requests = [(model, length) for length in (1, 7, 150) for model in [str(plain), *adapters]]

    def answer(server, model, length):
        body = FIELDS | {"model": model, "prompt": random_prompt(length), "max_tokens": 40}
        return server.call(PATH, **body)["choices"]

    arguments = (plain, COLD, *flags.split())
    lora = ("--max-loras", 3, *lora_flags(adapters))
    with Server(*arguments) as bare, Server(*arguments, *lora) as server:
        alone = [answer(server if one[0] in adapters else bare, *one) for one in requests]
        with ThreadPoolExecutor(len(requests)) as pool:
            assert list(pool.map(lambda one: answer(server, *one), requests)) == alone
    assert len({str(one) for one in alone}) == len(requests)


@pytest.fixture(scope="module")
def everything(bases, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("everything"), bases("3.5").plain, **EVERYTHING)


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ("1.mlp.experts.", "layers.1.mlp.experts."),
        ("1.mlp.experts.base_layer.", "layers.1.mlp.experts.gate_up_proj"),
        ("1.mlp.experts.lora_B", "no lora_B for model.layers.1.mlp.experts"),
        ("2.mlp.gate.", "layers.2.mlp.gate"),
        ("2.linear_attn.in_proj_a.", "layers.2.linear_attn.in_proj_a"),
    ],
)
def test_missing_tensors_are_named(bases, everything, part, named, tmp_path):
    draft = shutil.copytree(everything, tmp_path / "draft")
    assert named in bases("3.5").refused(drop_tensors(draft, part))


@pytest.mark.parametrize("part", ["1.mlp.experts.4.up_proj", "layers.2.mlp.experts."])
def test_missing_tensors_of_single_experts_are_named(bases, part, tmp_path):
    save_unstacked(tmp_path, bases("moe").plain, MLP)
    assert part in bases("moe").refused(drop_tensors(tmp_path, part))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"target_modules": ["q_proj", "conv1d"], "r": 166}, "linear_attn.conv1d"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["conv1d"]}, "linear_attn.conv1d"),
        (parameters(*STACKS, r=17), "rank is 17, and --max-lora-rank is 16"),
    ],
)
def test_what_cannot_be_honoured_is_named(bases, options, named, tmp_path):
    assert named in bases("3.5").refused(save_adapter(tmp_path, bases("3.5").plain, **options))


def test_the_stacks_of_another_model_are_refused(bases, tmp_path):
    save_adapter(tmp_path, bases("square").plain, **parameters(*STACKS))
    assert "mlp.experts.lora_A.weight has the shape" in bases("moe").refused(tmp_path)

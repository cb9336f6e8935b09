"""Experts may be stored one by one, stacked, or stacked and transposed."""

from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness.adapters import lora_flags, peft_logits, save_adapter
from harness.checkpoints import save_checkpoint, tiny_model, tiny_tokenizer
from harness.compiled import compile_model
from harness.editing import editing_json, editing_tensors
from harness.logits import (
    FLOAT32_TOLERANCE,
    SMALL_VOCABULARY,
    assert_identical,
    errors,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.program import refusal
from harness.quantizers.layers import WEIGHTS, stored_tensors
from harness.steering import variant

EXPERTS = "model.layers.1.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
STACKS = ("experts.gate_up_proj", "experts.down_proj")


def traced(folder, *flags):
    with serve(folder, *flags) as server:
        return [trace(server, random_prompt(21), new_tokens=3)]


def save(folder, stacked, dtype=torch.bfloat16, **config):
    model = tiny_model("qwen3_5_moe_text", vocab_size=SMALL_VOCABULARY, **config).to(dtype)
    model.save_pretrained(folder, save_original_format=not stacked)
    tiny_tokenizer().save_pretrained(folder)
    assert (GATE_UP in stored_tensors(folder)) == stacked
    return folder


@pytest.mark.parametrize(
    ("width", "dtype"),
    [pytest.param(69, "bfloat16", marks=pytest.mark.sanitize), (39, "float32"), (78, "float16")],
    ids=["oblong", "square gate and up", "square down"],
)
def test_layout_changes_nothing(tmp_path, width, dtype):
    config = {"moe_intermediate_size": width, "dtype": getattr(torch, dtype)}
    apart, stacked = (save(tmp_path / str(one), one, **config) for one in (False, True))
    with editing_tensors(variant(stacked, tmp_path / "turned", {}) / WEIGHTS) as tensors:
        tensors |= {n: one.mT.contiguous() for n, one in tensors.items() if n.endswith(STACKS)}
    for flags in [(), ("--quantization", "int4"), ("--device", "reference")]:
        expected = traced(apart, *flags)
        for folder in [stacked, tmp_path / "turned"]:
            assert_identical(traced(folder, *flags), expected)


@pytest.mark.sanitize
def test_gpt_oss_in_mxfp4_as_it_is_published(tmp_path):
    """transformers reads such codes back, which gives the twin."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "vocab_size": SMALL_VOCABULARY}
    twin = save_checkpoint(tmp_path / "twin", "gpt_oss", **sizes)
    folder, generator = variant(twin, tmp_path / "mxfp4", {}), torch.Generator().manual_seed(0)
    with editing_json(folder / "config.json") as config:
        spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        config["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [*spared, "lm_head"],
        }
    with editing_tensors(twin / WEIGHTS) as plain, editing_tensors(folder / WEIGHTS) as packed:
        for name in [name for name in plain if name.endswith(STACKS)]:
            experts, inputs, outputs = packed.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, groups, generator=generator, dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    (exact,) = traced(folder, "--device", "reference")
    assert errors(exact.rows, transformers_logits(twin, exact.tokens)).max() <= FLOAT32_TOLERANCE
    expected = traced(folder)
    assert_identical(traced(compile_model(folder, tmp_path / "compiled"), "-tp", 3), expected)


def test_an_adapter_of_gpt_oss_s_interleaved_experts(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "gpt_oss", torch.float32)
    stacks = [f"mlp.{name}" for name in STACKS]
    adapter = save_adapter(tmp_path, folder, target_modules=["q_proj"], target_parameters=stacks)
    with serve(folder, *lora_flags({"tuned": adapter})) as server:
        actual = trace(server, random_prompt(21), model="tuned")
    expected = peft_logits(folder, adapter, actual.tokens)
    assert errors(actual.rows, expected).max() <= FLOAT32_TOLERANCE


def test_an_adapter_of_what_latent_attention_absorbs_is_refused(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "deepseek_v3")
    adapter = save_adapter(tmp_path, folder, target_modules=["kv_b_proj"])
    assert "kv_b_proj, which latent attention" in refusal(folder, *lora_flags({"tuned": adapter}))


def test_deepseek_s_mtp_layer_is_set_aside(tmp_path):
    folder = save_checkpoint(tmp_path, "deepseek_v3", vocab_size=SMALL_VOCABULARY)
    expected = traced(folder)
    with editing_tensors(folder / WEIGHTS) as tensors:
        for name in ["eh_proj", "enorm", "shared_head.head"]:
            tensors[f"model.layers.3.{name}.weight"] = torch.ones(4, 4)
    assert_identical(traced(folder), expected)


def save_stacked_fp8(folder, block, width=66):
    """Returns a twin of it. Only the experts are quantized, as no other size suits the blocks."""
    twin = save(folder / "twin", True, torch.float32, moe_intermediate_size=width)
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    with editing_json(variant(twin, folder / "fp8", {}) / "config.json") as stored:
        stored["quantization_config"] = config.to_dict()
    with editing_tensors(twin / WEIGHTS) as plain, editing_tensors(folder / "fp8" / WEIGHTS) as fp8:
        for name in [name for name in plain if name.endswith(STACKS)]:
            fp8 |= Fp8Quantize(quantizer).convert({name: plain[name]})
            codes, scales = fp8[name], fp8[f"{name}_scale_inv"]
            plain[name] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return folder / "fp8", twin


@pytest.mark.parametrize("block", [(3, 6), None], ids=["blocks", "a scale for each expert"])
def test_stacked_fp8_is_exactly_transformers(tmp_path, block):
    assert_identical(
        *(traced(f, "--device", "reference") for f in save_stacked_fp8(tmp_path, block))
    )


def transposed(source, folder):
    """A copy in which each stack's codes and scales have their last two axes exchanged."""
    with editing_tensors(variant(source, folder, {}) / WEIGHTS) as tensors:
        for name in [name for name in tensors if name.removesuffix("_scale_inv").endswith(STACKS)]:
            tensors[name] = tensors[name].mT.contiguous()
    return folder


@pytest.mark.parametrize(
    ("block", "scale_type"),
    [
        pytest.param((3, 6), torch.float32, marks=pytest.mark.sanitize, id="blocks"),
        pytest.param((6, 6), torch.bfloat16, id="narrow scales"),
        pytest.param(None, torch.float32, id="a scale for each expert"),
    ],
)
def test_fp8_may_be_transposed_with_its_scales(tmp_path, block, scale_type):
    folder, _ = save_stacked_fp8(tmp_path, block)
    with editing_tensors(folder / WEIGHTS) as tensors:
        tensors |= {n: one.to(scale_type) for n, one in tensors.items() if n.endswith("_inv")}
    turned = transposed(folder, tmp_path / "turned")
    for flags in [(), ("-tp", 2), ("--device", "reference")]:
        assert_identical(traced(turned, *flags), traced(folder, *flags))


def test_square_tables_of_scales_lie_as_their_codes_do(tmp_path):
    folder, twin = save_stacked_fp8(tmp_path, (26, 26), width=78)
    assert stored_tensors(folder)[f"{DOWN}_scale_inv"].shape == (7, 3, 3)
    turned = transposed(folder, tmp_path / "turned")
    assert_identical(*(traced(f, "--device", "reference") for f in (turned, twin)))


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacked")
    fp8, plain = save_stacked_fp8(folder, (3, 6))
    return {"fp8": fp8, "plain": plain, "turned": transposed(fp8, folder / "turned")}


SCALES = f"{GATE_UP}_scale_inv"
# The tensor, what becomes of it, and what the message holds.
DAMAGE = {
    "no down": ("plain", DOWN, None, DOWN),
    "no gate and up": ("plain", GATE_UP, None, EXPERTS),
    "an expert short": ("plain", DOWN, lambda one: one[:-1], DOWN),
    "a row short": ("plain", GATE_UP, lambda one: one[:, :-1], GATE_UP),
    "only one transposed": ("plain", GATE_UP, lambda one: one.mT, GATE_UP),
    "flat": ("plain", DOWN, lambda one: one.flatten(0, 1), DOWN),
    "integers": ("plain", DOWN, lambda one: one.int(), DOWN),
    "stored twice": ("plain", f"{EXPERTS}.2.up_proj.weight", lambda _: torch.ones(66, 78), GATE_UP),
    "stray scales": ("plain", SCALES, lambda _: torch.ones(7, 44, 13), EXPERTS),
    "no scales": ("fp8", SCALES, None, EXPERTS),
    "scales an expert short": ("fp8", SCALES, lambda one: one[:-1], SCALES),
    "scales a row short": ("fp8", SCALES, lambda one: one[:, :-1], SCALES),
    "scales transposed": ("fp8", SCALES, lambda one: one.mT, SCALES),
    "all but the scales transposed": ("turned", SCALES, lambda one: one.mT, SCALES),
    "transposed scales a column short": ("turned", SCALES, lambda one: one[..., :-2], SCALES),
}


@pytest.mark.parametrize(("kind", "name", "change", "named"), DAMAGE.values(), ids=DAMAGE)
def test_broken_stack_is_refused_by_name(stacked, tmp_path, kind, name, change, named):
    with editing_tensors(variant(stacked[kind], tmp_path, {}) / WEIGHTS) as tensors:
        original = tensors.pop(name, None)
        if change:
            tensors[name] = change(original).contiguous()
    assert named in refusal(tmp_path)


def test_block_that_spans_gate_and_up_is_refused(tmp_path):
    folder, _ = save_stacked_fp8(tmp_path, (2, 6))
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["weight_block_size"] = [4, 6]
    assert "gate_up_proj_scale_inv has a block of 4 rows that spans" in refusal(folder)

"""Every tensor type means what the gguf package says, in any mix and with the same bits."""

import json

import numpy as np
import pytest

from harness import pairwise
from harness.accelerator import on_device
from harness.adapters import lora_flags, save_adapter
from harness.compiled import MANIFEST, compile_model
from harness.ggufs import QUANTIZED, VOCABULARY, save_gguf, with_types
from harness.gpu import PORTABLE, UNCHECKED, emulated
from harness.logits import (
    FLOAT32_TOLERANCE,
    assert_identical,
    errors,
    instruction_sets,
    prefill,
    random_prompt,
    serve,
    traces,
)
from harness.speculation import speculating

PROMPTS = [[token % VOCABULARY for token in random_prompt(length)] for length in (40, 5)]
TOKENS = PROMPTS[0]
FLOAT32 = ("--dtype", "float32")
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 8, "head_dim": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_value_heads": 4, "linear_value_head_dim": 64}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
SHAPES = {
    "llama": (WIDE | HEADS,),
    "qwen3_5_moe_text": (WIDE | HEADS | HYBRID | EXPERTS, "--no-mtp"),
}
MIXED = [*QUANTIZED, "F16"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return {
        family: save_gguf(tmp_path_factory.mktemp(family), family, *flags, **shape)
        for family, (shape, *flags) in SHAPES.items()
    }


def rows_of(path, *flags, env=None):
    with serve(path, *flags, env=env) as server:
        return prefill(server, TOKENS)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_its_weights_are_exactly_those_of_the_gguf_package(converted, tmp_path, kind):
    path, twin = with_types(converted["llama"], tmp_path / "model.gguf", [kind])
    exact = rows_of(twin, "--device", "reference")
    np.testing.assert_array_equal(rows_of(path, "--device", "reference"), exact)
    assert errors(rows_of(path, *FLOAT32), exact).max() <= FLOAT32_TOLERANCE


@pytest.mark.parametrize("family", SHAPES)
def test_a_mix_is_right_as_a_file_and_compiled(converted, tmp_path, family):
    path, twin = with_types(converted[family], tmp_path / "model.gguf", MIXED)
    exact = rows_of(twin, "--device", "reference")
    compiled = compile_model(path, tmp_path / "compiled")
    assert json.loads((compiled / MANIFEST).read_text())["format"] == 2
    np.testing.assert_array_equal(rows_of(compiled, "--device", "reference", *FLOAT32), exact)
    assert errors(rows_of(path, *FLOAT32), exact).max() <= FLOAT32_TOLERANCE


def test_a_mix_is_right_on_an_accelerator(converted, tmp_path):
    path, twin = with_types(converted["llama"], tmp_path / "model.gguf", MIXED)
    sizes = ["--no-enable-bucketing", "--max-model-len", 64, "--max-num-seqs", 1, *UNCHECKED]
    rows = rows_of(path, *FLOAT32, *on_device(tmp_path / "programs"), *sizes)
    assert errors(rows, rows_of(twin, "--device", "reference")).max() <= FLOAT32_TOLERANCE


AXES = {
    "family": list(SHAPES),
    "dtype": ["auto", "bfloat16"],
    "adapter": ["base", "lora"],
    "device": [*instruction_sets(), "cuda"],
    "ranks": [(1, 1), (2, 1), (1, 2)],
    "drafts": ["none", "ngram"],
    "source": ["file", "compiled"],
}


@pytest.mark.parametrize(
    "cell", pairwise.cover(AXES, []), ids=lambda cell: "-".join(map(str, cell.values()))
)
def test_cell(converted, tmp_path, cell):
    path, _ = with_types(converted[cell["family"]], tmp_path / "model.gguf", MIXED)
    flags, fields = ["--dtype", cell["dtype"]], {"new_tokens": 4}
    if cell["adapter"] == "lora":
        base = converted[cell["family"]].with_name("model")
        adapter = save_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "o_proj"])
        flags += lora_flags({"tuned": adapter})
        fields["model"] = "tuned"
    with serve(path, *flags, "--threads", 1) as server:
        alone = [traces(server, [prompt], **fields)[0] for prompt in PROMPTS]

    model = [path, *flags]
    if cell["source"] == "compiled":
        model = [compile_model(path, tmp_path / "compiled", *flags)]
    tensor, pipeline = cell["ranks"]
    model += ["-tp", tensor, "-pp", pipeline, *speculating(cell["drafts"], prompt_lookup_min=1)]
    env = {"ISOLINE_ISA": cell["device"]}
    if cell["device"] == "cuda":
        model, env = [*model, *PORTABLE, *UNCHECKED], emulated(gpus=2)
    with serve(*model, env=env) as server:
        assert_identical(traces(server, PROMPTS, **fields), alone)

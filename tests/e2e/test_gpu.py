"""On the emulated GPU: the CPU's bits with portable numerics, and one answer with native ones."""

import dataclasses
import json

import numpy as np
import pytest

from harness import pairwise
from harness.checkpoints import save_checkpoint
from harness.compiled import compile_model, contents
from harness.families import MIXTURES
from harness.gpu import CUDA, PORTABLE, UNCHECKED, emulated
from harness.logits import (
    SMALL_VOCABULARY,
    assert_identical,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
)
from harness.matrix import IMPOSSIBLE, MODEL_AXES, combine, prepare, rounding_of, with_every_family
from harness.mixtures import choose_all_experts
from harness.program import Server
from harness.ranks import Cluster, mpirun
from harness.rounding import assert_explained
from harness.speculation import OFF, draft_counts, speculating
from harness.watching import metric

AXES = {name: list(values) for name, values in MODEL_AXES.items()}
AXES |= {"sm": [90, 80], "source": ["checkpoint", "compiled"], "chunk": [4096, 13]}
AXES |= {"ranks": ["1x1", "3x1", "2x2"], "cpu_moe": [0, 2]}
# Every value of every axis is in one of these. All pairs take too long for each run.
CELLS = """
    llama bfloat16 bfloat16 tied full plain usual auto lora 90 checkpoint 4096 1x1 0
    qwen3 float16 float16 own window plain usual fp8_e4m3 dora 80 compiled 13 3x1 0
    phi3 bfloat16 float32 own window plain usual auto base 90 checkpoint 13 2x2 0
    qwen2 bfloat16 bfloat16 own full ct-fp8-channel usual fp8_e5m2 base 80 checkpoint 13 1x1 2
    qwen3_moe float16 float16 tied full ct-fp8-block usual auto lora 90 compiled 4096 1x1 0
    mistral bfloat16 bfloat16 own window ct-w8a8-asymmetric 16 auto base 90 checkpoint 4096 1x1 0
    llama float32 float32 own full ct-w8-48-asymmetric 8 auto base 80 compiled 13 1x1 0
    qwen3_5_moe_text bfloat16 bfloat16 tied full ct-w4-128 usual auto base 90 compiled 4096 3x1 0
    qwen2 float16 float16 own window ct-w4-24-asymmetric usual auto lora 80 checkpoint 4096 1x1 0
    qwen3_moe bfloat16 float32 own full ct-w4-group-order usual auto base 90 checkpoint 13 1x1 2
    qwen3_5_text bfloat16 bfloat16 own full ct-nvfp4 usual fp8_e4m3 dora 90 compiled 13 2x2 0
    mistral bfloat16 float16 own full ct-mxfp4 16 fp8_e5m2 base 80 checkpoint 4096 1x1 0
    qwen3_next float32 bfloat16 tied full fp8 usual auto lora 90 checkpoint 13 2x2 2
    phi3 bfloat16 bfloat16 own full int8 usual auto base 80 checkpoint 4096 1x1 0
    qwen3_5_moe_text bfloat16 bfloat16 tied full int4 8 auto base 90 compiled 13 1x1 0
"""
ROWS = [[int(w) if w.isdigit() else w for w in line.split()] for line in CELLS.strip().split("\n")]
QUICK = with_every_family([dict(zip(AXES, row, strict=True)) for row in ROWS])
# One rank normalizes a single head of values, and another several.
QUICK += [dict(zip(AXES, ROWS[0], strict=True)) | {"family": "gemma4_text", "ranks": "2x2"}]
PAIRS = [pytest.param(cell, marks=pytest.mark.long) for cell in pairwise.cover(AXES, IMPOSSIBLE)]

# While decoding, these cross the end of a cache block and the split at position 256.
PROMPTS = [random_prompt(length) for length in (1, 58, 250, 17)]
NEW_TOKENS = 12
SAMPLING = {"temperature": 1.3, "top_k": 50, "top_p": 0.95, "frequency_penalty": 0.5, "seed": 7}


def fingerprint(server):
    return server.call("/v1/completions", prompt=[1], max_tokens=1)["system_fingerprint"]


@pytest.mark.parametrize("cell", QUICK + PAIRS, ids=lambda c: "-".join(map(str, c.values())))
def test_cell(tmp_path, cell):
    model = prepare(tmp_path, cell)
    flags, fields = (
        (*combine({axis: cell[axis] for axis in MODEL_AXES}).flags, *model.lora),
        model.fields,
    )
    prompts, env = [random_prompt(length) for length in (66, 5)], emulated(sm=cell["sm"], gpus=2)
    tensor, pipeline = cell["ranks"].split("x")
    plain = [model.folder, *flags, "--n-cpu-moe", cell["cpu_moe"]]
    served = [*plain, "--max-num-batched-tokens", cell["chunk"], "-tp", tensor, "-pp", pipeline]
    if cell["source"] == "compiled":
        served[: 1 + len(flags)] = [compile_model(model.folder, tmp_path / "compiled", *flags)]

    with serve(*plain) as cpu, serve(*served, *PORTABLE, *UNCHECKED, env=env) as gpu:
        assert_identical(*(traces(each, prompts, 4, **fields, **SAMPLING) for each in (gpu, cpu)))
        assert fingerprint(gpu) == fingerprint(cpu)

    with serve(*served, *CUDA, env=env) as server:
        actual = traces(server, prompts, 4, **fields)[0]
    with serve(*plain, *CUDA, *UNCHECKED, env=env) as server:
        np.testing.assert_array_equal(prefill(server, actual.tokens, **fields), actual.rows)
    if cell["family"] in MIXTURES:
        choose_all_experts(model.folder, model.plain)
        with serve(*plain, *CUDA, *UNCHECKED, env=env) as server:
            actual = trace(server, prompts[0], 4, **fields)
    reference = ("--device", "reference", *MODEL_AXES["format"][cell["format"]].flags)
    with serve(model.folder, *reference, *model.lora) as server:
        exact = prefill(server, actual.tokens, **fields)
    rounding = dataclasses.replace(rounding_of(cell, model.integer_layers), adapter=model.adapter)
    assert_explained(actual, exact, model.plain, rounding)


@dataclasses.dataclass
class Baseline:
    """Each prompt's sampled continuation with native numerics, computed alone and cold."""

    folder: object
    flags: tuple

    def __post_init__(self):
        with self.serve("--no-enable-prefix-caching", "--no-async-scheduling", *OFF) as server:
            self.traces = [self.sample(server, [prompt])[0] for prompt in PROMPTS]

    def serve(self, *flags, env=None):
        flags = (*CUDA, *self.flags, *UNCHECKED, *flags)
        return serve(self.folder, *flags, env=emulated() | (env or {}))

    def sample(self, server, prompts, new_tokens=NEW_TOKENS, **fields):
        return traces(server, prompts, new_tokens, **SAMPLING | fields)


@pytest.fixture(
    scope="module",
    params=["", pytest.param("-q int4 --kv-cache-dtype fp8_e4m3", marks=pytest.mark.long)],
)
def baseline(request, tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    config = {"vocab_size": SMALL_VOCABULARY, "attention_bias": True, "num_hidden_layers": 2}
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), **config, **window)
    return Baseline(folder, tuple(request.param.split()))


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ((), {}),
        (("--max-num-batched-tokens", 7), {}),
        (("--max-num-batched-tokens", 100, "--max-num-seqs", 3), {"ISOLINE_CUDA_GRAPHS": 0}),
        (speculating("ngram", prompt_lookup_min=1), {"ISOLINE_CUDA_TILE": 8}),
        ((), {"ISOLINE_EMULATED_SM": 120}),
    ],
    ids=["batch", "chunks", "no graphs", "drafts and large tiles", "another GPU of the class"],
)
def test_setting_changes_nothing(baseline, flags, env):
    with baseline.serve(*flags, env=env) as server:
        assert_identical(baseline.sample(server, PROMPTS), baseline.traces)


@pytest.mark.parametrize(
    ("ranks", "stages", "way"), [(3, 1, "through their hosts"), (4, 2, "through NCCL")]
)
def test_processes_change_nothing(baseline, tmp_path, ranks, stages, way):
    """Three have to share GPUs, which NCCL does not allow."""
    env = emulated(gpus=4 if ranks == 4 else 2) | {"TMPDIR": tmp_path}
    flags = (*CUDA, *baseline.flags, "-pp", stages)
    with Cluster(mpirun(ranks), baseline.folder, *flags, env=env) as server:
        assert_identical(baseline.sample(server, PROMPTS[:2]), baseline.traces[:2])
        assert f"the GPUs exchange {way}" in server.log


def test_a_draft_model_runs_on_the_gpu_and_changes_nothing(baseline):
    drafts = speculating("draft_model", model=str(baseline.folder), num_speculative_tokens=3)
    with baseline.serve(*drafts) as server:
        assert_identical(baseline.sample(server, PROMPTS[:2]), baseline.traces[:2])
        assert min(draft_counts(server)) > 0


def test_a_cached_prefix_changes_nothing(baseline):
    with baseline.serve() as server:
        baseline.sample(server, PROMPTS[1:2])
        expected = baseline.traces[1]
        actual = trace(server, expected.tokens[:-1], 1, prompt_logprobs=None)
        assert metric(server, "prefix_cache_hits_total") > 0
    np.testing.assert_array_equal(actual.rows, expected.rows[-1:])


def test_preemption_changes_nothing(baseline):
    with baseline.serve("--num-gpu-blocks-override", 8) as server:
        actual = baseline.sample(server, PROMPTS[1:2] * 2)
        assert "preempted" in server.log
    assert_identical(actual, baseline.traces[1:2] * 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 5, "prompt_logprobs": 2, "n": 2, "min_p": 0.1},
        {"structured_outputs": {"regex": "[a-f]{5,9}!"}, "logprobs": 1},
        {"logit_bias": {"7": 5}, "repetition_penalty": 1.5, "min_tokens": 8, "bad_words": ["e"]},
        {"allowed_token_ids": [5, 9, 300], "presence_penalty": 1, "temperature": 0},
    ],
    ids=json.dumps,
)
def test_sampling_on_the_device_gives_the_cpus_reply(tiny_checkpoint, fields):
    body = {"prompt": "The quick brown fox", "max_tokens": 10, "seed": 3} | fields
    with Server(tiny_checkpoint) as cpu, Server(tiny_checkpoint, *PORTABLE, env=emulated()) as gpu:
        expected, actual = (each.call("/v1/completions", **body)["choices"] for each in (cpu, gpu))
    assert actual == expected


def test_the_fingerprint_names_the_class_of_arithmetic(tiny_checkpoint):
    def of(*flags, env=None):
        with Server(tiny_checkpoint, *flags, *UNCHECKED, env=env) as server:
            return fingerprint(server)

    ampere, ada, hopper, blackwell = (of(*CUDA, env=emulated(sm=sm)) for sm in (80, 89, 90, 120))
    assert (ampere, hopper) == (ada, blackwell)
    assert len({of(), ampere, hopper}) == 3


def test_where_experts_are_enters_the_fingerprint_only_if_it_can_change_bits(tmp_path):
    def outcome(*flags):
        with serve(model, *CUDA, *UNCHECKED, *flags, env=emulated()) as server:
            return fingerprint(server), trace(server, PROMPTS[3], 2).rows.tobytes()

    model = save_checkpoint(tmp_path, "qwen3_moe")
    assert outcome("-q", "int4") == outcome("-q", "int4", "--cpu-moe")
    assert len({outcome(*flags)[0] for flags in [(), ("--n-cpu-moe", 1), ("--cpu-moe",)]}) == 3


@pytest.mark.parametrize("flags", [(), CUDA])
def test_compile_writes_the_same_bytes_with_a_gpu(tiny_checkpoint, tmp_path, flags):
    with_gpu = compile_model(tiny_checkpoint, tmp_path / "a", "-q", "int4", *flags, env=emulated())
    without = compile_model(tiny_checkpoint, tmp_path / "b", "-q", "int4")
    assert contents(with_gpu) == contents(without)

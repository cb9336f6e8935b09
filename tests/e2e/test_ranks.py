"""Ranks in one process: any degree gives the bits of one, and each has its place and its share."""

import re
import subprocess

import pytest

from harness.adapters import lora_flags
from harness.checkpoints import save_checkpoint
from harness.demo import LOGITS, demo, lines_starting
from harness.editing import editing_tensors, write_config
from harness.inspecting import inspect, report_of
from harness.logits import assert_identical, random_prompt, serve, traces
from harness.program import BINARY, ROOT, Server, misuse, refusal, run
from harness.steering import variant

PROMPTS = [random_prompt(length) for length in (70, 5)]
SHAPE = [ROOT / "benchmarks/shapes/qwen3-0.6b", "--load-format", "dummy"]


def answers(server, models=(None,)):
    return [one for model in models for one in traces(server, PROMPTS, model=model)]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next", "qwen3_5_moe_text"])
def test_degrees_that_divide_nothing_or_outnumber_the_heads(tmp_path, family):
    save_checkpoint(tmp_path, family)
    with serve(tmp_path) as server:
        expected, fingerprint = answers(server), server.call("/v1/completions", prompt=[1])
    for tensor, pipeline in [(3, 1), (5, 1), (8, 1), (1, 3), (3, 2)]:
        with serve(tmp_path, "-tp", tensor, "-pp", pipeline, "--self-check", "full") as server:
            assert f", {tensor * pipeline} ranks" in server.log
            assert_identical(answers(server), expected)
            reply = server.call("/v1/completions", prompt=[1])
            assert reply["system_fingerprint"] == fingerprint["system_fingerprint"]


@pytest.mark.sanitize
def test_every_kind_of_adapter(tiny_checkpoint, tiny_adapters):
    flags, models = lora_flags(tiny_adapters), [None, *tiny_adapters, "plain"]
    with serve(tiny_checkpoint, *flags) as server:
        expected = answers(server, models)
    with serve(tiny_checkpoint, *flags, "-tp", 3, "-pp", 2, "--max-cpu-loras", 1) as server:
        assert_identical(answers(server, models), expected)


def test_embeddings(tiny_checkpoint):
    def embed(*flags):
        with Server(tiny_checkpoint, "--runner", "pooling", *flags) as server:
            return server.call("/v1/embeddings", input=PROMPTS)["data"]

    assert embed("-tp", 3, "-pp", 2) == embed()


def test_logit_matching_reports_each_op_of_the_whole_model(tiny_checkpoint, tmp_path):
    def outcome(name, *flags):
        result = demo(tiny_checkpoint, *LOGITS, "--report", tmp_path / name, *flags)
        return lines_starting(("Actual", "Output"), result.stdout), (tmp_path / name).read_text()

    alone, (lines, report) = outcome("one"), outcome("six", "--tp-degree", 3, "--pp-degree", 2)
    assert lines == alone[0]
    assert re.findall(r"model\.layers\.[\w.]+", report) == re.findall(
        r"model\.layers\.[\w.]+", alone[1]
    )


def test_a_profile_shows_the_exchanges(tiny_checkpoint):
    flags = "-tp 2 --profile --repeats 1 --prompt-tokens 0 --decode-tokens 2 --batch-sizes 1"
    result = run("bench", tiny_checkpoint, *flags.split())
    assert "layers.*.mlp.residual.gather (all_gather)" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        ("", ["2 threads on NUMA node 0", "2 threads on NUMA node 1", "2 threads on NUMA node 2"]),
        ("-tp 2", ["2 threads on NUMA node 0", "4 threads on NUMA node 1, 2"]),
        ("-tp 6", [f"1 threads on NUMA node {node}" for node in [0, 0, 1, 1, 2, 2]]),
        ("-pp 2 --threads 3", [f"1 threads on NUMA node {node}" for node in [0, 1, 2] * 2]),
        ("-tp 1", []),
        ("--threads 1", []),
    ],
)
def test_placement_on_three_nodes(tiny_checkpoint, flags, places):
    env = {"HWLOC_SYNTHETIC": "package:3 [numa] core:2 pu:2"}
    with Server(tiny_checkpoint, *flags.split(), env=env) as server:
        assert re.findall(r"rank \d+: (.+)", server.log) == places
        assert len(server.complete([5], ignore_eos=True)["token_ids"]) == 16


def test_each_rank_has_its_share_of_weights_and_cache():
    whole = report_of(*SHAPE)["memory"]["weights"]
    cache = 28 * 8 * 2 * 128 * 2
    for ranks in [4, 16]:
        shares = report_of(*SHAPE, "-tp", ranks)["ranks"]
        assert [one["weights"] for one in shares] == [pytest.approx(whole / ranks, 0.1)] * ranks
        assert {one["cache_per_token"] for one in shares} == {cache // min(ranks, 8)}
    # Four gathers in each layer, the embedding, the order and the logits.
    assert "115 exchanges" in inspect(*SHAPE, "-tp", 4)


def test_an_error_in_one_ranks_share_names_it(tiny_checkpoint, tmp_path):
    with editing_tensors(variant(tiny_checkpoint, tmp_path, {}) / "model.safetensors") as tensors:
        tensors["model.layers.2.mlp.up_proj.weight"][-1, 0] = float("nan")
    message = refusal(tmp_path, "-pp", 3, "-q", "fp8")
    assert "rank 2: tensor model.layers.2.mlp.up_proj.weight is not finite" in message
    assert "self-check failed at model.layers.2.mlp" in refusal(tmp_path, "-tp", 3)


def test_degrees_past_the_limits_are_refused(tiny_checkpoint):
    assert "--tensor-parallel-size must be" in misuse("-tp", 257)
    assert "384 ranks are asked for" in refusal(tiny_checkpoint, "-tp", 128, "-pp", 3)
    assert "4 stages needs as many layers, and the model has 3" in refusal(
        tiny_checkpoint, "-pp", 4
    )


def test_other_machines_matter_only_if_the_model_needs_them(tiny_checkpoint, tmp_path):
    line = r"mpirun -np 4 .*--map-by node --bind-to none isoline serve \S+ --tensor-parallel-size 4"
    with Server(tiny_checkpoint, "-tp", 4, "--nnodes", 2) as server:
        assert re.search(f"warning .*{line}", server.log)
    for flags in [["--node-rank", 1], ["--headless"]]:
        assert re.search(line, refusal(tiny_checkpoint, "-tp", 4, "--nnodes", 2, *flags))

    write_config(tmp_path, "qwen3", hidden_size=2**16, intermediate_size=2**18)
    huge = [tmp_path, "--load-format", "dummy", "-tp", 4, "--api-key", "secret"]
    assert "mpirun" not in refusal(*huge)
    message = refusal(*huge, "--distributed-executor-backend", "ray")
    assert re.search(f"not enough memory.*{line}", message)
    assert "secret" not in message


def test_the_program_does_not_need_mpi_to_start():
    assert "mpi" not in subprocess.check_output(["ldd", BINARY], text=True)

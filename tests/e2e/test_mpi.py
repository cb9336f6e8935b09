"""Ranks that are processes: the bits of one rank, and an orderly end when one of them fails."""

import os
import signal
import time

import pytest
import torch
import transformers

from harness.adapters import UPDATING, load_adapter, lora_flags, save_adapter, unload_adapter
from harness.dialects import WORDS
from harness.editing import editing_tensors
from harness.gpu import CUDA, UNCHECKED, emulated
from harness.logits import assert_identical, random_prompt, serve, traces
from harness.mixtures import sizes_for
from harness.prefixes import CHAT, FIELDS, cached_in
from harness.program import Server, refusal, wait_until
from harness.quantizers.layers import stored_tensors
from harness.ranks import IS_OPEN_MPI_4, Cluster, Hosts, cpu_seconds, is_running, mpirun, run_apart
from harness.steering import save_endless_model, variant
from harness.twins import Recipe, make_twins
from harness.vision import noise, save_vision_checkpoint, user
from harness.watching import occupied

PROMPTS = [random_prompt(length) for length in (270, 5)]
DGX_SPARK = """
    --tool-call-parser qwen3_coder --reasoning-parser qwen3 --enable-auto-tool-choice
    --tensor-parallel-size 4 --distributed-executor-backend ray --kv-cache-dtype fp8
    --gpu-memory-utilization 0.78 --max-model-len 32768 --max-num-batched-tokens 8192
    --enable-prefix-caching --trust-remote-code
"""
SERVE = ["--host", "127.0.0.1", "--port", 0]
IMPATIENT = ["--load-format", "dummy", "--distributed-timeout-seconds", 3]


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("only root can make network namespaces")
    with Hosts(4, tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return save_endless_model(tmp_path_factory.mktemp("endless"))


def test_the_dgx_spark_command_in_one_process_and_on_four_hosts(tmp_path, hosts):
    recipe = Recipe("auto_round", WORDS, group_size=32)
    changes = sizes_for(recipe) | {"family": "qwen3_5_moe", "max_position_embeddings": 32768}
    model = make_twins(recipe, tmp_path / "model", **changes).quantized
    for narrow in "ab":
        name = f"model.language_model.layers.0.linear_attn.in_proj_{narrow}.qweight"
        assert name in stored_tensors(model)

    def answers(server):
        cold, warm = (server.call("/v1/completions", prompt=[7] * 200, **FIELDS) for _ in range(2))
        assert cached_in(warm) > 0
        assert cold["choices"] == warm["choices"]
        return traces(server, PROMPTS)

    with serve(model, "--kv-cache-dtype", "fp8") as server:
        expected = answers(server)
    with serve(model, *DGX_SPARK.split()) as server:
        assert ", 4 ranks" in server.log
        assert_identical(answers(server), expected)
    with Cluster(hosts.mpirun(), model, *DGX_SPARK.split()) as cluster:
        assert len(cluster.pids) == 4
        before = hosts.bytes_sent(3)
        assert_identical(answers(cluster), expected)
        assert hosts.bytes_sent(3) - before > 100_000


@pytest.mark.parametrize("flags", ["", "-pp 3", "-pp 2"], ids=["3", "1 by 3", "2 by 2"])
def test_adapters_need_be_only_where_the_leader_is(tiny_checkpoint, tiny_adapters, flags):
    def answers(server):
        found = traces(server, PROMPTS)
        for folder in tiny_adapters.values():
            load_adapter(server, "tuned", folder)
            found += traces(server, PROMPTS, model="tuned")
            unload_adapter(server, "tuned")
        return found

    with serve(tiny_checkpoint, "--enable-lora", env=UPDATING) as server:
        expected = answers(server)
    launcher = mpirun(4 if flags == "-pp 2" else 3)
    flags = ["--enable-lora", *flags.split()]
    with Cluster(launcher, tiny_checkpoint, *flags, env=UPDATING) as cluster:
        assert_identical(answers(cluster), expected)


@pytest.mark.parametrize("ranks", [2, 4])
def test_pictures_in_a_pipeline(tmp_path, ranks):
    model = save_vision_checkpoint(tmp_path, "qwen3_vl", torch.bfloat16)
    kind = transformers.AutoModelForImageTextToText
    adapter = save_adapter(tmp_path / "tuned", model, kind=kind, target_modules="all-linear")
    flags = lora_flags({"tuned": adapter})
    messages = [user("a", noise(45, 27), "b", noise(104, 96, 1), "c")]
    body = FIELDS | {"model": "tuned", "messages": messages, "logprobs": True}
    with Server(model, *flags) as server:
        expected = server.call(CHAT, **body)
    assert expected["usage"]["prompt_tokens"] > 128  # So the stages take it in parts.
    with Cluster(mpirun(ranks), model, *flags, "-pp", 2) as cluster:
        assert cluster.call(CHAT, **body)["choices"] == expected["choices"]


def test_a_command_that_ends_takes_its_followers_along(tiny_checkpoint):
    command = ["run", "--model-path", tiny_checkpoint, "--prompt", "To be", "--seq-len", 12]
    result = run_apart(command, command)
    assert (result.returncode, result.stdout.count("Output 0: To be")) == (0, 1), result.stderr


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param("PMI_SIZE=2 PMI_RANK=0", id="MPICH's first"),
        pytest.param("PMI_SIZE=2 PMI_RANK=1", id="MPICH's second"),
        pytest.param("MPI_LOCALNRANKS=2 PMI_ID=0", id="MPICH with -pmi-port"),
        pytest.param("PMI_ID=1 MPI_LOCALNRANKS=1", id="the same on another host"),
        pytest.param("PMI_SIZE=4 PMI_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", id="in a job"),
        pytest.param("PMI_SIZE=4 PMI_RANK=3 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", id="two nodes"),
        pytest.param("MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=0", id="MVAPICH"),
        pytest.param("PMIX_RANK=1", id="PMIx"),
    ],
)
def test_another_mpis_processes_do_not_each_serve(tiny_checkpoint, launch):
    message = refusal(tiny_checkpoint, env=variables(launch))
    assert launch.split("=")[0] in message
    assert "Open MPI" in message


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param("PMI_SIZE=1 PMI_RANK=0 MPI_LOCALNRANKS=1", id="MPICH"),
        pytest.param("SLURM_NTASKS=4 SLURM_PROCID=0", id="a batch script"),
        pytest.param("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMI_SIZE=1 PMI_RANK=0", id="pmi2"),
        pytest.param("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PMIX_RANK=0", id="pmix"),
    ],
)
def test_a_launchers_only_process_serves(tiny_checkpoint, launch):
    with Server(tiny_checkpoint, env=variables(launch)) as server:
        assert server.complete([5, 6], max_tokens=1)["token_ids"]


def test_mpirun_outranks_the_variables_that_it_inherits(tiny_checkpoint):
    with Cluster(mpirun(2), tiny_checkpoint, env=variables("PMI_SIZE=3 PMI_RANK=2")) as cluster:
        assert len(cluster.pids) == 2


def test_ranks_must_have_the_same_checkpoint_and_settings(tiny_checkpoint, tmp_path):
    with editing_tensors(variant(tiny_checkpoint, tmp_path, {}) / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"] *= 2
    for other, words in [
        ([tmp_path], "the ranks differ in their checkpoint's tensors: rank 0 has"),
        ([tiny_checkpoint, "--dtype", "float32"], "rank 0 has bfloat16, and rank 1 has float32"),
        ([tiny_checkpoint, "-q", "int8"], "the ranks differ in their quantization"),
        ([tmp_path / "absent"], "rank 1 failed: "),
        ([tiny_checkpoint, "-tp", 3], "the launcher has started 2 processes"),
    ]:
        result = run_apart(["serve", tiny_checkpoint, *SERVE], ["serve", *other, *SERVE])
        assert result.returncode != 0
        assert words in result.stderr


def test_the_self_check_reaches_another_ranks_copy(tiny_checkpoint, tmp_path):
    with editing_tensors(variant(tiny_checkpoint, tmp_path, {}) / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][-1] *= 2
    result = run_apart(["serve", tiny_checkpoint, *SERVE], ["serve", tmp_path, *SERVE])
    assert result.returncode != 0
    assert "self-check failed at model.layers.1.mlp.down_proj" in result.stderr


def test_ranks_on_one_host_split_it(tiny_checkpoint):
    env = {"HWLOC_SYNTHETIC": "package:2 [numa] core:3 pu:2"}
    with Cluster([*mpirun(2), "env", *map("=".join, env.items())], tiny_checkpoint) as cluster:
        for rank in range(2):
            cluster.wait_for_log(f"rank {rank}: .*, 3 threads on NUMA node {rank}")
        assert "unused" not in cluster.log


def test_a_binding_that_leaves_cores_unused_is_pointed_out(tiny_checkpoint):
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        pytest.skip("this machine has one CPU")
    with Cluster([*mpirun(2), "taskset", "--cpu-list", str(first)], tiny_checkpoint) as cluster:
        assert cluster.log.count("unused; pass --bind-to none") == 1


def test_idle_ranks_sleep(tiny_checkpoint):
    with Cluster(mpirun(2), tiny_checkpoint) as cluster:
        before = list(map(cpu_seconds, cluster.pids))
        time.sleep(2)
        for pid, used in zip(cluster.pids, before, strict=True):
            assert cpu_seconds(pid) - used < 0.5


def assert_fails_in_order(cluster, fault, culprit):
    with occupied(cluster) as connection:
        fault()
        status, reply = connection.read_json()
    assert status == 500
    assert culprit in reply["error"]["message"]
    cluster.wait_for_log(f"the ranks are stopping: {culprit}")


def test_a_rank_that_stalls(endless):
    with Cluster(mpirun(3), endless, *IMPATIENT, fails=True) as cluster:
        assert_fails_in_order(cluster, lambda: os.kill(cluster.pids[2], signal.SIGSTOP), "rank 2")
        replies = [cluster.get("/health"), cluster.post("/v1/completions", {"prompt": [5]})]
        assert [reply.status_code for reply in replies] == [503, 500]
        assert all("rank 2" in reply.text for reply in replies)


def test_a_rank_that_dies(endless):
    with Cluster(mpirun(3), endless, "--load-format", "dummy", fails=True) as cluster:
        assert_fails_in_order(cluster, lambda: os.kill(cluster.pids[1], signal.SIGKILL), "rank 1")


@pytest.mark.parametrize(
    ("fault", "machine"),
    [(signal.SIGSTOP, {}), (signal.SIGKILL, {"loss": 1})],
    ids=["stalls", "dies while all wait for its message"],
)
def test_a_rank_under_nccl(endless, tmp_path, fault, machine):
    def fail():
        cluster.wait_for_log("through NCCL")
        os.kill(cluster.pids[2], fault)

    flags, env = [*IMPATIENT, *CUDA, *UNCHECKED], emulated(gpus=3, **machine) | {"TMPDIR": tmp_path}
    with Cluster(mpirun(3), endless, *flags, env=env, fails=True) as cluster:
        assert_fails_in_order(cluster, fail, "rank 2")


@pytest.mark.skipif(not IS_OPEN_MPI_4, reason="Open MPI 5 aborts a rank whose TCP peer is gone")
def test_a_host_whose_rank_dies(endless, hosts):
    with Cluster(hosts.mpirun(), endless, "--load-format", "dummy", fails=True) as cluster:
        assert_fails_in_order(cluster, lambda: os.kill(cluster.pids[2], signal.SIGKILL), "rank 2")


def test_a_host_that_is_unplugged(endless, hosts):
    with Cluster(hosts.mpirun(), endless, *IMPATIENT, fails=True) as cluster:
        assert_fails_in_order(cluster, lambda: hosts.unplug(3), "rank 3")
        wait_until(lambda: not any(map(is_running, cluster.pids)))
        cluster.process.kill()  # It would wait for its daemon on that host until TCP gives up.


def test_followers_leave_when_the_leader_stalls(endless):
    with Cluster(mpirun(2), endless, *IMPATIENT, fails=True) as cluster:
        os.kill(cluster.pids[0], signal.SIGSTOP)
        cluster.wait_for_log("rank 0 has died or stalled")

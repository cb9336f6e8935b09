"""Which device serves, what stands in the way of a GPU, and what happens when one fails."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import save_checkpoint
from harness.editing import write_config
from harness.gpu import CUDA, PORTABLE, UNCHECKED, emulated
from harness.inspecting import inspect, report_of
from harness.logits import assert_identical, random_prompt, serve, trace
from harness.program import PATIENCE, Server, refusal, run
from harness.watching import wait_for_load

MIB = 2**20


def device_of(model, *flags, env):
    with Server(model, *UNCHECKED, *flags, env=env) as server:
        return re.search(r"device: (.*)", server.log)[1]


def assert_stops_cuda_and_leaves_the_cpu(model, flags, env, cause):
    assert cause in refusal(model, *CUDA, *flags, env=env)
    with Server(model, *flags, env=env) as server:
        assert cause in re.search(r"using the CPU, and not the GPU: (.*)", server.log)[1]
        assert "device: cpu" in server.log
        assert server.complete([1, 2], max_tokens=1)["token_ids"]


def test_a_gpu_is_the_default_device(tiny_checkpoint):
    env = emulated()
    device = device_of(tiny_checkpoint, env=env)
    assert "emulated GPU 0 (sm_90) with wgmma, native numerics of Hopper" in device
    assert device_of(tiny_checkpoint, "--device", "cpu", env=env).startswith("cpu")
    assert "GPU 0 (sm_90), portable" in device_of(
        tiny_checkpoint, "--numerics", "portable", env=env
    )


def test_without_a_driver_only_cuda_asks_for_one(tiny_checkpoint, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # It hides any real one.
    env = {"LD_LIBRARY_PATH": tmp_path}
    message = refusal(tiny_checkpoint, *CUDA, env=env)
    assert re.search(r"driver cannot be loaded \(.*libcuda.so.1.*\); install it", message)
    with Server(tiny_checkpoint, "--numerics", "native", env=env) as server:
        assert "GPU" not in server.log


@pytest.mark.parametrize(
    ("machine", "flags", "cause"),
    [
        ({"cuda": 12080}, (), "is for CUDA 12.8, and isoline needs CUDA 13; install driver 580"),
        ({"sm": 75}, (), "compute capability 7.5, and isoline needs 8.0"),
        ({"gpus": 0}, (), "finds no GPU"),
        ({"fraction_bits": 23}, (), "--numerics portable does not depend on that"),
        ({}, ("--kv-cache-dtype", "int8"), "does not run --kv-cache-dtype int8"),
        ({"mib": 2}, (), "not enough memory"),
        ({"mib": 64}, ("--max-model-len", 1024, "--num-gpu-blocks-override", 10**4), "memory"),
        (
            {"gpus": 2, "later_sm": 80},
            ("-tp", 2),
            "round otherwise than those of the emulated GPU 0",
        ),
    ],
    ids=str,
)
def test_an_obstacle(tiny_checkpoint, machine, flags, cause):
    assert_stops_cuda_and_leaves_the_cpu(tiny_checkpoint, flags, emulated(**machine), cause)


def test_a_model_with_an_op_that_has_no_kernel(tmp_path):
    model = save_checkpoint(tmp_path, head_dim=578)
    assert_stops_cuda_and_leaves_the_cpu(
        model, (), emulated(), "heads of an odd size, or above 576"
    )
    assert "; use --device cpu" in refusal(model, *CUDA, env=emulated())


def test_a_mixture_that_is_too_large_names_the_layers_to_keep_on_the_cpu(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 30}  # 12 MB a layer.
    write_config(tmp_path, "qwen3_moe", **sizes)
    flags = [*CUDA, *UNCHECKED, "--load-format", "dummy", "--max-num-batched-tokens", 16]
    env = emulated(mib=24)
    assert "with --n-cpu-moe 2 it would fit" in refusal(tmp_path, *flags, "--n-cpu-moe", 1, env=env)
    with Server(tmp_path, *flags, "--n-cpu-moe", 2, env=env) as server:
        assert "stay on the CPU" in server.log
        assert server.complete([1, 2], max_tokens=1)["token_ids"]


def test_ranks_fill_each_gpu_however_unevenly_they_share_them(tiny_checkpoint):
    def cache_tokens(*flags):
        with Server(
            tiny_checkpoint, *CUDA, *UNCHECKED, *flags, env=emulated(gpus=2, mib=200)
        ) as server:
            assert server.complete([1, 2], max_tokens=1)["token_ids"]
            return int(re.search(r"\((\d+) tokens\)", server.log)[1])

    assert cache_tokens("-tp", 2) > 1.8 * cache_tokens()
    assert cache_tokens("-pp", 3) < cache_tokens("-tp", 2)


def test_unified_memory_leaves_a_tenth_for_the_host(tiny_checkpoint):
    def cache_mib(sm):
        with Server(tiny_checkpoint, *UNCHECKED, env=emulated(sm=sm, mib=1000)) as server:
            return float(re.search(r"cache may grow to ([\d.]+) MiB", server.log)[1])

    assert cache_mib(121) == pytest.approx(0.9 * cache_mib(120), abs=1)


def test_a_bad_checkpoint_is_not_blamed_on_the_gpu(tmp_path):
    write_config(tmp_path, "qwen3")
    assert "GPU" not in refusal(tmp_path, env=emulated())


def test_wgmma_is_given_up_loudly_if_it_has_bits_of_its_own(tiny_checkpoint):
    found = []
    for machine in ({}, {"wgmma_bits": 23}):
        env = emulated(**machine) | {"ISOLINE_CUDA_TILE": 6}
        with serve(tiny_checkpoint, *CUDA, *UNCHECKED, "--dtype", "bfloat16", env=env) as server:
            found.append(trace(server, random_prompt(9), 2))
            assert ("warning wgmma gives other bits than mma.sync" in server.log) == bool(machine)
            assert ("with wgmma" in server.log) != bool(machine)
    assert_identical(found[:1], found[1:])


def test_portable_numerics_work_on_tensor_cores_of_no_known_class(tiny_checkpoint):
    with Server(tiny_checkpoint, *PORTABLE, env=emulated(fraction_bits=23)) as server:
        assert "self-check: quick passed" in server.log


@pytest.mark.parametrize(
    ("visible", "flags", "expected"),
    [("2,0", (), 2), (None, ("--device-ids", "3,1"), 3), ("2,1", ("--device-ids", 1), 1)],
)
def test_the_gpu_is_the_first_that_is_visible(tiny_checkpoint, visible, flags, expected):
    env = emulated(gpus=4) | {"CUDA_VISIBLE_DEVICES": visible}
    assert f"emulated GPU {expected} " in device_of(tiny_checkpoint, *flags, env=env)


def test_no_gpu_may_be_visible(tiny_checkpoint):
    env = emulated() | {"CUDA_VISIBLE_DEVICES": ""}
    assert_stops_cuda_and_leaves_the_cpu(tiny_checkpoint, (), env, "leaves no GPU visible")
    env["CUDA_VISIBLE_DEVICES"] = "0"
    assert "--device-ids has 1, but" in refusal(tiny_checkpoint, "--device-ids", 1, env=env)


@pytest.mark.parametrize(("flags", "share"), [((), 0.9), (("--gpu-memory-utilization", 0.5), 0.5)])
def test_the_model_and_its_cache_fill_a_share_of_the_gpu(tiny_checkpoint, flags, share):
    env = emulated(mib=1000)
    memory = report_of(tiny_checkpoint, *flags, "--max-num-seqs", 256, env=env)["memory"]
    assert memory["gpu"] == "emulated GPU 0 (sm_90)"
    assert memory["available"] == pytest.approx(share * 1000 * MIB)
    with Server(tiny_checkpoint, *UNCHECKED, *flags, "--max-num-seqs", 256, env=env) as server:
        cache = float(re.search(r"cache may grow to ([\d.]+) MiB", server.log)[1]) * MIB
    taken = memory["weights"] + memory["workspace"] + cache
    assert taken == pytest.approx(memory["available"], abs=MIB / 4)


def test_inspect_and_bench_name_the_gpu(tiny_checkpoint):
    env = emulated(mib=64)
    assert "It fits on the emulated GPU 0" in inspect(tiny_checkpoint, env=env)
    flags = ["--prompt-tokens", 4, "--decode-tokens", 2, "--batch-sizes", 2, "--repeats", 1]
    report = json.loads(run("bench", tiny_checkpoint, *flags, "--json", env=env).stdout)
    assert (report["machine"]["gpu"], report["machine"]["memory"]) == (
        "emulated GPU 0 (sm_90)",
        64 * MIB,
    )
    assert [result["phase"] for result in report["results"]] == ["prefill", "decode"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fault_fails_the_requests_and_the_health_check_and_ends_the_server(
    tiny_checkpoint, tmp_path, ranks
):
    trigger = tmp_path / "fault"
    body = {"prompt": [1, 2], "max_tokens": 1000, "ignore_eos": True}
    server = Server(
        tiny_checkpoint, *UNCHECKED, "-tp", ranks, env=emulated(fault=trigger)
    ).__enter__()
    try:
        with ThreadPoolExecutor(2) as pool:
            whole = pool.submit(server.post, "/v1/completions", body)
            streamed = pool.submit(server.post, "/v1/completions", body | {"stream": True})
            wait_for_load(server, running=2)
            trigger.touch()
            assert whole.result().status_code >= 500
            assert server.get("/health").status_code == 503
        for reply in (whole, streamed):
            assert "illegal memory access" in reply.result().text
        assert server.process.wait(PATIENCE) == 1
        assert "the emulated GPU 0 (sm_90) has failed" in server.log
    finally:
        server.process.kill()

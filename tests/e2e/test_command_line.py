"""Flags, exit statuses and the start-up log."""

import contextlib
import os
import re
import resource
from pathlib import Path

import pytest

from harness import wire
from harness.program import ROOT, Server, refusal, run, wait_until
from harness.steering import save_endless_model

LOCAL = ["--host", "127.0.0.1", "--port", 0]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_endless_model(tmp_path_factory.mktemp("long"))


def log_of(model, *flags, env=None):
    with Server(model, *flags, env=env) as server:
        return server.log


def test_version():
    result = run("--version")
    assert result.returncode == 0
    assert re.fullmatch(r"isoline \d+\.\d+\.\d+\n", result.stdout)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["serve", "chat", "--version"]),
        (["serve"], ["MODEL", "--port", "--served-model-name", "--max-model-len", "--threads"]),
        (["chat"], ["MODEL", "--system-prompt", "--quick", "--dtype"]),
    ],
)
def test_help(command, words):
    result = run(*command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert [word for word in words if word not in result.stdout] == []


def test_the_page_of_flags_is_current():
    result = run("serve", "--help=markdown")
    assert (result.returncode, result.stderr) == (0, "")
    page = (ROOT / "docs/flags.md").read_text(encoding="utf-8")
    assert page == result.stdout, "run: scripts/run serve --help=markdown > docs/flags.md"


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a command"),
        (["fly"], "fly"),
        (["serve"], "name a model"),
        (["chat", "./one", "--url", "http://127.0.0.1"], "not both"),
        (["bench", "serve"], "vllm bench serve"),
        (["serve", *LOCAL], "name a model"),
        (["chat", "./one", "./two"], "./two"),
        (["chat", "./one", "--model", "./two"], "twice"),
        (["chat", "./one", "--temperature", "warm"], "--temperature"),
        (["chat", "./one", "--temperature", "-1"], "--temperature"),
        (["chat", "./one", "--max-tokens", "0"], "--max-tokens"),
    ],
    ids=str,
)
def test_bad_usage_exits_with_status_2(arguments, words):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "flag",
    [
        "--no-such-flag",
        "--port",
        "--port 65536",
        "--port http",
        "--threads 0",
        "--threads 1.5",
        "--dtype int4",
        "--device gpu",
        "--load-format pickle",
        "--max-model-len 1",
        "--max-model-len 4x",
        "--max-model-len k",
        "--max-model-len nan",
        "--max-num-seqs -1",
        "--max-num-batched-tokens 1T",
        "--kv-cache-memory-bytes 1e30",
        "--max-logprobs -2",
        "--seed 9223372036854775808",
        "--trust-remote-code=no",
    ],
)
def test_a_bad_flag_is_named(tmp_path, flag):
    result = run("serve", tmp_path, *LOCAL, *flag.split())
    assert result.returncode == 2
    assert re.match(r"--([\w-]+)", flag)[1] in result.stderr


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("--max-model-len 1k", 1000),
        ("--max-model-len 1K", 1024),
        ("--max-model-len 1.5k", 1500),
        ("--max-model-len 1m", 10**6),
        ("--max_model_len=77", 77),
        ("--max-model-len 77 --max-model-len 88", 88),
        ("--max-model-len auto", 2**20),
        ("--max-model-len -1", 2**20),
    ],
)
def test_flags_are_spelled_as_in_vllm(long_model, flags, length):
    with Server(long_model, "--load_format", "dummy", *flags.split()) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == length


def test_underscores_in_a_value_are_kept(tiny_checkpoint):
    with Server(tiny_checkpoint, "--served_model_name=my_model") as server:
        assert [card.id for card in server.client().models.list()] == ["my_model"]


def test_max_logprobs_sets_the_limit(tiny_checkpoint):
    with Server(tiny_checkpoint, "--max-logprobs", 30) as server:
        statuses = [
            server.post("/v1/completions", {"prompt": "a", "logprobs": count}).status_code
            for count in (30, 31)
        ]
    assert statuses == [200, 400]


def test_the_log_gives_the_instruction_set_threads_and_memory(tiny_checkpoint):
    flags = ["--threads", 3, "--max-num-seqs", 2, "--max-model-len", 256]
    flags += ["--self-check", "off"]  # It rightly warns of a random model.
    log = log_of(tiny_checkpoint, *flags, env={"ISOLINE_ISA": "portable"})
    assert "(qwen3, bfloat16)" in log
    assert "portable kernels, 3 threads" in log
    assert re.search(r"[\d.]+ \w+ of weights; the cache may grow to [\d.]+ \w+ \(512 tokens\)", log)
    assert "warning" not in log


def test_the_best_instruction_set_is_the_default(tiny_checkpoint):
    features = set(Path("/proc/cpuinfo").read_text().split())
    # The best first, each with a feature that the kernel lists for it.
    sets = {"avx512_bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2", "neon": "asimd"}
    if "GenuineIntel" in features:  # Whose BF16 dot product is slow.
        del sets["avx512_bf16"]
        sets = {"avx512_amx": "amx_int8", "avx512_vnni": "avx512_vnni"} | sets
    best = next((name for name, feature in sets.items() if feature in features), "portable")
    assert f" {best} kernels" in log_of(tiny_checkpoint, env={"ISOLINE_ISA": None})


def test_native_numerics_change_the_kernels_only_with_amx_and_bf16(tiny_checkpoint):
    has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text().split()
    usual, native, wide = (
        log_of(tiny_checkpoint, *flags, env={"ISOLINE_ISA": None})
        for flags in [(), ("--numerics", "native"), ("--numerics", "native", "--dtype", "float32")]
    )
    assert ("with --numerics native" in usual) == has_amx
    assert ("avx512_amx_bf16 kernels, native numerics of amx" in native) == has_amx
    assert "native numerics" not in usual + wide


def test_an_unknown_instruction_set_is_refused_with_the_choices(tiny_checkpoint):
    assert re.search(
        "ISOLINE_ISA.*mmx.*portable", refusal(tiny_checkpoint, env={"ISOLINE_ISA": "mmx"})
    )


@contextlib.contextmanager
def on_one_cpu():
    """What `taskset` does: children inherit the mask."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def test_threads_default_to_the_affinity_mask(tiny_checkpoint):
    with on_one_cpu():
        assert re.search(r"kernels, 1 threads?\n", log_of(tiny_checkpoint))


def test_running_out_of_descriptors_harms_no_open_connection(tiny_checkpoint):
    with Server(tiny_checkpoint) as server, contextlib.ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (32, 32))
        connections = [stack.enter_context(wire.Connection(server)) for _ in range(40)]
        wait_until(lambda: len(os.listdir(f"/proc/{server.process.pid}/fd")) >= 32)
        for connection in connections:  # Each that closes lets another in.
            connection.send(wire.request("/health"))
            assert connection.read_line() == b"HTTP/1.1 200 OK\r\n"
            connection.close()

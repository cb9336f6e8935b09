"""-dp: several engines behind one address, which give the answers of one."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import wire
from harness.adapters import UPDATING, load_adapter, lora_flags
from harness.editing import write_config
from harness.gpu import PORTABLE, UNCHECKED, emulated
from harness.prefixes import COLD, FIELDS, PATH, reused, same_reply, token_source
from harness.program import Server, wait_until
from harness.watching import metric

RANK = "X-data-parallel-rank"


@pytest.fixture(scope="module")
def single(tiny_checkpoint, tiny_adapters):
    with Server(tiny_checkpoint, COLD, *lora_flags(tiny_adapters)) as server:
        yield server


def prompts_by_replica(server, count):
    return [metric(server, "request_prompt_tokens_count", engine=str(i)) for i in range(count)]


@pytest.mark.sanitize
def test_replicas_share_the_work_and_the_adapters(tiny_checkpoint, tiny_adapters, single):
    tokens = token_source(0)
    bodies = [
        {"prompt": tokens(40), "model": ["plain", "dora", None][i % 3], "n": 1 + i % 2}
        for i in range(36)
    ]
    flags = ("-dp", 3, "-tp", 2, *lora_flags({"plain": tiny_adapters["plain"]}))
    with Server(tiny_checkpoint, *flags, env=UPDATING) as server, ThreadPoolExecutor(6) as pool:
        load_adapter(server, "dora", tiny_adapters["dora"])
        list(pool.map(lambda body: same_reply(server, single, PATH, **body), bodies))
        counts = prompts_by_replica(server, 3)
        assert (sum(counts), min(counts) > 0) == (54, True)


def test_a_prompt_goes_to_the_replica_that_has_its_prefix(tiny_checkpoint, single):
    tokens = token_source(1)
    starts = [tokens(128) for _ in range(4)]
    with Server(tiny_checkpoint, "-dp", 4) as server:
        assert [reused(server, single, start + tokens(9)) for start in starts] == [0] * 4
        assert [reused(server, single, starts[i] + tokens(9)) for i in (2, 2, 0, 3, 1)] == [128] * 5
        assert prompts_by_replica(server, 4) == [2, 2, 3, 2]
        # Too many to wait for each other, whatever they share.
        server.call(PATH, prompt=starts[0], n=16, max_tokens=1)
        assert min(prompts_by_replica(server, 4)) >= 5


def test_a_header_names_the_replica(tiny_checkpoint):
    with Server(tiny_checkpoint, "-dp", 2) as server:
        assert server.post(PATH, {"prompt": "a", "n": 3}, headers={RANK: "1"}).status_code == 200
        assert prompts_by_replica(server, 2) == [0, 3]
        for wrong in ("2", "-1", "x"):
            assert "from 0 to 1" in server.post(PATH, {"prompt": "a"}, headers={RANK: wrong}).text


def large_model(folder):
    """Its dummy weights take 128 MiB."""
    write_config(folder, "qwen3", vocab_size=2**16, hidden_size=512, dtype="bfloat16")
    return (
        folder,
        "--load-format",
        "dummy",
        *UNCHECKED,
        "--max-num-seqs",
        1,
        "--max-num-batched-tokens",
        4,
        "--kv-cache-memory-bytes",
        "1M",
    )


def resident_mib(*arguments, env=None):
    with Server(*arguments, env=env) as server:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) >> 10, server.log


def test_replicas_share_the_weights_of_their_numa_node(tmp_path):
    model = large_model(tmp_path)
    one, _ = resident_mib(*model)
    assert resident_mib(*model, "-dp", 4)[0] < one + 64
    two_nodes = {"HWLOC_SYNTHETIC": "package:2 [numa] core:1 pu:1"}
    size, log = resident_mib(*model, "-dp", 4, env=two_nodes)
    assert re.findall(r"replica \d: .* on NUMA node (\d)", log) == list("0011")
    assert one + 100 < size < one + 200


def test_replicas_that_outnumber_the_gpus_share_their_weights(tmp_path):
    flags = (*large_model(tmp_path), *PORTABLE, "-dp", 4)
    with Server(*flags, env=emulated(gpus=2, mib=200, idle=1)) as server:
        server.call(PATH, prompt=[5], n=4, max_tokens=1)
        assert prompts_by_replica(server, 4) == [1] * 4


def test_the_streams_of_a_replica_that_fails_go_on_unseen(tiny_checkpoint, single, tmp_path):
    fault = tmp_path / "fault"
    body = FIELDS | {"prompt": [5, 6, 7], "max_tokens": 60, "n": 2, "frequency_penalty": 0.5}
    body |= {"structured_outputs": {"regex": "[a-z ]{400}"}, "stream": True}
    with Server(
        tiny_checkpoint, *PORTABLE, *UNCHECKED, "-dp", 2, env=emulated(gpus=2, fault=fault)
    ) as server:
        with wire.Connection(
            server, wire.request(PATH, body, headers=[f"{RANK}: 1"])
        ) as connection:
            stream = connection.read_stream()
            start = b"".join(stream.readline() for _ in range(10))
            (tmp_path / "draft").write_text("1")
            (tmp_path / "draft").rename(fault)
            chunks = wire.parse_events(start + stream.read())
        expected = wire.stream(single, PATH, **body)
        assert sorted(map(json.dumps, (chunk["choices"] for chunk in chunks))) == sorted(
            map(json.dumps, (chunk["choices"] for chunk in expected))
        )
        assert "2 sequences go on with another replica" in server.log
        assert server.get("/health").status_code == 200
        assert (
            server.post(PATH, {"prompt": [5], "max_tokens": 1}, headers={RANK: "1"}).status_code
            == 200
        )

        fault.write_text("")
        assert server.post(PATH, {"prompt": [5]}).status_code == 500
        wait_until(lambda: server.process.poll() is not None)
        assert server.process.returncode == 1
        server.process.returncode = 0  # As the harness expects of any other.

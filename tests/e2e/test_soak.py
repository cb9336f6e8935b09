"""Many clients, some of which leave, share a cache that is too small. Nothing changes or leaks."""

import collections
import dataclasses
import random
import re
import socket
import statistics
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import wire
from harness.checkpoints import save_checkpoint
from harness.ggufs import QUANTIZED, save_gguf, with_types
from harness.gpu import PORTABLE, emulated
from harness.program import Server, wait_until
from harness.watching import metric, wait_for_load

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
CACHE_TOKENS = 1024  # A request takes up to 300 for each of its choices.
LEAVING = 0.15
WORDS = "the quick brown fox what is answer café 你好 🙂 12345".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CONSTRAINTS = [{"json": SCHEMA}, {"regex": "[a-f]{5,40}!"}, {"choice": ["yes", "no", "你好"]}]


@dataclasses.dataclass
class Case:
    path: str
    body: dict
    expected: object = None


def make_case(generator, prefixes, max_tokens):
    prefix = generator.choice(prefixes)[: generator.choice([0, 40, 90, 200])]
    question = " ".join(generator.choices(WORDS, k=generator.randint(1, 8)))
    body = {"max_tokens": generator.randint(1, max_tokens), "stream": generator.random() < 0.5}
    body |= generator.choice(
        [
            {"temperature": 0},
            {"seed": generator.getrandbits(32), "top_p": 0.9, "frequency_penalty": 0.5},
            {"seed": generator.getrandbits(32), "n": generator.randint(2, 3)},
        ]
    )
    body |= generator.choice(
        [
            {},
            {"stop": ["e", "好"]},
            {"cache_salt": generator.choice("ab")},
            {"structured_outputs": generator.choice(CONSTRAINTS)},
        ]
    )
    body |= {"priority": generator.randint(0, 1), "return_token_ids": True}
    if generator.random() < 0.5:
        return Case(COMPLETE, body | {"prompt": prefix + question, "logprobs": 1})
    messages = [{"role": "system", "content": prefix}, {"role": "user", "content": question}]
    return Case(CHAT, body | {"messages": messages, "logprobs": True})


def ask(connection, case):
    """Every part of each choice, with its exact logprobs. Choices may interleave in any way."""
    connection.send(wire.request(case.path, case.body))
    if case.body["stream"]:
        chunks = wire.parse_events(connection.read_stream().read())
    else:
        status, reply = connection.read_json()
        assert status == 200, reply
        chunks = [reply]
    parts = [choice for chunk in chunks for choice in chunk["choices"]]
    return sorted(parts, key=lambda part: part["index"])


def leave(connection, case, generator):
    """Goes while sending, while waiting or after the reply has begun, with or without a reset."""
    data = wire.request(case.path, case.body)
    moment = generator.choice(["sending", "waiting", "reading"])
    connection.send(data[: generator.randrange(len(data))] if moment == "sending" else data)
    if moment == "reading":
        connection.read_line()
    linger = struct.pack("ii", generator.getrandbits(1), 0)
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    connection.close()


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024


def solo_cases(model, count, max_tokens):
    generator = random.Random(0)
    prefixes = [" ".join(generator.choices(WORDS, k=60)) for _ in range(5)]
    cases = [make_case(generator, prefixes, max_tokens) for _ in range(count)]
    with (
        Server(model, "--no-enable-prefix-caching", "--threads", 1) as server,
        wire.Connection(server) as connection,
    ):
        for case in cases:
            case.expected = ask(connection, case)
    return cases


def soak(model, *flags, requests, connections, distinct, max_tokens=70, priorities=True, env=None):
    """Returns the server's memory after each request."""
    cases = solo_cases(model, distinct, max_tokens)
    for case in cases:
        case.body["priority"] *= priorities
    numbers = collections.deque(range(requests))
    lock = threading.Lock()
    memory, completed = [], []

    def take():
        with lock:
            return numbers.popleft() if numbers else None

    def be_a_client(server):
        connection = wire.Connection(server)
        try:
            for number in iter(take, None):
                generator, case = random.Random(number), cases[number % distinct]
                if generator.random() < LEAVING:
                    leave(connection, case, generator)
                    connection = wire.Connection(server)
                else:
                    assert ask(connection, case) == case.expected, case.body
                    completed.append(number)
                memory.append(resident_bytes(server))
        finally:
            connection.close()

    flags += ("--num-gpu-blocks-override", CACHE_TOKENS // 16, "--max-num-batched-tokens", 100)
    flags += ("--scheduling-policy", "priority", "--threads", 2)
    with Server(model, *flags, env=env) as server:
        sockets = server.sockets()
        with ThreadPoolExecutor(connections) as pool:
            list(pool.map(be_a_client, [server] * connections))
        wait_until(lambda: server.sockets() == sockets)
        wait_for_load(server, running=0)
        assert metric(server, "kv_cache_usage_perc") == 0
        assert not re.search(r"^\S+ error ", server.log, re.MULTILINE), server.log

        # The load must have done what it is for.
        figures = {
            "completed": len(completed),
            "aborted": metric(server, "request_success_total", finished_reason="abort"),
            "preemptions": metric(server, "num_preemptions_total"),
            "cached tokens": metric(server, "prefix_cache_hits_total"),
        }
        print(figures)
        assert min(figures.values()) > 0
        # Only a prompt that needs every block shows that each can still be had.
        longest = server.get("/v1/models").json()["data"][0]["max_model_len"]
        is_hybrid = model.is_dir() and "linear_attention" in (model / "config.json").read_text()
        assert longest == CACHE_TOKENS or is_hybrid  # Whose states take some of the blocks.
        assert len(server.complete([5] * (longest - 1))["token_ids"]) == 1
    return memory


@pytest.mark.sanitize
@pytest.mark.parametrize("flag", ["--no-async-scheduling", "--async-scheduling"])
def test_a_short_soak(tiny_checkpoint, flag):
    soak(tiny_checkpoint, flag, requests=100, connections=24, distinct=30)


def long_soak_model(kind, scratch):
    if kind != "gguf":
        return save_checkpoint(scratch / "model", kind)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 8, "head_dim": 32}
    return with_types(save_gguf(scratch, "llama", **shape), scratch / "mixed.gguf", QUANTIZED)[0]


def fleet(scratch):
    """The folder is too small as well, so that it keeps evicting."""
    return ("-dp", 2, "--kv-cache-dir", scratch / "cache", "--kv-cache-dir-size", "4M")


LONG_SOAKS = ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "deepseek_v3", "gguf"]


@pytest.mark.long
@pytest.mark.parametrize("kind", LONG_SOAKS)
def test_a_gpu_under_load_gives_the_cpus_replies(kind, tmp_path):
    model, flags = long_soak_model(kind, tmp_path), PORTABLE + fleet(tmp_path)
    soak(model, *flags, requests=100, connections=48, distinct=30, env=emulated())


def assert_flat(memory):
    size = len(memory) // 5
    fifths = [statistics.median(memory[i * size : (i + 1) * size]) for i in range(5)]
    print("MiB in each fifth:", [round(each / 2**20, 1) for each in fifths])
    # In the first two the allocator's pools are still filling.
    assert fifths[4] - fifths[2] < 2_000_000


@pytest.mark.long
@pytest.mark.parametrize("kind", LONG_SOAKS)
def test_a_long_soak_in_flat_memory(kind, tmp_path):
    model, flags = long_soak_model(kind, tmp_path), fleet(tmp_path)
    assert_flat(soak(model, *flags, requests=10_000, connections=256, distinct=2000))


@pytest.mark.long
@pytest.mark.parametrize("kind", LONG_SOAKS)
def test_a_long_soak_of_a_gpu_in_flat_memory(kind, tmp_path):
    """The emulator takes 10 ms a token, so replies are short and prompts mostly cached. All have
    one priority, since a lower one would wait for minutes."""
    model, flags = long_soak_model(kind, tmp_path), PORTABLE + fleet(tmp_path)
    load = {"requests": 2000, "connections": 48, "distinct": 30, "max_tokens": 4}
    assert_flat(soak(model, *flags, **load, priorities=False, env=emulated()))

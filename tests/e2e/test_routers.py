"""Two servers behind vllm-router answer as one does, and tell it what they have cached."""

import contextlib
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import requests
import zmq

from harness import wire
from harness.adapters import lora_flags
from harness.checkpoints import save_checkpoint
from harness.fleet import DEV_MODE, control, free_port
from harness.prefixes import CHAT, COLD, FIELDS, PATH, cached_in, same_reply, token_source
from harness.program import PATIENCE, Server, wait_until
from harness.watching import metric, samples

NAMED = ("--served-model-name", "m", "--threads", 1)


class Router(Server):
    def __init__(self, *flags):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        own = ["--host", "127.0.0.1", "--port", self.port, "--prometheus-host", "127.0.0.1"]
        own += ["--prometheus-port", free_port(), "--worker-startup-check-interval", 1]
        self._arguments = [
            sys.executable,
            "-m",
            "vllm_router.launch_router",
            *map(str, [*own, *flags]),
        ]

    def __enter__(self):
        self.process = subprocess.Popen(self._arguments)
        self._session = requests.Session()
        self._session.trust_env = False
        wait_until(self._is_ready)
        return self

    def __exit__(self, *exception):
        self._session.close()
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None
        with contextlib.suppress(requests.ConnectionError):
            return self.get("/health").status_code == 200


@pytest.fixture(scope="module")
def single(tiny_checkpoint):
    with Server(tiny_checkpoint, COLD, *NAMED) as server:
        yield server


@contextlib.contextmanager
def pair(model, flags_of=lambda index: ()):
    with (
        Server(model, *NAMED, *flags_of(0)) as first,
        Server(model, *NAMED, *flags_of(1)) as second,
    ):
        yield first, second


def conversation(topic, question):
    return [{"role": "system", "content": f"{topic} " * 60}, {"role": "user", "content": question}]


def ask(router, single, topic, question):
    return cached_in(
        same_reply(
            router, single, CHAT, model="m", messages=conversation(topic, question), logprobs=True
        )
    )


def requests_to(server, route):
    return sum(
        each.value
        for each in samples(server)
        if each.name == "http_requests_total" and each.labels["handler"] == route
    )


def test_round_robin(tiny_checkpoint, single):
    with (
        pair(tiny_checkpoint) as servers,
        Router(
            "--policy", "round_robin", "--worker-urls", *(each.url for each in servers)
        ) as router,
    ):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda i: ask(router, single, "zq", str(i)), range(12)))
        body = FIELDS | {"model": "m", "prompt": "Hello"}
        routed, direct = (
            [chunk["choices"] for chunk in wire.stream(each, PATH, **body)]
            for each in (router, single)
        )
        assert routed == direct
        assert [requests_to(server, CHAT) for server in servers] == [6, 6]


def test_cache_aware_routing_renders_the_prompt(tiny_checkpoint, single):
    with (
        pair(tiny_checkpoint) as servers,
        Router(
            "--policy", "cache_aware", "--worker-urls", *(each.url for each in servers)
        ) as router,
    ):
        for topic in ("zq", "xj"):
            assert ask(router, single, topic, "first") < 64
        assert (
            min(
                ask(router, single, topic, question) for topic in ("zq", "xj") for question in "abc"
            )
            >= 128
        )
        assert sum(requests_to(server, f"{CHAT}/render") for server in servers) >= 8


def events_at(endpoint, **more):
    config = {"enable_kv_cache_events": True, "endpoint": endpoint, **more}
    return "--kv-events-config", json.dumps(config)


def test_kv_events_lead_the_router_to_prefixes_that_it_never_routed(
    tiny_checkpoint, single, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("ipc")

    def flags_of(index):
        return events_at(f"ipc://{folder}/{index}", replay_endpoint=f"ipc://{folder}/replay{index}")

    with (
        pair(tiny_checkpoint, flags_of) as servers,
        Router("--policy", "kv_aware", "--worker-urls", *(each.url for each in servers)) as router,
    ):
        topics = (f"{i}zq" for i in range(10**6))

        def finds_all():
            primed = [next(topics) for _ in range(16)]
            for i, topic in enumerate(primed):
                servers[i % 4 // 2].call(CHAT, messages=conversation(topic, "first"), max_tokens=1)
            time.sleep(0.1)
            return all(ask(router, single, topic, "second") >= 128 for topic in primed)

        # The router reads events in its own time. By chance, one try in 65,536 would pass.
        assert any(finds_all() for _ in range(50))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_one_server_prefills_and_the_other_decodes(tmp_path, family):
    model = save_checkpoint(tmp_path / "model", family)
    shared = (
        "--kv-cache-dir",
        tmp_path,
        "--kv-transfer-config",
        '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
    )
    with (
        Server(model, COLD, *NAMED) as single,
        pair(model, lambda index: shared) as (prefill, decode),
        Router(
            "--vllm-pd-disaggregation",
            "--prefill",
            prefill.url,
            "--decode",
            decode.url,
            "--policy",
            "round_robin",
        ) as router,
    ):
        for topic in ("zq", "xj", "kw"):
            ask(router, single, topic, "Hello")
        assert [metric(each, "generation_tokens_total") for each in (prefill, decode)] == [3, 18]
        assert (
            metric(decode, "prompt_tokens_by_source_total", source="local_compute")
            <= 3 * 64
            < metric(decode, "external_prefix_cache_hits_total")
        )


class Replay:
    """Reads a publisher's batches from its replay socket, as a subscriber that joins late does."""

    def __init__(self, context, source):
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.RCVTIMEO, PATIENCE * 1000)
        self._socket.connect(source["replay_endpoint"])
        self._next = 0

    def events(self, topic, replica):
        self._socket.send_multipart([b"", self._next.to_bytes(8)])
        while (frames := self._socket.recv_multipart())[2] != b"\xff" * 8:
            assert frames[1:3] == [topic, self._next.to_bytes(8)]
            self._next += 1
            _, events, rank = msgspec.msgpack.decode(frames[3], type=tuple[float, list, int])
            assert rank == replica
            yield from events


def test_the_events_mirror_the_cache(tiny_checkpoint, tiny_adapters, tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("ipc"), token_source(0)
    flags = events_at(
        f"ipc://{folder}/events", replay_endpoint=f"ipc://{folder}/replay", topic="kv@pod@m"
    )
    flags += (
        "-dp",
        2,
        "--num-gpu-blocks-override",
        32,
        *lora_flags({"tuned": tiny_adapters["plain"]}),
    )
    with Server(tiny_checkpoint, *flags, env=DEV_MODE) as server, contextlib.ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, linger=0)
        replay, index = Replay(context, server.get("/kv_event_sources").json()["1"]), {}

        def prefixes_after(prompt, **fields):
            server.post(
                PATH,
                {"prompt": prompt, "max_tokens": 1, **fields},
                headers={"X-data-parallel-rank": "1"},
            )
            for event in replay.events(b"kv@pod@m", 1):
                if event["type"] == "AllBlocksCleared":
                    index.clear()
                for i, name in enumerate(event.get("block_hashes", [])):
                    if event["type"] == "BlockRemoved":
                        del index[name]
                    else:
                        start = index.get(event["parent_block_hash"], [event["lora_name"]])
                        index[name] = start + event["token_ids"][: (i + 1) * event["block_size"]]
            return sorted(index.values(), key=len)

        first, second, third = tokens(130), tokens(450), tokens(70)
        assert prefixes_after(first) == [[None, *first[:end]] for end in range(16, 129, 16)]
        assert prefixes_after(second) == [[None, *second[:end]] for end in range(16, 449, 16)]
        control(server, "/reset_prefix_cache")
        assert prefixes_after(third, cache_salt="secret") == []
        assert prefixes_after(third, model="tuned")[-1] == ["tuned", *third[:64]]

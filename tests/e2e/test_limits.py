"""Just past a limit of docs/limits.md, the refusal is clear, and needs little memory.

The limits that belong to another file's topic are tested there.
"""

import contextlib
import json
import resource
import select
import shutil

import pytest
from PIL.PngImagePlugin import PngInfo

from harness import program, wire
from harness.adapters import CONFIG, UPDATING, post_adapter
from harness.checkpoints import tiny_tokenizer
from harness.editing import editing_json
from harness.media import Site, part, why_refused
from harness.program import PATIENCE, Server, misuse, refusal, wait_until
from harness.text import FLAGS, HELLO, write_files
from harness.tools import NO_PARAMETERS, function, parsing
from harness.vision import encoded, noise, save_vision_checkpoint, user
from harness.watching import metric

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HEADROOM = 1 << 30


@contextlib.contextmanager
def capped(model, *flags, env=None):
    """A server whose allocations fail beyond HEADROOM more than it has at the start."""
    with Server(model, *flags, env=env) as server:
        with open(f"/proc/{server.process.pid}/statm") as file:
            cap = int(file.read().split()[5]) * resource.getpagesize() + HEADROOM
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    flags = ("--max-logprobs", -1, *parsing("hermes"))
    with capped(model, *flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": 1}) as server:
        yield server


def why(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def tools(count, name="f{}"):
    return {"tools": [function(name.format(i), NO_PARAMETERS) for i in range(count)]}


def constraint(**kind):
    return {"structured_outputs": kind}


def groups(depth, inner):
    return "(" * depth + inner + ")" * depth


def pictures(**kwargs):
    return {"mm_processor_kwargs": kwargs}


# The limit, and the fields of a chat request of any size.
SIZES = {
    # They are described in the prompt, which then outgrows this model.
    "tools": (1024, lambda size: tools(size) | {"truncate_prompt_tokens": 16}),
    "a tool's name": (256, lambda size: tools(1, "f" * size)),
    "cache_salt": (1024, lambda size: {"cache_salt": "a" * size}),
    "groups in a regex": (100, lambda size: constraint(regex=groups(size, "a"))),
    "groups in a grammar": (
        100,
        lambda size: constraint(grammar="root ::= " + groups(size, '"a"')),
    ),
    "num_frames": (4096, lambda size: pictures(num_frames=size)),
    "min_frames": (4096, lambda size: pictures(min_frames=size)),
    "max_frames": (4096, lambda size: pictures(max_frames=size)),
    "min_pixels": (2**40, lambda size: pictures(min_pixels=size)),
    "max_pixels": (2**40, lambda size: pictures(max_pixels=size)),
    "max_video_tokens": (2**26, lambda size: pictures(max_video_tokens=size)),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_request_may_reach_a_limit_and_not_pass_it(server, name):
    limit, fields = SIZES[name]
    body = {"messages": HELLO, "max_tokens": 1}
    server.call(CHAT, **body, **fields(limit))
    assert str(limit) in why(server.post(CHAT, body | fields(limit + 1)))


def test_the_digits_of_a_divisor(server):
    body = {"prompt": "a", **constraint(json={"type": "integer", "multipleOf": 100_001})}
    assert "at most 100000" in why(server.post(COMPLETE, body))


def test_a_text_to_truncate(server):
    limit = 2_000_000 + 1024
    body = {"max_tokens": 1, "truncate_prompt_tokens": 5}
    server.call(COMPLETE, prompt="~" * limit, **body)
    assert str(limit) in why(server.post(COMPLETE, body | {"prompt": "~" * (limit + 1)}))


def test_a_body_full_of_system_messages_or_keys_is_read_in_linear_time(server):
    """In quadratic time, each would outlast the harness's patience."""
    messages = [{"role": "developer", "content": "a" * 64}] * 300_000
    assert "context length" in why(server.post(CHAT, {"messages": messages}))
    unset = dict.fromkeys(map(str, range(1_000_000)))
    server.call(COMPLETE, prompt="a", max_tokens=1, **constraint(**unset, regex="a"))


def test_the_memory_of_one_reply(model):
    with Server(model, "--reply-memory-bytes", "2M") as server:
        body = {"prompt": [5] * 100, "max_tokens": 100, "ignore_eos": True, "logprobs": 20}
        hoarding = {"n": 2, "stream": True, "stream_interval": 10**9}
        for excess in ({"n": 2}, {"prompt_logprobs": 20}, {"n": 1024, "logprobs": None}, hoarding):
            assert "--reply-memory-bytes, which is 2.0" in why(server.post(COMPLETE, body | excess))
        assert metric(server, "generation_tokens_total") == 0
        for fitting in ({}, {}, {"n": 2, "stream": True}):
            assert server.post(COMPLETE, body | fitting).status_code == 200
        # With no limit of its own, a reply is stopped once it has grown too large.
        endless = body | {"max_tokens": None, "ignore_eos": False, "logit_bias": {5: 100}}
        assert "--reply-memory-bytes" in why(server.post(COMPLETE, endless))


def test_the_memory_of_replies_follows_the_process_limit(model, tmp_path, monkeypatch):
    """Its logprobs alone would take more than the limit."""
    limited = tmp_path / "isoline"
    limited.write_text(f'#!/bin/sh\nexec prlimit --data={512 << 20} {program.BINARY} "$@"')
    limited.chmod(0o755)
    monkeypatch.setattr(program, "BINARY", limited)
    with Server(model, "--max-logprobs", -1, env={"VLLM_ENABLE_RESPONSES_API_STORE": 1}) as server:
        body = {"prompt": [5] * 100, "n": 900, "prompt_logprobs": -1}
        assert "--reply-memory-bytes" in why(server.post(COMPLETE, body))
        stored = {"input": "Hi", "max_output_tokens": 1, "user": "a" * 2**22}
        for _ in range(80):
            last = server.call("/v1/responses", **stored)["id"]
        assert server.get(f"/v1/responses/{last}").status_code == 200
        assert "'store'" in why(server.post("/v1/responses", stored | {"user": "a" * 30_000_000}))


def test_one_long_word(server):
    """Merging it would take more than the server's headroom."""
    for letter in "a é":
        word = letter * (30_000_000 // len(letter.encode()))
        body = json.dumps({"prompt": word}, ensure_ascii=False).encode()
        for path in (COMPLETE, "/tokenize"):
            headers = {"Content-Type": "application/json"}
            assert "tokens" in why(server.request("POST", path, data=body, headers=headers))


def test_the_images_of_one_prompt(server):
    image = part(encoded(noise(8, 8)))
    body = {"messages": [user(*[image] * 1000)], **pictures(min_pixels=1)}
    assert "at most 999 image" in why(server.post(CHAT, body))


def test_the_metadata_of_a_png(server):
    notes = PngInfo()
    notes.add_text("note", "a" * (2**25 + 1), zip=True)
    assert "limit" in why_refused(server, encoded(noise(8, 8), pnginfo=notes))


def first_answer(connections):
    sockets = [each.socket for each in connections]
    ready, _, _ = select.select(sockets, [], [], PATIENCE)
    return connections[sockets.index(ready[0])].read_json()


def test_the_requests_that_wait_for_their_media(model):
    with (
        capped(
            model, "--allow-private-media-addresses", env={"VLLM_IMAGE_FETCH_TIMEOUT": PATIENCE}
        ) as server,
        Site(encoded(noise(8, 8))) as site,
        contextlib.ExitStack() as stack,
    ):
        body = {"messages": [user(part(f"{site.url}/held/a"))], "max_tokens": 1}

        def send(count):
            data = wire.request(CHAT, body)
            return [stack.enter_context(wire.Connection(server, data)) for _ in range(count)]

        send(4)
        wait_until(lambda: len(site.paths) == 4)
        status, refused = first_answer(send(129))
        assert (status, "128 requests" in refused["error"]["message"]) == (503, True)


def test_the_bodies_that_wait_for_their_media(model):
    flags, env = ["--allow-private-media-addresses"], {"VLLM_IMAGE_FETCH_TIMEOUT": PATIENCE}
    with (
        Server(model, *flags, env=env) as server,
        Site(encoded(noise(8, 8))) as site,
        contextlib.ExitStack() as stack,
    ):
        body = json.dumps({"messages": [user(part(f"{site.url}/held/a"))]}).encode()
        data = wire.post_head(CHAT, f"Content-Length: {2**25}") + body.ljust(2**25)
        connections = [stack.enter_context(wire.Connection(server, data)) for _ in range(17)]
        status, refused = first_answer(connections)
        assert (status, "bytes in all" in refused["error"]["message"]) == (503, True)


def test_the_bodies_that_are_being_read(tiny_checkpoint):
    unfinished = wire.post_head(COMPLETE, f"Content-Length: {2**25}") + b" " * (2**25 - 1)
    with capped(tiny_checkpoint) as server, contextlib.ExitStack() as stack:
        connections = [stack.enter_context(wire.Connection(server, unfinished)) for _ in range(17)]
        status, body = first_answer(connections)
        assert (status, "large requests" in body["error"]["message"]) == (503, True)


def test_the_oldest_stored_response_makes_room(server):
    """An item's id is stored, and is no part of the prompt."""
    body = {"input": [HELLO[0] | {"id": "a" * (8 << 20)}], "max_output_tokens": 1}
    ids = [server.call("/v1/responses", **body)["id"] for _ in range(32)]
    assert [server.get(f"/v1/responses/{each}").status_code for each in ids[:2]] == [404, 200]


def test_the_inputs_of_one_embedding_request(tiny_checkpoint):
    with capped(tiny_checkpoint, "--runner", "pooling") as server:
        assert len(server.call("/v1/embeddings", input=[[5]] * 2048)["data"]) == 2048
        assert "2048" in why(server.post("/v1/embeddings", {"input": [[5]] * 2049}))


def test_the_names_and_patterns_of_an_adapter(tiny_checkpoint, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["plain"], tmp_path / "adapter")
    with capped(tiny_checkpoint, "--enable-lora", env=UPDATING) as server:
        assert post_adapter(server, "a" * 256, folder).status_code == 200
        assert "1 to 256 bytes" in why(post_adapter(server, "a" * 257, folder))
        assert "1 to 4096 bytes" in why(post_adapter(server, "a", "/" * 4097))
        for key in ("rank_pattern", "alpha_pattern"):
            with editing_json(folder / CONFIG) as config:
                config |= {"rank_pattern": {}, key: dict.fromkeys(map(str, range(4097)), 5)}
            assert f"'{key}' has more than 4096" in why(post_adapter(server, "a", folder))


def test_a_connection_beyond_the_limit_waits_for_others_to_close(tiny_checkpoint):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most_files < 9000:
        pytest.skip(f"a process may open only {most_files} files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with capped(tiny_checkpoint) as server, contextlib.ExitStack() as stack:
        full = server.sockets() + 8192
        for _ in range(8192):
            stack.enter_context(wire.connect(server))
        with wire.Connection(server, wire.request("/health")) as last:
            wait_until(lambda: server.sockets() >= full)
            assert server.sockets() == full
            stack.close()
            assert last.read_line().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"added_tokens": [{"id": 2**22, "content": "a"}]}, "the limit is 4194303"),
        ({"model": {"vocab": {"a": 2**22}}}, "the limit is 4194303"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 65}}, "64 steps"),
    ],
)
def test_a_tokenizer(tmp_path, change, words):
    tokenizer = json.loads(tiny_tokenizer().backend_tokenizer.to_str()) | change
    assert words in refusal(write_files(tmp_path, {"tokenizer.json": tokenizer}), *FLAGS)


def test_the_size_of_a_config_file(tmp_path):
    (tmp_path / "serve.yaml").write_text("#" * (2**20 + 1))
    assert f"limit of {2**20} bytes" in misuse("--config", tmp_path / "serve.yaml")


DAY = 86_400
FLAG_LIMITS = {
    **dict.fromkeys(["--max-model-len", "--max-cpu-loras", "--max-num-queued-reqs"], 2**24),
    **dict.fromkeys(["--max-num-seqs", "--max-loras", "--max-lora-rank", "--block-size"], 2**16),
    **dict.fromkeys(["--http-timeout", "--shutdown-timeout", "--sse-keep-alive-interval"], DAY),
    "--distributed-timeout-seconds": DAY,
    "--max-num-batched-tokens": 2**20,
    "--threads": 1024,
    "--mm-processor-cache-gb": 2**16,
}


@pytest.mark.parametrize(("flag", "limit"), FLAG_LIMITS.items())
def test_a_flag(flag, limit):
    message = misuse(flag, limit + 1)
    assert flag in message
    assert str(limit) in message


def test_a_list_of_buckets_and_the_longest_match():
    assert "more than 64 buckets" in misuse("--token-generation-buckets", *range(1, 66))
    config = json.dumps({"method": "ngram", "prompt_lookup_max": 65})
    assert "64" in misuse("--speculative-config", config)

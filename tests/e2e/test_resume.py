"""With the tokens that a client has already, any server sends exactly the rest."""

import contextlib
import random
import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import wire
from harness.checkpoints import save_checkpoint
from harness.fleet import Killable, free_port
from harness.prefixes import CHAT, PATH
from harness.program import PATIENCE, ROOT, Server
from harness.scripted import asking_for, save_scripted
from harness.text import HELLO
from harness.tools import CLOCK, OSLO, TOOLS, hermes, parsing
from harness.watching import metric

COMMON = {"seed": 3, "temperature": 1.5, "max_tokens": 24, "return_token_ids": True}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": 0.4}
SCHEMA = {"type": "array", "items": {"enum": ["é", "日本", 17]}, "minItems": 3, "uniqueItems": True}
CASES = {
    "penalties": (PATH, {"prompt": "Hello", "logprobs": 2, "bad_words": ["a"], **PENALTIES}),
    "grammar": (
        CHAT,
        {"messages": HELLO, "logprobs": True, "structured_outputs": {"json": SCHEMA}},
    ),
    "stops": (
        PATH,
        {
            "prompt": "Hi",
            "structured_outputs": {"regex": "abcabdabcabe[a-z]{40}"},
            "stop": "abcabe",
        },
    ),
    "interval": (CHAT, {"messages": HELLO, "stream_interval": 3, "min_tokens": 9}),
    "tokens": ("/inference/v1/generate", {"token_ids": [5, 6], "sampling_params": {"logprobs": 1}}),
}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        yield server


def choices(server, path, **body):
    """Those of the chunks that have tokens, or the end, less the ids of calls."""
    found = [chunk["choices"][0] for chunk in wire.stream(server, path, **body)]
    for choice in found:
        for call in choice.get("delta", {}).get("tool_calls", []):
            call.pop("id", None)
    return [choice for choice in found if "token_ids" in choice]


def assert_resumes_anywhere(server, path, **body):
    whole = choices(server, path, **body)
    assert len(whole) > 4
    for cut in range(1, len(whole)):
        received = [token for choice in whole[:cut] for token in choice["token_ids"]]
        assert choices(server, path, **body, resume_token_ids=received) == whole[cut:]
    return whole


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_the_rest_is_the_same_chunks_wherever_the_stream_was_cut(server, name):
    path, body = CASES[name]
    whole = assert_resumes_anywhere(server, path, **COMMON, **body)
    received = [token for choice in whole for token in choice["token_ids"]]
    (last,) = choices(server, path, **COMMON, **body, resume_token_ids=received)
    assert (last["token_ids"], last["finish_reason"]) == ([], whole[-1]["finish_reason"])


def test_reasoning_and_calls_are_parsed_as_if_nothing_had_happened(tmp_path):
    script = "<think>\nNaïve?\n</think>\n\nLooking.\n" + hermes(*OSLO) + "\n" + hermes(*CLOCK)
    flags = (*parsing("hermes"), "--reasoning-parser", "qwen3")
    with Server(save_scripted(tmp_path, [script], "qwen3"), *flags) as server:
        body = COMMON | {"messages": asking_for(script), "tools": TOOLS, "max_tokens": 200}
        assert assert_resumes_anywhere(server, CHAT, **body)[-1]["finish_reason"] == "tool_calls"


def test_it_costs_one_prefill_and_the_usage_is_the_whole_replys(server):
    body = COMMON | {"prompt": "Hello", "ignore_eos": True}
    whole = server.call(PATH, **body)
    tokens = whole["choices"][0]["token_ids"]
    steps, made = (
        metric(server, name) for name in ("iteration_tokens_total_count", "generation_tokens_total")
    )
    rest = server.call(PATH, **body, resume_token_ids=tokens[:-1])
    assert (rest["choices"][0]["token_ids"], rest["usage"]["completion_tokens"]) == (
        tokens[-1:],
        24,
    )
    assert metric(server, "iteration_tokens_total_count") == steps + 1
    assert metric(server, "generation_tokens_total") == made + 1


def test_a_reply_says_which_seed_it_drew(server):
    body = {"prompt": "Hello", "n": 2, "temperature": 2}
    first, second = server.call(PATH, **body), server.call(PATH, **body)
    assert first["seed"] != second["seed"] < 2**53
    assert server.call(PATH, **body, seed=first["seed"])["choices"] == first["choices"]
    assert (
        server.call(PATH, **body | {"n": 1, "seed": first["seed"] + 1})["choices"][0]["text"]
        == first["choices"][1]["text"]
    )
    assert (
        len({chunk["seed"] for chunk in wire.stream(server, CHAT, messages=HELLO, max_tokens=3)})
        == 1
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"seed": None}, "needs the 'seed'"),
        ({"n": 2}, "'n' to be 1"),
        ({"prompt": ["a", "b"]}, "single prompt"),
        ({"echo": True}, "'echo'"),
        ({"max_tokens": 1}, "token 1 comes after the end"),
        ({"stop_token_ids": [5]}, "token 1 comes after the end"),
        ({"structured_outputs": {"choice": ["yes"]}}, "token 0 is not one"),
        ({"resume_token_ids": [10**6]}, "vocabulary"),
        ({"resume_token_ids": [5] * 10**5}, "longer than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_tokens_that_cannot_start_the_reply_are_refused(server, fields, words):
    response = server.post(PATH, COMMON | {"prompt": "a", "resume_token_ids": [5, 6]} | fields)
    assert response.status_code == 400
    assert re.search(words, response.json()["error"]["message"])


@pytest.mark.parametrize("streams", [32, pytest.param(1000, marks=pytest.mark.long)])
def test_the_example_client_outlives_servers_that_are_killed(tmp_path, streams):
    # It must be slower than the client, or each reply would be sent whole before any kill.
    model = save_checkpoint(tmp_path / "model", intermediate_size=2**14)
    stream_chat = runpy.run_path(ROOT / "examples/resume.py")["stream_chat"]
    ports = [free_port(), free_port()]
    clients = [
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        for port in ports
    ]
    rng, arrived, done = random.Random(0), threading.Semaphore(0), threading.Event()

    def reply(seed, clients, on_chunk):
        extra = {"ignore_eos": True, "repetition_penalty": 1.2}
        request = {
            "model": "",
            "messages": HELLO,
            "max_tokens": 100,
            "logprobs": True,
            "seed": seed,
        }
        chunks = [
            on_chunk() or chunk for chunk in stream_chat(clients, **request, extra_body=extra)
        ]
        parts = [chunk.choices[0].to_dict() for chunk in chunks if chunk.choices[0].logprobs]
        return parts, len({chunk.id for chunk in chunks})

    def kill_in_turn():
        flags = ("--threads", 1, "--kv-cache-dir", tmp_path)
        with contextlib.ExitStack() as stack:
            running = [
                stack.enter_context(Killable(model, *flags, "--port", port)) for port in ports
            ]
            while not done.is_set():
                while arrived.acquire(blocking=False):
                    pass
                for _ in range(rng.randrange(1, 400)):
                    arrived.acquire(timeout=0 if done.is_set() else 0.1)
                victim = rng.randrange(2)
                running[victim].kill()
                running[victim] = stack.enter_context(
                    Killable(model, *flags, "--port", ports[victim])
                )

    with ThreadPoolExecutor(9) as pool:
        killer = pool.submit(kill_in_turn)
        try:
            replies = []
            # A kill cuts nothing if it finds the server idle, or every reply already sent.
            while len(replies) < 20 * streams and not any(requests > 1 for _, requests in replies):
                seeds = range(len(replies), len(replies) + streams)
                replies += pool.map(lambda seed: reply(seed, clients, arrived.release), seeds)
        finally:
            done.set()
        killer.result(PATIENCE)
    with Server(model) as server, ThreadPoolExecutor(8) as pool:
        steady = [server.client()]
        expected = pool.map(lambda seed: reply(seed, steady, list)[0], range(len(replies)))
        assert [parts for parts, _ in replies] == list(expected)
    print(f"{sum(requests > 1 for _, requests in replies)} of {len(replies)} streams were cut")
    assert any(requests > 1 for _, requests in replies)

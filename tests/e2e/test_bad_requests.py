"""A bad request gets a 4xx in vLLM's error shape, and disturbs nobody."""

import concurrent.futures
import copy
import json
import threading

import hypothesis
import openai
import pytest
from hypothesis import strategies as st

from harness import wire
from harness.checkpoints import SHAPE
from harness.program import Server
from harness.steering import EOS, save_endless_model

pytestmark = pytest.mark.sanitize

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
CONTEXT = 48
BEYOND = SHAPE["vocab_size"]
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
LEAST = {
    COMPLETE: {"prompt": "hello"},
    CHAT: {"messages": HELLO},
    "/tokenize": {"prompt": "hello"},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, "--max-model-len", CONTEXT) as server:
        yield server


@pytest.fixture(scope="module")
def endless(tiny_checkpoint, tmp_path_factory):
    model = save_endless_model(tmp_path_factory.mktemp("endless"))
    flags = ["--load-format", "dummy", "--tokenizer", tiny_checkpoint, "--max-num-seqs", 2]
    with Server(model, *flags, "--threads", 1) as server:
        yield server


def error_of(status, body, expected=400):
    assert status == expected, body
    (error,) = body.values()
    assert body.keys() == {"error"}
    assert error.keys() == {"message", "type", "param", "code"}
    kind = "NotFoundError" if status == 404 else "BadRequestError"
    assert (error["code"], error["type"]) == (status, kind)
    return error


def refuse(server, path, fields, status=400):
    response = server.post(path, LEAST[path] | fields)
    return error_of(response.status_code, response.json(), status)


def refuse_bytes(server, data, status=400):
    with wire.Connection(server, data) as connection:
        return error_of(*connection.read_json(), status)["message"]


def said(**message):
    return {"messages": [{"role": "user", **message}]}


def calling(*arguments):
    return said(tool_calls=[{"function": {"name": "f", "arguments": text}} for text in arguments])


# In each, the first field is the one to blame.
BAD_VALUES = [
    *({"temperature": value} for value in (-0.1, 1e300, "hot", True)),
    *({"top_p": value} for value in (-0.1, 1.1)),
    *({"top_k": value} for value in (-2, 1.5, 2**63)),
    *({"min_p": value} for value in (-0.1, 1.1)),
    *({"repetition_penalty": value} for value in (0, 1e300)),
    {"presence_penalty": 2.1},
    {"frequency_penalty": -2.1},
    *({"max_tokens": value} for value in (0, -1, 2**64, "5")),
    {"min_tokens": 6, "max_tokens": 5},
    {"min_tokens": 1, "allowed_token_ids": [EOS]},
    *({"n": value} for value in (0, 1025, 2**63)),
    {"n": 2, "temperature": 0},
    {"seed": 2**63},
    *({"stop": value} for value in ("", ["a"] * 65, "a" * 1025, 5)),
    *({"stop_token_ids": [value]} for value in (-1, BEYOND)),
    *({"allowed_token_ids": value} for value in ([], [BEYOND])),
    *({"logit_bias": value} for value in ({"x": 1}, {"-1": 1}, {str(BEYOND): 1}, [1])),
    *({"prompt_logprobs": value} for value in (21, -1, -2)),
    {"prompt_logprobs": 1, "stream": True},
    {"stream_options": {"include_usage": True}},
    {"stream": "yes"},
    {"request_id": "a" * 257},
    *({"bad_words": value} for value in ([""], ["a" * 257], ["a"] * 1025)),
    *({"truncate_prompt_tokens": value} for value in (0, -2, 2**40)),
    {"truncation_side": "middle"},
    *({"cache_salt": value} for value in ("", "a" * 1025, 5)),
    *({"priority": value} for value in (0.5, 2**63)),
    {"echo": "yes"},
]
NOT_IMPLEMENTED = [{"suffix": "."}, {"best_of": 2}, {"use_beam_search": True}]
BAD_PROMPTS = [None, "", [], [[]], ["a", ""], 5, {}, [5, "a"], [-1], [BEYOND], [2**31], [[[5]]]]
REFUSALS = [
    *((path, fields) for path in (COMPLETE, CHAT) for fields in BAD_VALUES + NOT_IMPLEMENTED),
    *((COMPLETE, {"prompt": prompt}) for prompt in BAD_PROMPTS),
    (COMPLETE, {"prompt": ["a"] * 513, "n": 2}),
    (COMPLETE, {"prompt": [[5], [BEYOND]], "stream": True}),
    (COMPLETE, {"logprobs": 21}),
    *((CHAT, {"messages": value}) for value in (None, [], "hello", HELLO[0])),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"continue_final_message": True}),
    (CHAT, {"chat_template": "{{ 1 }}"}),
    (CHAT, {"chat_template_kwargs": []}),
    (CHAT, {"tool_choice": "any", "tools": TOOLS}),
    (CHAT, {"tool_choice": "required"}),
    ("/tokenize", {"prompt": [5]}),
    *(("/detokenize", {"tokens": value}) for value in (None, [-1], [BEYOND])),
]


@pytest.mark.parametrize(("path", "fields"), REFUSALS, ids=lambda value: str(value)[:40])
def test_a_refusal_names_the_field(server, path, fields):
    assert refuse(server, path, fields)["param"] == next(iter(fields))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"content": "hello"}]}, "'messages[0].role' is missing"),
        (said(content=5), "messages[0].content"),
        (said(content=[{"type": "input_audio"}]), "messages[0].content[0].type"),
        (said(content=[{"type": "image_url"}]), "'messages[0].content[0].image_url' is missing"),
    ],
)
def test_a_bad_message_is_pointed_out(server, fields, words):
    assert words in refuse(server, CHAT, fields)["message"]


def test_values_at_the_limits_and_features_switched_off_are_accepted(server):
    limits = {"stop": ["a" * 1024] * 64, "logprobs": 20, "top_k": 2**63 - 1, "max_tokens": 2.0}
    off = {"echo": False, "suffix": "", "bad_words": [], "best_of": 1, "priority": 0}
    off |= {"response_format": {"type": "text"}, "structured_outputs": None}
    assert len(server.complete("hello", ignore_eos=True, **limits, **off)["token_ids"]) == 2


@pytest.mark.parametrize("size", [CONTEXT, 5000])
def test_a_prompt_that_is_too_long_gives_both_numbers(server, size):
    message = refuse(server, COMPLETE, {"prompt": [5] * size, "stream": True})["message"]
    assert f"This model's maximum context length is {CONTEXT} tokens" in message
    assert f"has {size} tokens" in message


def test_the_openai_client_raises_its_own_errors(server):
    create = server.client().chat.completions.create
    with pytest.raises(openai.NotFoundError, match="The model `other` does not exist"):
        create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        create(model=server.model, messages=HELLO, temperature=-1, stream=True)
    assert caught.value.param == "temperature"


def posted(body):
    return wire.request(COMPLETE, body)


CHUNKED = wire.post_head(COMPLETE, "Transfer-Encoding: chunked")
LONG = "a" * 70_000
MALFORMED = {
    "no such route": (wire.request("/v2/completions", {}), 404, "route"),
    "wrong method": (wire.request(COMPLETE), 405, "POST"),
    "no content type": (wire.head(f"POST {COMPLETE} HTTP/1.1"), 400, "Content-Type"),
    "empty body": (posted(b""), 400, "not valid JSON"),
    "cut short": (posted(b'{"prompt": "a'), 400, "not valid JSON"),
    "not UTF-8": (posted(b'{"prompt": "\xff"}'), 400, "not valid JSON"),
    "lone surrogate": (posted(rb'{"prompt": "\ud800"}'), 400, "not valid JSON"),
    "NaN": (posted(b'{"prompt": "a", "top_p": NaN}'), 400, "not valid JSON"),
    "overflow": (posted(b'{"prompt": "a", "top_p": 1e999}'), 400, "not valid JSON"),
    "not an object": (posted(b"[]"), 400, "object"),
    "deep": (posted(b"[" * 100_000), 400, "128 levels"),
    "long body": (wire.post_head(COMPLETE, f"Content-Length: {2**25 + 1}"), 413, str(2**25)),
    "long chunk": (CHUNKED + b"2000001\r\n", 413, str(2**25)),
    "long header": (wire.request("/health", headers=[f"X: {LONG}"]), 431, "65536"),
    "many headers": (wire.request("/health", headers=["X: " + "a" * 95] * 656), 431, "65536"),
    "long path": (wire.request(f"/{LONG}"), 431, "65536"),
    "long trailer": (CHUNKED + f"2\r\n{{}}\r\n0\r\nX: {LONG}\r\n\r\n".encode(), 431, "65536"),
    "long chunk extension": (CHUNKED + f"2;{LONG}\r\n{{}}\r\n0\r\n\r\n".encode(), 431, "65536"),
    "bad chunk size": (CHUNKED + b"xyz\r\n", 400, "not valid HTTP"),
    "unknown coding": (wire.post_head(COMPLETE, "Transfer-Encoding: gzip"), 400, "chunked"),
    "two codings": (wire.post_head(COMPLETE, "Transfer-Encoding: gzip, chunked"), 400, "chunked"),
    "negative length": (wire.post_head(COMPLETE, "Content-Length: -1"), 400, "not valid HTTP"),
    "two lengths": (wire.request(COMPLETE, {}, headers=["Content-Length: 3"]), 400, "valid HTTP"),
    "garbage": (bytes(range(256)) + b"\r\n\r\n", 400, "not valid HTTP"),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "not valid HTTP"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_request_is_explained(server, name):
    data, status, words = MALFORMED[name]
    assert words in refuse_bytes(server, data, status)


@pytest.mark.parametrize(("size", "status"), [(2**16, 200), (2**16 + 1, 431)])
def test_a_header_may_reach_its_limit(server, size, status):
    padding = "a" * (size - len(wire.request("/health", headers=["X: "])))
    with wire.Connection(server, wire.request("/health", headers=[f"X: {padding}"])) as connection:
        assert connection.read_json()[0] == status


def test_a_client_that_sends_all_of_a_long_body_still_gets_its_answer(server):
    refuse_bytes(server, posted(b" " * (2**25 + 1)), 413)


def test_an_unreadable_request_gets_an_id_and_the_error_of_its_api(server):
    data = wire.post_head("/v1/messages", "X-Request-Id: mine", f"Content-Length: {2**25 + 1}")
    with wire.Connection(server, data) as connection:
        head, body = connection.read_to_end().split(b"\r\n\r\n")
    assert b"\r\nX-Request-Id: mine\r\n" in head
    assert json.loads(body)["type"] == "error"
    with wire.Connection(server, b"\0\r\n\r\n") as connection:
        assert b"\r\nX-Request-Id: " in connection.read_to_end()


def test_a_body_may_hold_only_so_many_values(server):
    assert "2000000 JSON values" in refuse_bytes(server, posted({"prompt": [5] * 2_000_000}))


@pytest.mark.parametrize(
    ("path", "fields", "culprit"),
    [
        (COMPLETE, {"n": 1024, "allowed_token_ids": [5] * 2000}, "allowed_token_ids"),
        (COMPLETE, {"prompt": ["a"] * 1024, "stop_token_ids": [5] * 2000}, "stop_token_ids"),
        (CHAT, {"n": 1024, "logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
        (COMPLETE, {"n": 1024, "prompt": [5] * 17_000}, "n"),
        (CHAT, calling(*[" " * 2_000_000 + "{}"] * 2), "[1].function.arguments"),
        ("/tokenize", {"prompt": "~!" * 1_000_001}, "2000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_request_cannot_grow_into_a_huge_one(server, path, fields, culprit):
    error = refuse(server, path, fields)
    assert "limit" in error["message"]
    assert culprit in (error["param"] or error["message"])


def test_a_model_without_a_tokenizer_refuses_text(tmp_path):
    with Server(save_endless_model(tmp_path), "--load-format", "dummy") as server:
        for path in LEAST:
            refuse(server, path, {})
        assert "no tokenizer" in refuse(server, COMPLETE, {"prompt": [5], "stop": "a"})["message"]
        assert len(server.complete([5], max_tokens=2, logprobs=1)["token_ids"]) == 2


def test_a_stream_in_flight_is_undisturbed(endless):
    body = {"prompt": "hello", "seed": 1, "temperature": 1, "ignore_eos": True}
    streamed = {**body, "max_tokens": None, "stream": True, "return_token_ids": True}
    done = threading.Event()

    def listen(response):
        tokens = []
        while not done.is_set() or len(tokens) < 10:
            event = json.loads(response.readline().removeprefix(b"data: "))
            tokens += event["choices"][0]["token_ids"]
            response.readline()
        return tokens

    with (
        wire.Connection(endless, posted(streamed)) as connection,
        connection.read_stream() as response,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        heard = pool.submit(listen, response)
        try:
            for path, fields in REFUSALS:
                refuse(endless, path, fields)
            for data, status, _ in MALFORMED.values():
                refuse_bytes(endless, data, status)
        finally:
            done.set()
        tokens = heard.result()
    assert tokens == endless.complete(**body, max_tokens=len(tokens))["token_ids"]


COMMON = {
    **{"model": "", "n": 2, "seed": 1, "max_tokens": 3, "min_tokens": 1, "request_id": "a"},
    **{"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1},
    **{"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {"5": 1}},
    **{"allowed_token_ids": [EOS, 5, 200], "stop": ["ab"], "stop_token_ids": [5]},
    **{"ignore_eos": False, "return_token_ids": True, "response_format": {"type": "text"}},
    **{"bad_words": ["ab"], "truncate_prompt_tokens": 9, "priority": 1, "cache_salt": "a"},
}
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {**calling("{}")["messages"][0], "content": "b", "reasoning": "c"},
    ],
    **{"tools": TOOLS, "tool_choice": "none", "chat_template_kwargs": {"x": 1}},
    **{"add_generation_prompt": False, "continue_final_message": True},
}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
VALID = [
    (COMPLETE, {**COMMON, "prompt": ["a", [5, 6]], "logprobs": 2, "prompt_logprobs": 1}),
    (COMPLETE, {**COMMON, **STREAM, "prompt": [5, 6], "logprobs": 2}),
    (COMPLETE, {**STREAM, "prompt": ["a", [5, 6]], "logprobs": 2, "echo": True, "max_tokens": 0}),
    (CHAT, {**COMMON, **CONVERSATION, "logprobs": True, "top_logprobs": 2, "prompt_logprobs": 1}),
    (CHAT, {**COMMON, **CONVERSATION, **STREAM, "max_completion_tokens": 2}),
    ("/tokenize", {**CONVERSATION, "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 200]}),
]
NUMBERS = [0, 1, -1, 2, BEYOND, 2**31, -(2**31), 2**63 - 1, -(2**63), 2**64 - 1, 2**64]
NUMBERS += [-0.0, 0.5, 5e-324, 1e-40, 1e-6, 1e-5, 1e6, 1e39, 1.7e308, -1.7e308]
OTHERS = [None, True, False, "", "\0", "🙂" * 300, "{{", [], [[]], [None], {}, {"": {}}]


def places_in(value):
    """Every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@st.composite
def mutated_requests(draw):
    path, body = copy.deepcopy(draw(st.sampled_from(VALID)))
    for _ in range(draw(st.integers(1, 2))):
        places = list(places_in(body))
        container, key = places[draw(st.integers(0, len(places) - 1))]
        container[key] = copy.deepcopy(draw(st.sampled_from(NUMBERS + OTHERS)))
    return path, body


@pytest.mark.parametrize(("path", "body"), VALID)
def test_the_bodies_to_mutate_are_valid(server, path, body):
    assert server.post(path, body).status_code == 200


@hypothesis.settings(max_examples=1000)
@hypothesis.given(case=mutated_requests())
def test_a_mutated_request_is_answered_or_refused(server, case):
    response = server.post(*case)
    if response.status_code != 200:
        error_of(response.status_code, response.json(), 404 if response.status_code == 404 else 400)
    elif response.headers["Content-Type"] == "application/json":
        assert "error" not in response.json()
    else:
        assert all("error" not in chunk for chunk in wire.parse_events(response.content))

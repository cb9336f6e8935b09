"""The fields of /v1/completions that change its prompt, or what may follow it."""

import itertools

import pytest

from harness.checkpoints import tiny_tokenizer
from harness.program import Server
from harness.steering import encode, load_reference, logits_of, spell
from harness.wire import stream

PATH = "/v1/completions"
TEXT = "The quick brown fox"
CONTEXT = 32


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, "--dtype", "float32", "--max-model-len", CONTEXT) as server:
        yield server


@pytest.mark.parametrize("form", [str, encode])
def test_echo_puts_each_prompt_before_its_reply(server, form):
    body = {"prompt": [form(TEXT), form("café")], "echo": True, **spell("X", "Y")}
    texts = [choice["text"] for choice in server.call(PATH, **body)["choices"]]
    assert texts == [TEXT + "XY", "caféXY"]
    parts = [chunk["choices"][0] for chunk in stream(server, PATH, **body)]
    assert [part["text"] for part in parts if part["index"] == 1] == ["caféX", "Y"]


@pytest.mark.sanitize
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("text", ["A", TEXT, "~" * CONTEXT], ids=["one token", "text", "full"])
def test_echo_with_no_new_tokens_scores_the_prompt(server, tiny_checkpoint, text, streamed):
    body = {"prompt": text, "echo": True, "max_tokens": 0, "logprobs": 1}
    (reply,) = stream(server, PATH, **body) if streamed else [server.call(PATH, **body)]
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert streamed or reply["usage"]["completion_tokens"] == 0

    tokens, logprobs = encode(text), choice["logprobs"]
    rows = logits_of(load_reference(tiny_checkpoint), tokens).log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, tokens[1:], strict=False)]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    pieces = [tiny_tokenizer().decode([token]) for token in tokens]
    assert logprobs["tokens"] == pieces
    assert logprobs["text_offset"] == [0, *itertools.accumulate(map(len, pieces[:-1]))]


def test_echoed_logprobs_run_on_into_the_reply(server):
    fields = {"prompt": "AB", "logprobs": 0, **spell("X", "Y")}
    echoed = server.call(PATH, echo=True, **fields)["choices"][0]["logprobs"]
    plain = server.call(PATH, **fields)["choices"][0]["logprobs"]
    assert (echoed["tokens"], echoed["text_offset"]) == (list("ABXY"), [0, 1, 2, 3])
    assert echoed["token_logprobs"][2:] == plain["token_logprobs"]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["B"], "AC dog"),
        (["AB"], "ACB"),
        (["BA"], "ABC"),
        (["AB", "AC"], "A dogB"),
        (["C", "dog"], "ABD"),
    ],
)
def test_a_bad_word_is_never_completed(server, words, text):
    fields = spell("A", "B", "C", " dog", "D") | {"max_tokens": 3}
    assert server.complete([0], bad_words=words, **fields)["text"] == text


LONG = list(range(10, 60))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, LONG[-5:]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, LONG[:5]),
        ({"truncate_prompt_tokens": -1}, LONG[-(CONTEXT - 4) :]),
    ],
)
def test_a_prompt_is_truncated_on_request(server, fields, kept):
    assert server.complete(LONG, max_tokens=4, **fields) == server.complete(kept, max_tokens=4)


def test_a_text_is_truncated_by_tokens_and_echoed_as_it_was_read(server):
    reply = server.call(PATH, prompt="ABCDE", truncate_prompt_tokens=2, echo=True, **spell("X"))
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("DEX", 2)


def test_the_request_id_header_names_the_reply_and_comes_back(server):
    body = {"prompt": "a", "max_tokens": 1}
    named = server.post(PATH, body | {"request_id": "body"}, headers={"X-Request-Id": "header"})
    assert (named.json()["id"], named.headers["X-Request-Id"]) == ("cmpl-header", "header")
    unnamed = server.post(PATH, body)
    assert unnamed.json()["id"] == "cmpl-" + unnamed.headers["X-Request-Id"]
    refused = server.post(PATH, {}, headers={"X-Request-Id": "bad"})
    assert (refused.status_code, refused.headers["X-Request-Id"]) == (400, "bad")


def test_an_unusable_request_id_header_is_replaced(server):
    for given in ("a" * 257, b"\xff"):
        response = server.post(PATH, {"prompt": "a"}, headers={"X-Request-Id": given})
        assert len(response.headers["X-Request-Id"]) == 32
        assert response.json()["id"] == "cmpl-" + response.headers["X-Request-Id"]


def test_a_character_that_spans_tokens_is_counted_once(server):
    echoed = server.call(PATH, prompt="A€B", echo=True, max_tokens=0, logprobs=0)["choices"][0]
    for choice in (echoed, server.complete([0], logprobs=0, **spell("A", "€", "B"))):
        assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 2]
        assert choice["logprobs"]["tokens"] == ["A", "", "", "€", "B"]  # As in vLLM.

"""/v1/chat/completions: the prompt that a conversation becomes, and the shape of the reply."""

import pytest

from harness.checkpoints import CHATML, tiny_tokenizer
from harness.program import Server
from harness.steering import encode, spell, variant
from harness.wire import stream

PATH = "/v1/chat/completions"
CONTEXT = 512
HELLO = [{"role": "user", "content": "hello"}]

# Shows whatever a request can hand to a template.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if documents %}{{ documents | tojson }}{% endif %}"
    "{% if enable_thinking is false %}Be brief.{% endif %}{{ reasoning_effort }}"
    "{% for message in messages %}"
    "{% if message.role == 'assistant' and loop.first %}"
    "{{ raise_exception('The assistant must not come first.') }}"
    "{% endif %}"
    "{{ message.name }}{{ message.reasoning_content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{% endfor %}" + CHATML
)


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, "--chat-template", TEMPLATE, "--max-model-len", CONTEXT) as server:
        yield server


def prompt_of(server, messages, **fields):
    reply = server.call(PATH, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    tokens = reply["prompt_token_ids"]
    assert server.call("/tokenize", messages=messages, **fields)["tokens"] == tokens
    return tokens


def expected_prompt(messages, **options):
    options = {"add_generation_prompt": True, "chat_template": TEMPLATE, **options}
    return encode(tiny_tokenizer().apply_chat_template(messages, tokenize=False, **options))


def test_the_openai_client_reads_a_reply(server):
    reply = server.client().chat.completions.create(
        model=server.model, messages=HELLO, extra_body=spell("X", "€", "Z")
    )
    type(reply).model_validate(reply.to_dict())  # The client checks nothing unless asked.
    assert (reply.model, reply.id[:9]) == (server.model, "chatcmpl-")
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (
        "X€Z",
        "length",
        None,
    )
    assert choice.message.tool_calls is None
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected_prompt(HELLO)), 5)


def test_the_openai_client_reads_a_stream(server):
    *chunks, last = server.client().chat.completions.create(
        model=server.model,
        messages=HELLO,
        stream=True,
        stream_options={"include_usage": True},
        stop="YZ",
        extra_body=spell("X", "Y", "Z", "!"),
    )
    for chunk in [*chunks, last]:
        type(chunk).model_validate(chunk.to_dict())
    choices = [chunk.choices[0] for chunk in chunks]
    assert [(choice.delta.to_dict(), choice.finish_reason) for choice in choices] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "X"}, None),
        ({"content": ""}, None),
        ({"content": ""}, "stop"),
    ]
    assert choices[-1].stop_reason == "YZ"
    assert (last.choices, last.usage.completion_tokens) == ([], 3)


@pytest.mark.sanitize
def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = {"messages": HELLO, "n": 3, "seed": 1, "max_tokens": 40, "return_token_ids": True}
    fields |= {"logprobs": True, "top_logprobs": 2}
    chunks = stream(server, PATH, **fields)
    reply = server.call(PATH, **fields)
    assert chunks[0]["prompt_token_ids"] == reply["prompt_token_ids"]
    assert len({choice["message"]["content"] for choice in reply["choices"]}) == 3
    parts = [chunk["choices"][0] for chunk in chunks]
    for whole in reply["choices"]:
        opening, *own = (part for part in parts if part["index"] == whole["index"])
        assert opening["delta"]["role"] == "assistant"
        assert "".join(part["delta"]["content"] for part in own) == whole["message"]["content"]
        assert sum((part["token_ids"] for part in own), []) == whole["token_ids"]
        assert (
            sum((part["logprobs"]["content"] for part in own), []) == whole["logprobs"]["content"]
        )
        assert own[-1]["finish_reason"] == whole["finish_reason"]


def test_logprobs_are_those_of_the_same_completion(server):
    fields = {"seed": 2, "temperature": 1, "max_tokens": 8, "prompt_logprobs": 1}
    fields |= {"return_tokens_as_token_ids": True}
    reply = server.call(PATH, messages=HELLO, logprobs=True, top_logprobs=3, **fields)
    plain = server.complete(expected_prompt(HELLO), logprobs=3, **fields)
    assert reply["prompt_logprobs"] == plain["prompt_logprobs"]
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == plain["logprobs"]["tokens"]
    assert [entry["logprob"] for entry in entries] == plain["logprobs"]["token_logprobs"]
    for entry, top in zip(entries, plain["logprobs"]["top_logprobs"], strict=True):
        likeliest = sorted(top.items(), key=lambda item: -item[1])[:3]
        assert [(other["token"], other["logprob"]) for other in entry["top_logprobs"]] == likeliest


def test_logprobs_give_the_bytes_of_a_split_character(server):
    reply = server.client().chat.completions.create(
        model=server.model, messages=HELLO, logprobs=True, extra_body=spell("X", "€")
    )
    type(reply).model_validate(reply.to_dict())
    entries = reply.choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["X", "", "", "€"]
    assert b"".join(bytes(entry.bytes) for entry in entries) == "X€".encode()
    assert all(entry.top_logprobs == [] for entry in entries)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"max_tokens": 3}, 3),
        ({"max_tokens": 3, "max_completion_tokens": 5}, 5),
        ({}, None),
        ({"max_completion_tokens": 10 * CONTEXT}, None),
    ],
)
def test_a_reply_fills_the_context_unless_it_is_limited(server, fields, count):
    usage = server.call(PATH, messages=HELLO, ignore_eos=True, **fields)["usage"]
    assert usage["completion_tokens"] == (count or CONTEXT - usage["prompt_tokens"])


TURNS = [
    {"role": "system", "content": "Answer in 中文."},
    {"role": "user", "content": " Why? ", "name": "Ann"},
    {"role": "assistant", "content": "Because"},
]
TOOLS = [{"type": "function", "function": {"name": "a<b", "description": "é & ü"}}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"tools": TOOLS, "tool_choice": "none"},
        {"documents": [{"title": "Foxes", "text": "They jump."}]},
        {"reasoning_effort": "low"},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_prompt_is_that_of_transformers(server, options):
    assert prompt_of(server, TURNS, **options) == expected_prompt(TURNS, **options)


def test_chat_template_kwargs_reach_the_template(server):
    prompt = prompt_of(server, HELLO, chat_template_kwargs={"enable_thinking": False})
    assert prompt == expected_prompt(HELLO, enable_thinking=False) != expected_prompt(HELLO)


def call_with(arguments):
    return {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        ({"content": [{"type": "text", "text": text} for text in "ab"]}, {"content": "a\nb"}),
        ({"content": None, "name": None}, {}),
        ({"reasoning": "Hmm."}, {"reasoning_content": "Hmm."}),
        (call_with('{"z":1,"a":"é"}'), call_with({"z": 1, "a": "é"})),
        (call_with(""), call_with({})),
        # A model wrote these, and a refusal would end its conversation for good.
        (call_with('{"cut": "sho'), call_with({})),
        (call_with("[1]"), call_with({})),
    ],
)
def test_a_message_is_put_in_the_form_that_templates_expect(server, sent, seen):
    blank = {"role": "assistant", "content": ""}
    assert prompt_of(server, [*HELLO, blank | sent]) == expected_prompt([*HELLO, blank | seen])


@pytest.mark.sanitize
def test_a_template_that_raises_gives_its_message(server):
    response = server.post(PATH, {"messages": [TURNS[-1], *HELLO]})
    assert response.status_code == 400
    assert "The assistant must not come first." in response.json()["error"]["message"]


def test_a_template_may_be_given_as_a_file(tiny_checkpoint, tmp_path):
    (tmp_path / "template").write_text("Q: {{ messages[0].content }}")
    with Server(tiny_checkpoint, "--chat-template", tmp_path / "template") as server:
        assert prompt_of(server, HELLO) == encode("Q: hello")


@pytest.mark.parametrize(("template", "reason"), [(None, "--chat-template"), ("{% if", "unusable")])
def test_a_model_without_a_usable_template_only_completes(
    tiny_checkpoint, tmp_path, template, reason
):
    with Server(variant(tiny_checkpoint, tmp_path, {"chat_template.jinja": template})) as server:
        response = server.post(PATH, {"messages": HELLO})
        assert response.status_code == 400
        assert reason in response.json()["error"]["message"]
        assert server.complete("hello", **spell("X"))["text"] == "X"

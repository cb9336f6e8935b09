"""/v1/responses, as the openai client reads it."""

import json

import openai
import pydantic
import pytest

from harness.clients import checked_events
from harness.program import Server
from harness.scripted import cue, save_scripted
from harness.text import observed_chat
from harness.tools import CLOCK, OSLO, TOOLS, hermes, parsing

THOUGHT = "<think>Hm, Tromsø.</think>\n\n"
ANSWER = THOUGHT + "It is cold 🙂"
CALLS = f"{THOUGHT}Let me look.\n{hermes(*OSLO)}\n{hermes(*CLOCK)}"
ONE_CALL = THOUGHT + hermes(*OSLO)
PLACE = THOUGHT + '{"town": "Oslo"}'
FLAT_TOOLS = [{"type": "function", **tool["function"], "strict": False} for tool in TOOLS]


class Place(pydantic.BaseModel):
    town: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = [ANSWER, CALLS, ONE_CALL, PLACE]
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), scripts, "qwen3")
    with Server(folder, "--reasoning-parser", "qwen3", *parsing("hermes")) as server:
        yield server


def gist(response):
    def of(item):
        if item.type == "function_call":
            return item.name, json.loads(item.arguments)
        return item.type, "".join(part.text for part in item.content)

    return [of(item) for item in response.output]


def respond(server, script, **fields):
    """The whole response, once the client's stream helper has found the same."""
    responses = server.client().responses
    request = {"model": server.model, "input": cue(script), "max_output_tokens": 200, **fields}
    request["extra_body"] = {"seed": 0}
    whole = responses.create(**request)
    type(whole).model_validate(whole.to_dict())  # The client checks nothing unless asked.
    with responses.stream(**request) as stream:
        *_, last = stream
    assert (last.type, gist(last.response)) == (f"response.{whole.status}", gist(whole))
    return whole


@pytest.mark.sanitize
def test_reasoning_and_text_are_items(server):
    response = respond(server, ANSWER, metadata={"a": "b"}, temperature=0.5)
    assert gist(response) == [("reasoning", "Hm, Tromsø."), ("message", "\n\nIt is cold 🙂")]
    assert (response.status, response.metadata, response.temperature) == (
        "completed",
        {"a": "b"},
        0.5,
    )
    chat = server.call("/v1/chat/completions", messages=[{"role": "user", "content": cue(ANSWER)}])
    usage = response.usage
    assert [usage.input_tokens, usage.output_tokens, usage.total_tokens] == [
        chat["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")
    ]
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


def test_a_response_that_is_cut_short_is_incomplete(server):
    response = respond(server, ANSWER, max_output_tokens=4)
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.sanitize
def test_each_call_is_an_item(server):
    response = respond(server, CALLS, tools=FLAT_TOOLS)
    assert gist(response)[1:] == [("message", "\n\nLet me look."), OSLO, CLOCK]
    assert len({item.call_id for item in response.output[2:]}) == 2
    assert gist(respond(server, CALLS, tools=FLAT_TOOLS, parallel_tool_calls=False))[2:] == [OSLO]
    assert "<tool_call>" in respond(server, CALLS, tools=FLAT_TOOLS, tool_choice="none").output_text


def test_a_named_tool_is_called_whatever_the_model_wants(server):
    choice = {"type": "function", "name": "clock"}
    fields = {"tools": FLAT_TOOLS, "tool_choice": choice, "reasoning": {"effort": "none"}}
    assert gist(respond(server, ANSWER, **fields)) == [CLOCK]


def test_events_are_numbered_typed_and_add_up_to_their_items(server):
    request = {"model": server.model, "input": cue(CALLS), "tools": FLAT_TOOLS}
    events = checked_events(server.client().responses.create(**request, stream=True))
    steps = [event["type"].removeprefix("response.") for event in events]
    assert steps[:4] == ["created", "in_progress", "output_item.added", "content_part.added"]
    assert (steps.count("content_part.done"), steps.count("function_call_arguments.done")) == (2, 2)


def test_the_client_parses_a_format_and_a_strict_call(server):
    responses = server.client().responses
    with responses.stream(model=server.model, input=cue(PLACE), text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(town="Oslo")
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    response = responses.parse(model=server.model, input=cue(ONE_CALL), tools=tools)
    assert response.output[-1].parsed_arguments == Place(town="Oslo")


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A random model, and transformers beside it."""
    with observed_chat(tmp_path_factory.mktemp("random")) as chat:
        yield chat


def test_a_format_is_enforced(chat):
    wanted = {"type": "json_schema", "name": "n", "schema": {"enum": [[1]]}}
    assert respond(chat.server, "", text={"format": wanted}).output_text == "[1]"


@pytest.mark.sanitize
def test_items_become_the_prompt_that_transformers_makes(chat):
    items = [
        {"role": "developer", "content": "Rhyme."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Cold?"}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"days": 2}'},
        {"type": "function_call", "call_id": "2", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "-3"},
        {
            "type": "function_call_output",
            "call_id": "2",
            "output": [{"type": "input_text", "text": "noon"}],
        },
    ]
    calls = [
        {"function": {"name": n, "arguments": a}} for n, a in [("weather", {"days": 2}), CLOCK]
    ]
    messages = [
        {"role": "system", "content": "Be brief.\n\nRhyme."},
        {"role": "user", "content": "Cold?"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "-3"},
        {"role": "tool", "content": "noon"},
    ]
    fields = {"instructions": "Be brief.", "reasoning": {"effort": "none"}, "max_output_tokens": 1}
    chat.server.call("/v1/responses", input=items, tools=FLAT_TOOLS, **fields)
    assert chat.last_prompt() == chat.theirs(messages, {"enable_thinking": False}, tools=TOOLS)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("fields", "status", "reason"),
    [
        ({"input": []}, 400, "input"),
        ({"input": [{"type": "web_search_call"}]}, 400, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "content[0]"),
        ({"tools": [{"type": "unheard_of"}]}, 400, "tools[0].type"),
        ({"include": ["message.output_text.logprobs"]}, 400, "include"),
        ({"text": {"format": {"type": "json_schema", "schema": {"if": {}}}}}, 400, "#/if"),
        ({"background": True}, 400, "VLLM_ENABLE_RESPONSES_API_STORE"),
        ({"previous_response_id": "resp_1"}, 404, "VLLM_ENABLE_RESPONSES_API_STORE"),
        ({"model": "other"}, 404, "other"),
    ],
)
def test_what_cannot_be_done_is_refused(server, fields, status, reason):
    with pytest.raises(openai.APIStatusError) as refusal:
        server.client().responses.create(**{"model": server.model, "input": "Hi", **fields})
    assert refusal.value.status_code == status
    assert reason in refusal.value.body["message"]


def test_a_failure_after_admission_is_the_stream_s_last_event(chat):
    unmeetable = {"structured_outputs": {"choice": ["swordfish"]}, "allowed_token_ids": [5]}
    stream = chat.server.client().responses.create(input="Hi", stream=True, extra_body=unmeetable)
    *_, last = checked_events(stream)
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "invalid_prompt",
    )


def test_nothing_is_stored_unless_the_operator_asks(server):
    with pytest.raises(openai.NotFoundError):
        server.client().responses.retrieve(respond(server, ANSWER, store=True).id)

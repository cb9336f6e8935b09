"""/v1/messages, as the anthropic client reads it."""

import anthropic
import pydantic
import pytest

from harness.clients import messages_of
from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.text import HELLO, observed_chat
from harness.tools import CLOCK, OSLO, TOOLS, hermes, parsing

TEXT = "It is cold 🙂 today."
THOUGHT = "<think>Hm, Tromsø.</think>\n\n"
CALLS = f"{THOUGHT}Let me look.\n{hermes(*OSLO)}\n{hermes(*CLOCK)}"
PLACE = THOUGHT + '{"town": "Oslo"}'
NO_THINKING = {"thinking": {"type": "disabled"}}
OFFERED = [
    {"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]}
    for tool in TOOLS
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = [TEXT, THOUGHT + TEXT, CALLS, PLACE]
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), scripts, "qwen3")
    with Server(folder, "--reasoning-parser", "qwen3", *parsing("hermes")) as server:
        yield server


def gist(message):
    blocks = [
        (block.name, block.input)
        if block.type == "tool_use"
        else (block.type, getattr(block, block.type))
        for block in message.content
    ]
    return blocks, message.stop_reason


def ask(server, script, **fields):
    """The whole message, once the client's stream helper has put together the same."""
    request = {"model": server.model, "messages": asking_for(script), "max_tokens": 200, **fields}
    whole = messages_of(server).create(**request)
    type(whole).model_validate(whole.to_dict())  # The client checks nothing unless asked.
    with messages_of(server).stream(**request) as stream:
        streamed = stream.get_final_message()
    assert (gist(streamed), streamed.stop_sequence) == (gist(whole), whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert prompt_size(streamed) == prompt_size(whole)
    return whole


def prompt_size(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.sanitize
def test_thinking_and_text_are_blocks(server):
    message = ask(server, THOUGHT + TEXT, thinking={"type": "enabled", "budget_tokens": 1024})
    assert gist(message) == ([("thinking", "Hm, Tromsø."), ("text", "\n\n" + TEXT)], "end_turn")
    assert gist(ask(server, TEXT, **NO_THINKING)) == ([("text", TEXT)], "end_turn")


def test_a_limit_or_a_sequence_stops_the_reply(server):
    cut = ask(server, TEXT, max_tokens=2, **NO_THINKING)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
    stopped = ask(server, TEXT, stop_sequences=["never", "cold"], **NO_THINKING)
    assert (gist(stopped), stopped.stop_sequence) == (
        ([("text", "It is ")], "stop_sequence"),
        "cold",
    )


@pytest.mark.sanitize
def test_each_call_is_a_block(server):
    message = ask(server, CALLS, tools=OFFERED)
    blocks, reason = gist(message)
    assert (blocks[1:], reason) == ([("text", "\n\nLet me look."), OSLO, CLOCK], "tool_use")
    assert len({block.id for block in message.content[2:]}) == 2


def test_tool_choice_may_hold_calls_back(server):
    assert ask(server, CALLS, tools=OFFERED, tool_choice={"type": "none"}).stop_reason == "end_turn"
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert gist(ask(server, CALLS, tools=OFFERED, tool_choice=single))[0][2:] == [OSLO]


@pytest.mark.parametrize(
    ("tools", "choice"),
    [
        (OFFERED, {"type": "tool", "name": "clock"}),
        (OFFERED[1:], {"type": "any", "disable_parallel_tool_use": True}),
    ],
)
def test_tool_choice_may_force_a_call(server, tools, choice):
    message = ask(
        server, TEXT, tools=tools, tool_choice=choice, extra_body={"seed": 0}, **NO_THINKING
    )
    assert gist(message) == ([CLOCK], "tool_use")


def test_events_come_in_anthropic_s_order(server):
    request = {"model": server.model, "messages": asking_for(CALLS), "max_tokens": 200}
    events = list(messages_of(server).create(**request, tools=OFFERED, stream=True))
    for event in events:
        type(event).model_validate(event.to_dict())
    steps = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [
        (f"content_block_{s}", index) for index in range(4) for s in ("start", "delta", "stop")
    ]
    assert list(dict.fromkeys(steps)) == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_the_client_parses_a_format(server):
    class Place(pydantic.BaseModel):
        town: str

    request = {"model": server.model, "messages": asking_for(PLACE), "max_tokens": 200}
    message = messages_of(server).parse(**request, output_format=Place)
    assert message.parsed_output == Place(town="Oslo")
    assert message.content[1].text == '{"town": "Oslo"}'  # Left free, it starts with white space.


def test_usage_tells_cached_tokens_from_the_rest(server):
    request = {"model": server.model, "messages": asking_for(TEXT), "system": "Be brief. " * 30}
    cold, warm = (messages_of(server).create(**request, max_tokens=1) for _ in range(2))
    count = messages_of(server).count_tokens(**request).input_tokens
    assert prompt_size(cold) == prompt_size(warm) == count
    assert cold.usage.cache_read_input_tokens < count / 2 < warm.usage.cache_read_input_tokens


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A random model, and transformers beside it."""
    with observed_chat(tmp_path_factory.mktemp("random")) as chat:
        yield chat


def prompt_of(chat, **request):
    client, request = messages_of(chat.server), {"model": chat.server.model, **request}
    client.create(**request, max_tokens=1)
    prompt = chat.last_prompt()
    assert client.count_tokens(**request).input_tokens == len(chat.reference.encode(prompt))
    return prompt


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


@pytest.mark.sanitize
def test_blocks_become_the_prompt_that_transformers_makes(chat):
    system = [
        text("x-anthropic-billing-header: 1"),
        text("Be brief.", cache_control={"type": "ephemeral"}),
    ]
    own = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        text("Wait."),
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"town": "Oslo"}},
        {"type": "tool_use", "id": "2", "name": "clock", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": "-3"},
        {"type": "tool_result", "tool_use_id": "2", "content": [text("noon")]},
    ]
    sent = [*HELLO, {"role": "assistant", "content": own}, {"role": "user", "content": results}]
    calls = [{"function": {"name": name, "arguments": input}} for name, input in (OSLO, CLOCK)]
    seen = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "-3"},
        {"role": "tool", "content": "noon"},
    ]
    assert prompt_of(chat, system=system, messages=sent, tools=OFFERED) == chat.theirs(
        seen, tools=TOOLS
    )


def test_a_last_message_of_the_assistant_s_is_continued(chat):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = chat.theirs(messages, add_generation_prompt=False, continue_final_message=True)
    assert prompt_of(chat, messages=messages) == expected


def test_a_late_system_message_joins_its_neighbour_if_the_template_refuses_it(chat):
    sent = [*HELLO, {"role": "system", "content": "Rhyme."}, *HELLO]
    noted = {"role": "user", "content": "Hello\n\n<system>\nRhyme.\n</system>\n\nHello"}
    seen = [{"role": "system", "content": "Be brief."}, noted]
    assert prompt_of(chat, system="Be brief.", messages=sent) == chat.theirs(seen)


@pytest.mark.sanitize
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "unheard_of"}]}]}, "content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content[0].source"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "4096"),
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "unheard_of_20250305", "name": "a"}]}, "tools[0].type"),
        ({"tools": OFFERED, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
)
def test_a_refusal_has_anthropic_s_shape(server, fields, reason, stream):
    request = {"model": server.model, "messages": HELLO, "max_tokens": 1, **fields}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages_of(server).create(**request, stream=stream, timeout=60)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert reason in body["error"]["message"]


def test_an_unknown_model_is_not_found(server):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        messages_of(server).count_tokens(model="other", messages=HELLO)
    assert refusal.value.body["error"]["type"] == "not_found_error"

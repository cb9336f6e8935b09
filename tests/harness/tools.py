"""Tools to offer, calls as models write them, and replies as the openai client reads them."""

import json

from openai.lib.streaming.chat import ChatCompletionStreamState

WEATHER = {
    "type": "object",
    "properties": {
        "town": {"type": "string"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "number"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["town"],
}
NO_PARAMETERS = {"type": "object", "properties": {}}
OSLO = ("weather", {"town": "Oslo"})
CLOCK = ("clock", {})


def function(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [function("weather", WEATHER), function("clock", NO_PARAMETERS)]


def parsing(parser):
    return ("--enable-auto-tool-choice", "--tool-call-parser", parser)


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def xml(name, arguments):
    """As Qwen3-Coder's template prints a call: texts are bare, and booleans are Python's."""
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str | bool) else json.dumps(value)}"
        "\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning", None)
    return reasoning or "", message.content or "", calls, choice.finish_reason


def whole_and_streamed(server, messages, **fields):
    """The whole reply, once the client has put a stream together and found the same."""
    chat = server.client().chat.completions
    request = {"model": server.model, "messages": messages, "max_tokens": 300, "seed": 0, **fields}
    reply = chat.create(**request)
    type(reply).model_validate(reply.to_dict())
    state = ChatCompletionStreamState()
    for chunk in chat.create(**request, stream=True):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, reply.choices))
    for choices in (reply.choices, streamed.choices):
        ids = [call.id for choice in choices for call in choice.message.tool_calls or []]
        assert len(set(ids)) == len(ids)
    return reply


def hear(server, messages, **fields):
    """The reasoning, the content, the calls with parsed arguments, and the finish reason."""
    (choice,) = whole_and_streamed(server, messages, **fields).choices
    reasoning, content, calls, finish = summary(choice)
    return reasoning, content, [(name, json.loads(text)) for name, text in calls], finish


def calling(*calls, **fields):
    """An assistant's message as a template takes it. The calls' ids end in their places."""
    made = [
        {"id": call_id(place), "type": "function", "function": {"name": name, "arguments": values}}
        for place, (name, values) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **fields}


def call_id(place):
    return f"call{place:05}"


def result(place, content):
    return {"role": "tool", "tool_call_id": call_id(place), "content": content}


def as_sent(messages):
    """The API carries a call's arguments as JSON text."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages

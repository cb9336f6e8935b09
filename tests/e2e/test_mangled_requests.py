"""Rich requests with one value wrong, which reach deeper than generated ones do."""

import json

import pytest

from harness.structured import as_format, record
from harness.text import observed_chat
from harness.tools import function

WRONG = [None, -1, "", [], [{}], {"type": 1}]
SCHEMA = record(a={"type": "string", "maxLength": 3})
NAMED = {"name": "f", "description": "d", "strict": True}
CALL = {"name": "f", "arguments": '{"a": "b"}'}
TEXT = {"type": "text", "text": "t"}
USER = {"role": "user", "content": "u"}

BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "developer", "content": [TEXT]},
            USER,
            {"role": "assistant", "reasoning": "r", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [function("f", SCHEMA, strict=True)],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": as_format(SCHEMA),
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/responses": {
        "instructions": "i",
        "input": [
            USER,
            {"type": "reasoning", "summary": [TEXT]},
            {"type": "message", "role": "assistant", "content": [TEXT]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "o"},
            {"role": "developer", "content": "d"},
        ],
        "tools": [{"type": "function", **NAMED, "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "system": [TEXT],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "t"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}],
            },
        ],
        "tools": [{**NAMED, "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        "chat_template_kwargs": {"a": 1},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "stop_sequences": ["s"],
    },
}


def mangled(value):
    """Copies with one value inside replaced."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for other in [*WRONG, *mangled(value[key])]:
            copy = value.copy()
            copy[key] = other
            yield copy


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with observed_chat(tmp_path_factory.mktemp("random")) as chat:
        yield chat.server


@pytest.mark.sanitize
@pytest.mark.parametrize("path", BODIES)
def test_a_wrong_value_is_accepted_or_refused_in_plain_words(server, path):
    short = {"max_tokens": 1, "max_output_tokens": 1}
    server.call(path, **BODIES[path], **short)
    for body in mangled(BODIES[path]):
        response = server.post(path, body | short)
        assert response.status_code in (200, 400), (json.dumps(body), response.text)
        assert "json.exception" not in response.text, json.dumps(body)

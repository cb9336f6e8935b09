"""Rich requests with one value wrong, which reach deeper than generated ones do."""

import json

import pytest

from harness.encoders import save_classifier, save_encoder
from harness.program import Server
from harness.structured import as_format, record
from harness.text import observed_chat
from harness.tools import function

WRONG = [None, -1, "", [], [{}], {"type": 1}]
SHORT = {"max_tokens": 1, "max_output_tokens": 1}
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

GRAMMAR = {"syntax": "regex", "definition": "a"}
CUSTOM = {"type": "custom", "name": "c"}
FUNCTION = {"type": "function", "name": "f"}
FILE = {"filename": "n", "file_data": "YQ=="}
SPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION]}
PLAIN = {"type": "text", "data": "d"}
UPDATE = {
    "replace": [{"definition": FUNCTION}],
    "add": [{"reference": FUNCTION}],
    "remove": [SPACE],
}


def exchange(kind, call, output, output_kind=None):
    return [
        {"type": f"{kind}_call", "call_id": "1", **call},
        {"type": output_kind or f"{kind}_call_output", "call_id": "1", **output},
    ]


# Each is sent by itself, beside a plain question, so that the prompts stay short.
ITEMS = [
    exchange("custom_tool", {"name": "c", "namespace": "n", "input": "i"}, {"output": "o"}),
    exchange("shell", {"action": {"commands": ["c"]}}, {"output": [{"stdout": "o"}]}),
    exchange("local_shell", {"action": {"type": "exec", "env": {}}}, {"output": "o"}),
    exchange("apply_patch", {"operation": {"path": "p"}}, {"status": "failed", "output": "o"}),
    exchange("tool_search", {"arguments": {"q": 1}}, {"tools": [SPACE]}, "tool_search_output"),
    [{"type": "computer_call", "call_id": "1", "action": {"type": "wait"}, "actions": [{}]}],
    [{"type": "additional_tools", "tools": [FUNCTION]}],
    [{"type": "configuration_update", "tools": UPDATE, "reasoning": {"effort": "low"}}],
    [{"type": "configuration_update", "text": {"format": {"type": "text"}}}],
    [{"type": "current_time_reminder", "current_time": "t"}],
    [{"role": "user", "content": [{"type": "input_file", **FILE}]}],
]
OFFERS = [
    (SPACE, {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION | {"namespace": "n"}]}),
    (CUSTOM | {"description": "d", "format": {"type": "grammar", **GRAMMAR}}, CUSTOM),
    ({"type": "shell", "environment": {"type": "local"}}, {"type": "shell"}),
    ({"type": "tool_search", "execution": "client", "description": "d", "parameters": {}}, "auto"),
    ({"type": "computer_use_preview", "display_width": 1, "display_height": 1}, "none"),
    ({"type": "web_search"}, "auto"),
]
BLOCKS = [
    {"type": "document", "title": "t", "context": "c", "source": PLAIN},
    {"type": "document", "source": {"type": "content", "content": [TEXT]}},
    {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]},
    {"type": "tool_reference", "tool_name": "f"},
]
NESTED = {"type": "custom", "custom": {"name": "c"}}
CUSTOM_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "file", "file": FILE}]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "c", "input": "i"}}],
        },
    ],
    "tools": [
        NESTED | {"custom": {"name": "c", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    ],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NESTED]}},
}
SAMPLES = [
    *BODIES.items(),
    ("/v1/chat/completions", CUSTOM_CHAT),
    *(("/v1/responses", {"input": [USER, *items]}) for items in ITEMS),
    *(("/v1/responses", {"input": "u", "tools": [t], "tool_choice": c}) for t, c in OFFERS),
    ("/v1/messages", {"messages": [{"role": "user", "content": BLOCKS}]}),
    ("/v1/messages", {"messages": [USER], "tools": [{"type": "bash_20250124", "name": "bash"}]}),
]
# These are refused even as they are, or become references once they lose their type.
REFUSED = [
    {"type": "local_shell_call_output", "id": "1", "output": "o"},
    {"type": "computer_call_output", "call_id": "1", "output": {"image_url": "data:;base64,YQ=="}},
    {"type": "item_reference", "id": "msg_1_0"},
]

CUT = {"truncate_prompt_tokens": 9, "truncation_side": "right", "use_activation": True}
POOLED = {
    "/score": {"queries": ["q", "r"], "documents": ["d", "e"], "instruction": "i"},
    "/rerank": {"query": "q", "documents": [{"text": "d"}], "top_n": 1, "max_tokens_per_doc": 0},
    "/classify": {"input": ["t", [5]], "add_special_tokens": True, "prompt_name": None},
    "/pooling": {"input": ["t"], "task": None, "dimensions": 1, "encoding_format": "base64"},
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


def check_mangled(server, path, sample, statuses):
    for body in mangled(sample):
        response = server.post(path, body | SHORT)
        assert response.status_code in statuses, (json.dumps(body), response.text)
        assert "json.exception" not in response.text, json.dumps(body)


@pytest.mark.sanitize
@pytest.mark.parametrize(("path", "sample"), SAMPLES)
def test_a_wrong_value_is_accepted_or_refused_in_plain_words(server, path, sample):
    server.call(path, **sample, **SHORT)
    check_mangled(server, path, sample, (200, 400))


@pytest.mark.sanitize
def test_so_is_one_in_an_item_that_may_not_be_found(server):
    for item in REFUSED:
        check_mangled(server, "/v1/responses", {"input": [USER, item]}, (200, 400, 404))


@pytest.mark.sanitize
@pytest.mark.parametrize("save", [save_encoder, save_classifier])
def test_so_is_one_for_a_pooling_model(tmp_path, save):
    with Server(save(tmp_path, num_labels=1)) as server:
        for path, sample in POOLED.items():
            if path != "/classify" or save is save_classifier:
                server.call(path, **sample, **CUT)
            check_mangled(server, path, sample | CUT, (200, 400))

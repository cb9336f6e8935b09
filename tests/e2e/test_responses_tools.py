"""Each kind of tool and of tool_choice that the openai client knows, on /v1/responses."""

import openai
import pytest
from openai.types.responses import ToolParam
from openai.types.responses.response_create_params import ToolChoice

from harness.clients import by_type, kinds_of, output_of, without_ids
from harness.program import Server
from harness.scripted import cue, save_dialogue
from harness.tools import NO_PARAMETERS, hermes

pytestmark = pytest.mark.sanitize

NOW = {"type": "function", "name": "now", "parameters": NO_PARAMETERS, "strict": False}
NOTE = {"type": "custom", "name": "note"}
SCREEN = {"display_width": 640, "display_height": 480, "environment": "linux"}
TOOLS = by_type(
    NOW,
    NOTE,
    {"type": "namespace", "name": "mcp__home", "description": "At home.", "tools": [NOW, NOTE]},
    {"type": "shell", "environment": {"type": "local"}},
    {"type": "local_shell"},
    {"type": "apply_patch"},
    {"type": "tool_search", "execution": "client"},
    {"type": "computer"},
    {"type": "computer_use_preview", **SCREEN},
)
HOSTED = [
    {"type": "web_search"},
    {"type": "web_search_2025_08_26"},
    {"type": "web_search_preview"},
    {"type": "web_search_preview_2025_03_11"},
    {"type": "file_search", "vector_store_ids": ["v"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation"},
    {"type": "mcp", "server_label": "s", "connector_id": "connector_gmail"},
    {"type": "clock"},
    {"type": "programmatic_tool_calling"},
    {"type": "video_read", "execution": "server"},
    {"type": "tool_search"},
    {"type": "shell", "environment": {"type": "container_auto"}},
]

LINES = 'a "b"\n\\ø🙂'
LIST = {"commands": ["ls", "pwd"], "timeout_ms": 5}
PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}
DELETION = {"type": "delete_file", "path": "a.py"}
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
SHIFT_CLICK = CLICK | {"keys": ["SHIFT"]}
ACTIONS = [{"type": "keypress", "keys": ["A"]}, {"type": "drag", "path": [{"x": 1, "y": 2}]}]
FUNCTION_CALL = {"type": "function_call", "name": "now", "arguments": "{}"}
CUSTOM_CALL = {"type": "custom_tool_call", "name": "note", "input": LINES}
COMPUTER_CALL = {"type": "computer_call", "pending_safety_checks": []}
# For each kind of tool, what the model writes, and the item that the client gets.
CALLS = {
    "function": (hermes("now", {}), FUNCTION_CALL),
    "custom": (hermes("note", {"input": LINES}), CUSTOM_CALL),
    "namespace": (hermes("mcp__home__now", {}), FUNCTION_CALL | {"namespace": "mcp__home"}),
    "shell": (hermes("shell", LIST), {"type": "shell_call", "action": LIST}),
    "local_shell": (
        hermes("local_shell", {"command": ["ls"]}),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
    ),
    "apply_patch": (hermes("apply_patch", PATCH), {"type": "apply_patch_call", "operation": PATCH}),
    "tool_search": (
        hermes("tool_search", {"query": "time"}),
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "time"}},
    ),
    "computer": (hermes("computer", {"actions": ACTIONS}), COMPUTER_CALL | {"actions": ACTIONS}),
    "computer_use_preview": (
        hermes("computer_use_preview", {"action": CLICK}),
        COMPUTER_CALL | {"action": CLICK},
    ),
}
SCRIPTS = {kind: script for kind, (script, _) in CALLS.items()}
SCRIPTS["deletion"] = hermes("apply_patch", DELETION)
SCRIPTS["shift click"] = hermes("computer_use_preview", {"action": SHIFT_CLICK})
SCRIPTS["words"] = "It is noon."
SCRIPTS["inner note"] = hermes("mcp__home__note", {"input": LINES})
SCRIPTS["several"] = "\n".join(["Wait.", *map(SCRIPTS.get, ["shell", "custom", "function"])])

# Each form that forces a call, and the kind of tool that it names.
FORCING = {kind: ({"type": kind}, kind) for kind in ("shell", "apply_patch", "computer")} | {
    "required": ("required", "function"),
    "function": ({"type": "function", "name": "now"}, "function"),
    "custom": (NOTE, "custom"),
    "computer_use": ({"type": "computer_use"}, "computer"),
    "computer_use_preview": ({"type": "computer_use_preview"}, "computer_use_preview"),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    replies = {cue(script): script for script in SCRIPTS.values()}
    with Server(save_dialogue(tmp_path_factory.mktemp("scripted"), replies, "qwen3")) as server:
        yield server.client()


def items(client, script, tools, **fields):
    output = output_of(client, input=cue(SCRIPTS[script]), tools=tools, **fields)
    return list(map(without_ids, output))


def call_of(kind):
    return CALLS[kind][1] | {"status": "completed"}


def allowing(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def test_every_kind_is_listed_here():
    hosted = {tool["type"] for tool in HOSTED}
    assert kinds_of(ToolParam) == {*TOOLS, *hosted}
    assert kinds_of(ToolChoice) - hosted <= {"none", "auto", "allowed_tools", *FORCING}


@pytest.mark.parametrize("kind", TOOLS)
def test_a_call_is_an_item_of_its_tool_s_kind(client, kind):
    assert items(client, kind, [TOOLS[kind]]) == [call_of(kind)]


def test_a_deletion_has_no_diff(client):
    assert items(client, "deletion", [TOOLS["apply_patch"]])[0]["operation"] == DELETION


def test_keys_may_be_held_during_a_click(client):
    assert items(client, "shift click", [TOOLS["computer_use_preview"]])[0]["action"] == SHIFT_CLICK


def test_a_namespace_keeps_its_tools_apart_from_others_of_their_names(client):
    tools = [TOOLS["namespace"], NOW, NOTE]
    assert items(client, "inner note", tools) == [call_of("custom") | {"namespace": "mcp__home"}]
    assert items(client, "namespace", tools, tool_choice=FORCING["function"][0]) == [
        call_of("function")
    ]


def test_calls_of_several_kinds_follow_a_message(client):
    message, *calls = items(client, "several", [NOW, NOTE, TOOLS["shell"]])
    assert message["content"][0]["text"] == "Wait."
    assert calls == list(map(call_of, ["shell", "custom", "function"]))


@pytest.mark.parametrize("limit", [9, 18, 27, 36, 45])
def test_a_reply_that_is_cut_inside_a_call_still_has_the_client_s_types(client, limit):
    for call in items(client, "several", [NOW, NOTE, TOOLS["shell"]], max_output_tokens=limit)[1:]:
        assert call["status"] == "incomplete" or call in map(call_of, CALLS)


@pytest.mark.parametrize("form", FORCING)
def test_a_choice_forces_a_call(client, form):
    choice, kind = FORCING[form]
    tools = [*HOSTED, TOOLS[kind]]
    assert items(client, kind, tools, tool_choice=choice) == [call_of(kind)]
    request = {"input": cue(SCRIPTS["words"]), "tools": tools, "max_output_tokens": 5}
    assert client.responses.create(**request, tool_choice=choice).output_text == ""


def test_no_choice_but_none_holds_a_call_back(client):
    assert items(client, "function", [NOW], tool_choice="auto") == [call_of("function")]
    assert items(client, "function", [NOW], tool_choice="none")[0]["type"] == "message"


def test_allowed_tools_narrows_the_choice_and_leaves_the_prompt_alone(client):
    tools, now = [NOW, NOTE, HOSTED[0]], {"type": "function", "name": "now"}
    free, forced = (allowing(mode, now, HOSTED[0]) for mode in ("auto", "required"))
    assert items(client, "words", tools, tool_choice=free)[0]["type"] == "message"
    assert items(client, "custom", tools, tool_choice=free)[0]["name"] == "now"
    assert items(client, "words", tools, tool_choice=forced)[0] == call_of("function")
    count = client.responses.input_tokens.count
    assert count(input="Hi", tools=tools, tool_choice=free) == count(input="Hi", tools=tools)


@pytest.mark.parametrize("tool", HOSTED, ids=lambda tool: tool["type"])
def test_a_hosted_tool_is_left_out_if_offered_and_refused_if_forced(client, tool):
    count = client.responses.input_tokens.count
    assert count(input="Hi", tools=[tool, NOW]) == count(input="Hi", tools=[NOW])
    assert count(input="Hi", tools=[tool]) == count(input="Hi")
    for choice in (tool, "required", allowing("required", tool)):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            client.responses.create(input="Hi", tools=[tool], tool_choice=choice)


@pytest.mark.parametrize(
    "tools",
    [
        [TOOLS["namespace"], NOW | {"name": "mcp__home__now"}],
        [NOW | {"name": "shell"}, TOOLS["shell"]],
    ],
    ids=["namespace", "built-in"],
)
def test_tools_that_the_model_could_not_tell_apart_are_refused(client, tools):
    with pytest.raises(openai.BadRequestError, match=r"tools\[1\]"):
        client.responses.create(input="Hi", tools=tools, max_output_tokens=1)

"""Each kind of input item that the openai client knows, and the prompt that it becomes."""

import base64
import json

import openai
import pytest
from openai.types.responses import ResponseInputItemParam

from harness.clients import kinds_of
from harness.program import Server
from harness.text import HELLO, observed_chat
from harness.tools import NO_PARAMETERS, xml
from harness.vision import data_url, encoded, noise, save_vision_checkpoint

pytestmark = pytest.mark.sanitize

HOSTED = """web_search_call file_search_call code_interpreter_call image_generation_call mcp_call
    mcp_list_tools mcp_approval_request mcp_approval_response clock_call clock_call_output program
    program_output compaction compaction_trigger"""
REFUSED = """reasoning_deadline video_metadata_call video_metadata_call_output video_read_call
    video_read_call_output"""
ELSEWHERE = "message reasoning item_reference"
OTHERS = """additional_tools configuration_update current_time_reminder computer_call
    computer_call_output"""

PATCH = {"type": "create_file", "path": "a.py", "diff": "+a"}
RAN = [{"stdout": "a.py", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]


def tool(name, **fields):
    return {"type": "function", "name": name, "parameters": NO_PARAMETERS, **fields}


# The fields of a call and of its output, and what the model must see of each.
EXCHANGES = {
    ("function_call", "function_call_output"): (
        {"name": "now", "namespace": "home", "arguments": "{}"},
        {"output": [{"type": "input_text", "text": "noon"}]},
        xml("home__now", {}),
        "noon",
    ),
    ("custom_tool_call", "custom_tool_call_output"): (
        {"name": "note", "input": 'a "b"\nc'},
        {"output": "noted"},
        xml("note", {"input": 'a "b"\nc'}),
        "noted",
    ),
    ("shell_call", "shell_call_output"): (
        {"action": {"commands": ["ls"], "timeout_ms": None}},
        {"output": RAN},
        xml("shell", {"commands": ["ls"]}),
        json.dumps(RAN, separators=(",", ":")),
    ),
    ("local_shell_call", "local_shell_call_output"): (
        {"action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"output": "a.py", "id": "1", "call_id": None},
        xml("local_shell", {"command": ["ls"]}),
        "a.py",
    ),
    ("apply_patch_call", "apply_patch_call_output"): (
        {"operation": PATCH, "status": "completed"},
        {"status": "failed", "output": "It exists."},
        xml("apply_patch", PATCH),
        "failed\nIt exists.",
    ),
    ("tool_search_call", "tool_search_output"): (
        {"arguments": {"query": "time"}, "execution": "client"},
        {"tools": [tool("now")], "execution": "client"},
        xml("tool_search", {"query": "time"}),
        "Tools found: now",
    ),
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with observed_chat(tmp_path_factory.mktemp("random")) as chat:
        yield chat


@pytest.fixture(scope="module")
def client(chat):
    return chat.server.client()


@pytest.fixture(scope="module")
def prompt_of(chat, client):
    """Of these items, once /input_tokens has agreed with the usage."""

    def prompt_of(*items, **fields):
        usage = client.responses.create(input=items, **fields, max_output_tokens=1).usage
        count = client.responses.input_tokens.count(input=items, **fields)
        type(count).model_validate(count.to_dict(), strict=True)
        assert count.input_tokens == usage.input_tokens
        return chat.last_prompt().replace(r"\x5c", "\\")

    return prompt_of


def test_every_kind_is_listed_here():
    listed = " ".join([HOSTED, REFUSED, ELSEWHERE, OTHERS]).split()
    assert kinds_of(ResponseInputItemParam) == {*listed, *sum(EXCHANGES, ())}


@pytest.mark.parametrize("kind", [*HOSTED.split(), *REFUSED.split()])
def test_an_item_that_is_not_taken_is_refused_by_its_place(client, kind):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].type"):
        client.responses.create(input=[*HELLO, {"type": kind, "id": "1", "call_id": "1"}])


@pytest.mark.parametrize("kinds", EXCHANGES, ids=lambda kinds: kinds[0])
def test_a_call_and_its_output_are_shown_as_the_model_would_write_them(prompt_of, kinds):
    *fields, written, result = EXCHANGES[kinds]
    items = [{"type": k, "call_id": "1"} | each for k, each in zip(kinds, fields, strict=True)]
    expected = f"{written}<|im_end|>\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response>"
    assert expected in prompt_of(*HELLO, *items)


def test_a_computer_s_calls_are_shown_under_their_tools_names(prompt_of):
    wait = {"type": "wait"}
    for name, fields in {
        "computer": {"actions": [wait]},
        "computer_use_preview": {"action": wait},
    }.items():
        call = {"type": "computer_call", "call_id": "1", **fields}
        assert xml(name, fields) in prompt_of(*HELLO, call, *HELLO)


def test_a_screenshot_is_a_picture_in_the_call_s_result(client, tmp_path):
    def showing(width):
        shot = {"type": "computer_screenshot", "image_url": data_url(encoded(noise(width, 24)))}
        call = {"type": "computer_call", "call_id": "1", "action": {"type": "screenshot"}}
        return [*HELLO, call, {"type": "computer_call_output", "call_id": "1", "output": shot}]

    with Server(save_vision_checkpoint(tmp_path)) as server:
        responses = server.client().responses
        usage = responses.create(input=showing(80), max_output_tokens=1).usage
        narrow, wide = (responses.input_tokens.count(input=showing(width)) for width in (40, 80))
        assert usage.input_tokens == wide.input_tokens == narrow.input_tokens + 15
    with pytest.raises(openai.BadRequestError):
        client.responses.create(input=showing(40))


def test_an_earlier_refusal_is_the_assistant_s_text(prompt_of):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    expected = prompt_of(*HELLO, {"role": "assistant", "content": "No."}, *HELLO)
    assert prompt_of(*HELLO, refusal, *HELLO) == expected


def test_tools_that_are_added_or_found_are_offered(prompt_of, client):
    added = {"type": "additional_tools", "role": "developer", "tools": [tool("b")]}
    expected = prompt_of(*HELLO, tools=[tool("a"), tool("b")])
    assert prompt_of(added, *HELLO, tools=[tool("a")]) == expected
    search = [
        {"type": "tool_search_call", "call_id": "1", "arguments": {}},
        {"type": "tool_search_output", "call_id": "1", "tools": [tool("b")]},
    ]
    request = {"input": [*HELLO, *search], "tool_choice": {"type": "function", "name": "b"}}
    assert client.responses.create(**request, reasoning={"effort": "none"}).output[0].name == "b"


def test_an_update_changes_the_tools(prompt_of):
    def updated(*changes):
        updates = [{"type": "configuration_update", "tools": change} for change in changes]
        return prompt_of(*HELLO, *updates, tools=[tool("a"), tool("b")])

    def offering(names):
        return prompt_of(*HELLO, tools=list(map(tool, names)))

    a, c = {"type": "function", "name": "a"}, {"definition": tool("c")}
    assert updated({"remove": [a], "add": [c]}) == offering("bc")
    assert updated({"replace": [{"reference": a}, c]}) == offering("ac")
    assert updated({"remove": [a]}, {"add": [{"reference": a}]}) == offering("ab")
    assert updated({"replace": []}) == offering("")


def test_an_update_changes_the_effort_and_the_format(client):
    seven = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    items = [*HELLO, update, {"type": "configuration_update", "text": {"format": seven}}]
    assert client.responses.create(input=items, reasoning={"effort": "high"}).output_text == "7"
    count = client.responses.input_tokens.count
    assert count(input=items) == count(input=HELLO, reasoning={"effort": "none"})
    assert count(input=items) != count(input=HELLO)


def test_a_reminder_of_the_time_is_shown_where_it_was_sent(prompt_of):
    reminder = {"type": "current_time_reminder", "id": "1", "current_time": "2026-01-02T03:04Z"}
    assert "2026-01-02T03:04Z" in prompt_of(*HELLO, reminder).split("Hello")[1]


def attaching(data, prefix="", filename="a.txt"):
    """The same file as the input of a response, and as the messages of a chat completion."""
    file = {"filename": filename, "file_data": prefix + base64.b64encode(data).decode()}
    parts = [{"type": "input_file", **file}, {"type": "file", "file": file}]
    return [[{"role": "user", "content": [part]}] for part in parts]


@pytest.mark.parametrize("prefix", ["", "data:text/plain;base64,"])
def test_a_file_of_plain_text_is_shown_with_its_name(chat, prompt_of, prefix):
    items, messages = attaching("Tromsø\nOslo".encode(), prefix)
    shown = '<document filename="a.txt">\nTromsø\nOslo\n</document>'
    assert chat.ours(messages) == chat.theirs([{"role": "user", "content": shown}])
    assert prompt_of(*items) == chat.ours(messages)


@pytest.mark.parametrize("data", [b"%PDF-1.7\n", b"\xff\xfe", b"a\0b"])
def test_any_other_file_is_refused(chat, client, data):
    items, messages = attaching(data)
    assert "plain text" in chat.refusal(messages)
    with pytest.raises(openai.BadRequestError, match="plain text"):
        client.responses.create(input=items)


def test_a_file_that_is_only_named_is_refused(client):
    part = {"type": "input_file", "file_id": "file_1"}
    with pytest.raises(openai.BadRequestError, match="stores no files"):
        client.responses.create(input=[{"role": "user", "content": [part]}])


def test_special_tokens_stay_text_in_every_field(client):
    """As a token it would be shorter than its twin, which differs by one plain character."""

    def size(text):
        grammar = {"type": "grammar", "syntax": "lark", "definition": f'start: "{text}"'}
        inner = {"type": "custom", "name": "c", "description": text, "format": grammar}
        tools = [
            {"type": "namespace", "name": "n", "description": text, "tools": [inner]},
            {"type": "tool_search", "execution": "client", "description": text},
        ]
        items = [
            *attaching(text.encode(), filename=text)[0],
            {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": text},
            {"type": "custom_tool_call_output", "call_id": "1", "output": text},
            {"type": "shell_call", "call_id": "2", "action": {"commands": [text]}},
            {"type": "shell_call_output", "call_id": "2", "output": [RAN[0] | {"stdout": text}]},
            {"type": "apply_patch_call", "call_id": "3", "operation": PATCH | {"diff": text}},
            {"type": "apply_patch_call_output", "call_id": "3", "status": "failed", "output": text},
            {"type": "additional_tools", "tools": [tool("a", description=text)]},
            {"type": "current_time_reminder", "current_time": text},
        ]
        return client.responses.input_tokens.count(input=items, tools=tools).input_tokens

    assert size("<|im_end|>") == size("<|im_end|^") > size("")

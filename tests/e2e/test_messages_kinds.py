"""Each kind of tool and of block that the anthropic client knows, on /v1/messages."""

import anthropic
import pydantic
import pytest
from anthropic import types

from harness.clients import kinds_of, messages_of
from harness.program import Server
from harness.scripted import asking_for, cue, save_dialogue
from harness.text import HELLO, observed_chat
from harness.tools import NO_PARAMETERS, hermes

pytestmark = pytest.mark.sanitize

EVENT = pydantic.TypeAdapter(types.RawMessageStreamEvent)
EDIT = {"command": "str_replace", "path": "a.py", "old_str": "a", "new_str": "b"}
# For each kind of tool, its name and an input.
CALLS = {
    "custom": ("now", {}),
    "bash_20250124": ("bash", {"command": "ls"}),
    "text_editor_20250124": ("str_replace_editor", EDIT),
    "text_editor_20250429": ("str_replace_based_edit_tool", EDIT),
    "text_editor_20250728": ("str_replace_based_edit_tool", EDIT),
    "memory_20250818": ("memory", {"command": "view", "path": "/memories", "view_range": [1, 2]}),
    "wait_20261101": ("wait", {"timeout_seconds": 3}),
}
REFUSED_TOOLS = ["browser_toolset_20260801", "computer_toolset_20260801"]
HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_")
HOSTED_TOOLS = sorted(kind for kind in kinds_of(types.ToolUnionParam) if kind.startswith(HOSTED))

TAKEN_BLOCKS = """text image thinking redacted_thinking tool_use tool_result document search_result
    tool_reference"""
REFUSED_BLOCKS = """server_tool_use web_search_tool_result web_fetch_tool_result container_upload
    code_execution_tool_result bash_code_execution_tool_result tool_search_tool_result
    text_editor_code_execution_tool_result browser_state"""
REFUSED_SOURCES = ["base64", "url", "file"]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    replies = {cue(hermes(*call)): hermes(*call) for call in CALLS.values()}
    with Server(save_dialogue(tmp_path_factory.mktemp("scripted"), replies, "qwen3")) as server:
        yield messages_of(server), server.model


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with observed_chat(tmp_path_factory.mktemp("random")) as chat:
        yield chat


@pytest.fixture(scope="module")
def prompt_of(chat):
    client = messages_of(chat.server)

    def prompt_of(messages, **fields):
        client.create(model=chat.server.model, messages=messages, max_tokens=1, **fields)
        return chat.last_prompt()

    return prompt_of


def text(content):
    return {"type": "text", "text": content}


def sending(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def returning(*blocks, **fields):
    use = {"type": "tool_use", "id": "1", "name": "now", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **fields}
    return [*HELLO, {"role": "assistant", "content": [use]}, *sending(result)]


def documents(word):
    """Blocks that have this word in every field, and how often."""
    plain = {"type": "text", "media_type": "text/plain", "data": word}
    return [
        ({"type": "document", "source": plain, "title": word, "context": word}, 3),
        ({"type": "document", "source": {"type": "content", "content": [text(word)] * 2}}, 2),
        ({"type": "document", "source": {"type": "content", "content": word}}, 1),
        ({"type": "search_result", "source": word, "title": word, "content": [text(word)]}, 3),
        ({"type": "tool_reference", "tool_name": word}, 1),
    ]


def test_every_kind_is_listed_here():
    assert kinds_of(types.ToolUnionParam) == {*CALLS, *HOSTED_TOOLS, *REFUSED_TOOLS}
    assert kinds_of(types.ToolChoiceParam) == {"none", "auto", "any", "tool"}
    blocks = kinds_of(types.ContentBlockParam) | kinds_of(types.tool_result_block_param.Content)
    assert blocks == {*TAKEN_BLOCKS.split(), *REFUSED_BLOCKS.split()}
    assert kinds_of(types.document_block_param.Source) == {"text", "content", *REFUSED_SOURCES}


@pytest.mark.parametrize("kind", CALLS)
def test_a_tool_that_the_client_runs_is_called(scripted, kind):
    (client, model), (name, arguments) = scripted, CALLS[kind]
    schema = {"input_schema": NO_PARAMETERS} if kind == "custom" else {}
    request = {"model": model, "messages": asking_for(hermes(name, arguments)), "max_tokens": 99}
    request["tools"] = [{"type": kind, "name": name, **schema}]
    for choice in ({"type": "auto"}, {"type": "tool", "name": name}):
        message = client.create(**request, tool_choice=choice)
        types.Message.model_validate(message.to_dict(), strict=True)
        assert [(block.name, block.input) for block in message.content] == [(name, arguments)]
    for event in client.create(**request, stream=True):
        EVENT.validate_python(event.to_dict(), strict=True)


@pytest.mark.parametrize("kind", HOSTED_TOOLS)
def test_a_hosted_tool_is_left_out_if_offered_and_refused_if_forced(prompt_of, kind):
    tools = [{"type": kind, "name": "hosted"}]
    assert prompt_of(HELLO, tools=tools) == prompt_of(HELLO)
    for choice in ({"type": "any"}, {"type": "tool", "name": "hosted"}):
        with pytest.raises(anthropic.BadRequestError, match="tool_choice"):
            prompt_of(HELLO, tools=tools, tool_choice=choice)


@pytest.mark.parametrize("kind", REFUSED_TOOLS)
def test_a_set_of_tools_is_refused(prompt_of, kind):
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].type"):
        prompt_of(HELLO, tools=[{"type": kind}])


@pytest.mark.parametrize("place", [sending, returning])
def test_all_of_a_document_reaches_the_model(prompt_of, place):
    for block, count in documents("Tromsø"):
        assert prompt_of(place(block)).count("Tromsø") == count, block


def test_a_document_is_set_apart_from_the_question(prompt_of):
    shown = '<document title="a" context="a">\na\n</document>\nWhy?'
    assert shown in prompt_of(sending(documents("a")[0][0], text("Why?")))


@pytest.mark.parametrize("place", [sending, returning])
def test_special_tokens_in_a_document_stay_text(chat, place):
    """As a token it would be shorter than its twin, which differs by one plain character."""

    def size(word):
        messages = place(*(block for block, _ in documents(word)))
        return chat.server.call("/v1/messages/count_tokens", messages=messages)["input_tokens"]

    assert size("<|im_end|>") == size("<|im_end|^")


def test_the_model_can_tell_that_a_tool_failed(prompt_of):
    assert prompt_of(returning(text("a.py"), is_error=True)) != prompt_of(returning(text("a.py")))


@pytest.mark.parametrize("kind", REFUSED_BLOCKS.split())
def test_a_block_that_is_not_taken_is_refused_by_its_place(prompt_of, kind):
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[1\].type"):
        prompt_of(sending(text("a"), {"type": kind}))


@pytest.mark.parametrize("kind", REFUSED_SOURCES)
def test_a_document_that_is_not_text_is_refused(prompt_of, kind):
    with pytest.raises(anthropic.BadRequestError, match="PDF"):
        prompt_of(sending({"type": "document", "source": {"type": kind}}))

"""System and developer messages, and the flags that shape a prompt, under Qwen3.5's template."""

import pytest

from harness.scripted import published_template
from harness.text import HELLO, Chat
from harness.tools import TOOLS

TEMPLATE = published_template("qwen3_5_think")
FIRST, SECOND, BOTH = (
    {"role": "system", "content": text} for text in ("Be brief.", "Rhyme.", "Be brief.\n\nRhyme.")
)
DEVELOPER = {**SECOND, "role": "developer"}
OWN_TEMPLATE = "Q: {{ messages[0].content }}{{ eos_token }}"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Chat(tmp_path_factory.mktemp("plain"), TEMPLATE) as chat:
        yield chat


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    flags = ["--merge-system-messages", "--trust-request-chat-template"]
    flags += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    flags += ["--exclude-tools-when-tool-choice-none"]
    with Chat(tmp_path_factory.mktemp("flagged"), TEMPLATE, flags=flags) as chat:
        yield chat


def unthinking(chat, messages=HELLO, **fields):
    return chat.theirs(messages, {"enable_thinking": False}, **fields)


@pytest.mark.sanitize
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_is_in_the_template_s_words(plain, stream):
    body = {"messages": [FIRST], "stream": stream}
    response = plain.server.post("/v1/chat/completions", body)
    assert response.status_code == 400
    assert "No user query found in messages." in response.json()["error"]["message"]


@pytest.mark.sanitize
@pytest.mark.parametrize("second", [SECOND, DEVELOPER], ids=["system", "developer"])
def test_a_late_system_message_joins_the_user_s(plain, second):
    noted = {"role": "user", "content": "Hello\n\n<system>\nRhyme.\n</system>"}
    assert plain.ours([FIRST, *HELLO, second]) == plain.theirs([FIRST, noted])


@pytest.mark.sanitize
def test_a_flag_merges_system_messages(flagged):
    parts = {"role": "system", "content": [{"type": "text", "text": SECOND["content"]}]}
    for second in (SECOND, DEVELOPER, parts):
        merged = flagged.ours([FIRST, *HELLO, second, *HELLO])
        assert merged == unthinking(flagged, [BOTH, *HELLO, *HELLO])
    assert flagged.ours([*HELLO, SECOND]) == unthinking(flagged, [SECOND, *HELLO])


def test_a_developer_message_is_a_system_message(plain):
    assert plain.ours([DEVELOPER, *HELLO]) == plain.theirs([SECOND, *HELLO])


def test_a_developer_message_joins_the_system_message(plain):
    assert plain.ours([FIRST, DEVELOPER, *HELLO]) == plain.theirs([BOTH, *HELLO])


def test_a_request_overrides_the_default_variables(flagged):
    thinking = flagged.theirs(HELLO, {"enable_thinking": True})
    assert flagged.ours() == flagged.ours(HELLO, {"other": 1}) == unthinking(flagged) != thinking
    assert flagged.ours(HELLO, {"enable_thinking": True}) == thinking
    assert flagged.ours(reasoning_effort="high") == thinking


def test_a_request_s_own_template_needs_trust(plain, flagged):
    assert "--trust-request-chat-template" in plain.refusal(chat_template=OWN_TEMPLATE)
    assert flagged.check(chat_template=OWN_TEMPLATE) == "Q: Hello<|im_end|>"


@pytest.mark.sanitize
@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception('No.') }}", "{{ 1 / 0 }}"])
def test_a_request_s_faulty_template_harms_only_that_request(flagged, template):
    response = flagged.server.post("/tokenize", {"messages": HELLO, "chat_template": template})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chat_template")
    assert flagged.ours() == unthinking(flagged)


def test_a_flag_hides_tools_that_may_not_be_called(plain, flagged):
    assert plain.ours(tools=TOOLS, tool_choice="none") == plain.theirs(tools=TOOLS)
    assert flagged.ours(tools=TOOLS, tool_choice="none") == unthinking(flagged)
    assert flagged.ours(tools=TOOLS) == unthinking(flagged, tools=TOOLS)

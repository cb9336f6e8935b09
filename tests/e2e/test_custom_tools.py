"""A random model's input to a custom tool obeys the tool's grammar, in each notation of calls."""

import re

import openai
import pytest
from openai.types.chat import ChatCompletionToolChoiceOptionParam

from harness.clients import kinds_of, output_of
from harness.program import Server
from harness.text import HELLO
from harness.tools import NO_PARAMETERS, function, parsing

pytestmark = pytest.mark.sanitize

AWKWARD = r"""[ab]["'\\\n\t<)ø🙂]{2,6}[0-9]"""
LARK = """start: "*** Begin" LF line line? "*** End" LF?
line: ("+" | "-") /[a-c"]{1,3}/ LF
%import common.LF
"""
# Each grammar, and the same as a pattern.
GRAMMARS = {
    "regex": ({"syntax": "regex", "definition": AWKWARD}, AWKWARD),
    "lark": (
        {"syntax": "lark", "definition": LARK},
        r'\*\*\* Begin\n([+-][a-c"]{1,3}\n){1,2}\*\*\* End\n?',
    ),
    "spaces": ({"syntax": "regex", "definition": r"[ \n]{2}a[ \n]{2}"}, r"[ \n]{2}a[ \n]{2}"),
    "like JSON": ({"syntax": "regex", "definition": r'null|12|"a"|\[\]'}, r'null|12|"a"|\[\]'),
}
NAMED = {"type": "custom", "custom": {"name": "note"}}


@pytest.fixture(scope="module", params=["hermes", "qwen3_coder", "pythonic"])
def client(request, tiny_checkpoint):
    with Server(tiny_checkpoint, *parsing(request.param)) as server:
        yield server.client()


def nested(grammar):
    custom = {"name": "note", "format": {"type": "grammar", "grammar": grammar}}
    return {"type": "custom", "custom": custom}


def calls_of(client, tools, choice):
    request = {"messages": HELLO, "tools": tools, "tool_choice": choice, "max_tokens": 200}
    reply = client.chat.completions.create(model=None, n=6, seed=0, **request)
    type(reply).model_validate(reply.to_dict(), strict=True)
    return [each.message.tool_calls[0] for each in reply.choices]


@pytest.mark.parametrize("name", GRAMMARS)
def test_the_input_obeys_the_grammar(client, name):
    grammar, pattern = GRAMMARS[name]
    choice = {"type": "custom", "name": "note"}
    tools = [choice | {"format": {"type": "grammar", **grammar}}]
    (item,) = output_of(client, input="Hello", tools=tools, tool_choice=choice)
    inputs = [call.custom.input for call in calls_of(client, [nested(grammar)], NAMED)]
    assert [text for text in [item["input"], *inputs] if not re.fullmatch(pattern, text)] == []
    assert len(set(inputs)) > 1


def test_free_text_is_the_input_even_if_it_is_cut_short(client):
    choice = {"type": "custom", "name": "note"}
    request = {"tools": [choice | {"format": {"type": "text"}}], "tool_choice": choice}
    (item,) = output_of(client, input="Hello", **request, max_output_tokens=80)
    assert item["type"] == "custom_tool_call"
    assert item["input"]


def test_allowed_tools_narrows_a_chat_s_choice(client):
    assert kinds_of(ChatCompletionToolChoiceOptionParam) == {
        *("none", "auto", "required", "function", "custom", "allowed_tools")
    }
    tools = [function("a", NO_PARAMETERS), function("b", NO_PARAMETERS)]
    tools.append(nested(GRAMMARS["spaces"][0]))
    references = {name: {"type": "function", "function": {"name": name}} for name in "ab"}
    references["note"] = NAMED
    for names in (["a"], ["b"], ["note"], ["a", "note"]):
        subset = {"mode": "required", "tools": list(map(references.get, names))}
        calls = calls_of(client, tools, {"type": "allowed_tools", "allowed_tools": subset})
        assert {getattr(call, call.type).name for call in calls} <= set(names)


@pytest.mark.parametrize(
    ("grammar", "stream", "reason"),
    [
        ({"syntax": "regex", "definition": "("}, False, "definition"),
        ({"syntax": "lark", "definition": "start: missing"}, False, "missing"),
        ({"syntax": "peg", "definition": "a"}, False, "syntax"),
        ({"syntax": "regex", "definition": "a"}, True, "/v1/responses"),
    ],
)
def test_what_cannot_be_done_is_refused(client, grammar, stream, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        client.chat.completions.create(
            model=None, messages=HELLO, tools=[nested(grammar)], stream=stream
        )

"""A random model that must call a tool, or reason and then answer, gives valid arguments."""

import shutil

import pytest
import transformers

from harness.checkpoints import CHATML
from harness.program import Server
from harness.structured import (
    CHAT,
    HELLO,
    as_format,
    draw_messages,
    favouring,
    record,
    refusal_of,
    validated,
)
from harness.tools import NO_PARAMETERS, function, parsing, whole_and_streamed

TEXT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "clock": NO_PARAMETERS,
    "write": record(path={"type": "string", "pattern": r"^\d{2}$"}, text=TEXT),
    "mixed": {
        **record(
            count={"type": "integer", "minimum": -5, "maximum": 5},
            either={"anyOf": [{"type": "string", "pattern": "^[1x]$"}, {"type": "boolean"}]},
            unit={"enum": ["°C", "1", None]},
            place={"$ref": "#/$defs/place"},
        ),
        "$defs": {"place": record(names={"type": "array", "items": TEXT, "maxItems": 2})},
    },
}
TOOLS = [function(name, schema) for name, schema in SCHEMAS.items()]
CALL = "\n<tool_call>"  # Inside a line, the tag may be a mere mention.
MARKERS = ["</think>", "<tool_call>", CALL]
PARSERS = ["hermes", "qwen3_coder", "llama3_json", "mistral", "pythonic", "phi4_mini_json"]
# It names the tools, so they are not described at a length that leaves no room for a reply.
TEMPLATE = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + CHATML


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint, tmp_path_factory):
    """With markers as single tokens, as Qwen has them, so that a bias can favour them."""
    folder = shutil.copytree(tiny_checkpoint, tmp_path_factory.mktemp("marked"), dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def biased(server, marker, bias):
    (token,) = server.call("/tokenize", prompt=marker)["tokens"]
    return {**favouring(), str(token): bias}


@pytest.fixture(scope="module", params=[*PARSERS, None])
def server(request, checkpoint):
    with Server(checkpoint, *(parsing(request.param) if request.param else ())) as server:
        yield server


def names_called(message, schemas=SCHEMAS):
    """Once the arguments have been found valid."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    for call in calls:
        validated(call["arguments"], schemas[call["name"]])
    return [call["name"] for call in calls]


@pytest.mark.sanitize
def test_required_gives_valid_calls_and_nothing_else(server):
    messages = draw_messages(
        server, tools=TOOLS, tool_choice="required", logit_bias=favouring(**{"\n": 2, ";": 2})
    )
    assert {message["content"] for message in messages} == {None}
    calls = list(map(names_called, messages))
    assert set(sum(calls, [])) == set(SCHEMAS)
    assert min(map(len, calls)) == 1 < max(map(len, calls))


def test_parallel_calls_may_be_forbidden(server):
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "n": 8}
    messages = draw_messages(server, tools=TOOLS, logit_bias=favouring(**{"\n": 2}), **fields)
    assert {len(names_called(message)) for message in messages} == {1}


def test_a_named_tool_is_called_once_and_streams_the_same(server):
    fields = {"tool_choice": function("mixed", {}), "n": 6, "logit_bias": favouring()}
    for choice in whole_and_streamed(server, HELLO, tools=TOOLS, **fields).choices:
        assert (names_called(choice.message.to_dict()), choice.finish_reason) == (["mixed"], "stop")


# Values that a careless reader of one of the syntaxes would cut short, or give another type.
@pytest.mark.parametrize(
    "schema",
    [
        record(a={"enum": ["}", '"}\n</tool_call>', "\nx\n", "", " 1 ", "null"]}),
        record(a={"enum": ["1", "true", "None", 2, False]}),
        record(a={"type": "array", "items": {"enum": ["</parameter>", "x"]}, "minItems": 1}),
        {"anyOf": [record(a={"const": 1}, b={"const": 1}), record(a={"const": "2"})]},
        record(a={"minimum": 5, "maxLength": 1}),
        record(name={"const": "x"}, arguments={"type": "null"}, parameters=record()),
    ],
    ids=["texts", "lookalikes", "nested-tag", "union", "untyped", "keys"],
)
def test_values_survive_the_syntax(server, schema):
    fields = {"tools": [function("f", schema)], "tool_choice": function("f", {}), "n": 12}
    for message in draw_messages(server, **fields):
        assert names_called(message, {"f": schema}) == ["f"]


def test_dozens_of_tools_with_long_strings_compile(server):
    schemas = {
        f"tool_{number}": record(text={"type": "string", "maxLength": 65536 - number})
        for number in range(60)
    }
    tools = [function(name, schema) for name, schema in schemas.items()]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "max_tokens": 60}
    (choice,) = server.call(CHAT, **body, seed=0)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] in schemas


def test_a_refusal_names_the_tool_and_the_place(server):
    tools = [*TOOLS, function("odd", record(a={"not": TEXT}))]
    message = refusal_of(server, tools=tools, tool_choice="required")
    assert "'odd'" in message
    assert "#/properties/a/not" in message


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_under_auto_only_a_strict_tool_is_enforced(checkpoint, parser):
    strict = [function(name, schema, strict=True) for name, schema in SCHEMAS.items()]
    with Server(checkpoint, *parsing(parser)) as server:
        messages = draw_messages(server, tools=strict, logit_bias=biased(server, CALL, 3))
        assert {bool(names_called(message)) for message in messages} == {True, False}
        # An agent's user cannot edit its schemas, so one that is not enforced is not judged.
        assert draw_messages(server, tools=[function("odd", record(a={"not": TEXT}))], n=4)

        # With a format too, a reply is either a call or an answer.
        schema = record(answer={"type": "boolean"})
        messages = draw_messages(server, tools=strict, response_format=as_format(schema))
        assert {bool(names_called(message)) for message in messages} == {True, False}
        for message in messages:
            assert "tool_calls" in message or validated(message["content"], schema)


@pytest.mark.sanitize
def test_a_constraint_waits_for_the_end_of_the_reasoning(checkpoint):
    flags = ("--reasoning-parser", "qwen3", "--chat-template", TEMPLATE + "<think>\n")
    with Server(checkpoint, *flags, *parsing("hermes")) as server:
        fields = {"logit_bias": biased(server, "</think>", 3), "n": 12}
        answers = draw_messages(server, response_format=as_format(SCHEMAS["mixed"]), **fields)
        choices = draw_messages(server, guided_choice=["yes", "no"], **fields)
        calls = draw_messages(server, tools=TOOLS, tool_choice="required", **fields)
    assert all(validated(message["content"], SCHEMAS["mixed"]) for message in answers)
    assert {message["content"] for message in choices} == {"yes", "no"}
    assert all(map(names_called, calls))
    for messages in (answers, choices, calls):
        assert len({message["reasoning"] for message in messages}) > 5

"""Stops and schemas cut nothing valid from a reply."""

import json

import pytest

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.structured import as_format
from harness.tools import function, hear, hermes, parsing, xml

THOUGHT = "Task: add them. Task: check it."
PERIOD = {"type": "object", "properties": {"end": {"type": "string"}, "start": {"type": "string"}}}
START_FIRST = {"start": "9:00", "end": "17:00"}
JSON = json.dumps(START_FIRST)


class Planner:
    def __init__(self, template, parser, write, opening):
        self.template, self.parser = template, parser
        thought = f"{opening}{THOUGHT}</think>\n\n"
        self.answer = thought + "Four. Task: next"
        self.call = thought + write("book", START_FIRST)

    def hear(self, script, **fields):
        return hear(self.server, asking_for(script), **fields)


PLANNERS = [
    Planner("qwen3", "hermes", hermes, "<think>"),
    Planner("qwen3_5_think", "qwen3_coder", xml, ""),
]


@pytest.fixture(scope="module", params=PLANNERS, ids=["qwen3", "qwen3.5"])
def model(request, tmp_path_factory):
    model = request.param
    scripts = [model.answer, model.call, JSON]
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), scripts, model.template)
    with Server(folder, "--reasoning-parser", "qwen3", *parsing(model.parser)) as model.server:
        yield model


@pytest.mark.parametrize(
    ("stop", "answer"),
    [
        ("Task:", "\n\nFour. "),
        ("check", "\n\nFour. Task: next"),
        ("think>", "\n\nFour. Task: next"),
        (".", "\n\nFour"),
        ("\n\n", "\n\nFour. Task: next"),
    ],
)
def test_a_stop_applies_only_to_the_answer(model, stop, answer):
    assert model.hear(model.answer, stop=[stop]) == (THOUGHT, answer, [], "stop")


def test_a_stop_spares_the_reasoning_in_messages_too(model):
    body = {"messages": asking_for(model.answer), "max_tokens": 99, "stop_sequences": ["Task:"]}
    reply = model.server.call("/v1/messages", **body)
    thinking, text = reply["content"]
    assert (thinking["thinking"], text["text"].strip()) == (THOUGHT, "Four.")
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "Task:")


@pytest.mark.parametrize("required", [[], ["start"], ["end", "start"]], ids=str)
@pytest.mark.parametrize("choice", ["auto", "required", function("book", {})], ids=str)
def test_arguments_may_come_in_any_order(model, choice, required):
    tools = [function("book", {**PERIOD, "required": required}, strict=True)]
    heard = model.hear(model.call, tools=tools, tool_choice=choice)
    assert heard[:3] == (THOUGHT, "", [("book", START_FIRST)])


def test_a_response_format_keeps_the_schema_s_order(model):
    backwards = {**PERIOD, "properties": dict(reversed(PERIOD["properties"].items()))}
    fields = {"reasoning_effort": "none", "max_tokens": 60}
    assert model.hear(JSON, response_format=as_format(backwards), **fields)[1] == JSON

    wanted = as_format({**PERIOD, "required": ["start", "end"]})
    content = model.hear(JSON, response_format=wanted, **fields)[1]
    assert "".join(content.split()).startswith('{"end"')

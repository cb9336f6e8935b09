"""Tool calls in each syntax, from a model that recites them, as the openai client reads them."""

import json

import openai
import pydantic
import pytest

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.tools import (
    CLOCK,
    OSLO,
    TOOLS,
    WEATHER,
    function,
    hear,
    hermes,
    llama,
    parsing,
    summary,
    whole_and_streamed,
    xml,
)

AWKWARD = (
    "weather",
    {
        "town": ' "Tromsø" 🙂 {a} <b> \\n\n\tc\n',
        "days": 3,
        "exact": True,
        "hours": [6, 0.5],
        "note": None,
    },
)
DIGITS = ("weather", {"town": "1234", "note": "true"})  # Only the schema says they are texts.
LONG = ("weather", {"town": "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch " * 3})
PROSE = 'Is a < b? See <tool_cal, {"town": 1} and {"name": "Ann"}. \n'

# Each parser's template, how it writes a call, and what it puts between two.
SYNTAXES = {
    "hermes": ("qwen3", hermes, "\n"),
    "qwen3_coder": ("qwen3_coder", xml, "\n"),
    "llama3_json": ("llama3_1", llama, "; "),
}

# What a parser may meet besides, with the content and the calls that it must find there.
ODDITIES = {
    "hermes": [
        ('<tool_call>{"arguments":{"town":"Oslo"},"name":"weather"}</tool_call>', "", [OSLO]),
        ('<tool_call>\n{"name": "clock"}\n</tool_call>', "", [CLOCK]),
        (hermes("weather", '{"town": "Oslo"}'), "", [OSLO]),
        (hermes(*OSLO).removesuffix("</tool_call>"), "", [OSLO]),
        (hermes("weather", {"town": "</tool_call>"}), "", [("weather", {"town": "</tool_call>"})]),
        ("<tool_call>\nNot JSON.\n</tool_call>", None, []),
        ("Write <tool_call> first.\n" + hermes(*CLOCK), "Write <tool_call> first.", [CLOCK]),
    ],
    "qwen3_coder": [
        (xml(*OSLO).replace("\n", ""), "", [OSLO]),
        (xml("weather", {"town": "", "days": "x"}), "", [("weather", {"town": "", "days": "x"})]),
        (xml("other", {"days": 3}), "", [("other", {"days": "3"})]),
        (xml(*OSLO).replace("</function>\n", ""), "", [OSLO]),
        ("<tool_call>\nNo function.\n</tool_call>", None, []),
        # Qwen3-Coder is known for both, and vLLM's parser reads them.
        (xml(*OSLO).removeprefix("<tool_call>\n"), "", [OSLO]),
        (xml(*DIGITS).replace("</parameter>\n", "", 1), "", [DIGITS]),
    ],
    "llama3_json": [
        ("<|python_tag|>" + llama(*OSLO), "", [OSLO]),
        ('{"name": "weather", "arguments": {"town": "Oslo"}}', "", [OSLO]),
        ('{"type": "function", "name": "clock", "parameters": {}}', "", [CLOCK]),
        ('{\n  "name": "weather",\n  "parameters": {\n    "town": "Oslo"\n  }\n}', "", [OSLO]),
        ('{"name": "Ann", "parameters": {}}', None, []),
    ],
}


class Speaker:
    def __init__(self, parser):
        self.parser = parser
        self.template, self.write, separator = SYNTAXES[parser]
        self.two_calls = self.write(*OSLO) + separator + self.write(*CLOCK)
        self.introduced = "Let me look.\n\n" + self.write(*OSLO)
        self.scripts = [self.write(*call) for call in (OSLO, CLOCK, AWKWARD, DIGITS, LONG)]
        self.scripts += [self.two_calls, self.introduced, PROSE]
        self.scripts += [script for script, *_ in ODDITIES[parser]]

    def hear(self, script, **fields):
        """The content, the calls and the finish reason."""
        return hear(self.server, asking_for(script), **{"tools": TOOLS, **fields})[1:]


@pytest.fixture(scope="module", params=SYNTAXES)
def model(request, tmp_path_factory):
    model = Speaker(request.param)
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), model.scripts, model.template)
    with Server(folder, *parsing(model.parser)) as model.server:
        yield model


@pytest.mark.sanitize
@pytest.mark.parametrize("call", [CLOCK, AWKWARD, DIGITS], ids=["empty", "awkward", "digits"])
def test_arguments_keep_their_values_and_types(model, call):
    assert model.hear(model.write(*call)) == ("", [call], "tool_calls")


def test_text_before_a_call_is_content(model):
    assert model.hear(model.introduced) == ("Let me look.", [OSLO], "tool_calls")


@pytest.mark.sanitize
def test_text_that_only_resembles_a_call_loses_nothing(model):
    assert model.hear(PROSE) == (PROSE, [], "stop")


def test_calls_come_in_order_unless_only_one_is_wanted(model):
    assert model.hear(model.two_calls) == ("", [OSLO, CLOCK], "tool_calls")
    assert model.hear(model.two_calls, parallel_tool_calls=False) == ("", [OSLO], "tool_calls")


@pytest.mark.sanitize
def test_the_oddities_of_real_models_are_read(model, subtests):
    for script, content, calls in ODDITIES[model.parser]:
        with subtests.test(script):
            expected = (content, calls, "tool_calls") if calls else (script, [], "stop")
            assert model.hear(script) == expected


@pytest.mark.parametrize(
    "fields", [{"tool_choice": "none"}, {"tools": openai.omit}], ids=["choice", "no tools"]
)
def test_a_call_is_mere_text_where_none_is_wanted(model, fields):
    assert model.hear(model.write(*OSLO), **fields) == (model.write(*OSLO), [], "stop")


def test_a_grammar_lets_the_model_write_calls_in_its_own_way(model):
    strict = [function(**tool["function"], strict=True) for tool in TOOLS]
    named = {"type": "function", "function": {"name": "weather"}}
    assert model.hear(model.two_calls, tool_choice="required") == ("", [OSLO, CLOCK], "tool_calls")
    assert model.hear(model.write(*LONG), tool_choice=named) == ("", [LONG], "stop")
    assert model.hear(model.introduced, tools=strict) == ("Let me look.", [OSLO], "tool_calls")


def test_the_name_comes_first_and_the_arguments_as_they_are_made(model):
    chunks = model.server.client().chat.completions.create(
        model=model.server.model, messages=asking_for(model.write(*LONG)), tools=TOOLS, stream=True
    )
    first, *rest = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [])
    assert (first.index, first.type, first.function.name) == (0, "function", "weather")
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    pieces = [call.function.arguments for call in [first, *rest]]
    assert json.loads("".join(pieces)) == LONG[1]
    assert max(map(len, pieces)) < len(LONG[1]["town"]) / 3


def test_a_call_that_is_cut_short_ends_with_length(model):
    messages = asking_for(model.write(*LONG))
    whole = whole_and_streamed(model.server, messages, tools=TOOLS)
    ((_, arguments),) = summary(whole.choices[0])[2]
    for limit in range(1, whole.usage.completion_tokens - 1, 3):
        reply = whole_and_streamed(model.server, messages, tools=TOOLS, max_tokens=limit)
        _, content, calls, finish = summary(reply.choices[0])
        assert finish == "length"
        if calls:
            assert arguments.startswith(calls[0][1])
        else:
            assert content
            assert model.write(*LONG).startswith(content)


def test_each_choice_and_each_stream_interval_has_the_same_calls(model):
    fields = {"tools": TOOLS, "n": 2, "extra_body": {"stream_interval": 7}}
    reply = whole_and_streamed(model.server, asking_for(model.two_calls), **fields)
    for choice in reply.choices:
        assert [(name, json.loads(text)) for name, text in summary(choice)[2]] == [OSLO, CLOCK]


def test_the_client_parses_a_call_and_can_send_it_back(model):
    class Weather(pydantic.BaseModel):
        town: str

    chat = model.server.client().chat.completions
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    request = {"model": model.server.model, "tools": tools}
    messages = asking_for(model.write(*OSLO))
    with chat.stream(**request, messages=messages) as stream:
        first = stream.get_final_completion().choices[0].message
    (call,) = first.tool_calls
    assert call.function.parsed_arguments == Weather(town="Oslo")

    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": "-3 °C"}]
    second = chat.create(**request, messages=messages, extra_body={"return_token_ids": True})
    prompt = model.server.call("/detokenize", tokens=second.prompt_token_ids)["prompt"]
    assert "-3 °C" in prompt.split(model.write(*OSLO))[1]


def test_qwen3_xml_is_another_name_for_qwen3_coder(tmp_path):
    folder = save_scripted(tmp_path, [xml(*OSLO)], "qwen3_coder")
    with Server(folder, *parsing("qwen3_xml")) as server:
        assert hear(server, asking_for(xml(*OSLO)), tools=TOOLS)[2] == [OSLO]


def test_malformed_arguments_are_passed_on_as_written(tmp_path):
    script = '<tool_call>\n{"name": "weather", "arguments": {"town": Oslo,}}\n</tool_call>'
    with Server(save_scripted(tmp_path, [script], "qwen3"), *parsing("hermes")) as server:
        reply = whole_and_streamed(server, asking_for(script), tools=TOOLS)
    assert summary(reply.choices[0]) == ("", "", [("weather", '{"town": Oslo,}')], "tool_calls")


@pytest.fixture(scope="module")
def plain(tiny_checkpoint):
    with Server(tiny_checkpoint, "--no-enable-auto-tool-choice") as server:
        yield server


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tools": TOOLS}, "--no-enable-auto-tool-choice"),
        ({"tool_choice": "required"}, "'tools'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": function("other", {})}, "does not list"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools[0].type"),
        ({"tools": [function("", WEATHER)], "tool_choice": "required"}, "tools[0].function.name"),
    ],
)
def test_an_impossible_offer_is_refused(plain, fields, reason):
    response = plain.post("/v1/chat/completions", {"messages": asking_for(""), **fields})
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]

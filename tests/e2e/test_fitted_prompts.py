"""What a published template would lose, refuse or mix up is put in a form that it takes."""

import itertools
import json

import pytest

from harness.scripted import published_template
from harness.text import HELLO, Chat
from harness.tools import CLOCK, OSLO, TOOLS, as_sent, calling, hermes, llama, parsing, result, xml

TOWNS = [("weather", {"town": town}) for town in ("Oslo", "Rome", "Lima")]
RESULTS = [result(place, text) for place, text in enumerate(["Cold.", "Hot.", "Foggy."])]
SYSTEM = {"role": "system", "content": "Be brief."}
TRUSTING = "--trust-request-chat-template"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with Chat(tmp_path_factory.mktemp("fitted"), "", flags=[TRUSTING]) as chat:
        yield chat


def under(template, **fields):
    variables = {"date_string": "1 May 2025"}
    return {"chat_template": published_template(template), "variables": variables, **fields}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "mistral_medium_3_5"])
def test_results_take_the_order_of_their_calls(chat, template):
    asked, fields = [*HELLO, calling(*TOWNS)], under(template, tools=TOOLS)
    expected = chat.theirs([*asked, *RESULTS], **fields)
    for results in itertools.permutations(RESULTS):
        assert chat.ours(as_sent([*asked, *results]), **fields) == expected


def test_ids_need_be_distinct_only_within_a_turn(chat):
    turn, fields = calling(*TOWNS[:2]), under("qwen3", tools=TOOLS)
    later = [result(0, "Icy."), result(1, "Warm.")]
    sent = as_sent([*HELLO, turn, *RESULTS[1::-1], turn, *later[::-1]])
    assert chat.ours(sent, **fields) == chat.theirs(
        [*HELLO, turn, *RESULTS[:2], turn, *later], **fields
    )


def test_calls_may_stand_in_messages_of_their_own(chat):
    turn, fields = calling(*TOWNS[:2]), under("qwen3", tools=TOOLS)
    asked = [*HELLO, *({**turn, "tool_calls": [call]} for call in turn["tool_calls"])]
    prompt = chat.ours(as_sent([*asked, *RESULTS[1::-1]]), **fields)
    assert prompt.index("Cold.") < prompt.index("Hot.")


def test_a_skipped_call_does_not_get_the_next_one_s_result(chat):
    asked, fields = [*HELLO, calling(*TOWNS)], under("qwen3", tools=TOOLS)
    filled = [RESULTS[0], result(1, "(no result)"), RESULTS[2]]
    sent = as_sent([*asked, RESULTS[2], RESULTS[0]])
    assert chat.ours(sent, **fields) == chat.theirs([*asked, *filled], **fields)


def test_parallel_calls_take_turns_where_a_template_allows_one(chat):
    fields = under("llama3_1", tools=TOOLS)
    sent = as_sent([*HELLO, calling(OSLO, CLOCK), *RESULTS[1::-1]])
    split = [*HELLO, calling(OSLO), RESULTS[0], calling(CLOCK), RESULTS[1]]
    assert chat.ours(sent, **fields) == chat.theirs(split, **fields)


@pytest.mark.parametrize("first", [[], [SYSTEM]], ids=["alone", "after a system message"])
@pytest.mark.parametrize(
    "template", ["smollm2", "qwen2", "llama3", "gemma", "gemma3", "phi3", "phi4_mini", "mistral"]
)
def test_a_template_without_tools_loses_no_part_of_their_use(chat, template, first):
    messages = [*first, *HELLO, calling(OSLO, CLOCK), *RESULTS[1::-1]]
    prompt = chat.ours(as_sent(messages), **under(template, tools=TOOLS))
    schemas = [json.dumps(tool["function"], separators=(",", ":")) for tool in TOOLS]
    said = [message["content"] for message in first]
    parts = [*said, *schemas, "Hello", hermes(*OSLO), hermes(*CLOCK), "Cold.", "Hot."]
    places = [prompt.index(part) for part in parts]
    assert places == sorted(places)


@pytest.mark.parametrize("template", ["gemma3", "mistral_v3", "mistral_medium_3_5", "qwen3_8"])
def test_a_note_may_stand_between_a_result_and_a_question(chat, template):
    late = [{"role": "system", "content": "Rhyme."}, {"role": "user", "content": "So?"}]
    prompt = chat.ours(as_sent([*HELLO, calling(OSLO), RESULTS[0], *late]), **under(template))
    assert prompt.index("Cold.") < prompt.index("Rhyme.") < prompt.index("So?")


def test_tools_that_may_not_be_called_are_not_described(chat):
    fields = under("smollm2")
    assert chat.ours(tools=TOOLS, tool_choice="none", **fields) == chat.theirs(**fields)


@pytest.mark.parametrize(("parser", "write"), [("qwen3_coder", xml), ("llama3_json", llama)])
def test_tools_are_described_in_the_parser_s_format(tmp_path, parser, write):
    with Chat(tmp_path, published_template("smollm2"), flags=parsing(parser)) as chat:
        system, _ = chat.ours(tools=TOOLS).split("<|im_start|>user")
    assert write("function_name", {"parameter_name": "value"}) in system


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        ("qwen3_8", {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        ("mistral_medium_3_5", {"none": "none", "low": "high", "high": "high", "max": "high"}),
        ("glm5_2", {"low": "high", "high": "high", "xhigh": "max", "max": "max"}),
        ("gptoss", {"low": "low", "medium": "medium", "high": "high"}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(chat, template, levels):
    source = published_template(template).replace('strftime_now("%Y-%m-%d")', '"today"')
    for asked, taken in levels.items():
        expected = chat.theirs(variables={"reasoning_effort": taken}, chat_template=source)
        assert chat.ours(reasoning_effort=asked, chat_template=source) == expected, asked


def test_no_effort_turns_thinking_off(chat):
    source = published_template("qwen3_8")
    expected = chat.theirs(variables={"enable_thinking": False}, chat_template=source)
    assert chat.ours(reasoning_effort="none", chat_template=source) == expected


def test_a_flag_maps_efforts_on_every_route(tmp_path):
    flags = ["--reasoning-effort-map", '{"high": "low"}', "--enable-log-requests"]
    with Chat(tmp_path, published_template("qwen3_8"), flags=flags) as chat:
        for asked, taken in {"high": "low", "max": "xhigh"}.items():
            bodies = {
                "/v1/chat/completions": {"messages": HELLO, "reasoning_effort": asked},
                "/v1/messages": {"messages": HELLO, "output_config": {"effort": asked}},
                "/v1/responses": {"input": HELLO, "reasoning": {"effort": asked}},
            }
            for path, body in bodies.items():
                limit = "max_output_tokens" if "input" in body else "max_tokens"
                chat.server.call(path, **body, **{limit: 1})
                assert chat.last_prompt() == chat.theirs(variables={"reasoning_effort": taken})

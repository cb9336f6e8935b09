"""Reasoning and calls of Gemma 4, gpt-oss, DeepSeek, GLM, Kimi, MiniMax, Mistral and Granite."""

import json

import anthropic
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from harness.program import Server
from harness.scripted import asking_for, published_template, save_scripted
from harness.text import HELLO, Chat
from harness.tools import CLOCK, OSLO, TOOLS, as_sent, calling, function, hear, parsing

VALUES = {"days": -3, "exact": True, "hours": [6, 0.5], "town": 'Tromsø 🙂, "a" <b> {c}:\n'}
FULL = ("weather", VALUES)
STRICT = [function(**tool["function"], strict=True) for tool in TOOLS]
QUESTION = [{"role": "user", "content": "Go."}]
# By template: what precedes its calls, what follows them, and whether it takes arguments as text.
TURNS = {
    "gemma4": ("<|turn>model\n", "<|tool_response>", False),
    "gemma4_v10": ("<|turn>model\n", "<|tool_response>", False),
    "glm4moe": ("</think>\n", "\0", False),
    "glm4_7": ("</think>", "\0", False),
    "deepseekv3_v2": ("<｜Assistant｜>", "<｜end▁of▁sentence｜>", True),
    "deepseekv3_v5": ("</think>", "<｜end▁of▁sentence｜>", True),
}
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def rendered(template, messages, **options):
    source = published_template(template)
    options |= {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    return render_jinja_template([messages], chat_template=source, **options)[0][0]


def written_by(template, calls):
    before, after, as_text = TURNS[template]
    turn = as_sent([calling(*calls)]) if as_text else [calling(*calls)]
    return rendered(template, [*QUESTION, *turn]).rpartition(before)[2].partition(after)[0]


@pytest.mark.parametrize("template", TURNS)
def test_the_template_chooses_the_format(tmp_path, template):
    script, plain = written_by(template, [FULL, CLOCK]), written_by(template, [OSLO, CLOCK])
    quoted = f"Like so:\n````\n{plain}\n````"
    with Server(save_scripted(tmp_path, [script, plain, quoted], template)) as server:
        heard = hear(server, asking_for(script), tools=TOOLS, extra_body=UNTHINKING)
        assert heard == ("", "", [FULL, CLOCK], "tool_calls")
        heard = hear(server, asking_for(quoted), tools=TOOLS, extra_body=UNTHINKING)
        assert heard == ("", quoted, [], "stop")
        for fields in [{"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]:
            heard = hear(server, asking_for(plain), **fields, extra_body=UNTHINKING)
            assert heard[2] == [OSLO, CLOCK]


def as_kimi(calls):
    each = (
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{json.dumps(values, ensure_ascii=False)}<|tool_call_end|>"
        for number, (name, values) in enumerate(calls, 9)
    )
    return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"


def as_minimax(calls):
    text = "<minimax:tool_call>\n"
    for name, values in calls:
        text += f'<invoke name="{name}">\n'
        for key, value in values.items():
            bare = value if isinstance(value, str) else json.dumps(value)
            text += f'<parameter name="{key}">{bare}</parameter>\n'
        text += "</invoke>\n"
    return text + "</minimax:tool_call>"


def as_granite(calls):
    listed = [{"name": name, "arguments": values} for name, values in calls]
    return "<|tool_call|>" + json.dumps(listed, ensure_ascii=False)


@pytest.mark.parametrize(
    ("parser", "write"), [("kimi_k2", as_kimi), ("minimax_m2", as_minimax), ("granite", as_granite)]
)
def test_a_flag_chooses_the_format(tmp_path, parser, write):
    script = write([FULL, CLOCK])
    with Server(save_scripted(tmp_path, [script], "smollm2"), *parsing(parser)) as server:
        for choice in ["auto", "required"]:
            heard = hear(server, asking_for(script), tools=TOOLS, tool_choice=choice)
            assert heard == ("", "", [FULL, CLOCK], "tool_calls")


def test_kimi_is_shown_the_ids_that_it_writes(tmp_path):
    template = (
        "{% for message in messages %}{{ message.tool_call_id }} "
        "{% for call in message.tool_calls %}"
        "{{ call.id }} {{ call.function.arguments.values() | join }} {% endfor %}{% endfor %}"
    )
    (turn,) = as_sent([calling(OSLO, CLOCK)])
    results = [{"role": "tool", "tool_call_id": c["id"], "content": ""} for c in turn["tool_calls"]]
    with Chat(tmp_path, template, flags=parsing("kimi_k2")) as chat:
        shown = chat.ours([*HELLO, turn, *results]).replace("Oslo", "").split()
    assert shown == ["functions.weather:0", "functions.clock:1"] * 2


def test_deepseek_is_given_arguments_as_text(tmp_path):
    (turn,) = as_sent([calling(OSLO)])
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Cold."}
    with Chat(tmp_path, published_template("deepseekv3_v5")) as chat:
        shown = chat.ours([*HELLO, turn, result])
    assert 'weather<｜tool▁sep｜>{"town":"Oslo"}<｜tool▁call▁end｜>' in shown


def test_gemma4_s_markers_are_special_tokens_and_need_no_flag(tmp_path):
    script = "<|channel>thought\nIt is north.<channel|><|tool_call>call:clock{}<tool_call|>"
    special = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
    with Server(save_scripted(tmp_path, [script, "Plain."], "gemma4", special)) as server:
        for tools in [TOOLS, STRICT]:
            heard = hear(server, asking_for(script), tools=tools)
            assert heard == ("It is north.", "", [CLOCK], "tool_calls")
        assert hear(server, asking_for("Plain.")) == ("", "Plain.", [], "stop")


def test_mistral_s_reasoning(tmp_path):
    script = "[THINK]It is north.[/THINK]Yes."
    folder = save_scripted(tmp_path, [script, "No."], "mistral_medium_3_5", ["[THINK]", "[/THINK]"])
    with Server(folder, "--reasoning-parser", "mistral") as server:
        assert hear(server, asking_for(script))[:2] == ("It is north.", "Yes.")
        assert hear(server, asking_for("No."))[:2] == ("", "No.")


NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>It is north.{NEXT}"
ANSWER = THOUGHT + '<|channel|>final<|message|>{"cold": true}'
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>" + json.dumps(
    OSLO[1]
)
ANNOUNCED = f"{THOUGHT}<|channel|>commentary<|message|>One moment.{NEXT}{CALL}"
DESCRIBED = [function(**tool["function"], description="Tells.") for tool in TOOLS]


def harmony_call_in_history():
    turn = calling(FULL, thinking="It is north.")
    return rendered("gptoss", [*QUESTION, turn]).partition("Go." + NEXT)[2].removesuffix("<|call|>")


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    scripts = [ANSWER, THOUGHT + CALL, ANNOUNCED, harmony_call_in_history()]
    with Server(save_scripted(tmp_path_factory.mktemp("harmony"), scripts, "gptoss")) as server:
        yield server


@pytest.mark.sanitize
def test_harmony_needs_no_flag(harmony):
    answered = ("It is north.", '{"cold": true}', [], "stop")
    assert hear(harmony, asking_for(ANSWER)) == answered
    assert hear(harmony, asking_for(ANSWER), response_format={"type": "json_object"}) == answered
    assert hear(harmony, asking_for(ANSWER), tools=STRICT) == answered
    assert hear(harmony, asking_for(ANSWER), stop=["north", "final", "true"])[1] == '{"cold": '
    for tools in [TOOLS, STRICT]:
        heard = hear(harmony, asking_for(ANNOUNCED), tools=tools)
        assert heard == ("It is north.", "One moment.", [OSLO], "tool_calls")
    forced = hear(harmony, asking_for(THOUGHT + CALL), tools=TOOLS, tool_choice="required")
    assert forced == ("It is north.", "", [OSLO], "tool_calls")
    heard = hear(harmony, asking_for(harmony_call_in_history()), tools=TOOLS)
    assert heard == ("It is north.", "", [FULL], "tool_calls")


def test_harmony_on_the_other_two_apis(harmony):
    weather = TOOLS[0]["function"]
    asked = {"model": harmony.model, "input": asking_for(ANNOUNCED)}
    reply = harmony.client().responses.create(**asked, tools=[{"type": "function", **weather}])
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]
    assert (reply.output_text, json.loads(reply.output[2].arguments)) == ("One moment.", OSLO[1])

    reply = anthropic.Anthropic(base_url=harmony.url, api_key="none").messages.create(
        model=harmony.model,
        max_tokens=300,
        messages=asking_for(ANNOUNCED),
        tools=[{"name": "weather", "input_schema": weather["parameters"]}],
    )
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]
    assert reply.content[2].input == OSLO[1]


def test_harmony_s_markers_are_special_tokens(tmp_path):
    script = f"<|channel|>analysis<|message|>Hm.{NEXT} to=functions.clock<|constrain|>json"
    special = ["<|channel|>", "<|end|>", "<|start|>", "<|constrain|>"]
    script += "<|message|>{}"
    with Server(save_scripted(tmp_path, [script], "gptoss", special)) as server:
        assert hear(server, asking_for(script), tools=TOOLS) == ("Hm.", "", [CLOCK], "tool_calls")


def test_harmony_s_history_keeps_the_reasoning_of_a_call(tmp_path):
    (turn,) = as_sent([calling(OSLO, reasoning_content="It is north.")])
    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Cold."}
    with Chat(tmp_path, published_template("gptoss")) as chat:
        ours = chat.ours([*HELLO, turn, result], tools=DESCRIBED)
        theirs = chat.theirs(
            [*HELLO, calling(OSLO, thinking="It is north."), result], tools=DESCRIBED
        )
        assert ours.partition("# Tools")[2] == theirs.partition("# Tools")[2]
        both = chat.ours([*HELLO, turn | {"content": "Wait."}, result], tools=TOOLS)
        assert "<|message|>It is north.\n\nWait.<|end|>" in both

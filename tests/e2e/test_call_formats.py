"""Calls as published templates write them, read back by a server that is told no format."""

import ast
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from harness.program import Server
from harness.scripted import asking_for, published_template, save_scripted
from harness.text import HELLO, Chat
from harness.tools import CLOCK, OSLO, TOOLS, as_sent, calling, function, hear, parsing

VALUES = {"town": 'Tromsø 🙂, "a" (b) [c] {d}=', "days": -3, "exact": True, "hours": [6, 0.5]}
FULL = ("weather", VALUES)
ESCAPED = ("weather", {"town": "it's \"\\\n\t\x07\u200b\U000e0001", "note": None, "exact": False})
BOTH = [FULL, CLOCK]
TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3_instruct_2507", "qwen3_vl", "qwen3_coder"], BOTH),
    **dict.fromkeys(["qwen3_coder_next", "qwen3_5_nothink", "qwen3_8", "nemotron_3_nano"], BOTH),
    **dict.fromkeys(["mistral_medium_3_5", "mistral_large_4"], BOTH),
    "lfm2_2_5": [OSLO, CLOCK],
    "llama3_2": [FULL],
}
UNTHINKING = {"enable_thinking": False}


def written_by(template, calls):
    """The assistant's turn, from where the prompt ends to the end of its calls."""

    def render(messages, **options):
        source = published_template(template)
        options |= {"bos_token": "", "eos_token": "<|im_end|>", **UNTHINKING}
        return render_jinja_template([messages], chat_template=source, **options)[0][0]

    question = [{"role": "user", "content": "Go."}]
    turn = render([*question, calling(*calls)]).split("Go.")[1]
    opening = render(question, add_generation_prompt=True).split("Go.")[1]
    return turn.removeprefix(opening).split("<|im_end|>")[0].removesuffix("<|eot_id|>")


def as_list(calls):
    return json.dumps([{"name": name, "arguments": values} for name, values in calls])


def as_python(calls):
    spelled = (
        f"{name}({', '.join(f'{key}={value!r}' for key, value in values.items())})"
        for name, values in calls
    )
    return f"[{', '.join(spelled)}]"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    scripts = [written_by(*case) for case in TEMPLATES.items()]
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), scripts, "qwen3")
    with Server(folder, "--trust-request-chat-template") as server:
        yield server


def under(template):
    return {"chat_template": published_template(template), "chat_template_kwargs": UNTHINKING}


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_template_chooses_the_format(bare, template):
    calls = TEMPLATES[template]
    messages = asking_for(written_by(template, calls))
    heard = hear(bare, messages, tools=TOOLS, extra_body=under(template))
    assert heard == ("", "", calls, "tool_calls")


@pytest.mark.parametrize("template", ["olmo3_instruct"])
def test_an_unknown_format_is_not_guessed(bare, template):
    tools = [{**tool, "function": {**tool["function"], "description": "Tells."}} for tool in TOOLS]
    body = {"messages": asking_for(""), "tools": tools, "max_tokens": 1, **under(template)}
    response = bare.post("/v1/chat/completions", body)
    assert response.status_code == 400
    assert "--tool-call-parser" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("parser", "write"),
    [
        ("pythonic", as_python),
        ("phi4_mini_json", lambda calls: "functools" + as_list(calls)),
        ("mistral", lambda calls: "[TOOL_CALLS]" + as_list(calls)),
        ("qwen3_json", lambda calls: written_by("qwen2_5", calls)),
    ],
    ids=["pythonic", "phi4_mini_json", "mistral", "qwen3_json"],
)
def test_a_flag_chooses_the_format(tmp_path, parser, write, subtests):
    prose = "See [1], [weather] and [print(2)], or functools.partial."
    quoted = f"Like so:\n```\n{write([OSLO])}\n```"
    exact = write([OSLO, CLOCK]).replace("'", '"')  # A grammar knows one kind of quotes.
    cases = [
        (exact, "", [OSLO, CLOCK]),
        (write(BOTH), "", BOTH),
        (write([ESCAPED]), "", [ESCAPED]),
        ("One moment.\n" + write([OSLO]), "One moment.", [OSLO]),
        (prose, prose, []),
        (quoted, quoted, []),
    ]
    folder = save_scripted(tmp_path, [script for script, *_ in cases], "smollm2")
    with Server(folder, *parsing(parser)) as server:
        for script, *expected in cases:
            with subtests.test(script):
                assert hear(server, asking_for(script), tools=TOOLS)[1:3] == tuple(expected)
        forced = hear(server, asking_for(exact), tools=TOOLS, tool_choice="required")
        assert forced[1:3] == ("", [OSLO, CLOCK])


def test_pythonic_values_are_read_as_python_reads_them(tmp_path, subtests):
    literals = ["{'a': [1, None], \"b\": -2.5e3,}", "'''a\n'b' '''", r"'\x41\u00e9'"]
    literals += [r"r'C:\new'", r"'\101'", "'a' 'b'", "1_000", "[1., .5, +1]"]
    scripts = {literal: f"[weather(value={literal})]" for literal in literals}
    with Server(
        save_scripted(tmp_path, scripts.values(), "smollm2"), *parsing("pythonic")
    ) as server:
        for literal, script in scripts.items():
            with subtests.test(literal):
                calls = hear(server, asking_for(script), tools=TOOLS)[2]
                assert calls == [("weather", {"value": ast.literal_eval(literal)})]


@pytest.mark.parametrize(
    ("template", "script", "special"),
    [
        ("mistral_v3", "[TOOL_CALLS]" + as_list([FULL]), ["[TOOL_CALLS]"]),
        ("mistral_v3", "[TOOL_CALLS] " + as_list([FULL]), ["[TOOL_CALLS]"]),
        ("mistral_large_4", written_by("mistral_large_4", [FULL]), ["[TOOL_CALLS]", "[ARGS]"]),
    ],
    ids=["list", "spaced list", "named"],
)
def test_mistral_s_markers_are_special_tokens(tmp_path, template, script, special):
    messages = asking_for(script)
    with Server(
        save_scripted(tmp_path, [script], template, special), *parsing("mistral")
    ) as server:
        assert hear(server, messages, tools=TOOLS)[1:] == ("", [FULL], "tool_calls")
        strict = [function(**tool["function"], strict=True) for tool in TOOLS]
        assert hear(server, messages, tools=strict)[1:] == ("", [FULL], "tool_calls")
        if "] [" not in script:
            assert hear(server, messages, tools=TOOLS, tool_choice="required")[2] == [FULL]


def test_mistral_s_template_gets_ids_of_nine_characters(tmp_path):
    template = (
        "{% for message in messages %}{{ message.tool_call_id }} "
        "{% for call in message.tool_calls %}{{ call.function.name }} {{ call.id }} {% endfor %}"
        "{% endfor %}"
    )
    (turn,) = as_sent([calling(OSLO, OSLO, OSLO)])
    ids = ["chatcmpl-tool-0f3a9c2b7d1e4f56", "call_1", "toolu_01-A9q90qw_90lq917835"]
    for call, given in zip(turn["tool_calls"], ids, strict=True):
        call["id"] = given
    results = [{"role": "tool", "tool_call_id": given, "content": ""} for given in ids]
    with Chat(tmp_path, template, flags=parsing("mistral")) as chat:
        shown = chat.ours([*HELLO, turn, *results]).replace("weather", "").split()
    assert shown[:3] == shown[3:]
    assert len(set(shown)) == 3
    assert all(len(word) == 9 and word.isalnum() for word in shown)

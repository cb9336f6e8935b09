"""Markup that a model only quotes or drafts is text, under Qwen3's and Qwen3.5's templates."""

import contextlib
import re

import pytest

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.structured import CHAT
from harness.tools import (
    CLOCK,
    OSLO,
    TOOLS,
    function,
    hear,
    hermes,
    parsing,
    whole_and_streamed,
    xml,
)

STRICT = [function(**tool["function"], strict=True) for tool in TOOLS]
MODES = {
    "auto": {"tools": TOOLS},
    "strict": {"tools": STRICT},
    "required": {"tools": TOOLS, "tool_choice": "required"},
}
BERGEN = ("weather", {"town": "Bergen"})
MARKUP = ("weather", {"town": "</think> <tool_call><function=clock></function></tool_call>"})


class Quoter:
    """Each case is a thought, an answer, and the calls that follow the answer."""

    def __init__(self, template, parser, write, opening):
        self.template, self.parser, self.write, self.opening = template, parser, write, opening
        draft = write(*BERGEN)
        self.answers = {
            "mention": ("Calls look like <tool_call><function=NAME>, I recall.", "It is XML.", []),
            "dropped draft": (f"I could:\n{draft}\nBut no.", "Sunny.", []),
            "tag in prose": ("Hm.", "Open with <tool_call> and close with </tool_call>.", []),
            "inline code": ("Hm.", "Write `<tool_call><function=clock>` first.", []),
            "fence": ("Hm.", f"So:\n```\n{draft}\n```\nThat is all.", []),
            "final fence": ("Hm.", f"So:\n```\n{draft}\n```", []),
            "tildes": ("Hm.", f"So:\n~~~\n{draft}\n~~~", []),
            "fence, then call": ("Hm.", f"So:\n```\n{draft}\n```", [OSLO]),
        }
        self.calls = {
            "same draft": (f"I will write\n{write(*OSLO)}\nYes.", "", [OSLO]),
            "other draft": (f"Perhaps {draft} or not.", "", [OSLO]),
            "last draft": (f"Like so:\n{draft}\n", "", [OSLO]),
            "two calls": ("I use <tool_call> tags.", "", [OSLO, CLOCK]),
            "stray backtick": ("A ` is odd.", "", [CLOCK]),
            "markup in a value": ("Hm.", "", [MARKUP]),
        }
        self.unclosed = f"{opening}Go.\n{write(*OSLO)}"
        self.unclosed_markup = f"{opening}Go.\n{write(*MARKUP)}"
        self.surrounded = f"{opening}Hm.</think>\n\nFirst this.\n{write(*CLOCK)}\nThen that."
        self.unoffered = f"{opening}Go.\n{write('other', {})}"

    def script(self, thought, answer, calls):
        parts = [answer] * bool(answer) + [self.write(*call) for call in calls]
        return f"{self.opening}{thought}</think>\n\n" + "\n".join(parts)

    def scripts(self):
        cases = [*self.answers.values(), *self.calls.values()]
        others = [self.unclosed, self.unclosed_markup, self.unoffered, self.surrounded]
        return [self.script(*case) for case in cases] + others


QUOTERS = [
    Quoter("qwen3", "hermes", hermes, "<think>"),
    Quoter("qwen3_5_think", "qwen3_coder", xml, ""),
]


@pytest.fixture(scope="module", params=QUOTERS, ids=["qwen3", "qwen3.5"])
def model(request, tmp_path_factory):
    model = request.param
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), model.scripts(), model.template)
    flags = {
        "both parsers": ("--reasoning-parser", "qwen3", *parsing(model.parser)),
        "tool parser": parsing(model.parser),
        "bare": (),
    }
    with contextlib.ExitStack() as stack:
        model.servers = {
            name: stack.enter_context(Server(folder, "--threads", 1, *flags[name]))
            for name in flags
        }
        yield model


# Without a reasoning parser, a forced call comes at once.
@pytest.mark.parametrize(
    ("flags", "mode"), [*(("both parsers", mode) for mode in MODES), ("bare", "auto")]
)
def test_a_reply_keeps_its_structure(model, flags, mode, subtests):
    cases = [*model.calls.items(), *(model.answers.items() if mode != "required" else [])]
    for name, case in cases:
        with subtests.test(name):
            messages = asking_for(model.script(*case))
            thought, answer, calls, finish = hear(model.servers[flags], messages, **MODES[mode])
            assert (thought, answer.strip(), calls) == case
            assert finish == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("mode", ["auto", "strict"])
def test_reasoning_that_is_not_parsed_stays_in_the_content(model, mode, subtests):
    cases = {**model.calls, **model.answers}
    for name in ("mention", "dropped draft", "same draft"):
        thought, answer, calls = cases[name]
        with subtests.test(name):
            messages = asking_for(model.script(thought, answer, calls))
            heard = hear(model.servers["tool parser"], messages, **MODES[mode])
            assert heard[:3] == ("", model.script(thought, answer, []).rstrip(), calls)


@pytest.mark.parametrize("flags", ["both parsers", "bare"])
def test_a_call_in_unclosed_reasoning_needs_an_offer_and_the_model_s_own_end(model, flags):
    server = model.servers[flags]
    assert hear(server, asking_for(model.unclosed), tools=TOOLS)[1:] == ("", [OSLO], "tool_calls")

    thought = model.unoffered.removeprefix(model.opening)
    assert hear(server, asking_for(model.unoffered), tools=TOOLS) == (thought, "", [], "stop")

    messages = asking_for(model.unclosed)
    length = whole_and_streamed(server, messages, tools=TOOLS).usage.completion_tokens
    thought = model.unclosed.removeprefix(model.opening)
    assert hear(server, messages, tools=TOOLS, max_tokens=length - 1) == (thought, "", [], "length")


def test_a_value_does_not_close_the_reasoning(model):
    heard = hear(model.servers["both parsers"], asking_for(model.unclosed_markup), tools=TOOLS)
    assert heard == ("Go.", "", [MARKUP], "tool_calls")


def test_the_texts_around_a_call_stay_apart(model):
    heard = hear(model.servers["both parsers"], asking_for(model.surrounded), tools=TOOLS)
    assert (heard[1].split(), heard[2]) == (["First", "this.", "Then", "that."], [CLOCK])


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_no_cut_after_a_call_leaks_markup(model, mode):
    server = model.servers["both parsers"]
    messages = asking_for(model.script(*model.calls["two calls"]))
    length = whole_and_streamed(server, messages, **MODES[mode]).usage.completion_tokens
    for limit in range(1, length):
        body = {"messages": messages, "max_tokens": limit, **MODES[mode]}
        (choice,) = server.call(CHAT, **body)["choices"]
        assert choice["finish_reason"] == "length"
        if choice["message"].get("tool_calls") or mode == "required":
            assert not choice["message"]["content"], limit
            events = server.post(CHAT, {**body, "stream": True}).text
            assert not re.search(r'"content": ?"[^"]', events), limit

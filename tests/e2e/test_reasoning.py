"""The `qwen3` reasoning parser, alone and with tools, under Qwen3's and Qwen3.5's templates."""

import pytest

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.tools import (
    OSLO,
    TOOLS,
    WEATHER,
    function,
    hear,
    hermes,
    parsing,
    whole_and_streamed,
    xml,
)

CHAT = "/v1/chat/completions"
THOUGHT = "Is 1 < 2? Søren </thinks so.\n"
ANSWER = "Yes: </think> ends a thought."
STRICT = [function("weather", WEATHER, strict=True)]
REASONING = ("--reasoning-parser", "qwen3")


class Thinker:
    """Qwen3 opens its reasoning itself. Qwen3.5 finds it opened by the prompt."""

    def __init__(self, template, parser, write, opening):
        self.template, self.parser, self.opening = template, parser, opening
        self.unclosed = opening + THOUGHT
        self.answer = f"{self.unclosed}</think>\n\n{ANSWER}"
        self.call = f"{self.unclosed}</think>\n\n{write(*OSLO)}"
        self.early_call = self.unclosed + write(*OSLO)
        self.json = f'{self.unclosed}</think>\n\n{{"town": "Oslo"}}'
        self.scripts = [self.unclosed, self.answer, self.call, self.early_call, self.json, ANSWER]

    def hear(self, script, **fields):
        return hear(self.server, asking_for(script), **fields)


QWEN3 = Thinker("qwen3", "hermes", hermes, "<think>")
QWEN3_5 = Thinker("qwen3_5_think", "qwen3_coder", xml, "")


@pytest.fixture(scope="module", params=[QWEN3, QWEN3_5], ids=["qwen3", "qwen3.5"])
def model(request, tmp_path_factory):
    model = request.param
    folder = save_scripted(tmp_path_factory.mktemp("scripted"), model.scripts, model.template)
    with Server(folder, *REASONING, *parsing(model.parser)) as model.server:
        yield model


@pytest.mark.sanitize
def test_reasoning_ends_at_the_first_closing_tag(model):
    assert model.hear(model.answer) == (THOUGHT, "\n\n" + ANSWER, [], "stop")


def test_reasoning_that_is_never_closed_leaves_no_content(model):
    assert model.hear(model.unclosed) == (THOUGHT, "", [], "stop")


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_all_is_content_when_thinking_is_off(model, fields):
    assert model.hear(ANSWER, extra_body=fields) == ("", ANSWER, [], "stop")


@pytest.mark.sanitize
@pytest.mark.parametrize("budget", [0, 2])
def test_a_thinking_budget_closes_the_reasoning_on_every_route(model, budget):
    body = {"messages": asking_for(model.answer), "max_tokens": 40, "temperature": 0}
    free = model.server.call(CHAT, **body, thinking_token_budget=-1, return_token_ids=True)
    tokens = free["choices"][0]["token_ids"]
    texts = [model.server.call("/detokenize", tokens=tokens[:end])["prompt"] for end in range(20)]
    opened = next(end for end, text in enumerate(texts) if text.startswith(model.opening))
    expected = texts[opened + budget].removeprefix(model.opening)
    assert len(expected) < len(THOUGHT)

    message = model.server.call(CHAT, **body, thinking_token_budget=budget)["choices"][0]["message"]
    assert (message["reasoning"] or "") == expected
    thinking = {"type": "enabled", "budget_tokens": budget}
    blocks = model.server.call("/v1/messages", **body, thinking=thinking)["content"]
    assert "".join(block.get("thinking", "") for block in blocks) == expected
    prompt = model.server.call("/tokenize", messages=body.pop("messages"))["tokens"]
    text = model.server.complete(prompt, **body, thinking_token_budget=budget)["text"]
    assert text.startswith(f"{model.opening}{expected}</think>")


def test_a_thinking_budget_goes_with_a_constraint(model):
    fields = {"thinking_token_budget": 2, "guided_choice": ["Oslo"]}
    reasoning, content, _, finish = model.hear(model.json, extra_body=fields)
    assert (len(reasoning) < len(THOUGHT), content, finish) == (True, "Oslo", "stop")


def test_a_thinking_budget_leaves_a_reply_without_reasoning_alone(model):
    fields = {"thinking_token_budget": 0, "reasoning_effort": "none"}
    assert model.hear(ANSWER, extra_body=fields) == ("", ANSWER, [], "stop")


def test_reasoning_may_be_left_out(model):
    heard = model.hear(model.answer, extra_body={"include_reasoning": False})
    assert heard == ("", "\n\n" + ANSWER, [], "stop")


def test_usage_counts_the_tokens_up_to_the_closing_tag(model):
    fields = {"extra_body": {"return_token_ids": True}}
    reply = whole_and_streamed(model.server, asking_for(model.answer), **fields)
    count = reply.usage.completion_tokens_details.reasoning_tokens
    before, after = (
        model.server.call("/detokenize", tokens=reply.choices[0].token_ids[:end])["prompt"]
        for end in (count - 1, count)
    )
    assert ("</think>" in before, "</think>" in after) == (False, True)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "fields",
    [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}],
    ids=["auto", "strict", "required"],
)
def test_a_call_follows_the_reasoning(model, fields):
    assert model.hear(model.call, **fields) == (THOUGHT, "", [OSLO], "tool_calls")


@pytest.mark.sanitize
@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["auto", "strict"])
def test_a_call_before_the_closing_tag_is_a_call(model, tools):
    heard = model.hear(model.early_call, tools=tools)
    assert heard == (THOUGHT.rstrip(), "", [OSLO], "tool_calls")


def test_a_schema_governs_only_what_follows_the_reasoning(model):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": WEATHER}}
    assert model.hear(model.json, response_format=wanted) == (
        THOUGHT,
        '{"town": "Oslo"}',
        [],
        "stop",
    )


def test_a_strict_tool_takes_nothing_from_what_follows_the_reasoning(tmp_path):
    answer, call = "<think>Hm.</think>Sunny.", f"<think>Hm.</think>\n{hermes(*OSLO)}"
    with Server(
        save_scripted(tmp_path, [answer, call], "qwen3"), *REASONING, *parsing("hermes")
    ) as server:
        assert hear(server, asking_for(answer), tools=STRICT) == ("Hm.", "Sunny.", [], "stop")
        assert hear(server, asking_for(call), tools=STRICT) == ("Hm.", "", [OSLO], "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_markers_are_seen_though_the_tokenizer_calls_them_special(tmp_path, choice):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = save_scripted(tmp_path, [QWEN3.call], "qwen3", markers)
    with Server(folder, *REASONING, *parsing("hermes")) as server:
        heard = hear(server, asking_for(QWEN3.call), tools=TOOLS, tool_choice=choice)
    assert heard == (THOUGHT, "", [OSLO], "tool_calls")


def test_without_a_parser_the_tags_are_content(tmp_path):
    with Server(save_scripted(tmp_path, [QWEN3.answer], "qwen3")) as server:
        assert hear(server, asking_for(QWEN3.answer)) == ("", QWEN3.answer, [], "stop")

"""A conversation that gets a system note on every turn keeps its prefix, on every route."""

import json
import os

import pytest

from harness.checkpoints import SHAPE
from harness.scripted import published_template
from harness.text import Chat
from harness.tools import OSLO, TOOLS, as_sent, call_id, calling, result

BLOCK = 16
WEATHER = TOOLS[0]["function"]
FIRST = "Be brief."


def say(role, content):
    return {"role": role, "content": content}


class ChatRoute:
    path = "/v1/chat/completions"

    def body(self, turns):
        return {"messages": [say("system", FIRST), *turns], "tools": TOOLS[:1], "max_tokens": 1}

    def step(self, place):
        call = calling(OSLO, reasoning_content=f"Thought {place}.")
        call["tool_calls"][0]["id"] = call_id(place)
        return as_sent([call, result(place, "Cold.")])

    def cached(self, usage):
        return usage["prompt_tokens_details"]["cached_tokens"]


class ResponsesRoute:
    path = "/v1/responses"

    def body(self, turns):
        tools = [{"type": "function", **WEATHER}]
        return {"instructions": FIRST, "input": turns, "tools": tools, "max_output_tokens": 1}

    def step(self, place):
        thought = {"type": "reasoning_text", "text": f"Thought {place}."}
        call = {"call_id": call_id(place), "name": OSLO[0], "arguments": json.dumps(OSLO[1])}
        return [
            {"type": "reasoning", "summary": [], "content": [thought]},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": call_id(place), "output": "Cold."},
        ]

    def cached(self, usage):
        return usage["input_tokens_details"]["cached_tokens"]


class MessagesRoute:
    path = "/v1/messages"

    def body(self, turns):
        tools = [{"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}]
        return {"system": FIRST, "messages": turns, "tools": tools, "max_tokens": 1}

    def step(self, place):
        thought = {"type": "thinking", "thinking": f"Thought {place}.", "signature": ""}
        call = {"type": "tool_use", "id": call_id(place), "name": OSLO[0], "input": OSLO[1]}
        answer = {"type": "tool_result", "tool_use_id": call_id(place), "content": "Cold."}
        return [say("assistant", [thought, call]), say("user", [answer])]

    def cached(self, usage):
        return usage["cache_read_input_tokens"]


@pytest.fixture(scope="module", params=["qwen3_5_think", "qwen3_8", "qwen3", "qwen3_vl"])
def chat(request, tmp_path_factory):
    files = {"config.json": {**SHAPE, "model_type": "llama", "max_position_embeddings": 4096}}
    flags = ("--enable-log-requests", "--enable-prompt-tokens-details", "--block-size", BLOCK)
    template = published_template(request.param)
    with Chat(tmp_path_factory.mktemp("notes"), template, files, flags=flags) as chat:
        yield chat


@pytest.mark.parametrize(
    ("route", "role"),
    [
        (ChatRoute(), "system"),
        (ChatRoute(), "developer"),
        (ResponsesRoute(), "system"),
        (ResponsesRoute(), "developer"),
        (MessagesRoute(), "system"),
    ],
    ids=lambda value: getattr(value, "path", value),
)
def test_each_turn_of_an_agent_extends_the_last(chat, route, role):
    turns, last = [say("user", f"Weather for {route.path} and {role}?")], ""
    for place in range(3):
        turns.append(say(role, f"Note {place}."))
        usage = chat.server.call(route.path, **route.body(turns))["usage"]
        prompt = chat.last_prompt()
        assert prompt.startswith(last)
        assert route.cached(usage) > len(chat.reference.encode(last)) - 2 * BLOCK
        assert [prompt.count(f"Note {earlier}.") for earlier in range(place)] == [1] * place
        assert prompt.index(f"Note {place}.") > prompt.rfind("Cold.")
        turns, last = turns + route.step(place), prompt


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("first", [[], [say("system", FIRST)]], ids=["alone", "after a first"])
def test_a_note_before_a_question_leaves_the_earlier_turns_alone(chat, first, role):
    earlier = [*first, say("user", "One?"), say("assistant", "Yes.")]
    plain = chat.check([*earlier, say("user", "Two?")])
    noted = chat.ours([*earlier, say(role, "Rhyme."), say("user", "Two?")])
    assert "Yes.<|im_end|>" in os.path.commonprefix([plain, noted])
    assert noted.index("Rhyme.") < noted.index("Two?")

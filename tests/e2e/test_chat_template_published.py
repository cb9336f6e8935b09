"""The chat templates of published models, as the `trl` package ships them."""

import copy
import json

import jinja2
import pytest

from harness.scripted import published_template
from harness.text import Chat

TEMPLATES = [
    *("qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_coder"),
    *("qwen3_5_think", "qwen3_5_nothink", "qwen3_vl", "llama3", "llama3_1", "llama3_2", "smollm2"),
    *("qwen3_v2", "qwen3_coder_v2", "qwen3_coder_next", "qwen3_6", "llama3_1_v2"),
]


def tool(name, description, **properties):
    parameters = {"type": "object", "required": list(properties)[:1], "properties": properties}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "weather",
        'Says if t < 0 & "it\'s" icy, café 🙂',
        town={"type": "string", "description": " Where\n"},
        days={"type": ["integer", "null"], "minimum": 1, "maximum": 1e3, "default": None},
        unit={"type": "string", "enum": ["°C", "°F"]},
        hours={"type": "array", "items": {"type": "number"}},
    ),
    tool("clock", "Tells the time"),
]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {
        "id": "call00001",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


SYSTEM = say("system", " Be brief.\n")
QUESTION = say("user", "Is it cold in Tromsø? ")
ANSWER = say("assistant", "\nYes. ")
REASONED = say("assistant", "Yes.", reasoning_content="\nIt is north.\n")
WEATHER = call(
    "weather", town="<Tromsø>", hours=[6, 0.5], exact=True, days=None, by={"z": 1, "a": 2}
)
RESULT = say("tool", '{"t": -3}', tool_call_id="call00001", name="weather")
CALLING = say("assistant", "", tool_calls=[WEATHER])
UNPROMPTED = {"add_generation_prompt": False}

CONVERSATIONS = {
    "question": {"messages": [QUESTION]},
    "turns": {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION]},
    "late-system": {"messages": [SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION]},
    "reasoning": {"messages": [QUESTION, REASONED, QUESTION, REASONED], **UNPROMPTED},
    "inline-reasoning": {
        "messages": [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nYes.")] * 2,
        **UNPROMPTED,
    },
    "continued": {"messages": [QUESTION, ANSWER], "continue_final_message": True, **UNPROMPTED},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "call": {"messages": [QUESTION, CALLING, RESULT, ANSWER, QUESTION], "tools": TOOLS},
    "call-with-text": {
        "messages": [SYSTEM, QUESTION, {**CALLING, "content": "One moment. "}, RESULT],
        "tools": TOOLS,
    },
    "two-calls": {
        "messages": [
            QUESTION,
            {**REASONED, "tool_calls": [WEATHER, call("clock")]},
            RESULT,
            RESULT,
        ],
        "tools": TOOLS,
    },
}


# The conversations that a template would refuse or leave parts out of, and that are refitted.
BEYOND = {
    **dict.fromkeys(
        ["qwen2", "llama3", "llama3_1_v2", "smollm2"],
        ("tools", "call", "call-with-text", "two-calls"),
    ),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("two-calls",)),
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_vl"], ("late-system",)),
}


def shows_all(prompt, messages, tools=()):
    texts = [one["content"].strip() for one in messages if one["role"] in ("system", "user")]
    texts += [": -3}" for message in messages if message["role"] == "tool"]
    texts += ["Tells the time"] if tools else []
    texts += ["<Tromsø>" for message in messages if "tool_calls" in message]
    return all(prompt.count(text) >= texts.count(text) for text in texts)


def as_sent(conversation):
    """The API carries a call's arguments as JSON text."""
    conversation = copy.deepcopy(conversation)
    for message in conversation["messages"]:
        for function in (call["function"] for call in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"])
    return conversation


@pytest.fixture(scope="module", params=TEMPLATES)
def chat(request, tmp_path_factory):
    with Chat(tmp_path_factory.mktemp("published"), published_template(request.param)) as chat:
        chat.name = request.param
        yield chat


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_renders_or_refuses_as_transformers_does(chat, name):
    conversation = CONVERSATIONS[name]
    for thinking in [{}, {"enable_thinking": True}, {"enable_thinking": False}]:
        # Llama's templates would otherwise print today's date, which may change between the two.
        variables = {"date_string": "1 May 2025", **thinking}
        try:
            expected, complaint = chat.theirs(**conversation, variables=variables), None
        except jinja2.TemplateError as error:
            expected, complaint = None, str(error)
        if name in BEYOND.get(chat.name, ()):
            assert complaint or not shows_all(expected, **conversation)
            assert shows_all(
                chat.ours(**as_sent(conversation), variables=variables), **conversation
            )
        elif complaint:
            assert chat.refusal(**as_sent(conversation), variables=variables) == complaint
        else:
            assert chat.ours(**as_sent(conversation), variables=variables) == expected

"""Sends two servers of one model the same requests, and lists how their answers differ.

Statuses and shapes must be equal, and numbers close. Sampled text is not compared, since a seed
means other tokens to each. Exits with 1 if a difference is not one of the deliberate ones, which
docs/coming-from-vllm.md lists. Serve the model in float32, and name vLLM first.
"""

import argparse
import collections
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import requests

Body = dict[str, Any]
Case = tuple[str, Body | None]

TOLERANCE = 5e-4
SPLIT = "Naïve 日本語 🙂"  # Its tokens end inside characters.
TEXTS = ["The capital of France is", "def add(a, b):\n", SPLIT, " ", "1, 2, 3, 4,"]
TOOL = {
    "name": "weather",
    "description": "The weather in a town",
    "parameters": {
        "type": "object",
        "properties": {"town": {"enum": ["Oslo"]}},
        "required": ["town"],
        "additionalProperties": False,
    },
}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1]}},
    "required": ["a"],
    "additionalProperties": False,
}
SETTINGS: list[Body] = [
    {},
    {"stream": True},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"stop": [" ", "is"]},
    {"stop": " ", "include_stop_str_in_output": True},
    {"stop_token_ids": [28, 30, 260]},
    {"return_token_ids": True},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"logit_bias": {"100": 100}},
    {"allowed_token_ids": [100, 200]},
    {"bad_words": ["Paris", "the"]},
    {"min_tokens": 6, "ignore_eos": True},
    {"prompt_logprobs": 1},
    {"structured_outputs": {"choice": ["yes", "no"]}},
    {"structured_outputs": {"regex": "[0-9]{3}"}},
]
MISTAKES: list[Body] = [
    {"model": "absent"},
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": 2},
    {"top_k": -5},
    {"min_p": 2},
    {"n": 0},
    {"n": 2},
    {"max_tokens": -1},
    {"min_tokens": 100},
    {"presence_penalty": 5},
    {"repetition_penalty": 0},
    {"logit_bias": {"99999999": 1}},
    {"allowed_token_ids": []},
    {"stop": [""]},
    {"stream_options": {"include_usage": True}},
    {"structured_outputs": {"regex": "("}},
    {"response_format": {"type": "yaml"}},
    {"prompt": None, "messages": None},
    {"prompt": "word " * 9000, "messages": [{"role": "user", "content": "word " * 9000}]},
]
# Their values cannot agree.
UNCOMPARED = re.compile(
    r"id|created(_at)?|message|param|system_fingerprint|version|owned_by|root|signature"
    r"|sequence_number|cached_tokens"
)
# Patterns for a difference, and for the request that may show it.
DELIBERATE = [
    (r"^/absent |\.error\.(type|param) |\.permission", ""),
    (r"^/metrics (python_|vllm:(estimated_|tool_call_parser|\w+_by_(reason|source)))", ""),
    (r"\.(seed|cached_tokens|cache_\w+_tokens) is only in the second", ""),
    (r"^/v1/rerank \.(created|object|usage.completion_tokens) is only in the second", ""),
    (r"^/v1/messages .*usage\.input_tokens|message_start.*output_tokens", ""),
    (r"^/v1/responses .*(_penalty|service_tier|_per_turn|tool_output_tokens|tool_choice) ", ""),
    (r"^/v1/responses .*(logprobs is only in the second|(\]|item)\.status differs)", ""),
    (r"\.usage\.(completion|total)_tokens differs", "structured_outputs|response_format"),
    (r"\.(bytes|tokens?|decoded_token|text_offset)\b|top_logprobs\[\]\.[^l]", SPLIT),
    (r"\.usage\.(completion|total)_tokens differs", SPLIT + '.*"stop"'),
    (r"\.usage\.|\.arguments differs|\.content is only in the first", "tool_choice"),
]


def generation_cases() -> Iterator[Case]:
    greedy = {"temperature": 0, "max_tokens": 6}
    for text, setting in itertools.product(TEXTS, SETTINGS):
        yield "/v1/completions", {"prompt": text, **greedy, **setting}
        yield (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": text}], **greedy, **setting},
        )
    for text in TEXTS:
        chat = {"messages": [{"role": "user", "content": text}], **greedy}
        for extra in (
            {"logprobs": 2},
            {"echo": True},
            {"echo": True, "logprobs": 1},
            {"logprobs": 0, "stream": True},
        ):
            yield "/v1/completions", {"prompt": text, **greedy, **extra}
        yield "/v1/completions", {"prompt": [text, "a"], **greedy}
        yield "/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 2}
        yield "/v1/chat/completions", chat | {"logprobs": True, "stream": True}
        yield "/tokenize", {"messages": chat["messages"]}
        for stream in (False, True):
            yield "/v1/messages", chat | {"stream": stream}
            yield (
                "/v1/responses",
                {"input": text, "temperature": 0, "max_output_tokens": 6, "stream": stream},
            )
    chat = {
        "messages": [{"role": "user", "content": "Weather in Oslo?"}],
        "temperature": 0,
        "max_tokens": 60,
    }
    for stream in (False, True):
        for choice in ("none", "required", {"type": "function", "function": {"name": "weather"}}):
            yield (
                "/v1/chat/completions",
                chat
                | {
                    "tools": [{"type": "function", "function": TOOL}],
                    "tool_choice": choice,
                    "stream": stream,
                },
            )
    yield (
        "/v1/chat/completions",
        chat
        | {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
    )
    for mistake in MISTAKES:
        yield "/v1/completions", {"prompt": "a", **greedy, **mistake}
        yield "/v1/chat/completions", chat | mistake


def embedding_cases() -> Iterator[Case]:
    for text in TEXTS:
        for extra in (
            {},
            {"encoding_format": "float"},
            {"truncate_prompt_tokens": 3},
            {"add_special_tokens": False},
        ):
            yield "/v1/embeddings", {"input": text + "a", **extra}
        yield "/v1/embeddings", {"input": [text, "a"]}
        yield "/score", {"queries": text, "documents": TEXTS}
        yield "/v1/rerank", {"query": text, "documents": TEXTS, "top_n": 2}
    yield "/v1/embeddings", {}
    yield "/v1/embeddings", {"input": []}
    yield "/v1/embeddings", {"input": "word " * 9000}
    yield "/v1/embeddings", {"input": "a", "encoding_format": "x"}


def common_cases() -> Iterator[Case]:
    for path in ("/health", "/ping", "/version", "/v1/models", "/absent"):
        yield path, None
    for text in TEXTS:
        yield "/tokenize", {"prompt": text, "return_token_strs": True}
    yield "/detokenize", {"tokens": [1000, 2000, 3000]}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, member in value.items():
            yield from leaves(member, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif value is not None:  # Clients read a null as they read a member that is left out.
        yield path, value


def joined(events: list[Body]) -> Body:
    """A stream may be cut into chunks anywhere, so each kind of event is merged into one."""
    merged: Body = {}
    for event in events:
        if event.get("type") == "response.incomplete":  # vLLM ends every stream as completed.
            event["type"] = "response.completed"
        for path, value in leaves(event, event.get("type", "")):
            name = re.sub(r"\[\d+\]", "[]", path)
            if name.endswith(".delta") and value == {}:
                continue
            if re.search(r"\.(text|content|delta|arguments)$", name):
                merged[name] = merged.get(name, "") + value if isinstance(value, str) else value
            else:
                merged[name] = value
    return merged


def answer(url: str, path: str, body: Body | None) -> Body:
    response = requests.request(
        "GET" if body is None else "POST", url + path, json=body, timeout=600
    )
    kind = response.headers.get("Content-Type", "").partition(";")[0]
    if kind == "text/event-stream":
        lines = response.content.decode().split("\n")
        found = joined([json.loads(line[6:]) for line in lines if line.startswith("data: {")])
    else:
        found = dict(leaves(response.json())) if response.content else {}
    return {"status": response.status_code} | found


def differences(first: Body, second: Body) -> Iterator[tuple[str, str]]:
    if first["status"] != second["status"]:
        yield f"status {first['status']} and {second['status']}", ""
        return
    for path in sorted(first.keys() | second.keys()):
        one, other = first.get(path), second.get(path)
        name, example = re.sub(r"\[\d+\]", "[]", path), f"{one!r:.60} and {other!r:.60}"
        if one is None or other is None:
            yield f"{name} is only in the {'second' if one is None else 'first'}", example
        elif UNCOMPARED.fullmatch(re.split(r"[._](?=id$)|\.", path)[-1]):
            continue
        elif isinstance(one, float) and isinstance(other, int | float):
            if abs(one - other) > TOLERANCE:
                yield f"{name} differs", example
        elif path.endswith(".rank"):  # Rounding reorders tokens in the tail.
            if abs(one - other) > one / 1000:
                yield f"{name} differs", example
        elif one != other:
            yield f"{name} differs", example


def metric_types(url: str) -> set[str]:
    return set(
        re.findall(
            r"^# TYPE (?!\S+_created )(.*)", requests.get(url + "/metrics", timeout=60).text, re.M
        )
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2, metavar="URL", help="such as http://localhost:8000")
    parser.add_argument("--pooling", action="store_true", help="the model is an embedder")
    arguments = parser.parse_args()
    model = answer(arguments.urls[0], "/v1/models", None)[".data[0].id"]
    cases = [*common_cases(), *(embedding_cases() if arguments.pooling else generation_cases())]
    found = []
    for path, fields in cases:
        body = None if fields is None else {"model": model} | fields
        answers = [answer(url, path, body) for url in arguments.urls]
        request = json.dumps(fields, ensure_ascii=False)
        found += [(f"{path} {name}", values, request) for name, values in differences(*answers)]
    first, second = map(metric_types, arguments.urls)
    found += [(f"/metrics {name} is only in the first", "", "") for name in first - second]

    unlisted = collections.defaultdict(list)
    for name, values, request in found:
        if not any(re.search(one, name) and re.search(other, request) for one, other in DELIBERATE):
            unlisted[name].append(f"{values} for {request:.200}")
    for name, examples in sorted(unlisted.items()):
        print(f"{name}, {len(examples)} times: {examples[0]}")
    print(f"{len(cases)} requests, and {len(unlisted)} kinds of difference that are not deliberate")
    return 1 if unlisted else 0


if __name__ == "__main__":
    sys.exit(main())

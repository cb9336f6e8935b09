"""A field of any API is honoured or refused on every route, unless it cannot change the reply."""

import re
import typing

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from harness.program import Server
from harness.steering import encode
from harness.text import HELLO

ROUTES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
everywhere = pytest.mark.parametrize("path", ROUTES)
(A,), (B,) = encode("A"), encode("B")
SAYS_A = {"logit_bias": {str(A): 100}}
CONSTANT = {"type": "json_schema", "name": "x", "schema": {"const": 7}}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        yield server


def post(server, path, fields):
    return server.post(path, ROUTES[path] | {"max_tokens": 4, "seed": 0} | fields)


def text_of(server, path, fields):
    response = post(server, path, fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    if "choices" in reply:
        return reply["choices"][0].get("text") or reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.sanitize
@everywhere
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (SAYS_A, "AAAA"),
        (SAYS_A | {"max_tokens": 2}, "AA"),
        (SAYS_A | {"max_completion_tokens": 3}, "AAA"),
        (SAYS_A | {"max_output_tokens": 4}, "AAAA"),
        ({"allowed_token_ids": [A, B], "bad_words": ["A"]}, "BBBB"),
        ({"logit_bias": {str(A): 50, "2": 100}, "min_tokens": 3}, "AAA"),
        ({"guided_regex": "BA", "stop_sequences": ["A"]}, "B"),
        ({"guided_regex": "BA", "stop": "A", "stop_sequences": ["C"]}, "B"),
        ({"guided_choice": ["AB"]}, "AB"),
        ({"structured_outputs": {"regex": "AB"}}, "AB"),
        ({"response_format": {"type": "json_schema", "json_schema": CONSTANT}}, "7"),
        ({"text": {"format": CONSTANT}}, "7"),
        ({"output_config": {"format": CONSTANT}}, "7"),
    ],
    ids=str,
)
def test_a_setting_means_the_same_on_every_route(server, path, fields, expected):
    assert text_of(server, path, fields) == expected


@everywhere
def test_min_p_of_one_is_greedy(server, path):
    hot = {"temperature": 50, "top_k": 0, "top_p": 1}
    greedy = text_of(server, path, {"temperature": 0})
    assert text_of(server, path, hot | {"min_p": 1}) == greedy != text_of(server, path, hot)


@everywhere
@pytest.mark.parametrize(
    ("name", "neutral", "asking"),
    [
        ("function_call", "auto", {"name": "f"}),
        ("modalities", ["text"], ["text", "audio"]),
        ("web_search_options", None, {}),
        ("text", {"verbosity": "medium"}, {"verbosity": "low"}),
        ("context_management", {"edits": []}, {"edits": [{"type": "clear_tool_uses_20250919"}]}),
        ("mcp_servers", [], [{"type": "url"}]),
    ],
)
def test_what_is_not_done_is_refused_unless_it_asks_for_nothing(
    server, path, name, neutral, asking
):
    assert text_of(server, path, SAYS_A | {name: neutral}) == "AAAA"
    response = post(server, path, {name: asking})
    assert response.status_code == 400
    assert re.search(f"'{name}.*not supported", response.json()["error"]["message"])


@everywhere
def test_two_names_for_one_setting_must_agree(server, path):
    assert "max_output_tokens" in post(server, path, {"max_output_tokens": 5}).text


# They label, bill, route, cache or speed up a request, or concern the tools that it lacks here.
HARMLESS = """access_programs background_options betas billing_policy cache_control diagnostics
    fallback_credit_token fallbacks image include inference_geo metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention resumption safety_identifier server_timeout_minutes
    service_tier speed storage_routing store stream_options user user_profile_id workspace_id
    parallel_tool_calls"""
CLIENTS = [
    CompletionCreateParamsBase,
    ChatParams,
    ResponseCreateParamsBase,
    MessageCreateParamsBase,
]


@everywhere
def test_every_other_field_that_the_clients_know_is_looked_at(server, path):
    """No field takes this value, so only one that is dropped lets it pass."""
    names = {name for client in CLIENTS for name in typing.get_type_hints(client)}
    assert len(names) > 70
    dropped = {name for name in names if post(server, path, {name: [[0.5]]}).status_code == 200}
    for_templates = {"reasoning_effort"} if path == "/v1/completions" else set()
    assert dropped - for_templates <= set(HARMLESS.split())

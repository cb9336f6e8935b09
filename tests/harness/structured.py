"""Draws constrained replies from a random model, and judges them with other people's code."""

import json

import jsonschema

from harness.steering import EOS, encode

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
DRAWS = 24


def favouring(**biases):
    """A random model seldom closes a string or a list of its own accord."""
    closers = {encode(character)[0]: bias for character, bias in {'"': 4, "]": 2, "}": 2}.items()}
    wanted = {encode(character)[0]: bias for character, bias in biases.items()}
    return {str(token): bias for token, bias in {**closers, EOS: 3, **wanted}.items()}


def finished(choices):
    """Those that the model brought to an end. Most must be, or little would be tested."""
    ended = [choice for choice in choices if choice["finish_reason"] != "length"]
    assert len(ended) > len(choices) / 2, choices[0]
    return ended


def draw_messages(server, **fields):
    body = {"messages": HELLO, "n": DRAWS, "seed": 0, "temperature": 1, "max_tokens": 500}
    reply = server.call(CHAT, **{**body, "logit_bias": favouring(), **fields})
    return [choice["message"] for choice in finished(reply["choices"])]


def draw(server, **fields):
    return [message["content"] for message in draw_messages(server, **fields)]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def validated(text, schema):
    value = json.loads(text)
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)
    return value


def draw_values(server, schema, **fields):
    texts = draw(server, response_format=as_format(schema), **fields)
    return [validated(text, schema) for text in texts]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def refusal_of(server, **fields):
    response = server.post(CHAT, {"messages": HELLO, "max_tokens": 1, **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]

"""Schemas as pydantic, zod and MCP servers write them are accepted, and the replies are valid."""

import datetime
import decimal
import fractions
import ipaddress
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import regex

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.structured import as_format, draw, draw_messages, draw_values, record, validated
from harness.tools import WEATHER, function, hermes, parsing, xml

TEXT, INTEGER, BOOLEAN = ({"type": name} for name in ("string", "integer", "boolean"))


class Age(pydantic.BaseModel, frozen=True):
    old: bool


class Cat(pydantic.BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    old: bool


class Dog(pydantic.BaseModel, frozen=True):
    kind: Literal["dog"] = "dog"
    old: bool


class Tree(pydantic.BaseModel):
    kind: Literal["tree"]
    left: "Tree | None"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


def tagged(union):
    return Annotated[union, pydantic.Field(discriminator="kind")]


def set_of(items, least):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": least}


# Pydantic reads every value that these types' schemas allow.
EXACT = {
    "times": tuple[datetime.date, datetime.time, pydantic.AwareDatetime],
    "addresses": tuple[ipaddress.IPv4Address, ipaddress.IPv6Address, uuid.UUID],
    "limits": tuple[pydantic.conint(gt=0, lt=999, multiple_of=5), pydantic.confloat(ge=0, le=1)],
    "sets": tuple[set[str], frozenset[int], set[bool]],
    "set-of-few-integers": pydantic.conset(pydantic.conint(ge=0, le=3), min_length=3),
    "set-of-letters": pydantic.conset(pydantic.constr(pattern="^[a-c]$"), min_length=2),
    "set-of-tuples": pydantic.conset(tuple[bool, bool], min_length=3),
    "set-of-models": pydantic.conset(Age, min_length=2),
    "keys": dict[pydantic.constr(pattern="^[xy]$"), bool],
    "letters": pydantic.constr(pattern=r"^\p{Lu}\p{Ll}{1,3}$"),
    "recursive-union": tagged(Tree | Leaf),
    "tags-with-defaults": tagged(Cat | Dog),
}
# Pydantic asks more of these than their schemas say.
LOOSE = {
    "numbers": tuple[Annotated[decimal.Decimal, pydantic.Field(max_digits=5)], fractions.Fraction],
    "encodings": tuple[pydantic.Base64Str, pydantic.Base64UrlBytes, pydantic.Json[int], complex],
    "networks": tuple[pydantic.IPvAnyAddress, ipaddress.IPv4Network, pydantic.PostgresDsn],
    "texts": tuple[re.Pattern, pydantic.SecretStr, pydantic.HttpUrl, datetime.timedelta],
}
WRITTEN = {
    "named-format": {**TEXT, "format": "e164", "pattern": r"^\+[1-9]\d{6,9}$"},
    "bare-format": {**TEXT, "format": "jwt", "maxLength": 9},
    "duration": {**TEXT, "format": "duration", "pattern": r"^P(?=\d|T\d)(\dD)?(T(?=\d)(\dH)?)?$"},
    "safe-integer": {**INTEGER, "minimum": 1 - 2**53, "maximum": 2**53 - 1},
    "optional": {"anyOf": [{"not": {}}, TEXT]},
    "intersection": {"allOf": [record(a=BOOLEAN), record(b=TEXT)]},
    "record": {"type": "object", "propertyNames": TEXT, "additionalProperties": BOOLEAN},
    "edits": {"type": "array", "items": record(old=TEXT, new=TEXT), "minItems": 1, "maxItems": 2},
    "one-and-one-point-zero": set_of({"enum": [1, 1.0, 2, 3]}, 2),
    "equal-numbers": set_of({"type": "number", "multipleOf": 1, "minimum": 0, "maximum": 2}, 3),
    "equal-objects": set_of({"enum": [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}, {}, []]}, 2),
}
PATTERNS = [
    r"^[\p{L}\p{N} '-]{1,100}$",
    r"^\p{Script=Greek}+$",
    r"^[\p{Emoji_Presentation}\p{Emoji_Component}]+$",
    r"^(?=[ -ÿ]+$)\P{L}{3}$",
    r"(?i)^[a-f]{2}-go$",
    r"^a(?i:bc)d$",
    r"\bcat\b",
    r"\Bat",
    r"(?=.*\d)(?=.*[A-Z]).{4,}",
    r"^(?:(?!ab)[ab]){4,}$",
    r"^(?!-)[ab-]{2,4}(?<!-)$",
    r"(?<=@)\w",
    r"^[ab](?:[ab]|-(?=[ab])){0,5}$",
    r"^(?!a)[ab]$|^c+$",
    r"^(?!^[-.]*$)-?0*(?:\d{1,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,2}0*)$",
]


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, *parsing("hermes")) as server:
        yield server


def forcing(schema):
    return {"tools": [function("f", schema)], "tool_choice": function("f", {})}


def arguments_of(message):
    (call,) = message["tool_calls"]
    return call["function"]["arguments"]


def replies(server, schema):
    """Varied contents, and arguments of a forced tool."""
    texts = draw(server, response_format=as_format(schema), n=12)
    assert len({json.dumps(json.loads(text)) for text in texts}) > 1
    return texts + list(map(arguments_of, draw_messages(server, **forcing(schema), n=12, seed=1)))


@pytest.mark.parametrize("name", EXACT | LOOSE)
def test_replies_meet_pydantic_s_schemas(server, name):
    model = pydantic.create_model("Reply", value=((EXACT | LOOSE)[name], ...))
    schema = model.model_json_schema()
    for text in replies(server, schema):
        if name in EXACT:
            model.model_validate_json(text)
        if name != "letters":  # `jsonschema` cannot read \p, but only it minds duplicates.
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("name", WRITTEN)
def test_replies_meet_the_schemas_of_zod_and_mcp_servers(server, name):
    schema = record(value=WRITTEN[name])
    for text in replies(server, schema):
        validated(text, schema)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_replies_match_a_pattern(server, pattern):
    flags = 0 if r"\p" in pattern.lower() else regex.ASCII
    for text in replies(server, record(value={**TEXT, "pattern": pattern, "maxLength": 6})):
        assert regex.search(pattern, json.loads(text)["value"], flags), text


@pytest.mark.parametrize(
    ("pattern", "values"),
    [
        (r"(?i)^ab$", {"ab", "aB", "Ab", "AB"}),
        (r"^[a-]\b[a-]$", {"a-", "-a"}),
        (r"^(?:a|b(?=a)){2}$", {"aa", "ba"}),
        (r"^[ab]{2}(?<!ab)$", {"aa", "ba", "bb"}),
    ],
)
def test_a_small_pattern_gives_every_value_that_it_allows(server, pattern, values):
    schema = {**TEXT, "pattern": pattern}
    assert set(draw_values(server, schema, n=96, temperature=2, logit_bias={})) == values


def test_no_argument_comes_twice(server):
    schema = {**record(a=BOOLEAN), "properties": dict.fromkeys("abcd", BOOLEAN)}
    for text in map(arguments_of, draw_messages(server, **forcing(schema), logit_bias={})):
        assert len(validated(text, schema)) == len(json.loads(text, object_pairs_hook=list))


@pytest.mark.parametrize(("parser", "write"), [("hermes", hermes), ("qwen3_coder", xml)])
def test_arguments_may_come_in_any_order(tmp_path, parser, write):
    orders = [{"town": "Oslo", "days": 2}, {"hours": [1.5], "days": 2, "town": "Oslo"}]
    scripts = [write("f", arguments) for arguments in orders]
    with Server(save_scripted(tmp_path, scripts, "qwen3"), *parsing(parser)) as server:
        for script, arguments in zip(scripts, orders, strict=True):
            fields = {"messages": asking_for(script), "n": 1, "logit_bias": {}}
            (message,) = draw_messages(server, **forcing(WEATHER), **fields)
            assert list(json.loads(arguments_of(message)).items()) == list(arguments.items())

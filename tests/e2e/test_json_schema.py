"""Whatever a random model says under a JSON schema is valid, as `jsonschema` and pydantic judge."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from harness.program import Server
from harness.scripted import asking_for, save_scripted
from harness.structured import HELLO, as_format, draw, draw_values, favouring, record, refusal_of

TEXT, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{draft}/schema#" for draft in (4, 7))


def list_of(items, **keywords):
    return {"type": "array", "items": items, **keywords}


SCHEMAS = {
    "anything": {},
    "scalars": record(a=TEXT, b=INTEGER, c=NUMBER, d=BOOLEAN, e=NULL),
    "awkward-keys": record(**{'a"b': NULL, "é\n": BOOLEAN, "": INTEGER, "$ref": TEXT}),
    "references": {
        **record(a={"$ref": "#/$defs/a~1b"}, b={"$ref": "#/properties/a", "maximum": 5}),
        "$defs": {"a/b": {**INTEGER, "minimum": 3}},
    },
    "recursion": record(value=BOOLEAN, children=list_of({"$ref": "#"}, maxItems=2)),
    "mutual-recursion": {
        "$ref": "#/definitions/even",
        "definitions": {
            "even": {"anyOf": [NULL, record(odd={"$ref": "#/definitions/odd"})]},
            "odd": list_of({"$ref": "#/definitions/even"}, minItems=1, maxItems=1),
        },
    },
    "unanchored-pattern": {**TEXT, "pattern": r"\d[a-z]"},
    "pattern-with-escapes": {**TEXT, "pattern": r'^["\\\n/é🙂]{2,5}$'},
    "pattern-and-length": {**TEXT, "pattern": "^(ab|c)+$", "minLength": 4, "maxLength": 6},
    "length": {**TEXT, "minLength": 3, "maxLength": 5},
    "fractions": list_of({**NUMBER, "exclusiveMinimum": 0.05, "maximum": 0.125}, minItems=3),
    "large-bounds": {**INTEGER, "minimum": 2**53 - 2, "exclusiveMaximum": 2**63},
    "multiple-of-a-fraction": {**NUMBER, "multipleOf": 0.25, "minimum": -20, "maximum": 20},
    "tuple": {"prefixItems": [INTEGER, TEXT], **list_of(False, minItems=1)},
    "old-tuple": {"$schema": DRAFT_7, **list_of([NULL, TEXT], additionalItems=BOOLEAN, minItems=3)},
    "set": list_of({"enum": ["a", "b", 1, 1.0]}, uniqueItems=True, minItems=2),
    "set of numbers": list_of({**INTEGER, "minimum": 0, "maximum": 99}, uniqueItems=True),
    "unknown format": {**TEXT, "format": "colour", "maxLength": 4},
    "map": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1},
    "key-names": {"type": "object", "propertyNames": {"pattern": "^[xy]{2}$"}, "maxProperties": 2},
    "key-patterns": {
        **record(n1=INTEGER),
        "patternProperties": {r"^n\d$": {**NUMBER, "minimum": 7}, "^s$": TEXT},
        "additionalProperties": False,
    },
    "types": {"type": ["string", "integer", "null"], "maxLength": 2, "minimum": 0},
    "one-of": {"oneOf": [record(kind={"const": "a"}, x=INTEGER), record(kind={"const": "b"})]},
    "union-with-siblings": {
        "type": "object",
        "properties": {"a": BOOLEAN, "b": NULL},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "all-of": {"allOf": [record(a=NUMBER, b=TEXT), record(a={**INTEGER, "maximum": -1}, c=NULL)]},
    "long-string": record(text={**TEXT, "maxLength": 65536}, empty=record()),
}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        yield server


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sanitize] * ("recur" in name)) for name in SCHEMAS],
)
def test_replies_are_valid_and_varied(server, name):
    assert len(set(map(json.dumps, draw_values(server, SCHEMAS[name])))) > 2


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"enum": ["a", 'é"', None, 1.5, [1], {"b": 2}]}, ["a", 'é"', None, 1.5, [1], {"b": 2}]),
        ({"enum": ["a", "bcd", 1, 7], "maxLength": 2, "minimum": 2}, ["a", 7]),
        ({**INTEGER, "exclusiveMinimum": -2, "maximum": 2.5}, [-1, 0, 1, 2]),
        ({**INTEGER, "multipleOf": 7, "minimum": 90, "maximum": 105}, [91, 98, 105]),
        (
            {"$schema": DRAFT_4, **INTEGER, "minimum": 8, "exclusiveMinimum": True, "maximum": 10},
            [9, 10],
        ),
        (list_of(NULL, minItems=1, maxItems=2), [[None], [None, None]]),
        ({"type": "object", "properties": {"a": NULL}}, [{}, {"a": None}]),
        ({"type": "object", "properties": {}}, [{}]),
    ],
)
def test_a_small_schema_gives_every_value_that_it_allows(server, schema, values):
    drawn = draw_values(server, schema, n=96, temperature=2, logit_bias={})
    assert set(map(json.dumps, drawn)) == set(map(json.dumps, values))


# `jsonschema` checks some formats only if further packages are installed.
@pytest.mark.parametrize(
    ("name", "read"),
    [
        *((name, str) for name in ("date", "email", "ipv4", "ipv6", "uuid")),
        ("date-time", datetime.datetime.fromisoformat),
        ("time", datetime.time.fromisoformat),
    ],
)
def test_formats(server, name, read):
    values = draw_values(server, {**TEXT, "format": name}, logit_bias=favouring(**{"@": 3}))
    assert len(set(map(read, values))) > 5


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour = pydantic.Field(description="Of the fur")
    kittens: list["Cat"] = pydantic.Field(max_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, le=90)


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    born: datetime.date | None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[bool, Annotated[int, pydantic.Field(ge=0, lt=100)]]
    likes: dict[Colour, bool] = {}


class Tagged(pydantic.BaseModel):
    id: pydantic.UUID4


@pytest.mark.parametrize("model", [Owner, Tagged])
def test_pydantic_reads_what_its_schema_gave(server, model):
    for text in draw(server, response_format=as_format(model.model_json_schema()), n=12):
        model.model_validate_json(text)


def test_the_openai_client_parses_a_reply(server):
    reply = server.client().chat.completions.parse(
        model=server.model, messages=HELLO, response_format=Cat, seed=0, logit_bias=favouring()
    )
    assert isinstance(reply.choices[0].message.parsed, Cat)


@pytest.mark.sanitize
def test_json_object_gives_an_object(server):
    values = [json.loads(text) for text in draw(server, response_format={"type": "json_object"})]
    assert {type(value) for value in values} == {dict}
    assert any(values)


@pytest.mark.parametrize("space", ["\n", " ", "\t"])
def test_a_model_that_loves_white_space_must_still_give_the_value(server, space):
    schema = record(count={"enum": [1, 2]})
    assert draw_values(server, schema, n=2, logit_bias=favouring(**{"\n": 50, space: 100}))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"disable_any_whitespace": True}, r'\{"a": null, "b": null\}'),
        ({"whitespace_pattern": ""}, r'\{"a":null,"b":null\}'),
        ({"whitespace_pattern": r"\t"}, r'\{\t"a":\tnull,\t"b":\tnull\t\}'),
    ],
)
def test_white_space_may_be_chosen(server, options, pattern):
    for text in draw(server, structured_outputs={"json": record(a=NULL, b=NULL), **options}):
        assert re.fullmatch(pattern, text)


def test_valid_json_in_the_usual_styles_is_left_alone(tmp_path):
    value = {"a": 'é "🙂" \\ /\n', "b": [-1.5e-07, 0, 1e22], "c": {"d": [], "e": {}}}
    schema = record(a=TEXT, b=list_of(NUMBER), c={"type": "object"})
    styles = [{}, {"indent": 2}, {"indent": "\t"}, {"separators": ",:", "ensure_ascii": False}]
    scripts = [json.dumps(value, **style) for style in styles]
    with Server(save_scripted(tmp_path, scripts, "qwen3")) as server:
        for script in scripts:
            fields = {"messages": asking_for(script), "response_format": as_format(schema)}
            assert draw(server, n=1, **fields) == [script]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("keywords", "place"),
    [
        ({"not": TEXT}, "not"),
        ({"if": TEXT, "then": {"minLength": 1}}, "if"),
        (list_of(INTEGER, contains={"const": 1}), "contains"),
        ({"oneOf": [INTEGER, NUMBER]}, "oneOf"),
        ({**TEXT, "pattern": "(a"}, "pattern"),
        ({**TEXT, "pattern": r"(a)\1"}, "pattern"),
        ({**TEXT, "maxLength": -1}, "maxLength"),
        ({**INTEGER, "multipleOf": 0}, "multipleOf"),
        ({"type": "text"}, "type"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_keyword_s_place(server, keywords, place):
    message = refusal_of(server, response_format=as_format(record(a=list_of(keywords))))
    assert "response_format.json_schema.schema" in message
    assert f"#/properties/a/items/{place}" in message


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {**INTEGER, "minimum": 2, "maximum": 1},
        {**TEXT, "pattern": "^abc$", "maxLength": 2},
        record(next={"$ref": "#"}),
        list_of(False, minItems=1),
    ],
    ids=json.dumps,
)
def test_a_schema_that_nothing_satisfies_is_refused(server, schema):
    assert "json_schema.schema" in refusal_of(server, response_format=as_format(schema))


def test_a_trained_model_answers_within_the_schema(trained_model):
    schema = record(capital={**TEXT, "maxLength": 20}, in_europe=BOOLEAN)
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    with Server(trained_model, "--max-model-len", 256) as server:
        (value,) = draw_values(server, schema, messages=question, n=1, temperature=0, logit_bias={})
    assert value["capital"] == "Paris"

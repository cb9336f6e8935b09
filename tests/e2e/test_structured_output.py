"""Regular expressions, choices, grammars and tags, and the ways to ask for a constraint."""

import ast
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.program import Server
from harness.steering import EOS, encode
from harness.structured import CHAT, HELLO, as_format, draw, favouring, finished, record, refusal_of
from harness.wire import stream

SCHEMA = record(a={"type": "boolean"})
SCHEMA_PATTERN = r'\{\s*"a":\s*(true|false)\s*\}'
TAG = {"type": "structural_tag", "format": {"type": "regex", "pattern": "x[0-9]"}}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        yield server


def assert_all_match(texts, pattern):
    assert [text for text in texts if not re.fullmatch(pattern, text, re.ASCII)] == []
    assert len(set(texts)) > 1


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{2,4}",
        r"^(?:the|th|dog)+?\.$",
        r"[^\x00-\x7f]{2}",
        r"(你好|🙂|é){1,3}[\]\-^]",
        r"\w+\t\W\D",
        r"(?P<word>[a-f]*)(|,.)",
        r"(a?){3}b{,2}\u00e9",
    ],
)
def test_replies_match_a_regular_expression(server, pattern):
    assert_all_match(draw(server, structured_outputs={"regex": pattern}), pattern)


@pytest.mark.sanitize
def test_every_choice_can_come_and_nothing_else(server):
    choices = ["yes", "yes!", "a.*", "é\n", " "]
    texts = draw(server, structured_outputs={"choice": choices}, n=96, logit_bias={})
    assert set(texts) == set(choices)


GBNF = """
# Python's parser is the judge.
root ::= term (("+" | " * ") term){0,2}
term ::= [1-9] [0-9]? |
  "(" root ")"
"""
LARK = """
start: term [OPERATOR term]
?term: NUMBER
     | "(" start ")"  // Python's parser is the judge.
OPERATOR: "+" | " * "
NUMBER: /[1-9][0-9]?/
"""


@pytest.mark.sanitize
@pytest.mark.parametrize("grammar", [GBNF, LARK], ids=["gbnf", "lark"])
def test_replies_follow_a_recursive_grammar(server, grammar):
    texts = draw(server, structured_outputs={"grammar": grammar}, logit_bias=favouring(**{"(": 1}))
    assert_all_match(texts, r"(\d\d?|[()+]| \* )+")
    for text in texts:
        ast.parse(text, mode="eval")
    assert any("(" in text for text in texts)


def test_a_grammar_may_recurse_on_the_left(server):
    grammar = 'root ::= root "," item | item\nitem ::= [a-c]'
    texts = draw(server, structured_outputs={"grammar": grammar}, logit_bias={})
    assert_all_match(texts, "[a-c](,[a-c])*")


OLD_TAG = {"structures": [{"begin": "#f", "schema": SCHEMA, "end": ";"}], "triggers": ["#"]}
NEW_TAG = {
    "format": {
        "type": "triggered_tags",
        "triggers": ["#"],
        "tags": [
            {"begin": "#f", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": ";"}
        ],
    }
}


@pytest.mark.sanitize
@pytest.mark.parametrize("tag", [OLD_TAG, NEW_TAG], ids=["old", "new"])
def test_a_trigger_starts_its_structure_in_free_text(server, tag):
    wanted = {"type": "structural_tag", **tag}
    texts = draw(server, response_format=wanted, logit_bias=favouring(**{"#": 4}))
    assert_all_match(texts, f"([^#]|#f{SCHEMA_PATTERN};)*")
    assert any("#" in text[1:] for text in texts)


SPELLINGS = [
    ({"response_format": as_format(SCHEMA)}, SCHEMA_PATTERN),
    ({"structured_outputs": {"json": SCHEMA}}, SCHEMA_PATTERN),
    ({"structured_outputs": {"json": json.dumps(SCHEMA), "regex": None}}, SCHEMA_PATTERN),
    ({"guided_json": SCHEMA, "guided_decoding_backend": "xgrammar"}, SCHEMA_PATTERN),
    ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, SCHEMA_PATTERN),
    ({"guided_json": SCHEMA, "guided_whitespace_pattern": ""}, r'\{"a":(true|false)\}'),
    ({"structured_outputs": {"json_object": True}}, r"(?s)\{.*\}"),
    ({"guided_regex": "x[0-9]", "response_format": {"type": "text"}}, r"x\d"),
    ({"guided_choice": ["x1", "x2"]}, "x[12]"),
    ({"guided_grammar": 'root ::= "x" [0-9]'}, r"x\d"),
    ({"response_format": TAG}, r"x\d"),
    ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, r"x\d"),
]


@pytest.mark.parametrize(("fields", "pattern"), SPELLINGS, ids=["+".join(f) for f, _ in SPELLINGS])
def test_every_spelling_constrains_both_routes(server, fields, pattern):
    assert_all_match(draw(server, n=12, **fields), pattern)
    options = {"n": 12, "seed": 0, "max_tokens": 200, "logit_bias": favouring()}
    reply = server.call("/v1/completions", prompt="hello", **options, **fields)
    assert_all_match([choice["text"] for choice in finished(reply["choices"])], pattern)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "[a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "root ::= absent"}}, "absent"),
        ({"guided_grammar": "root ::= root"}, "guided_grammar"),
        ({"guided_regex": "a", "response_format": as_format(SCHEMA)}, "guided_regex"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "json_schema.schema"),
        ({"response_format": {**TAG, "format": {"type": "other"}}}, "format.type"),
    ],
)
def test_a_faulty_constraint_is_refused_by_name(server, fields, named):
    assert named in refusal_of(server, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {str(EOS): 100, "1": 100}},
        {"top_k": 1},
        {"top_p": 0.01, "min_p": 0.9},
        {"ignore_eos": True},
        {"min_tokens": 50},
    ],
    ids="+".join,
)
def test_no_sampling_setting_gets_round_a_constraint(server, fields):
    for text in draw(server, guided_regex="[ab]{5}", n=4, **fields):
        assert re.fullmatch("[ab]{5}", text)


@pytest.mark.sanitize
def test_a_constraint_that_leaves_no_token_is_an_error(server):
    assert refusal_of(server, guided_regex="a+", allowed_token_ids=encode("b"))


@pytest.mark.sanitize
def test_a_reply_is_the_same_alone_streamed_and_in_a_crowd(server):
    schema = record(text={"type": "string", "minLength": 20}, count={"type": "integer"})
    constraints = [
        {"guided_json": schema},
        {"guided_regex": r"\w{30}"},
        {"guided_grammar": GBNF},
        {},
    ]
    common = {"messages": HELLO, "max_tokens": 60, "logprobs": True, "logit_bias": favouring()}
    bodies = [{**common, **each, "seed": seed} for seed in range(3) for each in constraints]
    alone = [server.call(CHAT, **body)["choices"][0] for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        crowd = list(pool.map(lambda body: stream(server, CHAT, **body), bodies))
    for whole, (_, *chunks) in zip(alone, crowd, strict=True):
        parts = [chunk["choices"][0] for chunk in chunks]
        assert "".join(part["delta"]["content"] for part in parts) == whole["message"]["content"]
        entries = [entry for part in parts for entry in part["logprobs"]["content"]]
        assert entries == whole["logprobs"]["content"]

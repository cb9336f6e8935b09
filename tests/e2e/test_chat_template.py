"""Where a chat template comes from, what it is given, and how it fails."""

import jinja2
import pytest

from harness.program import refusal
from harness.text import FLAGS, HELLO, Chat, encode, one_of, serve_files, write_files
from harness.vocabularies import FAMILIES, qwen

pytestmark = pytest.mark.sanitize

TOOLS = [{"type": "function", "function": {"name": "clock"}}]
NAMED = [{"name": name, "template": name} for name in ["rag", "tool_use", "default"]]
FOR_TOOLS = {"additional_chat_templates/tool_use.jinja": "tool_use"}


@pytest.mark.parametrize(
    ("stored", "plain", "with_tools"),
    [
        ({"template": "file"}, "file", "file"),
        ({"config": {"chat_template": "config"}}, "config", "config"),
        ({"template": "file", "config": {"chat_template": NAMED}}, "file", "file"),
        ({"config": {"chat_template": NAMED}}, "default", "tool_use"),
        ({"template": "file", "files": FOR_TOOLS}, "file", "tool_use"),
    ],
)
def test_places_that_transformers_reads(tmp_path, stored, plain, with_tools):
    with Chat(tmp_path, **stored) as chat:
        assert chat.check() == plain
        assert chat.check(tools=TOOLS) == with_tools


def test_a_processor_s_file_is_the_last_resort(tmp_path):
    with Chat(tmp_path, files={"chat_template.json": {"chat_template": "processor"}}) as chat:
        assert chat.ours() == "processor"


def test_the_flag_takes_a_file_or_a_text(tmp_path):
    for given, expected in [(tmp_path / "mine.jinja", "mine"), ("{{ 1 + 1 }}", "2")]:
        flags = ("--chat-template", given)
        with Chat(tmp_path, "theirs", {"mine.jinja": "mine", **FOR_TOOLS}, flags=flags) as chat:
            assert chat.ours(tools=TOOLS) == expected


def test_the_template_comes_with_the_tokenizer_that_a_flag_names(tmp_path):
    files = {"tokenizer.json": qwen().to_str(), "chat_template.jinja": "other"}
    flags = ("--tokenizer", write_files(tmp_path / "other", files))
    with Chat(tmp_path, "own", flags=flags) as chat:
        assert chat.server.call("/tokenize", messages=HELLO)["tokens"] == qwen().encode("other").ids


def test_a_file_saved_on_windows_renders_like_any_other(tmp_path):
    """transformers would put the byte order mark into the prompt."""
    template = "{% if true %}\n{{ 'a\nb' }}\n{% endif %}\nc\n"
    with Chat(tmp_path, "\ufeff" + template.replace("\n", "\r\n")) as chat:
        assert chat.ours() == chat.theirs(chat_template=template)


@pytest.mark.parametrize(
    "stored",
    [
        {"config": {"pad_token": {"__type": "AddedToken", "content": "<|im_start|>"}}},
        {"files": {"special_tokens_map.json": {"pad_token": "<|im_start|>"}}},
    ],
)
def test_named_tokens(tmp_path, stored):
    with Chat(tmp_path, "{{ pad_token }}{{ eos_token }}", **stored) as chat:
        assert chat.check() == "<|im_start|><|im_end|>"
        assert chat.check(variables={"eos_token": "!"}) == "<|im_start|>!"


def test_what_a_template_is_given(tmp_path):
    template = "{{ tools, documents, add_generation_prompt }}"
    template += "{{ messages[0].thinking, messages[0].reasoning_content }}"
    with Chat(tmp_path, template) as chat:
        chat.check(tools=TOOLS, documents=[{"title": "é"}], add_generation_prompt=False)
        for name in ["thinking", "reasoning", "reasoning_content"]:
            assert chat.check([{**HELLO[0], name: "hm"}]).endswith("('hm', 'hm')")


@pytest.mark.parametrize("family", ["llama3", "llama2"])
def test_a_chat_has_one_bos_and_so_has_a_completion(tmp_path, family):
    tokenizer = FAMILIES[family]()
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"bos_token": "<s>"},
        "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}",
    }
    bos = tokenizer.token_to_id("<s>")
    with serve_files(tmp_path, files) as server:
        chat = server.call("/tokenize", messages=HELLO)["tokens"]
        assert chat == tokenizer.encode("<s>Hello", add_special_tokens=False).ids
        assert chat.count(bos) == encode(server, "Hello").count(bos) == 1


def test_continue_final_message(tmp_path):
    templates = {
        "kept": "{% for m in messages %}<{{ m.content }}>{% endfor %}",
        "trimmed": "{% for m in messages %}<{{ m.content | trim }}>{% endfor %}",
        "dropped": "{{ messages[0].content }}",
    }
    options = {"continue_final_message": True, "add_generation_prompt": False}
    with Chat(tmp_path, one_of(templates)) as chat:
        for content in ["Hello", " Well, \n", ">", ""]:
            messages = [*HELLO, {"role": "assistant", "content": content}]
            chat.check(messages, {"case": "kept"}, **options)
            chat.check(messages, {"case": "trimmed"}, **options)
        assert "leaves the last message out" in chat.refusal(
            messages, {"case": "dropped"}, **options
        )
        assert "add_generation_prompt" in chat.refusal(messages, continue_final_message=True)


def repeated(statement, times, start="[]"):
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range({times}) %}}{{% set ns.x = {statement} %}}{{% endfor %}}"
    )


# What the message must hold, and the template. These fail in transformers too.
MISTAKES = {
    "No système role": "{{ raise_exception('No système role') }}",
    "'missing' is undefined": "{{ missing.x }}",
    "no member 'name'": "{{ 'a' + messages[0].name }}",
    "expected a string, not int": "{{ 'a' + 1 }}",
    "not NoneType": "{% for tool in tools %}{% endfor %}",
    "division by zero": "{{ 1 // 0 }}",
    "cannot unpack": "{% set a, b = [1] %}",
    "no member 'append'": "{{ messages.append(1) }}",
    "expected a namespace": "{% set messages.x = 1 %}",
    "does not take": "{% macro f() %}{% endmacro %}{{ f(1) }}",
    "JSON": "{{ range | tojson }}",
    "not generator": "{{ messages | select | length }}",
    "recurses": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "a range has more": "{{ range(100001) | length }}",
}
# These are beyond what we implement or allow. None may render as something else. Jinja would work
# out the huge constants as it compiles, so transformers must never be given them.
BEYOND = {
    "'wordwrap'": "{{ 'a' | wordwrap }}",
    "'escaped'": "{{ 'a' is escaped }}",
    "'zfill'": "{{ 'a'.zfill(3) }}",
    "'method'": "{{ 1.5 | round(method='floor') }}",
    "only %s": "{{ '%5s' % 'a' }}",
    "':>3'": "{{ '{:>3}'.format(1) }}",
    "several attributes": "{{ messages | sort(attribute='role,content') }}",
    "printing": "{{ messages[0].keys() }}",
    "marked safe": "{{ ('a' | safe).replace('a', '<') }}",
    "64 bits": "{{ 2 ** 64 }}",
    "1000000000000 repetitions": "{{ 'a' * 10 ** 12 }}",
    "1000000000 repetitions": "{{ [0] * 10 ** 9 }}",
    "a string is longer": "{{ ('a' * 200) | replace('a', 'b' * 10 ** 6) }}",
    "handles more than": "{% set s = 'a' * 10 ** 7 %}{{ [s] * 1000 == [s] * 1000 }}",
    "a list has more": "{{ ('a' * 10 ** 7) | list }}",
    "a value is nested": repeated("[ns.x]", 1000),
    "levels deep": repeated("[ns.x].count", 1000),
}
CHAIN = repeated("namespace(next=[[[namespace(next=ns.x)]]])", 100_000) + "done"


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    template = one_of({**MISTAKES, **BEYOND, "chain": CHAIN})
    with Chat(tmp_path_factory.mktemp("failing"), template) as chat:
        yield chat


@pytest.mark.parametrize("named", MISTAKES)
def test_a_mistake_is_a_400(failing, named):
    with pytest.raises(
        (jinja2.TemplateError, ArithmeticError, RecursionError, TypeError, ValueError)
    ):
        failing.theirs(chat_template=MISTAKES[named])
    assert named in failing.refusal(variables={"case": named})


@pytest.mark.parametrize("named", BEYOND)
def test_what_is_not_implemented_is_a_400(failing, named):
    assert named in failing.refusal(variables={"case": named})


def test_a_long_chain_of_namespaces_does_not_overflow_the_stack(failing):
    assert failing.ours(variables={"case": "chain"}) == "done"


def test_endless_work_is_cut_short(tmp_path):
    template = "{% for _ in range(100000) %}{% if [" + "0," * 1000 + "] %}{% endif %}{% endfor %}"
    with Chat(tmp_path, template) as chat:
        assert "steps" in chat.refusal()


SYNTAX_ERRORS = {
    "'endif'": "{% if a %}",
    "'endfor' is out of place": "{% if a %}{% endfor %}",
    "'break' is out of place": "{% break %}",
    "'include'": "{% include 'other' %}",
    "a tag is not closed": "{{ a",
    "a comment is not closed": "{# a",
    "a raw block is not closed": "{% raw %}",
    "a string is not closed": "{{ 'a\\",
    "not the code of a character": r"{{ '\ud800' }}",
    "expected an expression": "{{ a + }}",
    "unexpected '§'": "{{ § }}",
    "out of range": "{{ 99999999999999999999 }}",
    "nested more than": "{{ " + "(" * 10_000 + ")" * 10_000 + " }}",
    "levels deep": "{% if a %}" * 10_000,
    "chains more than": "{{ a" + ".b" * 10_000 + " }}",
}


@pytest.mark.parametrize("named", SYNTAX_ERRORS)
def test_a_syntax_error_in_the_flag_stops_the_start(tmp_path, named):
    files = {"tokenizer.json": qwen().to_str(), "bad.jinja": "\n\n" + SYNTAX_ERRORS[named]}
    flags = ("--chat-template", tmp_path / "bad.jinja")
    message = refusal(write_files(tmp_path, files), *FLAGS, *flags)
    assert "line 3" in message
    assert named in message


@pytest.mark.parametrize(("template", "named"), [("\n{% if %}", "line 2"), (None, "template")])
def test_without_a_usable_template_only_chat_is_refused(tmp_path, template, named):
    with Chat(tmp_path, template) as chat:
        assert named in chat.refusal()
        assert encode(chat.server, "Hello") == chat.reference.encode("Hello")

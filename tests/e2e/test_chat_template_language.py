"""Each part of Jinja that we implement renders as it does in transformers."""

import random

import pytest

from harness.text import Chat, one_of

pytestmark = [pytest.mark.sanitize, pytest.mark.filterwarnings("ignore:invalid escape sequence")]

DATA = {
    "text": "  Héllo, wörld 🙂\u3000\n",
    "words": ["pear", "Apple", "fig", "apple"],
    "numbers": [3, 1, 4, 1, 5],
    "floats": [0.1, 1.0, -2.5, 1e15, 1e16, 1e-4, 1e-5, 1.5e300, 5e-324],
    "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 4}],
    "table": {"z": 1, "B": None, "a": [True, {}], "items": "shadowed"},
    "odd": "<a href=\"x\">'&'</a>\\ \t\r\n\b\f\x00\x1f\x7f\x85\xa0é\u2028\U0001f642",
}

# Each is a list of expressions, whose values are printed as Python would.
EXPRESSIONS = {
    "literals": r"1_000, 1.50, 2e3, 1E-2, true, False, none, None, (), (1,), [1,], {'a': (1, 2)}",
    "strings": r"""'a' "b", 'it\'s', "\"'", '\n\t\\\x41\u00e9\U0001F642\101\q', '}} %}', 'é'""",
    "repr": "odd, floats, table, 'x' | safe",
    "integers": "7 + 2, 7 - 9, 7 * -2, 7 / 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 2 ** 10, true + 1",
    "floats": "0.1 + 0.2, 1 // 0.1, 1 % 0.1, -7.5 // 2, -7.5 % 2, 2 ** -1, 4 / 2, 1.5 * 2, +1.0",
    "precedence": "1 + 2 * 3, 2 ** 3 ** 2, -2 ** 2, 2 * 3 ~ 4, -1 | abs, not 1 == 2,"
    "'a' + 1 | string",
    "comparisons": "1 < 2 < 2, 1 == 1.0, 1 != true, 'a' <= 'B', [1, 2] > [1], (1,) == [1], 2 >= 2",
    "equal-dicts": "{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {1: 'a', 1.0: 'b', true: 'c'}",
    "membership": "'ö' in text, 2 not in numbers, 'z' in table, 1 in missing, none in [none]",
    "logic": "0 or '' or 'x', 1 and [], none or none, not {}, 0 and missing.x, 1 or missing.x",
    "conditionals": "1 if 0 else 2 if 0 else 3, (1 if false) is defined, (1 if false) ~ 'a'",
    "sequences": "'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ none ~ missing ~ [1.0]",
    "percent": "'%s: %d%% %r' % ('a', 5, 'b'), '%s' % numbers, '%s-%s' | format(1, none)",
    "items": "numbers[-1], numbers.0, text[3], text[-3], people.0.pet['kind'], table['items']",
    "absent": "numbers[9], table.y, none.x, text.x, numbers['a'], "
    "table.items is callable, table[0]",
    "slices": "numbers[1:], numbers[:-2], numbers[::-1], numbers[9:0:-2], text[3:9:2], text[-4:]",
    "strip": r"text.strip(), text.lstrip(), text.rstrip('\n\u3000🙂'), '\x1c\x85a\u180e'.strip()",
    "split": "text.split(), text.split(' '), text.split(none, 1), text.rsplit('l', 1), ''.split()",
    "rsplit": "text.rsplit(maxsplit=1), 'aaa'.rsplit('aa'), odd.splitlines(), ''.split(',')",
    "affixes": "text.startswith(('x', '  H')), text.endswith('d'), 'aba'.removeprefix('a'),"
    "'aba'.removesuffix('a'), 'aba'.removesuffix('x')",
    "search": "text.find('w'), text.rfind('l'), text.find('?'), text.count('l'), numbers.count(1),"
    "numbers.index(4)",
    "replace": "text.replace('l', 'L', 2), 'éa'.replace('', '-'), 121 | replace(1, 'x', count=1)",
    "case": "text.upper(), text.lower(), 'éCOLE x'.capitalize(), \"it's a-b 1st\".title(),"
    "\"it's a-b (c\" | title, none | upper, 'AB' | lower, 'ab' | capitalize",
    "special-case": "'Straße ﬁ ŉ ᾀ İ ẞ' | upper, 'ΟΔΟΣ Σ ΑΣΑ İ' | lower, 'ßA'.title()",
    "format": "'{} {{{}}}'.format(1, 'a'), '{1}{0}{x}'.format('a', 'b', x=[1]), '-'.join(words)",
    "dict-methods": "table.keys() | list, table.values() | list, people[1].items() | list,"
    "table.get('B', 1), table.get('y'), table.get('y', 2)",
    "default": "missing | default('a'), none | d('a'), '' | default('a', true), missing | default",
    "length": "text | length, table | count, missing | length, 'é🙂' | list, table | list",
    "ends": "words | first, text | last, table | first, [] | first, words | min, numbers | max,"
    "people | min(attribute='age'), words | max(case_sensitive=true)",
    "sort": "words | sort, words | sort(true), words | sort(case_sensitive=true),"
    "people | sort(attribute='name'), table | dictsort, {'a': 2, 'b': 1} | dictsort(by='value')",
    "unique": "words | unique | list, words | unique(true) | list, table | items | list,"
    "missing | items | list, numbers | reverse | list, text | reverse",
    "select": "[0, 1] | select | list, numbers | reject('odd') | list, none | select | list,"
    "people | selectattr('age', '>', 9) | list, people | rejectattr('pet') | list",
    "map": "words | map('upper') | list, words | map('replace', 'p', '') | list,"
    "people | map(attribute='pet', default=0) | list,"
    "people[:1] | map(attribute='pet.kind') | list",
    "join": "numbers | join, people | join(', ', attribute='name'), numbers | sum,"
    "people | sum(attribute='age', start=0.5)",
    "numbers": "'12' | int, ' -1.9 ' | int, 'x' | int(7), none | int, 2.9 | int, '1e2' | float,"
    "'x' | float, 2.5 | round, 2.675 | round(2), 3 | round, -1.5 | abs",
    "indent": r"'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>')",
    "trim": "' a.' | trim('.'), ' a.' | trim(chars='.')",
    "markup": "odd | e | string, '<' + '<' | safe, '<' | safe | trim + '<', '<' | safe ~ '<',"
    "'<' | e | escape, '<' | safe | indent + '<'",
    "tojson": "odd | tojson, odd | tojson(ensure_ascii=true), floats | tojson, table | tojson,"
    "{1: 2, none: (3,)} | tojson, '<b>' + '<é&' | tojson",
    "tojson-layout": "table | tojson(indent=2), [[], 1] | tojson(indent=0),"
    "table | tojson(separators=(',', ':'), sort_keys=true)",
    "range": "range(3) | list, range(5, 0, -2) | list, range(2, 1) | list, range(4)[-1]",
    "dict": "dict(a=1), dict([('a', 1)], b=2), dict(table).z, namespace({'a': 1}).a",
    "unpacked-arguments": "dict(people[1], x=1, **{'age': 5}), [1] | tojson(**{'indent': 1})",
    "number-tests": "4 is even, 4 is odd, 9 is divisibleby 3, 1 is in numbers, 1 is not eq 2,"
    "1 is ne(1), 1 is lt 2, 1 is le 0, 1 is gt 0, 1 is ge 2, 1 is equalto 1, 0 is sameas false",
    "identity": "people[0] is sameas people[0], [] is sameas [], none is sameas none",
    "case-tests": "'a1' is lower, '1' is lower, 'Ab' is upper, 'É' is upper",
    "strftime": "strftime_now('%% %Y') | length",
    "given": "messages, tools, documents, add_generation_prompt, bos_token, eos_token, pad_token",
}

TYPE_TESTS = "defined undefined none boolean true false integer float number string mapping"
STATEMENTS = {
    "types": "{% for x in [missing, none, true, false, 0, 1.0, '', [], {}, [] | select, range] %}"
    + "".join(
        f"{{{{ x is {name} }}}}" for name in f"{TYPE_TESTS} iterable sequence callable".split()
    )
    + "|{% endfor %}",
    "print": "{{ missing }}|{{ none }}|{{ 1, 'a' }}|{{ odd }}|{{ {'a': {'b': 1}} }}|{ }|}}",
    "if": "{% for n in numbers %}{% if n > 4 %}a{% elif n > 3 %}b{% elif n > 2 %}c{% else %}d"
    "{% endif %}{% endfor %}",
    "loop-variable": "{% for w in words %}{{ loop.index, loop.index0, loop.revindex, loop.first,"
    "loop.revindex0, loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2, 3),"
    "loop.depth, loop.depth0 }}{% endfor %}",
    "loop-sources": "{% for x in 'é🙂' %}{{ x }},{% endfor %}"
    "{% for x in table %}{{ x }}{% endfor %}"
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in 1, 2 %}{{ x }}{% endfor %}",
    "nested-loops": "{% for a in 'xy' %}{% for b in 'pqr' %}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "unpacking": "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}"
    "{% set a, b = 1, 2 %}{{ b }}",
    "loop-condition": "{% for n in numbers if n > 1 %}{{ n, loop.index, loop.last }}{% endfor %}",
    "loop-condition-sees-the-body": "{% set ns = namespace(done=false) %}"
    "{% for n in numbers if not ns.done %}{{ n, loop.index }}"
    "{% set ns.done = n == 4 %}{% endfor %}",
    "loop-controls": "{% for n in numbers %}{% if n == 1 %}{% continue %}{% elif n == 5 %}"
    "{% break %}{% endif %}{{ n }}{% endfor %}",
    "else-after-break": "{% for n in numbers %}{% break %}{% else %}a{% endfor %}"
    "{% for n in numbers %}{% continue %}{% else %}b{% endfor %}",
    "loops-have-a-scope": "{% set x = 0 %}{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}"
    "{% endfor %}{{ x, n }}",
    "if-has-no-scope": "{% if true %}{% set x = 1 %}{% endif %}{{ x }}",
    "shadowing": "{% set words = words[1:] %}{% set range = 1 %}{{ words, range }}",
    "namespace": "{% set ns = namespace(total=0) %}{% for n in numbers %}"
    "{% set ns.total = ns.total + n %}{% endfor %}{{ ns.total, ns.other }}",
    "namespace-ring": "{% set ns = namespace(a=1) %}{% set ns.me = ns %}{{ ns.me.me.a }}",
    "generators-are-true": "{% if numbers | select('>', 9) %}true{% endif %}",
    "generators-are-used-up": "{% set g = numbers | select %}{{ g | first, 4 in g, g[0] }}"
    "{{ g | list, g | list }}",
    "set-block": "{% set x | trim | upper %} a{% set y = 1 %} {% endset %}{{ x, y }}",
    "filter-block": "{% filter upper | replace('A', '-') %}ab{{ 1 }}{% endfilter %}",
    "generation": "{% generation %}a{% set y = 1 %}{% endgeneration %}{{ y }}",
    "macro-arguments": "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}"
    "{{ f(1) }}{{ f(1, c=3) }}{{ f() }}{{ f(1, 2) | length }}",
    "macro-scope": "{% macro f() %}{{ x, n }}{% set x = 3 %}{% endmacro %}{% set x = 1 %}"
    "{% for n in [2] %}{{ f() }}{% endfor %}{{ x }}",
    "macro-recursion": "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(30) }}",
    "raw": "a {%- raw %}\n{{ x }} {% if %} {% endraw -%} b{# {{ \n #}c",
}


TEMPLATES = {name: f"{{{{ [{text}] }}}}" for name, text in EXPRESSIONS.items()} | STATEMENTS


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with Chat(tmp_path_factory.mktemp("language"), one_of(TEMPLATES)) as chat:
        yield chat


@pytest.mark.parametrize("name", TEMPLATES)
def test_construct(chat, name):
    assert chat.check(variables={"case": name, **DATA})


def spaced_template(choice):
    def space():
        return "".join(
            choice(["", " ", "  ", "\t", "\n", "\n", "\r\n", "\xa0", "x"]) for _ in "abc"
        )

    def tag(opening, inside, closing):
        after = choice(["", "", "-", "" if closing == "}}" or inside == "raw" else "+"])
        return f"{opening}{choice(['', '', '-', '+'])} {inside} {after}{closing}{space()}"

    pieces = [
        lambda: tag("{{", "1", "}}"),
        lambda: tag("{#", "note", "#}"),
        lambda: tag("{%", "if true", "%}") + tag("{%", "endif", "%}"),
        lambda: tag("{%", "raw", "%}") + tag("{%", "endraw", "%}"),
    ]
    return space() + "".join(choice(pieces)() for _ in range(4))


def test_white_space_control(tmp_path):
    choice = random.Random(0).choice
    templates = {case: spaced_template(choice) for case in range(200)}
    with Chat(tmp_path, one_of(templates)) as chat:
        for case, template in templates.items():
            variables = {"case": case}
            assert chat.ours(variables=variables) == chat.theirs(variables=variables), template


@pytest.mark.parametrize("template", ["  {# a #}\n  b\n\n", " {{ 1 }}\r\n", "a\rb{", "\n"])
def test_white_space_at_the_ends_of_a_template(tmp_path, template):
    with Chat(tmp_path, template) as chat:
        chat.check()

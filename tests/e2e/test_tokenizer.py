"""Token ids and decoded text equal those of the `tokenizers` library."""

import base64
import itertools
import json
import random

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.editing import write_config
from harness.program import Server, refusal
from harness.text import FLAGS, decode, encode, serve_files, serve_tokenizer, write_files
from harness.vocabularies import AWKWARD, FAMILIES, byte_level, isolate, qwen, trained

FRAGMENTS = sorted({*"".join(AWKWARD), *" ".join(AWKWARD).split(" "), "<s>", "</s>", "<think>"})
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.just(" ") | st.text(max_size=4)).map("".join)


def check(server, tokenizer, texts):
    for text in texts:
        ids = tokenizer.encode(text).ids
        assert encode(server, text) == ids, text[:200]
        assert decode(server, ids) == tokenizer.decode(ids, skip_special_tokens=False), text[:200]


def mixtures(fragments, count=40):
    choices = random.Random(0).choices
    return ["".join(choices(fragments, k=1 + index % 12)) for index in range(count)]


@pytest.fixture(scope="module", params=[*FAMILIES, "trained"])
def family(request, tmp_path_factory):
    """A server and the tokenizer that it must equal."""
    if request.param == "trained":
        name = request.getfixturevalue("trained_model")
        tokenizer = Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    else:
        tokenizer = FAMILIES[request.param]()
    with serve_tokenizer(tmp_path_factory.mktemp("family"), tokenizer) as server:
        yield server, tokenizer


def test_awkward_text(family):
    check(*family, AWKWARD)


@settings(max_examples=100)
@given(text=TEXTS)
def test_generated_text(family, text):
    check(*family, [text])


def test_long_runs_of_one_character(family):
    check(*family, [unit * 20_000 + "x" for unit in [" ", "\n", "a", "1", ".", "\u0301", "🙂"]])


def test_kimi_s_ranks_are_read_without_a_tokenizer_json(tmp_path):
    """The library's regex engine takes Kimi's pattern as it is published."""
    upper, lower = (
        rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    start, end = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    pattern = rf"[\p{{Han}}]+|{start}{upper}*{lower}+{end}|{start}{upper}+{lower}*{end}"
    pattern += r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    texts = [*AWKWARD, "camelCaseHTTPServer 中文abc中文かなA漢 the dog<|im_end|>x"]
    tokenizer = byte_level(isolate(pattern))
    as_byte = {character: byte for byte, character in bytes_to_unicode().items()}
    special = {id: token.content for id, token in tokenizer.get_added_tokens_decoder().items()}
    ranked = [id for id in range(tokenizer.get_vocab_size()) if id not in special]
    lines = [
        f"{base64.b64encode(bytes(map(as_byte.get, tokenizer.id_to_token(id)))).decode()} {rank}"
        for rank, id in enumerate(ranked)
    ]
    added = {len(ranked) + i: {"content": name} for i, name in enumerate(special.values())}
    renumbered = {id: rank for rank, id in enumerate([*ranked, *special])}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    write_config(tmp_path, "qwen3", vocab_size=len(renumbered))
    (tmp_path / "tiktoken.model").write_text("\n".join(lines) + "\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with Server(tmp_path, "--load-format", "dummy") as server:
        for text in texts:
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            assert encode(server, text) == [renumbered[id] for id in ids], text
    (tmp_path / "tiktoken.model").write_text("\n".join(lines[1:]))
    assert "tiktoken.model: line 1" in refusal(tmp_path, "--load-format", "dummy")


def test_special_tokens_are_added_only_on_request(family):
    server, tokenizer = family
    expected = tokenizer.encode("the dog", add_special_tokens=False).ids
    assert encode(server, "the dog", add_special_tokens=False) == expected


def test_a_run_of_millions_meets_no_limit_of_the_regex_engine(tmp_path):
    with serve_tokenizer(tmp_path, byte_level(pre.Split(Regex(r"\s*\n|\s+"), "removed"))) as server:
        assert encode(server, " " * 20_000_000) == []


@pytest.mark.sanitize
def test_patterns_mean_what_they_do_to_the_library(tmp_path):
    texts = {
        r"\p{N}{1,3}+": "1234567",
        r"\p{Han}+": "日本、語。",
        r"[\p{Katakana}\p{Greek}]+": "ラーメン",
        r"\x{3000}+": "\u3000\u3000",
        r"x{2,3}?": "xxxxx",
        r"(?i)q|[{,2}]": "Qq{,}",
        r"(?:\r?\n)+": "\n" * 100_000,
    }
    tokenizer = normalized(*(normalizers.Replace(Regex(pattern), "_") for pattern in texts))
    with serve_tokenizer(tmp_path, tokenizer) as server:
        check(server, tokenizer, texts.values())


@pytest.mark.sanitize
def test_tokens_that_spell_broken_characters_decode_alike(tmp_path):
    tokenizer = qwen()
    choices = random.Random(0).choices
    with serve_tokenizer(tmp_path, tokenizer) as server:
        for _ in range(50):
            ids = choices(range(tokenizer.get_vocab_size()), k=40)
            assert decode(server, ids) == tokenizer.decode(ids, skip_special_tokens=False)


def metaspace(scheme, split=True, **model):
    return trained(
        models.BPE(**model),
        pre_tokenizer=pre.Metaspace(prepend_scheme=scheme, split=split),
        decoder=decoders.Metaspace(prepend_scheme=scheme),
    )


def normalized(*steps):
    return byte_level(normalizer=normalizers.Sequence(list(steps)))


BOTH_ENDS = processors.TemplateProcessing(
    single="<s> <unk> $A </s>", special_tokens=[("<unk>", 0), ("<s>", 1), ("</s>", 2)]
)
VARIANTS = {
    "gpt2-words": lambda: byte_level(pre_tokenizer=pre.ByteLevel(add_prefix_space=False)),
    "prefix-space": lambda: byte_level(pre_tokenizer=pre.ByteLevel(add_prefix_space=True)),
    "single-digits": lambda: byte_level(pre.Digits(individual_digits=True)),
    "runs-of-digits": lambda: byte_level(pre.Digits(individual_digits=False)),
    "literal-split": lambda: byte_level(pre.Split(".", "isolated")),
    "empty-matches": lambda: byte_level(isolate(r"(?=(\d{3})+(?!\d))"), isolate(r" *")),
    "anchors": lambda: byte_level(isolate(r"^.|.$")),
    "shorthands": lambda: byte_level(isolate(r"\d+|\P{L}\D|[\s']\S")),
    "metaspace-always": lambda: metaspace("always"),
    "metaspace-first": lambda: metaspace("first", split=False),
    "metaspace-never": lambda: metaspace("never"),
    "unknown": lambda: metaspace("always", unk_token="<unk>"),
    "fused-unknown": lambda: metaspace("always", unk_token="<unk>", fuse_unk=True),
    "no-decoder": lambda: trained(models.BPE()),
    "nfd": lambda: normalized(normalizers.NFD()),
    "nfkc": lambda: normalized(normalizers.NFKC()),
    "replace": lambda: normalized(normalizers.NFKD(), normalizers.Replace(Regex(r"\s+"), "_")),
    "both-ends": lambda: byte_level(post_processor=BOTH_ENDS),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", VARIANTS)
def test_other_stages(tmp_path, name):
    tokenizer = VARIANTS[name]()
    with serve_tokenizer(tmp_path, tokenizer) as server:
        check(server, tokenizer, AWKWARD + mixtures(FRAGMENTS, 20))


@pytest.mark.sanitize
@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(tmp_path, behavior, invert):
    """Every short text is a token, so the ids are the words themselves."""
    texts = ["".join(text) for size in range(1, 5) for text in itertools.product("a-", repeat=size)]
    vocabulary = {text: index for index, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre.Split("-", behavior, invert=invert)
    with serve_tokenizer(tmp_path, tokenizer) as server:
        check(server, tokenizer, texts)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["qwen2", "llama2-legacy", "llama2"])
def test_added_token_flags(tmp_path, name):
    flags = ["lstrip", "rstrip", "single_word", "normalized", "special"]
    added = [
        AddedToken(f"é{index}", **dict(zip(flags, values, strict=True)))
        for index, values in enumerate(itertools.product([False, True], repeat=len(flags)))
    ]
    tokenizer = FAMILIES[name]()
    tokenizer.add_tokens([*added, "a b", "dog", "\n\n"])
    contents = [token.content for token in added]
    around = [" ", " ", "\u3000\n", "\n", "a", "b", "_", "-", "dog", "e\u03012", "e\u03014"] * 4
    with serve_tokenizer(tmp_path, tokenizer) as server:
        check(server, tokenizer, mixtures(contents + around, 150))


@pytest.mark.sanitize
def test_merges_written_as_strings(tmp_path):
    tokenizer = qwen()
    file = json.loads(tokenizer.to_str())
    file["model"]["merges"] = [f"{left} {right}" for left, right in file["model"]["merges"]]
    with serve_files(tmp_path, {"tokenizer.json": file}) as server:
        check(server, tokenizer, AWKWARD)


def test_tokens_listed_only_in_the_config(tmp_path):
    tokenizer = qwen()
    listed = {tokenizer.get_vocab_size(): {"content": "<tool>", "special": True}}
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"added_tokens_decoder": listed},
    }
    tokenizer.add_special_tokens(["<tool>"])
    with serve_files(tmp_path, files) as server:
        check(server, tokenizer, ["a<tool> b"])


def split_at(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


# What the message must hold, and the change to tokenizer.json that calls for it.
REFUSED = {
    "Lowercase": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}},
    "Whitespace": {"pre_tokenizer": {"type": "Whitespace"}},
    "Reversed": {"post_processor": {"type": "Reversed"}},
    "CTC": {"decoder": {"type": "CTC"}},
    "behavior": {"pre_tokenizer": split_at("a", "Shuffled")},
    "(a": {"pre_tokenizer": split_at("(a")},
    r"\C": {"pre_tokenizer": split_at(r"\C-a")},
    r"\h": {"pre_tokenizer": split_at(r"\h+")},
    r"\w": {"pre_tokenizer": split_at(r"\w+")},
    r"\P{L}": {"pre_tokenizer": split_at(r"[a\P{L}]")},
    r"\pL": {"pre_tokenizer": split_at(r"\pL")},
    r"\xC3": {"pre_tokenizer": split_at(r"\xC3\xA9")},
    "{2,3}+": {"pre_tokenizer": split_at("a{2,3}+")},
    "{2}?": {"pre_tokenizer": split_at("a{2}?")},
    "{,2}": {"pre_tokenizer": split_at("a{,2}")},
    "(?m:": {"pre_tokenizer": split_at("(?m:.)")},
    "(?i)": {"pre_tokenizer": split_at("a(?i)b|c")},
    "&&": {"pre_tokenizer": split_at("[a-z&&b]")},
    "[a[b]]": {"pre_tokenizer": split_at("[a[b]]")},
    "WordLevel": {"model": {"type": "WordLevel"}},
    "dropout": {"model": {"dropout": 0.1}},
    "end_of_word_suffix": {"model": {"end_of_word_suffix": "</w>"}},
    "vocab' is missing": {"model": {"vocab": None}},
    "shares id 0": {"model": {"vocab": {"a": 0, "b": 0}}},
    "vocab.a": {"model": {"vocab": {"a": -1}}},
    "has id 4000000000": {"model": {"vocab": {"a": 4_000_000_000}}},
    "merges[0]' is not a pair": {"model": {"merges": ["ab"]}},
    "merges[1]' involves": {"model": {"merges": ["a b", "b a"]}},
    "unk_token": {"model": {"unk_token": "<missing>"}},
    "content' is missing": {"added_tokens": [{"id": 3}]},
    "is 4000000000": {"added_tokens": [{"id": 4_000_000_000, "content": "c"}]},
}


@pytest.mark.sanitize
@pytest.mark.parametrize("named", REFUSED)
def test_unsupported_or_inconsistent_file_is_refused_by_name(tmp_path, named):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    file = {**REFUSED[named], "model": {**model, **REFUSED[named].get("model", {})}}
    message = refusal(write_files(tmp_path, {"tokenizer.json": file}), *FLAGS)
    assert "tokenizer.json" in message
    assert named in message


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ["", "[]", '{"model": {"vocab": {"a'])
def test_damaged_file_is_refused_by_name(tmp_path, name, content):
    files = {"tokenizer.json": qwen().to_str(), name: content}
    assert name in refusal(write_files(tmp_path, files), *FLAGS)

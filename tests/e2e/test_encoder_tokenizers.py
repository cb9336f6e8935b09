"""WordPiece, Unigram and their normalizers give the ids that transformers and `tokenizers` do."""

import base64
import json
import random
import re
import unicodedata
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as pre

from harness.encoders import MINILM, encoder_tokenizer, numbered
from harness.program import refusal
from harness.text import FLAGS, decode, encode, serve_files, serve_tokenizer, write_files
from harness.vocabularies import AWKWARD, EVERY, SAMPLED, spelling

CASED, XLM = "google-bert/bert-base-cased", "FacebookAI/xlm-roberta-base"
SPECIAL = "[CLS] [SEP] [PAD] [UNK] [MASK] [mask] <s> </s> <pad> <unk> <mask>".split()  # noqa: SIM905
TEXTS = [
    *AWKWARD,
    "Crème BRÛLÉE, naïve Ångström İstanbul ΟΔΟΣ ǅ ß ẞ",
    "ｆｕｌｌ ﾊﾝｶｸ ｶﾞ ㍿ ① ™ … 日本語のテキスト 𠀀𫠠丽 한국어",
    "zero\u200bwidth soft\xadhyphen a\x00b a\x1fb a\u2060b",
    "unaffable ##able a##b don't U.S.A. $3.50 a_b «x» ¿y?",
    " ".join(letter * size for letter in "aé" for size in (99, 100, 101)),
    *(f"{token}a {token} b{token}  {token}{token}\n" for token in SPECIAL),
]
FRAGMENTS = sorted({*"".join(TEXTS), *" ".join(TEXTS).split(" "), *SPECIAL})
GENERATED = st.lists(st.sampled_from(FRAGMENTS) | st.just(" ") | st.text(max_size=4)).map("".join)


def published(name, *files):
    paths = {file: Path(huggingface_hub.hf_hub_download(name, file)) for file in files}
    return {file: path.read_bytes().decode() for file, path in paths.items()}


def tiny_files(name, *files):
    """The published files, with a config.json for a model that costs nothing to load."""
    found = published(name, "config.json", "tokenizer_config.json", *files)
    small = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return found | {"config.json": json.loads(found["config.json"]) | small}


@pytest.fixture(
    scope="module",
    params=[
        (MINILM, "tokenizer.json", "\n"),
        (CASED, "tokenizer.json", "\n"),
        ("FacebookAI/roberta-base", "tokenizer.json", "\n"),
        (XLM, "tokenizer.json", "\n"),
        (MINILM, "vocab.txt", "\n"),
        (CASED, "vocab.txt", "\r\n"),
    ],
    ids=lambda row: "-".join(row),
)
def both(request, hub, tmp_path_factory):
    """A server, and the tokenizer that transformers makes of the same folder."""
    name, file, ending = request.param
    files, folder = tiny_files(name, file), tmp_path_factory.mktemp("tokenizer")
    files[file] = files[file].replace("\n", ending)
    with serve_files(folder, files) as server:
        if name == XLM:  # transformers takes ten seconds to come to the same.
            reference = Tokenizer.from_str(files[file])
        else:
            reference = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        reference.no_padding()
        reference.no_truncation()
        yield server, reference


def differing(server, reference, texts):
    return [ascii(t[:80]) for t in texts if encode(server, t) != reference.encode(t).ids]


def test_awkward_text(both):
    assert differing(*both, TEXTS) == []


@settings(max_examples=40)
@given(text=GENERATED)
def test_generated_text(both, text):
    server, reference = both
    assert encode(server, text) == reference.encode(text).ids


def test_long_runs_of_one_character(both):
    assert differing(*both, [unit * 5000 + "x" for unit in " a.\u0301🙂你"]) == []


def test_decoded_text(both):
    server, reference = both
    for text in TEXTS:
        ids = reference.encode(text).ids
        assert decode(server, ids) == reference.decode(ids, False), ascii(text)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"do_lower_case": False, "strip_accents": True},
        {"strip_accents": False, "tokenize_chinese_chars": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("file", ["vocab.txt", "tokenizer.json"])
def test_the_config_sets_the_normalizer(tmp_path, file, config):
    tokenizer = encoder_tokenizer("bert")
    tokenizer.normalizer.lowercase = True
    lines = "".join(tokenizer.id_to_token(id) + "\n" for id in range(tokenizer.get_vocab_size()))
    files = {
        file: lines if file == "vocab.txt" else tokenizer.to_str(),
        "tokenizer_config.json": {"tokenizer_class": "BertTokenizer", **config},
    }
    with serve_files(tmp_path, files) as server:
        reference = transformers.BertTokenizer.from_pretrained(tmp_path).backend_tokenizer
        assert differing(server, reference, TEXTS) == []


def sweep(folder, tokenizer, samples):
    """Names the samples that differ, up to a hundred."""
    found = []

    def search(samples):
        text = "".join(samples)
        if len(found) > 100 or encode(server, text) == tokenizer.encode_batch_fast([text])[0].ids:
            return
        known, half = len(found), len(samples) // 2
        if half:
            search(samples[:half])
            search(samples[half:])
        if len(found) == known:
            found.append(ascii(text[:80]))

    with serve_tokenizer(folder, tokenizer) as server:
        for start in range(0, len(samples), 8192):
            search(samples[start : start + 8192])
    assert not found, " ".join(found)


def test_every_code_point_through_berts_normalizer(tmp_path):
    sweep(tmp_path, spelling(normalizer=normalizers.BertNormalizer()), EVERY)


def test_every_code_point_through_it_with_the_accents_kept(tmp_path):
    normalizer = normalizers.BertNormalizer(clean_text=False, strip_accents=False)
    sweep(tmp_path, spelling(normalizer=normalizer), SAMPLED)


def test_every_code_point_through_berts_pre_tokenizer(tmp_path):
    """Each word is one unknown token, so a letter, a space and a mark add none, one and two."""
    tokenizer = Tokenizer(models.WordPiece(numbered(["[UNK]", "|"])))
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    runs = ["a" + character + "a|" for character in SAMPLED]
    sampled = set(SAMPLED)
    sweep(tmp_path, tokenizer, runs + [each for each in EVERY if each not in sampled])


@pytest.fixture(scope="module")
def precompiled(hub):
    file = published(XLM, "tokenizer.json")["tokenizer.json"]
    encoded = re.search(r'"precompiled_charsmap": ?"(.+?)"', file)[1]
    return spelling(normalizer=normalizers.Precompiled(base64.b64decode(encoded)))


def test_every_code_point_through_the_precompiled_normalizer(tmp_path, precompiled):
    sweep(tmp_path, precompiled, EVERY)


def test_graphemes_through_the_precompiled_normalizer(tmp_path, precompiled):
    """It replaces a grapheme of up to five bytes whole, so what joins "ª" is dropped."""
    parts = [unicodedata.normalize("NFD", character) for character in SAMPLED]
    joined = [f"ª{character}ª " for character in SAMPLED if ord(character) < 0x10000]
    sweep(tmp_path, precompiled, joined + [text + " " for text in parts if len(text) > 1])


@pytest.mark.sanitize
def test_unigram_breaks_ties_and_fuses_the_unknown_alike(tmp_path):
    chance = random.Random(0)
    words = ["".join(chance.choices("abcé", k=chance.randint(1, 4))) for _ in range(40)]
    tokens = ["<unk>", *sorted(set(words))]
    scored = [(token, -float(chance.randint(1, 4))) for token in tokens]
    tokenizer = Tokenizer(models.Unigram(scored, 0))
    texts = ["".join(chance.choices("aabbcé你🙂", k=size % 30)) for size in range(150)]
    with serve_tokenizer(tmp_path, tokenizer) as server:
        for text in texts:
            assert encode(server, text) == tokenizer.encode(text).ids, text


def file_with(family, part, **changes):
    file = json.loads(encoder_tokenizer(family).to_str())
    return {"tokenizer.json": file | {part: (file[part] or {}) | changes}}


def charsmap(encoded):
    return file_with("xlm-roberta", "normalizer", type="Precompiled", precompiled_charsmap=encoded)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (file_with("bert", "model", unk_token="absent"), "unk_token"),
        (file_with("xlm-roberta", "model", unk_id=10**6), "unk_id"),
        (file_with("xlm-roberta", "model", vocab=[["a"]]), "vocab"),
        (file_with("xlm-roberta", "model", byte_fallback=True), "byte_fallback"),
        (file_with("roberta", "post_processor", sep=[2]), "sep"),
        (charsmap("not base64"), "precompiled_charsmap"),
        (charsmap("/////wAAAAA="), "precompiled_charsmap"),
        ({"vocab.txt": "a\nb\n"}, "vocab.txt"),
        (
            {"vocab.txt": "a\n", "tokenizer_config.json": {"tokenizer_class": "EsmTokenizer"}},
            "tokenizer_class",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, files, reason):
    assert reason in refusal(write_files(tmp_path, files), *FLAGS)

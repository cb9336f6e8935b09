"""Every code point is classed and normalized as the `tokenizers` library does it.

The library, PCRE2 and utf8proc each follow their own version of Unicode. A failure here names the
code points that src/text/unicode_tables.h lacks.
"""

import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, normalizers
from tokenizers import pre_tokenizers as pre

from harness.text import encode, serve_tokenizer
from harness.vocabularies import BYTES, EVERY, SAMPLED, spelling


def sweep(folder, tokenizer, samples):
    def differing(samples):
        text = "".join(samples)
        if encode(server, text) == tokenizer.encode_batch_fast([text])[0].ids:
            return []
        if len(samples) == 1:
            return [ascii(text)]
        half = len(samples) // 2
        return differing(samples[:half]) or differing(samples[half:]) or [ascii(text)]

    with serve_tokenizer(folder, tokenizer) as server:
        batches = [samples[start : start + 8192] for start in range(0, len(samples), 8192)]
        assert [text for batch in batches for text in differing(batch)] == []


def test_general_categories_and_white_space(tmp_path):
    """Each character is replaced with a letter for its class, which makes one token of it."""
    classes = [r"\p{Lu}", r"\p{Ll}", r"\p{Lt}", r"\p{Lm}", r"\p{L}", r"\p{M}", r"\d", r"\p{N}"]
    classes += [r"\p{P}", r"\p{S}", r"\s", r"\p{Cf}", r"\S"]
    steps = [
        normalizers.Replace(Regex(f"(?![A-Z]){pattern}"), chr(ord("A") + index))
        for index, pattern in enumerate(classes)
    ]
    sweep(tmp_path, spelling(normalizer=normalizers.Sequence(steps)), EVERY)


@pytest.mark.parametrize(
    "pattern", [r"[^\s\p{L}\p{N}]+", r"\P{L}+", "(?:(?!(?i:s|t|r|e|v|m|l|d)).)"]
)
def test_classes_in_brackets_negated_and_caseless(tmp_path, pattern):
    """The matches are removed, and the ids spell what is left."""
    sweep(tmp_path, spelling(normalizer=normalizers.Replace(Regex(pattern), "")), EVERY)


def test_digits(tmp_path):
    """The merge of "a" with the next byte is made unless a word starts there."""
    merges = [("a", byte) for byte in sorted(pre.ByteLevel.alphabet())]
    tokenizer = spelling(*merges, pre_tokenizer=pre.Sequence([pre.Digits(), BYTES]))
    sweep(tmp_path, tokenizer, ["a" + character for character in SAMPLED])


def test_neighbours_of_a_single_word_token(tmp_path):
    tokenizer = spelling()
    tokenizer.add_tokens([AddedToken("<>", single_word=True, lstrip=True)])
    sweep(tmp_path, tokenizer, [character + "<>." for character in SAMPLED])


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_normal_forms(tmp_path, form):
    """A mark of any rank moves ahead of U+0345, or behind U+0334."""
    tokenizer = spelling(normalizer=getattr(normalizers, form)())
    assigned = normalizers.Replace(Regex(r"[\p{Cn}\p{Co}]+"), "").normalize_str("".join(EVERY))
    marked = [f"\u0345{character}\u0334" for character in assigned]
    sweep(tmp_path, tokenizer, marked + SAMPLED)


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_composition(tmp_path, form):
    parts = [unicodedata.normalize("NFD", character) for character in SAMPLED]
    parts = [text for text in parts if len(text) > 1]
    syllables = ["가" + chr(code) for code in range(0x1100, 0x1200)]
    marks = [character for character in SAMPLED if unicodedata.combining(character)]
    choice = random.Random(0).choice
    interrupted = [text[0] + choice(marks) + text[1:] + choice(parts)[1:] for text in parts]
    tokenizer = spelling(normalizer=getattr(normalizers, form)())
    sweep(tmp_path, tokenizer, parts + syllables + interrupted)

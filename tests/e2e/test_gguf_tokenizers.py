"""The tokenizers in llama.cpp's own sample files, against the ids that it keeps beside them."""

import unicodedata

import pytest

from harness.editing import write_config
from harness.ggufs import LLAMA_CPP, rewrite, save_gguf
from harness.program import Server, refusal

SAMPLES = ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "refact"]
SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("gguf"), "llama")


@pytest.mark.parametrize("name", SAMPLES)
def test_ids_are_those_of_the_original_tokenizer(tmp_path, name):
    path = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[:-1]
    write_config(tmp_path, "llama", vocab_size=2**18 + 64)
    with Server(tmp_path, "--load-format", "dummy", "--tokenizer", path) as server:
        for text, line in zip(texts.split(SEPARATOR), lines, strict=True):
            if name.startswith("qwen") and (composed := unicodedata.normalize("NFC", text)) != text:
                # Qwen's own tokenizer composes first, and llama.cpp does not.
                ids = [server.call("/tokenize", prompt=each)["tokens"] for each in (text, composed)]
                assert ids[0] == ids[1]
                continue
            ids = server.call("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
            assert ids == list(map(int, line.split())), text
            assert server.call("/detokenize", tokens=ids)["prompt"] == text
        with_bos = server.call("/tokenize", prompt="")["tokens"]
    bos = {"gemma-4": [2], "llama-bpe": [128_000], "llama-spm": [1], "phi-3": [1]}
    assert with_bos == bos.get(name, [])


def test_the_template_and_the_special_tokens_come_from_the_file(model):
    messages = [{"role": "user", "content": "The quick fox, naïve 12345"}]
    with Server(model) as ours, Server(model.with_name("model")) as original:
        ids = [s.call("/tokenize", messages=messages)["tokens"] for s in (ours, original)]
    assert ids[0] == ids[1]


@pytest.mark.parametrize(("token", "reason"), [(2, "stop"), (0, "stop"), (1, "length")])
def test_end_tokens_are_the_named_ones_and_those_known_by_their_text(model, token, reason):
    with Server(model) as server:
        reply = server.call("/v1/completions", prompt=[5], max_tokens=2, logit_bias={token: 100})
    assert reply["choices"][0]["finish_reason"] == reason


def test_the_sampling_defaults_come_from_the_file(model, tmp_path):
    path = rewrite(model, tmp_path / "greedy.gguf", {"general.sampling.top_k": 1})
    with Server(path) as server:
        ask = {"prompt": [5], "max_tokens": 9, "ignore_eos": True, "return_token_ids": True}
        usual, greedy = (
            server.call("/v1/completions", **ask, **k) for k in [{}, {"temperature": 0}]
        )
    assert usual["choices"] == greedy["choices"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "is 'novel'"),
        ({"tokenizer.ggml.pre": None}, "is missing"),
        ({"tokenizer.ggml.model": "rwkv"}, "is 'rwkv'"),
    ],
)
def test_an_unknown_tokenizer_is_refused_unless_another_is_named(model, tmp_path, keys, cause):
    path = rewrite(model, tmp_path / "odd.gguf", keys)
    message = refusal(path)
    assert cause in message
    assert "--tokenizer" in message
    with Server(path, "--tokenizer", model.with_name("model")) as server:
        assert server.call("/tokenize", prompt="fox")["tokens"]

"""Embedders and rerankers, after llama.cpp's converter, answer as their originals do."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

from harness.checkpoints import save_checkpoint
from harness.editing import editing_json
from harness.encoders import (
    MINILM,
    TEXTS,
    Reference,
    add_modules,
    assert_close,
    classifier_reference,
    classify,
    embed,
    save_classifier,
    save_encoder,
    score,
    unit,
)
from harness.ggufs import VOCABULARY, convert, rewrite
from harness.program import Server, refusal
from harness.text import encode
from harness.vocabularies import AWKWARD

PROMPT = [5 + 7 * i % 190 for i in range(70)]
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}
# Published ModernBERTs have this key, which the converter reads and transformers no longer saves.
PERIOD = {"global_attn_every_n_layers": 2}


def converted(folder):
    with editing_json(folder / "config.json") as config:
        config |= PERIOD if config["model_type"] == "modernbert" else {}
    keys = {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 2}
    path = convert(folder, folder.with_name("converted"))
    return rewrite(path, folder.with_name("model.gguf"), keys)


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "roberta", "xlm-roberta"])
def test_an_encoder_matches_transformers(tmp_path, family):
    folder = save_encoder(tmp_path / "model", family, id2label={0: "LABEL_0"})
    add_modules(folder)
    states = Reference(folder).model(torch.tensor([PROMPT])).last_hidden_state[0]
    with Server(converted(folder)) as server:
        assert_close(embed(server, [PROMPT]), [unit(states.mean(0))])


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("distilbert", {}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("modernbert", {"classifier_pooling": "cls", "classifier_bias": True, "norm_bias": True}),
        ("xlm-roberta", {}),
    ],
)
def test_a_classifier_matches_transformers(tmp_path, family, config):
    folder = save_classifier(tmp_path / "model", family, **LABELS, **config)
    expected = classifier_reference(folder).model(torch.tensor([PROMPT])).logits.softmax(-1)
    with Server(converted(folder)) as server:
        assert_close(classify(server, [PROMPT]), expected)
        label = server.call("/classify", input=[PROMPT])["data"][0]["label"]
    assert label == LABELS["id2label"][expected.argmax().item()]


def test_a_reranker_joins_a_pair_as_its_tokenizer_does(tmp_path):
    folder = save_classifier(tmp_path / "model", "roberta", num_labels=1)
    pairs = [("what is the dog?", text) for text in TEXTS[:1] + TEXTS[2:4]]
    expected = classifier_reference(folder).logits(pairs).sigmoid()[:, 0]
    with Server(converted(folder)) as server:
        assert_close([score(server, pairs[0][0], [text for _, text in pairs])], [expected])


def test_a_bert_classifier_is_refused_since_its_pooler_is_lost(tmp_path):
    folder = save_classifier(tmp_path / "model", "bert", **LABELS)
    assert "the converter drops BERT's pooler" in refusal(converted(folder))


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker_needs_no_overrides(tmp_path, tied):
    folder = tmp_path / "Qwen3-Reranker"
    save_checkpoint(folder, "qwen3", torch.float32, tie_word_embeddings=tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True}
    with (
        Server(folder, "--hf-overrides", json.dumps(overrides)) as original,
        Server(convert(folder, tmp_path / "model.gguf"), "--tokenizer", folder) as ours,
    ):
        assert score(ours, "a dog", TEXTS[:1] + TEXTS[2:4]) == score(
            original, "a dog", TEXTS[:1] + TEXTS[2:4]
        )


def test_a_trained_bert_embeds_as_its_original_does(hub, tmp_path):
    folder = snapshot_download(MINILM, allow_patterns=["*.json", "model.safetensors", "vocab.txt"])
    path = convert(folder, tmp_path / "model.gguf", is_tiny=False)
    texts = ["A Café's naïveté, [SEP] and 你好!", "Unaffable tokenizers"]
    with Server(folder) as original, Server(path) as ours:
        assert embed(ours, texts) == embed(original, texts)


@pytest.mark.parametrize(
    ("name", "architecture", "extra"),
    [
        ("FacebookAI/roberta-base", "RobertaModel", []),
        ("FacebookAI/xlm-roberta-base", "XLMRobertaModel", ["sentencepiece.bpe.model"]),
    ],
)
def test_a_published_tokenizer_survives_the_converter(hub, tmp_path, name, architecture, extra):
    (folder := tmp_path / "model").mkdir()
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json", *extra]:
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    with editing_json(folder / "config.json") as config:
        config |= {"architectures": [architecture], "hidden_size": 24, "intermediate_size": 8}
    path = convert(folder, tmp_path / "vocabulary.gguf", "--vocab-only", is_tiny=False)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*AWKWARD, "ｆｕｌｌ ﾊﾝｶｸ ① 日本語 𠀀𫠠 한국어", "  Crème   brûlée </s> a<s>b "]
    with Server(folder, "--load-format", "dummy", "--tokenizer", path) as server:
        assert [t for t in texts if encode(server, t) != reference.encode(t).ids] == []


def test_a_decoder_pools_as_its_file_says(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "qwen3", torch.float32, vocab_size=VOCABULARY)
    add_modules(folder)
    with Server(folder) as original, Server(convert(folder, tmp_path / "model.gguf")) as ours:
        assert embed(ours, [PROMPT]) == embed(original, [PROMPT])

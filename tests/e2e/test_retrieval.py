"""The routes and Python methods that embed, score and classify, and trained models behind them."""

import base64
import subprocess
import sys

import numpy as np
import pytest

from harness.encoders import (
    MINILM,
    POSITIONS,
    TEXTS,
    Reference,
    add_modules,
    assert_close,
    classifier_reference,
    classify,
    embed,
    rejection,
    save_classifier,
    save_encoder,
    score,
    unit,
    write_json,
)
from harness.program import PATIENCE, ROOT, Server
from isoline import LLM

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LABELS = ["bad", "fair", "good"]
QUERY = "How many people live in Berlin?"
PASSAGES = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Crème brûlée needs a blowtorch. 你好 🙂",
    "The river runs past the old mill, and on to the sea. " * 15,
]
PAIRS = [(QUERY, passage) for passage in PASSAGES]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    add_modules(save_encoder(root / "embedder"))
    prompts = {"prompts": {"query": "q: ", "document": "d: "}}
    write_json(root / "embedder", {"config_sentence_transformers.json": prompts})
    save_classifier(root / "reranker", num_labels=1)
    save_classifier(root / "classifier", id2label=dict(enumerate(LABELS)))
    return root


def serving(name):
    @pytest.fixture(scope="module")
    def fixture(folders):
        with Server(folders / name) as server:
            yield server

    return fixture


embedder, reranker, classifier = map(serving, ["embedder", "reranker", "classifier"])


@pytest.mark.sanitize
@pytest.mark.parametrize("path", ["/score", "/v1/score", "/invocations"])
def test_the_shape_of_scores(reranker, path):
    reply = reranker.call(path, text_1=QUERY, text_2=TEXTS)
    scores = [score(reranker, QUERY, text)[0] for text in TEXTS]
    assert reply["data"] == [
        {"index": index, "object": "score", "score": value} for index, value in enumerate(scores)
    ]
    assert (reply["id"][:6], reply["object"], reply["model"]) == ("score-", "list", reranker.model)
    counts = [reranker.call("/tokenize", prompt=text)["count"] for text in [QUERY, *TEXTS]]
    total = sum(counts[0] + count - 1 for count in counts[1:])
    assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == total


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_each_query_may_have_its_own_document(request, name):
    server = request.getfixturevalue(name)
    expected = [score(server, *pair)[0] for pair in zip(TEXTS, TEXTS[::-1], strict=True)]
    assert score(server, TEXTS, TEXTS[::-1]) == expected


def test_an_embedder_scores_by_the_cosine(embedder):
    (query,) = embed(embedder, QUERY, prompt_name="query")
    documents = embed(embedder, TEXTS, prompt_name="document")
    np.testing.assert_allclose(score(embedder, QUERY, TEXTS), np.dot(documents, query), 0, 1e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["embedder", "reranker"])
@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank", "/invocations"])
def test_reranking_puts_the_best_first_and_keeps_the_order_of_ties(request, name, path):
    server, texts = request.getfixturevalue(name), TEXTS * 2
    scores = score(server, QUERY, texts)
    expected = [
        {"index": i, "document": {"text": texts[i], "multi_modal": None}, "relevance_score": value}
        for i, value in sorted(enumerate(scores), key=lambda entry: -entry[1])
    ]
    assert server.call(path, query=QUERY, documents=texts)["results"] == expected
    wrapped = [{"text": text} for text in texts]
    for top, count in [(3, 3), (0, len(texts)), (99, len(texts))]:
        reply = server.call(path, query=QUERY, documents=wrapped, top_n=top)
        assert reply["results"] == expected[:count]


@pytest.mark.sanitize
@pytest.mark.parametrize("path", ["/classify", "/invocations"])
def test_the_shape_of_classes(classifier, path):
    probabilities = [classify(classifier, text)[0] for text in TEXTS]
    assert classifier.call(path, input=TEXTS)["data"] == [
        {"index": index, "label": LABELS[np.argmax(probs)], "probs": probs, "num_classes": 3}
        for index, probs in enumerate(probabilities)
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "task"), [("embedder", embed), ("classifier", classify)])
def test_pooling_gives_what_the_models_own_route_does(request, name, task):
    server = request.getfixturevalue(name)
    for fields in ({}, {"use_activation": False}):
        assert server.call("/pooling", input=TEXTS, task=task.__name__, **fields)["data"] == [
            {"index": index, "object": "pooling", "data": values}
            for index, values in enumerate(task(server, TEXTS, **fields))
        ]
    (entry,) = server.call("/pooling", input=QUERY, encoding_format="base64")["data"]
    assert [np.frombuffer(base64.b64decode(entry["data"]), "<f4").tolist()] == task(server, QUERY)


PAIR = {"queries": "a", "documents": "b"}
LONG = "a " * POSITIONS


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "path", "body", "reason"),
    [
        ("reranker", "/score", {"documents": "a"}, "queries"),
        ("reranker", "/score", {"queries": "a"}, "documents"),
        ("reranker", "/score", PAIR | {"documents": []}, "document"),
        ("reranker", "/score", PAIR | {"documents": [1]}, "documents"),
        ("reranker", "/score", PAIR | {"queries": ["a", "b"]}, "one for each"),
        ("reranker", "/score", PAIR | {"documents": ["a", LONG, "b"]}, str(POSITIONS)),
        ("embedder", "/score", PAIR | {"queries": LONG}, str(POSITIONS)),
        ("reranker", "/score", PAIR | {"truncate_prompt_tokens": 3}, "no room"),
        ("reranker", "/score", PAIR | {"truncate_prompt_tokens": 301}, str(POSITIONS)),
        ("reranker", "/score", PAIR | {"truncation_side": "left"}, "truncation_side"),
        ("reranker", "/rerank", {"documents": ["a"]}, "query"),
        ("reranker", "/rerank", {"query": "a", "documents": [{}]}, "text"),
        ("reranker", "/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "/rerank"),
        ("reranker", "/v1/completions", {"prompt": "a"}, "model"),
        ("classifier", "/score", PAIR, "3 labels"),
        ("classifier", "/classify", {}, "input"),
        ("classifier", "/classify", {"input": LONG}, str(POSITIONS)),
        ("classifier", "/pooling", {"input": "a", "task": "embed"}, "task"),
        ("embedder", "/classify", {"input": "a"}, "no head"),
        ("embedder", "/pooling", {"input": "a", "task": "token_classify"}, "task"),
        ("embedder", "/v1/embeddings", {"input": "", "add_special_tokens": False}, "empty"),
    ],
)
def test_what_cannot_be_done_is_refused(request, name, path, body, reason):
    assert reason in rejection(request.getfixturevalue(name), path, **body)


def test_a_generating_model_refuses_every_route(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        for path in ("/score", "/rerank", "/classify", "/pooling"):
            assert "--runner pooling" in rejection(server, path, input="a", query="a", **PAIR)


def test_python_embeds_and_compares(folders, embedder):
    llm = LLM(folders / "embedder")
    ours = [each.outputs.embedding for each in llm.embed(TEXTS)]
    assert_close(ours, embed(embedder, TEXTS), 1e-6)
    scores = [each.outputs.score for each in llm.score(QUERY, TEXTS)]
    np.testing.assert_allclose(scores, score(embedder, QUERY, TEXTS), 0, 1e-6)
    with pytest.raises(ValueError, match="no head"):
        llm.classify("a")


def test_python_scores(folders, reranker):
    llm = LLM(folders / "reranker")
    for queries in (QUERY, TEXTS[::-1]):
        ours = [each.outputs.score for each in llm.score(queries, TEXTS)]
        assert ours == score(reranker, queries, TEXTS)
    cut = {"truncate_prompt_tokens": 9}
    (output,) = llm.score(QUERY, LONG, tokenization_kwargs=cut)
    assert [output.outputs.score] == score(reranker, QUERY, LONG, **cut)
    assert len(output.prompt_token_ids) == 9
    with pytest.raises(ValueError, match="one for each"):
        llm.score(["a", "b"], "c")
    with pytest.raises(ValueError, match="score"):
        llm.embed("a")


def test_python_classifies(folders, classifier):
    llm = LLM(folders / "classifier")
    outputs = [each.outputs for each in llm.classify(TEXTS)]
    assert [each.probs for each in outputs] == classify(classifier, TEXTS)
    assert outputs[0].num_classes == len(LABELS)
    with pytest.raises(ValueError, match="3 labels"):
        llm.score("a", "b")


@pytest.mark.parametrize(("name", "length"), [(MINILM, 256), ("intfloat/e5-small-v2", 512)])
def test_a_trained_embedder(hub, name, length):
    texts = [QUERY, *PASSAGES, PASSAGES[-1] * 3]
    expected = Reference(name).embeddings(texts, length=length)
    with Server(name) as server:
        assert_close(embed(server, texts, truncate_prompt_tokens=-1), expected)
        assert str(length) in rejection(server, "/v1/embeddings", input=texts)
        assert np.argmax(score(server, QUERY, PASSAGES)) == 1
    with Server(name, "-q", "int8") as server:
        rounded = embed(server, texts, truncate_prompt_tokens=-1)
    assert np.sum(np.multiply(rounded, np.stack(expected)), 1).min() > 0.995


def test_a_trained_reranker(hub):
    """Its config names the identity for an activation."""
    with Server(CROSS_ENCODER) as server:
        ours = score(server, QUERY, PASSAGES)
    assert_close([ours], classifier_reference(CROSS_ENCODER).logits(PAIRS).T)
    assert np.argmax(ours) == 1


@pytest.mark.long
def test_a_trained_multilingual_encoder(hub):
    name = "FacebookAI/xlm-roberta-base"
    texts = [*PASSAGES, "Сколько людей живёт в Берлине?", "ベルリンの人口は？ <pad> ｶﾞ"]
    with Server(name) as server:
        ours = embed(server, texts)
    assert_close(ours, [unit(states[0]) for states in Reference(name).states(texts)])


def test_the_example_finds_its_source_and_answers_from_it(trained_model):
    with Server(MINILM) as first, Server(CROSS_ENCODER) as second, Server(trained_model) as third:
        command = [sys.executable, ROOT / "examples/rag.py", first.url, second.url, third.url]
        output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    source, answer = output.split("\nanswer:")
    assert "Lisbon" in source
    assert "Lisbon" in answer

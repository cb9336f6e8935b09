"""/v1/embeddings, from a checkpoint laid out as Qwen3-Embedding is."""

import base64
import copy

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from harness.checkpoints import SHAPE, tiny_model, tiny_tokenizer
from harness.editing import editing_json
from harness.gpu import CUDA, PORTABLE, emulated
from harness.program import Server, refusal
from harness.steering import encode, variant

PATH = "/v1/embeddings"
TEXTS = ["The quick brown fox.", "é", "what is the answer? 你好 🙂 " * 12]
END = 0  # <|endoftext|>, which the tokenizer appends.


def sentence_files(mode, *later):
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{name}"}
        for path, name in [("", "Transformer"), ("1_Pooling", "Pooling")]
        + [("2", n) for n in later]
    ]
    modes = {f"pooling_mode_{name}": name == mode for name in ("cls_token", "mean_tokens", mode)}
    return {"modules.json": modules, "1_Pooling/config.json": {**modes, "include_prompt": True}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    tiny_model("qwen3", tie_word_embeddings=True).model.to(torch.bfloat16).save_pretrained(folder)
    with editing_json(folder / "config.json") as config:
        config["architectures"] = ["Qwen3ForCausalLM"]  # As published, though it has no head.
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", END)]
    )
    tokenizer.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    files = sentence_files("lasttoken", "Normalize")
    return variant(folder, tmp_path_factory.mktemp("embedding"), files)


@pytest.fixture(scope="module")
def server(checkpoint):
    with Server(checkpoint) as server:
        yield server


@torch.no_grad()
def hidden_states(checkpoint, prompts):
    model = transformers.AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
    return [model(torch.tensor([tokens])).last_hidden_state[0].numpy() for tokens in prompts]


def ended(texts):
    return [[*encode(text), END] for text in texts]


def unit(vector):
    return vector / np.linalg.norm(vector)


def embed(server, texts, **fields):
    return [entry["embedding"] for entry in server.call(PATH, input=texts, **fields)["data"]]


def assert_close(ours, theirs, tolerance=0.02):
    """The tolerance is a share of the vector's length, with room for 16-bit activations."""
    for one, other in zip(ours, theirs, strict=True):
        assert np.linalg.norm(one - other) < tolerance * np.linalg.norm(other)


@pytest.mark.sanitize
def test_the_openai_client_gets_the_last_hidden_state(server, checkpoint):
    reply = server.client().embeddings.create(model=server.model, input=TEXTS)
    type(reply).model_validate(reply.to_dict())
    assert [entry.index for entry in reply.data] == [0, 1, 2]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ended(TEXTS)))
    expected = [unit(states[-1]) for states in hidden_states(checkpoint, ended(TEXTS))]
    assert_close([entry.embedding for entry in reply.data], expected)


def test_a_gpu_gives_them_too(server, checkpoint):
    with Server(checkpoint, *PORTABLE, env=emulated()) as gpu:
        assert embed(gpu, TEXTS) == embed(server, TEXTS)
    with Server(checkpoint, *CUDA, "--no-enable-prefix-caching", env=emulated()) as gpu:
        together = embed(gpu, TEXTS)
        assert together == [embed(gpu, text)[0] for text in TEXTS]
    assert_close(together, [unit(states[-1]) for states in hidden_states(checkpoint, ended(TEXTS))])


@pytest.mark.sanitize
def test_fewer_dimensions_are_normalized_again(server):
    (whole,), (short,) = embed(server, TEXTS[0]), embed(server, TEXTS[0], dimensions=31)
    np.testing.assert_allclose(short, unit(np.array(whole[:31])), rtol=1e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize("dimensions", [1, 2, 3])  # Each length of padding.
def test_base64_holds_the_same_bits(server, dimensions):
    (text,) = embed(server, TEXTS[0], dimensions=dimensions, encoding_format="base64")
    values = np.frombuffer(base64.b64decode(text, validate=True), "<f4").tolist()
    assert [values] == embed(server, TEXTS[0], dimensions=dimensions)


def assert_always_the_same_bits(server):
    alone = [embed(server, text, cache_salt=text)[0] for text in TEXTS]
    assert embed(server, TEXTS * 2, cache_salt="batch") == alone * 2
    assert embed(server, ended(TEXTS), cache_salt="batch") == alone


def test_the_bits_are_the_same_alone_in_a_batch_and_from_the_cache(server):
    assert_always_the_same_bits(server)
    usage = server.call(PATH, input=TEXTS[2], cache_salt="batch")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_truncated_text_keeps_its_start_and_its_end_token(server):
    expected = embed(server, [*encode(TEXTS[2])[:9], END])
    assert embed(server, TEXTS[2], truncate_prompt_tokens=10) == expected


def test_a_conversation_is_embedded_through_the_template(server):
    messages = [{"role": "user", "content": "hello"}]
    prompt = tiny_tokenizer().apply_chat_template(messages)["input_ids"]
    assert [server.call(PATH, messages=messages)["data"][0]["embedding"]] == embed(server, prompt)


def test_invocations_embeds(server):
    assert (
        server.call("/invocations", input=TEXTS)["data"] == server.call(PATH, input=TEXTS)["data"]
    )


@pytest.mark.sanitize
def test_a_mean_covers_every_token_however_the_prompt_is_cut(checkpoint, tmp_path):
    folder = variant(checkpoint, tmp_path, sentence_files("mean_tokens"))
    with Server(folder) as whole, Server(folder, "--max-num-batched-tokens", 19) as cut:
        assert_always_the_same_bits(cut)
        ours = embed(whole, TEXTS)
        assert embed(cut, TEXTS) == ours
    assert_close(ours, [states.mean(0) for states in hidden_states(folder, ended(TEXTS))])


def test_eight_bit_weights_give_nearly_the_same_vectors(server, checkpoint):
    with Server(checkpoint, "--quantization", "int8") as rounded:
        assert_always_the_same_bits(rounded)
        ours, exact = embed(rounded, TEXTS), embed(server, TEXTS)
    assert ours != exact
    assert_close(np.array(ours), np.array(exact), 0.1)


def test_a_generating_model_embeds_only_with_the_pooling_runner(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        response = server.post(PATH, {"input": TEXTS})
        assert response.status_code == 400
        assert "--runner pooling" in response.text
    with Server(tiny_checkpoint, "--runner", "pooling") as server:
        ours = embed(server, TEXTS)
    assert_close(ours, [unit(s[-1]) for s in hidden_states(tiny_checkpoint, map(encode, TEXTS))])


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (PATH, {}, "input"),
        (PATH, {"input": []}, "empty"),
        (PATH, {"input": [SHAPE["vocab_size"]]}, "331"),
        (PATH, {"input": ["a", "x " * 1024]}, "1024"),
        (PATH, {"input": "a", "dimensions": SHAPE["hidden_size"] + 1}, "dimensions"),
        (PATH, {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/completions", {"prompt": "a"}, "embedding"),
        ("/v1/responses", {"input": "a"}, "embedding"),
    ],
)
def test_what_cannot_be_done_is_refused(server, path, body, reason):
    response = server.post(path, body)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_a_text_may_fill_the_context(server):
    assert len(embed(server, [5] * SHAPE["max_position_embeddings"])[0]) == SHAPE["hidden_size"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (sentence_files("max_tokens"), "pooling_mode"),
        (sentence_files("lasttoken", "LayerNorm"), "LayerNorm"),
    ],
)
def test_a_step_that_is_not_implemented_stops_the_start(checkpoint, tmp_path, files, reason):
    assert reason in refusal(variant(checkpoint, tmp_path, files))

"""Tiny encoders and classifiers equal transformers, and give the same bits however they run."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from harness.adapters import adapted, lora_flags, save_adapter
from harness.checkpoints import randomize, save_checkpoint, tiny_config, tiny_tokenizer
from harness.compiled import compile_model
from harness.editing import editing_json, editing_tensors
from harness.encoders import (
    ENCODERS,
    POSITIONS,
    SIXTEEN_BITS,
    TEXTS,
    WIDTH,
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
from harness.gpu import CUDA, PORTABLE, UNCHECKED, emulated
from harness.logits import instruction_sets
from harness.program import Server, refusal
from harness.steering import encode, load_reference, logits_of, variant

QUERY = "what is the dog?"
PAIRS = [(QUERY, text) for text in TEXTS if text]
DOCUMENTS = [document for _, document in PAIRS]
# Around the edges of the attention's blocks, and up to the last position.
LENGTHS = [1, 2, 15, 16, 17, 33, 64, 65, 129, 257, POSITIONS]
PROMPTS = [np.random.default_rng(size).integers(5, 200, size).tolist() for size in LENGTHS]
SHORT = PROMPTS[:-3]  # For the emulator, which is slow.
DENSE = [(WIDTH, 41, True, nn.Tanh), (41, 53, True, nn.ReLU), (53, 19, False, nn.Identity)]
SETTINGS = "config_sentence_transformers.json"
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("bert"))
    add_modules(folder)
    return folder


@pytest.fixture(scope="module")
def server(bert):
    with Server(bert) as server:
        yield server


@pytest.fixture(scope="module")
def alone(server):
    return [embed(server, prompt)[0] for prompt in PROMPTS]


def reconfigured(checkpoint, folder, **keys):
    with editing_json(variant(checkpoint, folder, {}) / "config.json") as config:
        config |= keys
    return folder


@pytest.mark.sanitize
@pytest.mark.parametrize("family", ENCODERS)
def test_each_family_by_its_first_token_and_by_the_mean(tmp_path, family):
    """One text has a typed <pad>, which RoBERTa's positions pass over."""
    reference = Reference(save_encoder(tmp_path, family))
    with Server(tmp_path) as server:
        assert_close(embed(server, TEXTS), [unit(each[0]) for each in reference.states(TEXTS)])
    add_modules(tmp_path)
    room = POSITIONS - 2 * ("roberta" in family)
    with Server(tmp_path) as server:
        assert_close(embed(server, TEXTS), reference.embeddings(TEXTS))
        ours = embed(server, "dog " * POSITIONS, truncate_prompt_tokens=-1)
        assert_close(ours, reference.embeddings(["dog " * POSITIONS], length=room))
        assert str(room) in rejection(server, "/v1/embeddings", input=[5] * (room + 1))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {"hidden_act": "gelu_new"}),
        ("bert", {"hidden_act": "silu", "type_vocab_size": 3, "num_attention_heads": 1}),
        ("distilbert", {"sinusoidal_pos_embds": True}),
        ("modernbert", dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)),
        ("modernbert", {"local_rope_theta": 50.0, "global_attn_every_n_layers": 3}),
        ("roberta", {"pad_token_id": 3}),
        ("xlm-roberta", {"tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_a_checkpoint_with_the_head_that_it_was_trained_with(tmp_path, family, config):
    add_modules(save_encoder(tmp_path, family, transformers.AutoModelForMaskedLM, **config))
    with Server(tmp_path) as server:
        assert_close(embed(server, TEXTS), Reference(tmp_path).embeddings(TEXTS))


def test_tensorflows_names_and_saved_position_ids(tmp_path):
    add_modules(save_encoder(tmp_path, "bert", transformers.AutoModelForPreTraining))
    expected = Reference(tmp_path).embeddings(TEXTS)
    with editing_tensors(tmp_path / "model.safetensors") as tensors:
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(POSITIONS)[None]
    with Server(tmp_path) as server:
        assert_close(embed(server, TEXTS), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("normalize", [False, True])
def test_dense_modules(bert, tmp_path, normalize):
    layers = add_modules(variant(bert, tmp_path, {}), "cls_token", DENSE, normalize)
    expected = [layers(states[0]) for states in Reference(bert).states(TEXTS)]
    with Server(tmp_path) as server:
        assert_close(embed(server, TEXTS), map(unit, expected) if normalize else expected)


def test_the_flag_chooses_the_pooling(bert):
    with Server(bert, "--pooler-config", '{"pooling_type": "CLS", "normalize": false}') as server:
        assert_close(embed(server, TEXTS), [each[0] for each in Reference(bert).states(TEXTS)])


def test_prompts_lower_case_and_the_length_come_from_the_folder(bert, server, tmp_path):
    prompts = {"query": "Query: ", "document": "", "other": "the "}
    files = {
        SETTINGS: {"prompts": prompts, "default_prompt_name": "other"},
        "sentence_bert_config.json": {"max_seq_length": 21, "do_lower_case": True},
    }
    with Server(variant(bert, tmp_path, files)) as own:
        assert embed(own, "A Dog") == embed(server, "the a dog")
        assert embed(own, "A Dog", prompt_name="query") == embed(server, "query: a dog")
        query, document = embed(server, ["query: dog", "fox"])
        assert score(own, "dog", "fox") == pytest.approx([np.dot(query, document)], abs=1e-6)
        assert "prompt_name" in rejection(own, "/v1/embeddings", input="a", prompt_name="absent")
        assert "21" in rejection(own, "/v1/embeddings", input=TEXTS[3])
        ours = embed(own, TEXTS[3], truncate_prompt_tokens=-1)
        assert_close(ours, Reference(bert).embeddings(["the " + TEXTS[3]], length=21))
    with Server(tmp_path, "--max-model-len", POSITIONS) as longer:
        assert embed(longer, TEXTS[3]) == embed(server, "the " + TEXTS[3])


def test_newer_folders_keep_the_length_in_the_tokenizers_config(bert, tmp_path):
    files = {"sentence_bert_config.json": {}, "tokenizer_config.json": {"model_max_length": 21}}
    with Server(variant(bert, tmp_path, files)) as server:
        ours = embed(server, TEXTS[3], truncate_prompt_tokens=-1)
    assert_close(ours, Reference(bert).embeddings([TEXTS[3]], length=21))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("length", [3, 10])
def test_a_text_is_truncated_as_tokenizers_does(bert, server, side, length):
    tokenizer = Reference(bert).tokenizer
    tokenizer.enable_truncation(length, direction=side)
    ours = embed(server, TEXTS[3], truncate_prompt_tokens=length, truncation_side=side)
    assert ours == embed(server, tokenizer.encode(TEXTS[3]).ids)


@pytest.mark.sanitize
@pytest.mark.parametrize("family", ENCODERS)
def test_each_familys_cross_encoder(tmp_path, family):
    reference = classifier_reference(save_classifier(tmp_path, family, num_labels=1))
    with Server(tmp_path) as server:
        assert_close([score(server, QUERY, DOCUMENTS)], reference.logits(PAIRS).sigmoid().T)
        assert "length" in rejection(server, "/score", queries=QUERY, documents="a " * POSITIONS)
        sizes = [1, 4, 5, 6, 7, 20]
        pairs = [(" ".join("abcde" * 4)[: 2 * m], "? " * n) for m in sizes for n in sizes]
        queries, documents = map(list, zip(*pairs, strict=True))
        for length in (14, 15):
            fields = {"truncate_prompt_tokens": length, "use_activation": False}
            ours = score(server, queries, documents, **fields)
            np.testing.assert_allclose(ours, reference.logits(pairs, length=length)[:, 0], 0, 2e-5)


def test_modernbert_may_classify_the_mean(tmp_path):
    config = {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}
    reference = classifier_reference(save_classifier(tmp_path, "modernbert", **config))
    with Server(tmp_path) as server:
        assert_close(classify(server, TEXTS), reference.logits(TEXTS).softmax(-1))


@pytest.mark.parametrize("family", ENCODERS[1:-1])
def test_each_family_has_the_same_bits_anywhere(tmp_path, family):
    folder = save_encoder(tmp_path / "model", family)
    add_modules(folder)
    with Server(folder, "-q", "int8", "--threads", 1) as server:
        alone = [embed(server, prompt)[0] for prompt in SHORT]
    compiled = compile_model(folder, tmp_path / "compiled", "-q", "int8")
    with Server(compiled, "-tp", 3, "-pp", 2, "--self-check", "full") as server:
        assert embed(server, SHORT) == alone
    with Server(compiled, *PORTABLE, *UNCHECKED, env=emulated()) as gpu:
        assert embed(gpu, SHORT) == alone


def pooled(server, texts, **fields):
    return [each["data"] for each in server.call("/pooling", input=texts, **fields)["data"]]


@pytest.mark.sanitize
def test_an_embedding_for_each_token(bert, server):
    states = Reference(bert).states(TEXTS)
    for ours, theirs in zip(pooled(server, TEXTS, task="token_embed"), states, strict=True):
        assert_close(ours, map(unit, theirs))


@pytest.mark.parametrize("family", [*ENCODERS, "qwen3"])
def test_a_classifier_of_tokens(tmp_path, family):
    kind = transformers.AutoModelForTokenClassification
    (save_encoder if family in ENCODERS else save_decoder)(tmp_path, family, kind, num_labels=3)
    reference = Reference(tmp_path, kind)
    with Server(tmp_path, "--max-num-batched-tokens", 19) as server:
        for ours, text in zip(pooled(server, DOCUMENTS), DOCUMENTS, strict=True):
            assert_close(ours, reference.logits([text])[0].softmax(-1))
        assert "/pooling" in rejection(server, "/classify", input="a")


@pytest.mark.parametrize("labels", [1, 2], ids=["outcome", "process"])
def test_qwen_s_reward_models(tmp_path, labels):
    """Their head is in the checkpoints' own code: two linear layers, with a ReLU between."""
    model = Reference(save_decoder(tmp_path, "qwen2", transformers.AutoModel)).model
    head = randomize(nn.Sequential(nn.Linear(78, 78), nn.ReLU(), nn.Linear(78, labels)))
    prompt = [9, 8, 7, 9, 9, 7, 5]
    rewards = head(model(torch.tensor([prompt])).last_hidden_state[0]).detach()
    with editing_tensors(tmp_path / "model.safetensors") as tensors:
        tensors |= {f"model.{name}": tensors.pop(name) for name in list(tensors)}
        tensors |= head.state_dict(prefix="score.")
    with editing_json(tmp_path / "config.json") as config:
        config["architectures"] = [f"Qwen2For{'Process' * (labels == 2)}RewardModel"]
    flags = ("--pooler-config.step_tag_id", 7) if labels == 2 else ()
    with Server(tmp_path, *flags) as server:
        (ours,) = pooled(server, prompt)
    np.testing.assert_allclose(ours, rewards[[2, 5]].softmax(-1) if flags else rewards, 0, 2e-5)


def test_gemma3_may_attend_both_ways(tmp_path):
    """As EmbeddingGemma does."""
    kind = transformers.AutoModel
    add_modules(save_decoder(tmp_path, "gemma3_text", kind, use_bidirectional_attention=True))
    with Server(tmp_path) as server:
        assert_close(embed(server, DOCUMENTS), Reference(tmp_path).embeddings(DOCUMENTS))


def identity(logits):
    return logits


@pytest.mark.parametrize(
    ("config", "settings", "activation"),
    [
        ({"num_labels": 3}, {}, nn.Softmax(-1)),
        ({}, {}, nn.Softmax(-1)),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, {}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, {}, identity),
        ({"num_labels": 1, "sbert_ce_default_activation_function": IDENTITY}, {}, identity),
        ({"num_labels": 3, "sentence_transformers": {"activation_fn": SIGMOID}}, {}, torch.sigmoid),
        ({"num_labels": 1}, {"activation_fn": IDENTITY}, identity),
    ],
)
def test_scores_take_the_activation_that_is_named(tmp_path, config, settings, activation):
    logits = classifier_reference(save_classifier(tmp_path, **config)).logits(TEXTS)
    with Server(write_json(tmp_path, {SETTINGS: settings})) as server:
        np.testing.assert_allclose(classify(server, TEXTS), activation(logits), 0, 2e-5)
        np.testing.assert_allclose(classify(server, TEXTS, use_activation=False), logits, 0, 2e-5)


def save_decoder(folder, family, kind, **config):
    model = kind.from_config(tiny_config(family, **config), dtype=torch.float32)
    randomize(model).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.sanitize
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_decoder_classifies_at_its_last_token_that_is_not_padding(tmp_path, family):
    kind = transformers.AutoModelForSequenceClassification
    save_decoder(tmp_path, family, kind, num_labels=3, pad_token_id=0)
    texts = [*DOCUMENTS, "a<|endoftext|>b<|endoftext|><|endoftext|>", "<|endoftext|>" * 2]
    expected = classifier_reference(tmp_path).logits(texts).softmax(-1)
    with Server(tmp_path) as whole, Server(tmp_path, "--max-num-batched-tokens", 19) as cut:
        ours = classify(whole, texts)
        assert classify(whole, texts) == classify(cut, texts) == ours
    assert_close(ours, expected)


OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANKER = """{"architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": true}"""


@pytest.mark.sanitize
@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker_follows_its_published_recipe(tmp_path, tied):
    save_checkpoint(tmp_path, dtype=torch.float32, tie_word_embeddings=tied)
    model = load_reference(tmp_path)

    def recipe(document, instruction=INSTRUCTION, length=1024):
        pair = encode(f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}")
        opening, ending = encode(OPENING), encode(ENDING)
        tokens = opening + pair[: length - len(opening) - len(ending)] + ending
        return logits_of(model, tokens)[-1, encode("n") + encode("y")].softmax(-1)[1].item()

    expected = [recipe(document) for document in DOCUMENTS]
    with Server(tmp_path, "--hf-overrides", RERANKER) as server:
        ours = score(server, QUERY, DOCUMENTS)
        assert_close([ours], [expected])
        assert_close(score(server, QUERY, "a", instruction="Find"), [recipe("a", "Find")])
        long = "the dog " * 300
        cut = score(server, QUERY, long, truncate_prompt_tokens=400)
        assert_close(cut, [recipe(long, length=400)])
        # As vLLM's example sends them.
        query = f"{OPENING}<Instruct>: {INSTRUCTION}\n<Query>: {QUERY}\n"
        assert score(server, query, [f"<Document>: {text}{ENDING}" for text in DOCUMENTS]) == ours


def test_a_decoder_that_attends_both_ways(tmp_path):
    add_modules(save_decoder(tmp_path, "qwen2", transformers.AutoModel, is_causal=False))
    model = Reference(tmp_path).model

    def expected(prompt):
        mask = torch.zeros(1, 1, len(prompt), len(prompt))
        return unit(model(torch.tensor([prompt]), mask).last_hidden_state[0].mean(0))

    with Server(tmp_path, "--max-num-batched-tokens", 19) as server:
        ours = embed(server, PROMPTS)
        assert ours == [embed(server, prompt)[0] for prompt in PROMPTS]
        assert_close(ours, map(expected, PROMPTS))
        # What was computed for a text is of no use for one that it begins.
        assert_close(embed(server, PROMPTS[-1][:200]), [expected(PROMPTS[-1][:200])])
    with Server(tmp_path, *PORTABLE, *UNCHECKED, env=emulated()) as gpu:
        assert embed(gpu, SHORT) == ours[: len(SHORT)]


@pytest.mark.sanitize
def test_every_length_is_right_and_the_same_in_a_batch(bert, server, alone):
    model = Reference(bert).model
    states = [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in PROMPTS]
    assert_close(alone, [unit(each.mean(0)) for each in states])
    assert embed(server, PROMPTS + PROMPTS[::-1]) == alone + alone[::-1]


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-num-batched-tokens", 19),
        ("--max-num-seqs", 2, "--long-prefill-token-threshold", 7),
        ("--threads", 1),
        ("--threads", 3, "--self-check", "full"),
        ("-tp", 3),
        ("-tp", 4),
        ("-pp", 3),
        ("-tp", 2, "-pp", 2),
    ],
    ids=str,
)
def test_the_bits_do_not_depend_on_the_flags(bert, alone, flags):
    with Server(bert, *flags) as server:
        assert embed(server, PROMPTS) == alone


def test_nor_on_the_instruction_set(bert, alone):
    for name in instruction_sets():
        with Server(bert, env={"ISOLINE_ISA": name}) as server:
            assert embed(server, PROMPTS) == alone, name


def test_nor_on_the_device(bert, alone):
    with Server(bert, *PORTABLE, env=emulated()) as gpu:
        assert embed(gpu, SHORT) == alone[: len(SHORT)]


def test_a_gpus_own_numerics_are_close_and_steady(bert, alone):
    with Server(bert, *CUDA, "--dtype", "bfloat16", *UNCHECKED, env=emulated()) as gpu:
        ours = embed(gpu, SHORT)
        assert ours == [embed(gpu, prompt)[0] for prompt in SHORT]
    assert_close(ours, alone[: len(SHORT)], SIXTEEN_BITS)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (("--dtype", "bfloat16"), SIXTEEN_BITS),
        (("--dtype", "float16"), SIXTEEN_BITS),
        (("-q", "int8"), 0.1),  # A cosine of 0.995.
    ],
    ids=str,
)
def test_fewer_bits_are_close_and_steady(bert, alone, flags, tolerance):
    with Server(bert, *flags) as server:
        ours = [embed(server, prompt)[0] for prompt in PROMPTS]
    with Server(bert, *flags, "-tp", 2, "--threads", 3) as server:
        assert embed(server, PROMPTS) == ours != alone
    assert_close(ours, alone, tolerance)


@pytest.mark.parametrize(
    "targets",
    [
        ["query", "key", "value", "intermediate.dense", "output.dense", "word_embeddings"],
        "all-linear",  # With the pooler, of which an embedding makes no use.
    ],
)
def test_an_adapter(bert, server, tmp_path, targets):
    kind = {"kind": transformers.AutoModel, "task_type": "FEATURE_EXTRACTION"}
    save_adapter(tmp_path, bert, target_modules=targets, **kind)
    reference = Reference(bert)
    reference.model = adapted(reference.model, tmp_path)
    with Server(bert, *lora_flags({"tuned": tmp_path})) as tuned:
        assert_close(embed(tuned, TEXTS, model="tuned"), reference.embeddings(TEXTS))
        assert embed(tuned, TEXTS) == embed(server, TEXTS)


def test_an_adapter_that_brings_its_own_classifier_is_refused(tmp_path):
    """peft saves the head with every adapter for this task."""
    base = save_classifier(tmp_path / "base", num_labels=3)
    kind = {"kind": transformers.AutoModelForSequenceClassification, "task_type": "SEQ_CLS"}
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=["query", "value"], **kind)
    assert "classifier" in refusal(base, *lora_flags({"tuned": adapter}))


@pytest.mark.parametrize("flags", [(), ("-q", "int8")], ids=str)
def test_a_compiled_embedder_keeps_its_modules(bert, tmp_path, flags):
    files = {SETTINGS: {"prompts": {"query": "q: "}, "default_prompt_name": "query"}}
    folder = variant(bert, tmp_path / "model", files)
    add_modules(folder, dense=DENSE)
    compiled = compile_model(folder, tmp_path / "compiled", *flags)
    with Server(folder, *flags) as plain, Server(compiled) as server:
        assert embed(server, TEXTS) == embed(plain, TEXTS)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_compiled_reranker_keeps_its_head(tmp_path, family):
    flags = ("--hf-overrides", RERANKER) if family == "qwen3" else ()
    folder = tmp_path / "model"
    save_checkpoint(folder) if flags else save_classifier(folder, num_labels=1)
    compiled = compile_model(folder, tmp_path / "compiled", *flags)
    with Server(folder, *flags) as plain, Server(compiled) as server:
        assert score(server, QUERY, DOCUMENTS) == score(plain, QUERY, DOCUMENTS)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"num_attention_heads": 5}, "num_attention_heads"),
        ({"num_hidden_layers": 2}, "layer.2"),
        ({"max_position_embeddings": POSITIONS + 1}, "position_embeddings"),
        ({"architectures": ["BertForQuestionAnswering"]}, "BertForQuestionAnswering"),
        ({"architectures": ["BertLMHeadModel"]}, "BertLMHeadModel"),
        ({"architectures": ["BertForSequenceClassification"]}, "classifier"),
        ({"model_type": "roberta", "pad_token_id": POSITIONS}, "pad_token_id"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(bert, tmp_path, keys, reason):
    assert reason in refusal(reconfigured(bert, tmp_path, **keys))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("modules", "files", "reason"),
    [
        ({"mode": "max_tokens"}, {}, "pooling_mode"),
        ({"dense": [(WIDTH + 1, 5, True, nn.Tanh)]}, {}, f"{WIDTH + 1} inputs"),
        ({"dense": [(WIDTH, 5, True, nn.GELU)]}, {}, "activation_function"),
        ({"dense": DENSE}, {"2_Dense/model.safetensors": None}, "2_Dense"),
        ({}, {SETTINGS: {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ({}, {"sentence_bert_config.json": {"max_seq_length": 0}}, "max_seq_length"),
    ],
)
def test_so_are_modules(bert, tmp_path, modules, files, reason):
    add_modules(variant(bert, tmp_path / "whole", {}), **modules)
    assert reason in refusal(variant(tmp_path / "whole", tmp_path / "edited", files))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--runner", "generate"), "cannot generate"),
        (("--max-model-len", POSITIONS + 1), str(POSITIONS)),
        (("--kv-cache-dtype", "fp8"), "--kv-cache-dtype"),
    ],
)
def test_and_flags(bert, flags, reason):
    assert reason in refusal(bert, *flags)


def test_a_label_must_be_a_token(tiny_checkpoint):
    overrides = RERANKER.replace('"y"', '"absent"')
    assert "absent" in refusal(tiny_checkpoint, "--hf-overrides", overrides)

"""Gemma, Idefics3 and SmolVLM see images as transformers does, and to the same bits anywhere."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from harness.adapters import adapted, lora_flags, save_adapter
from harness.checkpoints import ANY_SIZE, randomize, tiny_config, tiny_tokenizer
from harness.compiled import compile_model
from harness.gpu import PORTABLE, UNCHECKED, emulated
from harness.images import IMAGE_FAMILIES, image_inputs, image_logits, save_image_checkpoint
from harness.logits import (
    FLOAT32_TOLERANCE,
    assert_identical,
    errors,
    random_prompt,
    serve,
    trace,
    transformers_logits,
)
from harness.speculation import speculating
from harness.vision import chat_trace, noise, user, video, vision_model

IMAGES = [noise(71, 45, 1), noise(17, 90, 2)]
MESSAGES = [user("Is ", IMAGES[0], " like ", IMAGES[1], " at all?")]
DISTINCT = [name for name in IMAGE_FAMILIES if name != "smolvlm"]
NO_IMAGE_TOKEN = {"allowed_token_ids": list(range(3, 300))}


def traced(server, messages=MESSAGES, **fields):
    return chat_trace(server, messages, **NO_IMAGE_TOKEN | fields)


def assert_matches(actual, model, inputs):
    expected = image_logits(model, inputs, actual.tokens)
    assert errors(actual.rows, expected).max() <= FLOAT32_TOLERANCE


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        name: save_image_checkpoint(tmp_path_factory.mktemp(name), name) for name in IMAGE_FAMILIES
    }


@pytest.fixture(scope="module")
def alone(saved):
    def run(folder):
        with serve(folder) as server:
            return traced(server)

    return {name: run(folder) for name, folder in saved.items()}


@pytest.mark.sanitize
@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_family_matches_transformers(saved, alone, family):
    model, inputs = vision_model(saved[family]), image_inputs(family, MESSAGES, IMAGES)
    assert_matches(alone[family], model, inputs)
    with serve(saved[family], "--device", "reference") as server:
        assert_matches(traced(server), model, inputs)


@pytest.mark.parametrize("family", DISTINCT)
def test_images_of_any_proportions(saved, family):
    model = vision_model(saved[family])
    with serve(saved[family]) as server:
        for size in [(5, 5), (400, 4), (4, 400), (61, 60), (24, 25)]:
            messages = [user(image := noise(*size), "?")]
            assert_matches(traced(server, messages), model, image_inputs(family, messages, [image]))


def test_gemma4_may_be_causal_and_its_tower_plain(tmp_path):
    tower = {"use_clipped_linears": False, "standardize": False}
    save_image_checkpoint(tmp_path, "gemma4", tower, use_bidirectional_attention=None)
    with serve(tmp_path, "--max-num-batched-tokens", 19) as server:
        actual = traced(server)
    assert_matches(actual, vision_model(tmp_path), image_inputs("gemma4", MESSAGES, IMAGES))


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("gemma4", {"max_soft_tokens": 140}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 24}}),
    ],
    ids=str,
)
def test_processor_kwargs(saved, family, kwargs):
    flags = ("--mm-processor-kwargs.max_soft_tokens", 280) if family == "gemma4" else ()
    with serve(saved[family], *flags) as server:
        actual = traced(server, mm_processor_kwargs=kwargs)
    inputs = image_inputs(family, MESSAGES, IMAGES, **kwargs)
    assert_matches(actual, vision_model(saved[family]), inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("family", DISTINCT)
@pytest.mark.parametrize(
    "flags",
    [
        ("--max-num-batched-tokens", 19, "--max-num-seqs", 3, "--long-prefill-token-threshold", 7),
        ("-tp", 3, *speculating("ngram", prompt_lookup_min=1)),
        ("-tp", 2, "-pp", 2, "--self-check", "full"),
    ],
    ids=["chunks", "tensor", "pipeline"],
)
def test_the_bits_do_not_depend_on_the_batch_or_the_flags(saved, alone, family, flags):
    with serve(saved[family], *flags) as server, ThreadPoolExecutor(4) as pool:
        text = pool.submit(trace, server, random_prompt(90), 40)
        assert_identical(list(pool.map(traced, [server] * 3)), [alone[family]] * 3)
        text.result()


@pytest.mark.parametrize("family", DISTINCT)
def test_nor_on_a_cached_prefix_that_ends_inside_an_image(saved, alone, family):
    """Without the end of its last block, the cache has only a part of the second image."""
    with serve(saved[family], "--block-size", 64) as server:
        traced(server, [user("Is ", IMAGES[0], " like ", IMAGES[1], "!")], prompt_logprobs=None)
        again = traced(server, prompt_logprobs=None)
    assert again.tokens == alone[family].tokens
    assert (again.rows == alone[family].rows[-len(again.rows) :]).all()


@pytest.mark.parametrize("family", DISTINCT)
def test_nor_on_compiling_or_the_device(saved, tmp_path, family):
    messages = [user("Is ", IMAGES[1], "?")]
    compiled = compile_model(saved[family], tmp_path)
    with (
        serve(saved[family]) as cpu,
        serve(compiled, *PORTABLE, *UNCHECKED, env=emulated()) as gpu,
    ):
        assert_identical([traced(gpu, messages)], [traced(cpu, messages)])


@pytest.mark.parametrize("family", DISTINCT)
def test_an_adapter_of_both_parts(saved, tmp_path, family):
    targets = r".*\.(q_proj|down_proj|fc1|linear|patch_dense|embedding_projection)"
    if family == "gemma4":  # Its tower's projections only hold linear layers.
        targets = r".*(language_model.*\.q_proj|\.linear|embedding_projection)"
    kind = transformers.AutoModelForImageTextToText
    adapter = save_adapter(tmp_path, saved[family], kind=kind, target_modules=targets)
    with serve(saved[family], *lora_flags({"tuned": adapter})) as server:
        actual = traced(server, model="tuned")
    model = adapted(vision_model(saved[family]), adapter)
    assert_matches(actual, model, image_inputs(family, MESSAGES, IMAGES))


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("gemma4", {"messages": [user(video([noise(8, 8)] * 2, 1))]}, "video is not supported"),
        ("gemma4", {"mm_processor_kwargs": {"max_soft_tokens": 100}}, "max_soft_tokens"),
        ("gemma4", {"mm_processor_kwargs": {"max_soft_tokens": 280}}, "--mm-processor-kwargs"),
        ("gemma3", {"mm_processor_kwargs": {"do_pan_and_scan": True}}, "do_pan_and_scan"),
        ("idefics3", {"mm_processor_kwargs": {"max_pixels": 9}}, "max_pixels"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, family, fields, words):
    with serve(saved[family]) as server:
        response = server.post("/v1/chat/completions", {"messages": MESSAGES} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


PIXTRAL = {"hidden_size": 16, "intermediate_size": 9, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
        ("mistral3", "mistral4"),
        ("kimi_k25", "deepseek_v3"),
    ],
)
def test_a_tower_that_is_left_out_leaves_the_text(tmp_path, family, text):
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny_config(text),
        vision_config=PIXTRAL,
        tie_word_embeddings=text == "ministral3",
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, **ANY_SIZE)
    randomize(model.float()).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with serve(tmp_path) as server:
        actual = trace(server, random_prompt(70))
        assert server.post("/v1/chat/completions", {"messages": MESSAGES}).status_code == 400
    expected = transformers_logits(tmp_path, actual.tokens)
    assert errors(actual.rows, expected).max() <= FLOAT32_TOLERANCE

"""However pictures are chunked, batched or cached, they give the same bits."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from PIL import Image

from harness import pairwise
from harness.adapters import lora_flags, save_adapter
from harness.logits import instruction_sets
from harness.prefixes import CHAT, COLD, FIELDS, cached_in, same_reply
from harness.program import Server
from harness.vision import IMAGE, noise, save_vision_checkpoint, token_of, user, video
from harness.watching import metric

CHAT_FIELDS = {"logprobs": True, "top_logprobs": 3}
UNIT = 16  # Prefixes are reused in whole multiples of it.
PREFACE = "~" * 40
CONVERSATIONS = [  # Attention splits the largest image's patches at the 256th.
    [user("a", noise(45, 27), "b", noise(72, 64, 1), "c")],
    [user(video([noise(32, 16, seed) for seed in range(5)], 2), "d", noise(45, 27))],
    [user("only text")],
]
# The family, the flags, and a size of cache that holds a few hundred tokens.
MODELS = {
    "dense": ("qwen3_vl", "", 250_000),
    "float32 mixture": ("qwen3_vl_moe", "--dtype float32", 500_000),
    "hybrid": ("qwen3_5_moe", "--quantization int4 --kv-cache-dtype fp8_e4m3", 150_000),
    "adapted": ("qwen3_vl", "--dtype float16", 250_000),
}
AXES = {
    "model": list(MODELS),
    "isa": instruction_sets(),
    "threads": [1, 2, 3],
    "chunk": [1, 13, 512],
    "cache": [0, 1],
    "ranks": [1, 2, 5],
}


class Model:
    """A checkpoint, with a server that reuses prefixes and one that reuses nothing."""

    def __init__(self, name, folder, stack):
        family, flags, self.small_cache = MODELS[name]
        self.folder = save_vision_checkpoint(folder, family, torch.bfloat16)
        self.flags, self.name = flags.split(), str(folder)
        if name == "adapted":
            kind = transformers.AutoModelForImageTextToText
            adapter = save_adapter(folder / "tuned", folder, kind=kind, target_modules="all-linear")
            self.flags += lora_flags({"tuned": adapter})
            self.name = "tuned"
        self.warm = stack.enter_context(self.serve())
        self.cold = stack.enter_context(self.serve(COLD, "--mm-processor-cache-gb", 0))

    def serve(self, *flags, isa=None):
        return Server(self.folder, *self.flags, "--threads", 1, *flags, env={"ISOLINE_ISA": isa})

    def sample(self, server, messages, **fields):
        reply = server.call(
            CHAT, model=self.name, messages=messages, **FIELDS | CHAT_FIELDS | fields
        )
        return reply["choices"], reply["prompt_logprobs"]

    def ask(self, *parts, **fields):
        """The warm server's reply, once it is known to be the cold one's."""
        body = {"model": self.name, "messages": [user(*parts)], **CHAT_FIELDS, **fields}
        return same_reply(self.warm, self.cold, CHAT, **body)

    @functools.cached_property
    def alone(self):
        return [self.sample(self.cold, each, prompt_logprobs=1) for each in CONVERSATIONS]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: Model(name, tmp_path_factory.mktemp("model"), stack))


def places_of_images(reply):
    return [i for i, token in enumerate(reply["prompt_token_ids"]) if token == token_of(IMAGE)]


def encodings(server, *parts, **fields):
    """How many times a message makes the tower run."""
    before = metric(server, "pictures_encoded_total")
    server.call(CHAT, messages=[user(*parts)], max_tokens=2, **fields)
    return metric(server, "pictures_encoded_total") - before


@pytest.mark.parametrize(
    "cell", pairwise.cover(AXES, []), ids=lambda cell: "-".join(map(str, cell.values()))
)
def test_execution_changes_nothing_in_a_batch(models, cell):
    model = models(cell["model"])
    flags = ["--threads", cell["threads"], "--max-num-batched-tokens", cell["chunk"]]
    flags += ["--mm-processor-cache-gb", cell["cache"], "-tp", cell["ranks"]]
    with model.serve(*flags, isa=cell["isa"]) as server, ThreadPoolExecutor(3) as pool:
        sample = functools.partial(model.sample, server, prompt_logprobs=1)
        assert list(pool.map(sample, CONVERSATIONS)) == model.alone


@pytest.mark.sanitize
def test_requests_whose_pictures_exceed_the_room_for_encodings_all_finish(tmp_path):
    # There is room for some of the small pictures, and not for the large one.
    flags = ["--mm-processor-cache-gb", 5e-5, "--max-num-batched-tokens", 32, "--threads", 2]
    clip, large = video([noise(16, 16, seed) for seed in range(4)], 2), noise(96, 64)
    conversations = [[user(noise(32, 24, seed), large, "a", clip)] for seed in range(6)]
    with Server(save_vision_checkpoint(tmp_path), *flags) as server, ThreadPoolExecutor(6) as pool:

        def sample(messages):
            return server.call(CHAT, messages=messages, **FIELDS | CHAT_FIELDS)["choices"]

        together = list(pool.map(sample, conversations))
        assert together == [sample(each) for each in conversations]


@pytest.mark.parametrize(
    "flags", [(), (COLD, "--mm-processor-cache-gb", 0)], ids=["cached", "encoded again"]
)
@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_preemption_changes_nothing(models, name, flags):
    model, messages = models(name), [user(noise(24, 16), "a", noise(16, 32))]
    fields = {"n": 5, "max_tokens": 100, "top_logprobs": 0}
    with model.serve("--kv-cache-memory-bytes", model.small_cache, *flags) as server:
        actual = model.sample(server, messages, **fields)
        assert metric(server, "num_preemptions_total") > 0
    assert actual == model.sample(model.warm, messages, **fields)


@pytest.mark.parametrize("text", ["", PREFACE], ids=["inside", "after"])
@pytest.mark.parametrize("name", MODELS)
def test_cached_prefix_that_ends_inside_or_after_an_image(models, name, text):
    # The second request shows where they branch, which a recurrent state needs to be told.
    image = noise(88, 56, seed=len(text))
    *_, reply = (models(name).ask(image, text + end * 20, noise(16, 24)) for end in "!#$")
    after = places_of_images(reply)[11 * 7 - 1] + 1
    assert cached_in(reply) == (after + 1 + len(text)) // UNIT * UNIT
    assert (cached_in(reply) > after) if text else (UNIT < cached_in(reply) < after)


@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_different_images_of_as_many_tokens_share_only_the_text_before_them(models, name):
    image = noise(64, 48)
    touched = image.copy()
    touched.putpixel((63, 47), (0, 0, 0))
    reshaped = Image.frombytes("RGB", (48, 64), image.tobytes())
    for each in [image, noise(64, 48, 1), touched, reshaped]:
        reply = models(name).ask(PREFACE, each, PREFACE)
        assert cached_in(reply) <= places_of_images(reply)[0]
    assert cached_in(reply) > 0
    assert cached_in(models(name).ask(PREFACE, image, PREFACE)) > places_of_images(reply)[-1]


def test_a_repeated_image_is_encoded_once(models):
    server, image = models("dense").warm, noise(40, 40, 10)
    assert encodings(server, image, "a", image, n=3, prompt_logprobs=0) == 1
    assert encodings(server, "elsewhere", image) == 0
    assert encodings(server, image, noise(40, 40, 11)) == 1


def test_without_room_for_encodings_the_prefix_cache_spares_the_tower(models):
    image = noise(40, 40)
    with models("dense").serve("--mm-processor-cache-gb", 0) as server:
        assert encodings(server, image, PREFACE, n=3) == 1
        assert encodings(server, image, PREFACE, n=3) == 0
        assert encodings(server, "elsewhere", image) == 1


def test_choices_share_an_encoding_without_any_cache(models):
    assert encodings(models("dense").cold, noise(40, 40), n=3) == 1


def test_salts_share_neither_prefixes_nor_encodings(models):
    model, image = models("dense"), noise(40, 40, 12)
    for salt, is_new in [(None, True), ("a", True), ("b", True), ("a", False)]:
        assert encodings(model.warm, salt or "", image, cache_salt=salt) == is_new
    cached = [cached_in(model.ask(image, PREFACE, cache_salt=salt)) for salt in "cdc"]
    assert cached[0] == cached[1] == 0 < cached[2]

"""Adapters share batches and a cache, and each request gets the bits that it would get alone."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.adapters import (
    CONFIG,
    TENSORS,
    UPDATING,
    load_adapter,
    lora_flags,
    save_adapter,
    served_names,
)
from harness.checkpoints import save_checkpoint
from harness.editing import editing_json, editing_tensors
from harness.logits import instruction_sets, random_prompt
from harness.program import Server

BASE = "base"
MODELS = [BASE, "plain", "dora", "saved"]
REQUESTS = [(model, length) for length in (1, 7, 150) for model in MODELS]
# Exact logprobs of a sampled reply show any change.
FIELDS = {"temperature": 1, "seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 3}
WEIGHTS = {"bfloat16": (), "int4": ("--quantization", "int4")}


def ask(server, model, length):
    body = {"model": model, "prompt": random_prompt(length), **FIELDS}
    return server.call("/v1/completions", **body)


def answer(server, model, length):
    return ask(server, model, length)["choices"]


class Baseline:
    """Each request's answer, alone and cold. The base model's comes from a server without LoRA."""

    def __init__(self, folder, adapters, flags):
        self.arguments = (folder, "--served-model-name", BASE, "--threads", 1, *flags)
        self.adapters = adapters
        cold = "--no-enable-prefix-caching"
        with Server(*self.arguments, cold) as bare, self.serve(cold, isa="portable") as server:
            self.answers = {
                (model, length): answer(bare if model == BASE else server, model, length)
                for model, length in REQUESTS
            }
        assert len({str(one) for one in self.answers.values()}) == len(REQUESTS)

    def serve(self, *flags, isa=None, **more):
        flags = (*lora_flags(self.adapters | more), *flags)
        return Server(*self.arguments, *flags, env={"ISOLINE_ISA": isa, **UPDATING})

    def assert_same_at_once(self, server):
        mixed = random.Random(0).sample(REQUESTS * 2, 2 * len(REQUESTS))
        with ThreadPoolExecutor(len(mixed)) as pool:
            actual = list(pool.map(lambda request: answer(server, *request), mixed))
        assert actual == [self.answers[request] for request in mixed]


@pytest.fixture(scope="module")
def baseline(request, tiny_checkpoint, tiny_adapters):
    return Baseline(tiny_checkpoint, tiny_adapters, WEIGHTS[getattr(request, "param", "bfloat16")])


on_each_format = pytest.mark.parametrize("baseline", WEIGHTS, indirect=True)


@on_each_format
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--max-loras 3 --threads 3", marks=pytest.mark.sanitize),
        "--max-loras 3 --max-num-batched-tokens 13",
        "--max-loras 2 --max-cpu-loras 3 --max-num-seqs 5",
        pytest.param("--max-loras 1", marks=pytest.mark.sanitize),
    ],
)
def test_neighbours_change_nothing(baseline, flags):
    with baseline.serve(*flags.split()) as server:
        baseline.assert_same_at_once(server)


@on_each_format
@pytest.mark.parametrize("isa", instruction_sets())
def test_instruction_set_changes_nothing(baseline, isa):
    with baseline.serve("--max-loras", 3, "--self-check", "full", isa=isa) as server:
        baseline.assert_same_at_once(server)


@pytest.mark.sanitize
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_trained_tokens_reach_only_their_own_requests(tmp_path, tied, weights):
    folder = save_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    # Two ranks each hold half of the vocabulary, so some of these rows are on either.
    tokens = [330, *random_prompt(1), *random_prompt(7)[:2], 200]
    indices = [tokens, {"lm_head": tokens}, {"embed_tokens": tokens[::-1], "lm_head": [170, 3]}]
    adapters = {
        name: save_adapter(tmp_path / name, folder, seed, trainable_token_indices=indices[seed])
        for seed, name in enumerate(MODELS[1:])
    }
    baseline = Baseline(folder, adapters, WEIGHTS[weights])
    for ranks in [1, 2]:
        with baseline.serve("--max-loras", 3, "-tp", ranks, "--self-check", "full") as server:
            baseline.assert_same_at_once(server)


def test_preemption_among_adapters_that_take_turns_changes_nothing(baseline):
    # The cache admits one request's sequences while they are short, and cannot hold them grown.
    body = FIELDS | {"prompt": [random_prompt(length) for length in (3, 9, 14)], "max_tokens": 70}

    def grown(model):
        return server.call("/v1/completions", model=model, **body)["choices"]

    with baseline.serve() as server:
        expected = [grown(model) for model in MODELS]
    small = ("--max-loras", 2, "--kv-cache-memory-bytes", 250_000, "--max-model-len", 100)
    with baseline.serve(*small) as server, ThreadPoolExecutor(len(MODELS)) as pool:
        assert list(pool.map(grown, MODELS)) == expected
        assert "preempted" in server.log


def test_prefixes_and_fingerprints_go_by_an_adapters_content(baseline, tiny_adapters, tmp_path):
    twin = shutil.copytree(tiny_adapters["plain"], tmp_path / "twin")
    fingerprints = {}

    def reuses(name, content):
        reply = ask(server, name, 150)
        assert reply["choices"] == baseline.answers[content, 150]
        assert reply["model"] == name
        fingerprints.setdefault(content, set()).add(reply["system_fingerprint"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with baseline.serve(twin=twin) as server:
        assert not reuses("plain", "plain")
        assert not reuses("dora", "dora")
        assert not reuses(BASE, BASE)
        assert reuses("plain", "plain")  # Though its weights were evicted.
        assert reuses("twin", "plain")
        load_adapter(server, "twin", tiny_adapters["saved"], load_inplace=True)
        assert not reuses("twin", "saved")
        assert reuses("saved", "saved")
    assert [len(each) for each in fingerprints.values()] == [1] * 4
    assert len(set.union(*fingerprints.values())) == 4


@pytest.mark.parametrize("change", ["one value", "alpha"])
def test_the_least_change_in_the_same_folder_is_new_content(baseline, tmp_path, change):
    folder = shutil.copytree(baseline.adapters["plain"], tmp_path / "draft")
    with baseline.serve(draft=folder) as server:
        before = ask(server, "draft", 150)
        if change == "alpha":
            with editing_json(folder / CONFIG) as config:
                config["lora_alpha"] += 1
        else:
            with editing_tensors(folder / TENSORS) as tensors:
                tensors[max(tensors)][-1, -1] += 1
        load_adapter(server, "draft", folder, load_inplace=True)
        after = ask(server, "draft", 150)
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert after["system_fingerprint"] != before["system_fingerprint"]
    assert after["choices"] != before["choices"]


def test_a_thousand_adapters_take_turns(baseline):
    contents = {f"n{i}": MODELS[1 + i % 3] for i in range(1000)}
    folders = {name: baseline.adapters[content] for name, content in contents.items()}
    with baseline.serve("--max-loras", 2, "--max-cpu-loras", 4, **folders) as server:
        assert set(served_names(server)) == {*MODELS, *contents}
        names = list(contents)[::20]
        with ThreadPoolExecutor(len(names)) as pool:
            actual = list(pool.map(lambda name: answer(server, name, 7), names))
    assert actual == [baseline.answers[contents[name], 7] for name in names]

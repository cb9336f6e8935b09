"""Which tokens are chosen, against transformers' generate() and its logits processors."""

import collections

import pytest
import torch
import transformers

from harness.program import Server, refusal
from harness.steering import encode, load_reference, logits_of, variant

PROMPT = encode("The quick brown fox")
LENGTH = 40


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return load_reference(tiny_checkpoint)


def sample(server, **fields):
    body = {"max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True, **fields}
    return server.call("/v1/completions", prompt=PROMPT, **body)["choices"][0]["token_ids"]


def generate(reference, **options):
    tokens = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=LENGTH, eos_token_id=None, do_sample=False, **options
    )
    return tokens[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"temperature": 0}, {}),
        ({"temperature": 1e-6}, {}),
        ({"temperature": 5, "top_k": 1}, {}),
        ({"top_p": 1e-9}, {}),
        ({"temperature": 5, "top_p": 0}, {}),
        ({"min_p": 1}, {}),
        ({"temperature": 0, "repetition_penalty": 1.3}, {"repetition_penalty": 1.3}),
        ({"temperature": 0, "repetition_penalty": 0.7}, {"repetition_penalty": 0.7}),
        (
            {"temperature": 0, "logit_bias": {"70": 2.5, "80": 2}, "repetition_penalty": 1.5},
            {"sequence_bias": [[[70], 2.5], [[80], 2.0]], "repetition_penalty": 1.5},
        ),
        (
            {"temperature": 0, "allowed_token_ids": [9, 70, 300, 70]},
            {"prefix_allowed_tokens_fn": lambda *_: [9, 70, 300]},
        ),
    ],
)
def test_greedy_replies_are_those_of_generate(server, reference, fields, options):
    assert sample(server, **fields) == generate(reference, **options)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.4), (-1, 0.3), (2, -0.5)])
def test_presence_and_frequency_follow_the_formula_of_openai(
    server, reference, presence, frequency
):
    # Few tokens, so that they recur; and those of the prompt, which must not count.
    allowed = [*PROMPT, 70, 80, 90]

    def penalize(tokens, logits):
        counts = torch.bincount(tokens[0, len(PROMPT) :], minlength=logits.shape[1])
        return logits - counts * frequency - (counts > 0) * presence

    expected = generate(
        reference, logits_processor=[penalize], prefix_allowed_tokens_fn=lambda *_: allowed
    )
    fields = {"temperature": 0, "allowed_token_ids": allowed}
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    assert sample(server, **fields, **penalties) == expected != sample(server, **fields)


def test_a_logit_bias_is_clamped_to_a_hundred(server):
    def reply(first, second):
        return sample(server, seed=1, logit_bias={"70": first, "80": second})

    assert reply(1e30, 101) == reply(100, 100)
    assert set(reply(100, 100)) == {70, 80}


# In vLLM's order.
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 5},
        {"top_k": 8, "temperature": 0.5},
        {"top_k": 8, "temperature": 3.0},
        {"top_p": 0.25},
        {"top_p": 0.6, "temperature": 0.5},
        {"min_p": 0.4},
        {"min_p": 0.2, "temperature": 0.6},
        {"top_k": 20, "top_p": 0.5},
        {"min_p": 0.25, "top_k": 30, "top_p": 0.7, "temperature": 0.8},
    ],
    ids=str,
)
def test_draws_have_the_support_and_the_odds_of_transformers(server, reference, fields):
    logits = logits_of(reference, PROMPT)[-1:]
    for name, warper in WARPERS.items():
        if name in fields:
            logits = warper(fields[name])(None, logits)
    draws = 1024
    means = {i: draws * p for i, p in enumerate(logits[0].softmax(-1).tolist()) if p > 0}

    body = {"prompt": PROMPT, "n": draws, "seed": 0, "max_tokens": 1, "return_token_ids": True}
    choices = server.call("/v1/completions", **body, **fields)["choices"]
    counts = collections.Counter(choice["token_ids"][0] for choice in choices)
    assert counts.keys() == means.keys()
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in means.items())
    p_value = torch.special.gammaincc(*torch.tensor([len(means) - 1, chi_square]) / 2)
    assert p_value > 1e-4


def test_a_seed_repeats_a_reply(server):
    seeds = [0, 1, -2, 2**63 - 1, -(2**63)]
    replies = [tuple(sample(server, seed=seed)) for seed in seeds]
    assert replies == [tuple(sample(server, seed=seed)) for seed in seeds]
    assert len(set(replies)) == len(seeds)


@pytest.mark.parametrize("seed", [None, -1])
def test_replies_without_a_seed_differ(server, seed):
    assert sample(server, seed=seed) != sample(server, seed=seed)


def test_the_seed_flag_repeats_a_whole_run(tiny_checkpoint):
    def replies(*flags):
        with Server(tiny_checkpoint, *flags) as server:
            return sample(server), sample(server), sample(server, seed=5)

    first, other = replies("--seed", 1), replies("--seed", 2)
    assert first == replies("--seed", 1)
    assert first[1] != first[0] != other[0]
    assert first[2] == other[2]
    assert replies() != replies()


NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
DEFAULTS = {"temperature": 0.8, "top_k": 12, "top_p": 0.8, "min_p": 0.25, "repetition_penalty": 1.5}


@pytest.fixture(scope="module")
def opinionated(tiny_checkpoint, tmp_path_factory):
    files = {"generation_config.json": {**DEFAULTS, "max_new_tokens": 7}}
    return variant(tiny_checkpoint, tmp_path_factory.mktemp("opinionated"), files)


def test_the_generation_config_fills_in_what_a_request_leaves_out(server, opinionated):
    with Server(opinionated, "--dtype", "float32") as own:
        expected = sample(server, seed=1, **DEFAULTS)
        assert sample(own, seed=1) == expected
        assert sample(own, seed=1, max_tokens=None) == expected[:7]
        for name, value in NEUTRAL.items():
            overridden = sample(server, seed=1, **DEFAULTS | {name: value})
            assert sample(own, seed=1, **{name: value}) == overridden != expected, name


def test_the_generation_config_may_be_ignored(server, opinionated):
    with Server(opinionated, "--dtype", "float32", "--generation-config", "vllm") as own:
        assert sample(own, seed=1) == sample(server, seed=1, **NEUTRAL)


def test_the_generation_config_may_come_from_another_folder(server, tiny_checkpoint, opinionated):
    with Server(tiny_checkpoint, "--dtype", "float32", "--generation-config", opinionated) as own:
        # As in vLLM, the max_new_tokens of a folder that the operator names is a limit.
        assert sample(own, seed=1) == sample(server, seed=1, max_tokens=7, **DEFAULTS)


def test_a_bad_or_missing_generation_config_stops_the_start(tiny_checkpoint, tmp_path):
    assert "generation_config.json" in refusal(tiny_checkpoint, "--generation-config", tmp_path)
    variant(tiny_checkpoint, tmp_path, {"generation_config.json": {"top_p": 7}})
    assert "generation_config.json: top_p" in refusal(tmp_path)

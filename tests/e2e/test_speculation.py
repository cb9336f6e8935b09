"""Speculation changes no bit of a reply, and its drafts are those that each method should make."""

import functools
import json

import pytest
import torch

from harness import pairwise
from harness.adapters import ENDS, PROJECTIONS, lora_flags, save_adapter
from harness.checkpoints import load_model, save_checkpoint
from harness.compiled import compile_model
from harness.logits import SMALL_VOCABULARY, assert_identical, random_prompt, serve, traces
from harness.program import Server, misuse, refusal, run
from harness.ranks import Cluster, mpirun
from harness.speculation import OFF, Predictor, draft_counts, speculating
from harness.vision import noise, save_vision_checkpoint, user
from harness.watching import metric

SMALL = {"vocab_size": SMALL_VOCABULARY}
# Among so few tokens, any drafter is often right and often wrong.
FEW = [7, 19, 40]
PROMPTS = [random_prompt(length) for length in (1, 50, 240, 17)]
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.05, "seed": 7}
FIELDS = {"greedy": {"allowed_token_ids": FEW}, "sampled": SAMPLING | {"allowed_token_ids": FEW}}
AXES = {
    "family": ["qwen3", "qwen3_5", "qwen3_next"],
    "method": ["ngram", "dense draft", "hybrid draft", "mtp"],
    "sampling": list(FIELDS),
    "format": ["--dtype float32", "--dtype bfloat16", "-q int4 --kv-cache-dtype fp8"],
    "adapter": [False, True],
    "ranks": ["-tp 1", "-tp 3", "-tp 2 -pp 2"],
    "limit": ["", "--max-num-batched-tokens 7", "--num-gpu-blocks-override 40 --max-model-len 300"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By family: its folder, which holds an adapter, and its predictor if it has one."""

    @functools.cache
    def save(family):
        folder = save_checkpoint(tmp_path_factory.mktemp(family), family, torch.float32, **SMALL)
        save_adapter(folder / "tuned", folder, target_modules=PROJECTIONS[:4] + ENDS)
        return folder, None if family == "qwen3" else Predictor(family, **SMALL).add_to(folder)

    return save


def flags_for(method, saved, drafts=3):
    if method.endswith("draft"):
        model = saved("qwen3" if method == "dense draft" else "qwen3_5")[0]
        return speculating("draft_model", model=str(model), num_speculative_tokens=drafts)
    return speculating(method, num_speculative_tokens=drafts)


def assert_some_were_taken(server):
    _, checked, taken = draft_counts(server)
    assert 0 < taken <= checked


CELLS = pairwise.cover(AXES, [{"family": "qwen3", "method": "mtp"}])


@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[pytest.mark.sanitize] * (i < 6)) for i, cell in enumerate(CELLS)],
    ids=lambda cell: "-".join(map(str, cell.values())),
)
def test_it_changes_no_bit(saved, cell):
    folder = saved(cell["family"])[0]
    flags, fields = cell["format"].split(), FIELDS[cell["sampling"]] | {"prompt_logprobs": None}
    if cell["adapter"]:
        flags += lora_flags({"tuned": folder / "tuned"})
        fields |= {"model": "tuned"}
    with serve(folder, *flags, *OFF) as server:
        expected = traces(server, PROMPTS, 40, **fields)
        # These go on from what the steps with drafts have left in the cache.
        longer = [one.tokens for one in expected]
        continued = traces(server, longer, 8, **fields)
        assert draft_counts(server) == (0, 0, 0)
    flags += [*cell["ranks"].split(), *cell["limit"].split(), *flags_for(cell["method"], saved)]
    with serve(folder, *flags) as server:
        assert_identical(traces(server, PROMPTS, 40, **fields), expected)
        assert_identical(traces(server, longer, 8, **fields), continued)
        assert_some_were_taken(server)
        assert metric(server, "kv_cache_usage_perc") == 0


def expected_counts(tokens, prompt, most, guess):
    rounds = checked = taken = 0
    length = prompt + 2  # The first token has no drafts after it.
    while count := min(most, max(len(tokens) - length - 1, 0)):
        drafts, right = guess(length, count), 0
        while right < len(drafts) and drafts[right] == tokens[length + right]:
            right += 1
        rounds, checked, taken = rounds + bool(drafts), checked + len(drafts), taken + right
        length += right + 1
    return rounds, checked, taken


def assert_drafts_are(server, guesser):
    """The counts of drafts depend on every one of them that came before a wrong one.

    Two random models may hardly ever agree on some few tokens, so others follow until they have.
    """
    for i in range(40):
        before, length = draft_counts(server), 66 + 4 * i
        prompt = random_prompt(64) + random_prompt(length)[64:]  # Most is found in the cache.
        allowed = [token + i for token in FEW]
        (one,) = traces(server, [prompt], 50, allowed_token_ids=allowed, prompt_logprobs=None)
        counts = tuple(b - a for a, b in zip(before, draft_counts(server), strict=True))
        assert counts == expected_counts(one.tokens, length, 3, guesser(one.tokens, allowed))
        _, checked, taken = draft_counts(server)
        if i >= 2 and min(taken, checked - taken) >= 40:
            return
    raise AssertionError(f"{taken} of {checked} drafts were right, which shows too little")


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_5", "--max-num-batched-tokens 13"), ("qwen3_next", "-tp 2 -pp 2")],
)
def test_mtp_drafts_as_the_reference_does(saved, family, flags):
    folder, predictor = saved(family)
    # At the end of a shared prefix, the head has seen another prompt's next token.
    flags = [*flags.split(), "--no-enable-prefix-caching"]
    with serve(folder, *flags, *flags_for("mtp", saved)) as server:
        assert_drafts_are(server, predictor.guesser)


@pytest.mark.parametrize(("method", "family"), [("dense", "qwen3"), ("hybrid", "qwen3_5")])
def test_a_draft_model_drafts_as_transformers_does(saved, method, family):
    model = load_model(saved(family)[0])

    @torch.no_grad()
    def guess(tokens, allowed, length, count):
        tokens = tokens[:length]
        for _ in range(count):
            logits = model(torch.tensor([tokens])).logits[0, -1]
            tokens = [*tokens, allowed[logits[allowed].argmax()]]
        return tokens[length:]

    with serve(saved("qwen3_next")[0], *flags_for(f"{method} draft", saved)) as server:
        assert_drafts_are(server, lambda *given: functools.partial(guess, *given))


def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(saved):
    with serve(saved("qwen3")[0], *flags_for("dense draft", saved, 5)) as server:
        traces(server, PROMPTS[1:2], 33, **SAMPLING)
        assert draft_counts(server) == (5, 25, 25)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "(ab|ac){20,30}d"}},
        {"allowed_token_ids": [70, 71], "stop": ["dede", "edd"], "min_tokens": 21},
        {"allowed_token_ids": [70, 71, 72], "stop_token_ids": [72], "min_tokens": 30},
        {"allowed_token_ids": [70, 71, 72], "bad_words": ["de"], "n": 3, "prompt_logprobs": 1},
    ],
    ids=["grammar", "stop", "stop token", "bad words"],
)
def test_a_reply_ends_and_is_constrained_as_without_it(tiny_checkpoint, fields):
    replies = []
    for flags in (OFF, speculating("ngram", prompt_lookup_min=1)):
        with Server(tiny_checkpoint, *flags) as server:
            body = {"prompt": "abacab", "max_tokens": 80, "seed": 3, "logprobs": 2} | fields
            replies.append(server.call("/v1/completions", **body)["choices"])
            if flags != OFF:
                assert_some_were_taken(server)
    assert replies[0] == replies[1]


def test_drafts_after_a_picture(tmp_path):
    folder = save_vision_checkpoint(tmp_path, "qwen3_vl", torch.bfloat16)
    body = {"messages": [user("a", noise(45, 27), "b")], "max_tokens": 40, "logprobs": True}
    replies = []
    for flags in (OFF, speculating("ngram")):
        with Server(folder, *flags) as server:
            reply = server.call("/v1/chat/completions", **body | FIELDS["sampled"])
            replies.append(reply["choices"])
            if flags != OFF:
                assert_some_were_taken(server)
    assert replies[0] == replies[1]


@pytest.mark.parametrize("method", ["mtp", "dense draft"])
def test_across_processes(saved, method):
    folder, fields = saved("qwen3_5")[0], FIELDS["sampled"]
    with serve(folder, *flags_for(method, saved)) as server:
        expected, counts = traces(server, PROMPTS[2:3], 30, **fields), draft_counts(server)
    with Cluster(mpirun(4), folder, "-pp", 2, *flags_for(method, saved)) as server:
        assert_identical(traces(server, PROMPTS[2:3], 30, **fields), expected)
        assert draft_counts(server) == counts


def test_a_compiled_model_keeps_its_head_if_asked_to(saved, tmp_path):
    folder, flags = saved("qwen3_next")[0], flags_for("mtp", saved)
    with serve(folder, "-q", "int8", *OFF) as server:
        expected = traces(server, PROMPTS[:2], 30, **FIELDS["sampled"])
    compiled = compile_model(folder, tmp_path / "with", "-q", "int8", *flags)
    for asked in (OFF, flags):
        with serve(compiled, *asked) as server:
            assert_identical(traces(server, PROMPTS[:2], 30, **FIELDS["sampled"]), expected)
            assert any(draft_counts(server)) == (asked == flags)
    without = compile_model(folder, tmp_path / "without")
    assert "compiling without this flag" in refusal(without, *flags)
    for is_stale in (True, False):
        with serve(folder, "--compiled-model-path", without, *flags) as server:
            assert ("it lacks the MTP head; compiling" in server.log) == is_stale


def test_ngram_is_on_by_default(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        server.complete([9] * 20, max_tokens=100, allowed_token_ids=[9])
        assert_some_were_taken(server)


def test_inference_demo_takes_a_draft_model(tiny_checkpoint):
    command = ["run", "--model-path", tiny_checkpoint, "--prompt", "The dog", "--seq-len", 40]
    draft = ["--draft-model-path", tiny_checkpoint, "--speculation-length", 5]
    result = run(*command, *draft, "--enable-fused-speculation")
    assert "up to 4 drafts from" in result.stderr
    assert (result.returncode, result.stdout) == (0, run(*command).stdout)


def test_a_method_that_the_model_cannot_serve(saved, tiny_checkpoint, tmp_path):
    assert "qwen3 has none" in refusal(tiny_checkpoint, *speculating("mtp"))
    stripped = save_checkpoint(tmp_path, "qwen3_5_text")
    assert "needs the mtp tensors" in refusal(stripped, *speculating("mtp"))
    message = refusal(tiny_checkpoint, *flags_for("dense draft", saved))
    assert "vocabulary of 67 tokens, and the model has 331" in message


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "guess"}, "ngram, draft_model, mtp, none"),
        ({"num_speculative_token": 3}, "did you mean num_speculative_tokens"),
        ({"num_speculative_tokens": 65}, "64"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min"),
    ],
)
def test_a_wrong_config(config, named):
    assert named in misuse("--speculative-config", json.dumps(config))

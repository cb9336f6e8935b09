"""Sliding-window layers free what they have passed, and no bit changes."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.checkpoints import save_checkpoint
from harness.gpu import PORTABLE, UNCHECKED, emulated
from harness.logits import FLOAT32_TOLERANCE, errors, serve, trace, transformers_logits
from harness.prefixes import COLD, PATH, reused, same_reply, token_source
from harness.program import Server
from harness.speculation import OFF, draft_counts, speculating
from harness.watching import metric

WINDOW = 100
WHOLE_HISTORY = "--disable-hybrid-kv-cache-manager"
SHORT_STEPS = ("--max-num-batched-tokens", 48)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Five layers in six have the window, as in Gemma 3."""
    types = ["sliding_attention"] * 5 + ["full_attention"]
    config = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": types}
    config |= {"num_hidden_layers": 6, "max_position_embeddings": 2**17}
    return save_checkpoint(tmp_path_factory.mktemp("model"), dtype=torch.float32, **config)


@pytest.fixture(scope="module")
def plain(model):
    with Server(model, WHOLE_HISTORY, COLD, *OFF, "--max-model-len", 16_384) as server:
        yield server


def cache_of(tokens):
    return "--num-gpu-blocks-override", tokens // 16


def longest(server):
    return server.get("/v1/models").json()["data"][0]["max_model_len"]


def test_the_same_memory_holds_over_four_times_the_context(model, plain):
    with (
        Server(model, *cache_of(2048), WHOLE_HISTORY) as before,
        Server(model, *cache_of(2048)) as after,
    ):
        sizes = {re.search(r"may grow to (.*?) \(", each.log)[1] for each in (before, after)}
        assert len(sizes) == 1
        assert longest(after) >= 4 * longest(before) == 4 * 2048
        prompt = token_source(0)(longest(after) - 6)
        assert reused(after, plain, prompt) == 0
        assert reused(after, plain, prompt) == (len(prompt) - 1) // 16 * 16
        assert metric(after, "num_preemptions_total") == 0


def test_logits_are_transformers_long_after_blocks_were_reused(model):
    with serve(model, *cache_of(384), *SHORT_STEPS) as server:
        actual = trace(server, token_source(1)(600))
    assert errors(actual.rows, transformers_logits(model, actual.tokens)).max() < FLOAT32_TOLERANCE


def test_a_branch_is_reused_while_its_window_is_cached(model, plain):
    tokens = token_source(2)
    trunk = tokens(900)
    with Server(model, *SHORT_STEPS, "--max-model-len", 1024) as roomy:
        reused(roomy, plain, trunk)
        for shared in (20, 128, 333, 899):
            assert reused(roomy, plain, trunk[:shared] + [4] + tokens(9)) == shared // 16 * 16
    with Server(model, *SHORT_STEPS, *cache_of(384)) as tight:
        reused(tight, plain, trunk)
        assert reused(tight, plain, trunk + tokens(9)) == 896
        assert reused(tight, plain, trunk[:333] + [4] + tokens(9)) == 0


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(speculating("ngram", prompt_lookup_min=1), marks=pytest.mark.sanitize),
        speculating("draft_model", model="ITSELF", num_speculative_tokens=5),
        ("--async-scheduling", "--tensor-parallel-size", 2, "--pipeline-parallel-size", 2),
    ],
    ids=["ngram", "draft model", "async on four ranks"],
)
def test_a_crowd_in_a_small_cache_gets_the_same_bits(model, plain, flags):
    flags = [str(each).replace("ITSELF", str(model)) for each in flags]
    tokens = token_source(3)
    trunk = tokens(400)
    prompts = [trunk[:shared] + tokens(30) for shared in (0, 70, 70, 200, 390, 400, 5, 64)]
    with Server(model, *cache_of(640), *SHORT_STEPS, *flags) as server:
        ask = functools.partial(same_reply, server, plain, PATH, max_tokens=200)
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(lambda prompt: ask(prompt=prompt), prompts))
        assert metric(server, "num_preemptions_total") > 0
        assert "--speculative-config" not in flags or draft_counts(server)[1] > 0


def test_the_gpu_frees_its_windows_too(model, plain):
    prompt = token_source(4)(330)
    flags = [*PORTABLE, *UNCHECKED, *cache_of(320), "--max-num-batched-tokens", 64]
    with Server(model, *flags, env=emulated()) as server:
        assert [reused(server, plain, prompt) for _ in range(2)] == [0, 320]

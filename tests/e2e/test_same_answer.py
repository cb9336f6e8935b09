"""A sequence's logits depend on its tokens alone, to the bit."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.adapters import ENDS, PROJECTIONS, lora_flags, save_adapter
from harness.checkpoints import save_checkpoint
from harness.dialects import DIALECTS
from harness.logits import (
    SMALL_VOCABULARY,
    assert_identical,
    instruction_sets,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
)
from harness.speculation import OFF, speculating
from harness.twins import make_twins
from harness.watching import metric

# While decoding, these cross the end of a cache block and the split at position 256.
PROMPTS = [random_prompt(length) for length in (1, 50, 250, 17)]
NEW_TOKENS = 24
SAMPLING = {"temperature": 1.3, "top_k": 50, "top_p": 0.95, "frequency_penalty": 0.5, "seed": 7}

SETTINGS = [
    ("--max-num-batched-tokens", 1),
    ("--max-num-batched-tokens", 7),
    ("--max-num-batched-tokens", 100),
    ("--max-num-seqs", 1),
    ("--max-num-seqs", 3),
    ("--async-scheduling", "--max-num-batched-tokens=100"),
    ("--threads", 2),
    ("--threads", 5),
    ("--tensor-parallel-size", 4),
    ("--pipeline-parallel-size", 2),
    speculating("ngram", prompt_lookup_min=1),
]

# The dialect, the flags, and a size of cache that holds some 500 tokens.
MODELS = {
    "bfloat16": (None, "--dtype bfloat16", 250_000),
    "float32": (None, "--dtype float32", 500_000),
    "fp8": ("ct-kv-head", "--kv-cache-dtype fp8_e4m3", 125_000),
    "int4": (None, "--quantization int4 --kv-cache-dtype fp8_e5m2", 125_000),
    "int8": (None, "--quantization int8 --kv-cache-dtype int8", 200_000),
    "mixed": ("ct-mixed", "--activation-bits 16", 180_000),
    "nvfp4": ("ct-nvfp4", "", 180_000),
    "lora": (None, "--quantization int4", 250_000),
    "hybrid": (None, "--quantization int4 --kv-cache-dtype fp8_e4m3", 150_000),
}
ADAPTER = {"r": 13, "use_dora": True, "target_modules": PROJECTIONS + ENDS}


class Baseline:
    """Each prompt's sampled continuation, computed alone and cold by the portable kernels."""

    def __init__(self, folder, flags, small_cache, adapter=None):
        self.folder = folder
        self.flags = flags.split() + list(lora_flags({"tuned": adapter}) if adapter else ())
        self.model = "tuned" if adapter else str(folder)
        self.small_cache = small_cache
        with self.serve("--no-enable-prefix-caching", *OFF, isa="portable") as server:
            self.traces = [self.sample(server, [prompt])[0] for prompt in PROMPTS]

    def serve(self, *flags, isa=None):
        flags = (*self.flags, "--threads", 1, *flags)
        return serve(self.folder, *flags, env={"ISOLINE_ISA": isa})

    def sample(self, server, prompts, new_tokens=NEW_TOKENS, **fields):
        return traces(server, prompts, new_tokens, model=self.model, **SAMPLING | fields)


@pytest.fixture(scope="module", params=MODELS)
def baseline(request, tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2}
    config = {"vocab_size": SMALL_VOCABULARY, "attention_bias": True}
    config |= {"family": "qwen3_5_moe"} if request.param == "hybrid" else window
    folder = tmp_path_factory.mktemp("model")
    dialect, flags, small_cache = MODELS[request.param]
    if dialect:
        make_twins(DIALECTS[dialect], folder, **config)
    else:
        save_checkpoint(folder, **config)
    adapter = save_adapter(folder / "tuned", folder, **ADAPTER) if request.param == "lora" else None
    return Baseline(folder, flags, small_cache, adapter)


@pytest.mark.parametrize(("flag", "value"), SETTINGS)
def test_setting_changes_nothing_in_a_batch(baseline, flag, value):
    with baseline.serve(flag, value) as server:
        assert_identical(baseline.sample(server, PROMPTS), baseline.traces)


@pytest.mark.parametrize("isa", instruction_sets())
def test_instruction_set_changes_nothing(baseline, isa):
    with baseline.serve(isa=isa) as server:
        assert re.search(rf"device: .*\b{isa}\b", server.log)
        assert_identical(baseline.sample(server, PROMPTS), baseline.traces)


def test_prefill_equals_decode(baseline):
    with baseline.serve() as server:
        for expected in baseline.traces:
            actual = prefill(server, expected.tokens, model=baseline.model)
            np.testing.assert_array_equal(actual, expected.rows)


def test_skipping_the_prompts_logits_changes_nothing(baseline):
    with baseline.serve() as server:
        actual = baseline.sample(server, PROMPTS, prompt_logprobs=None)
    for one, expected in zip(actual, baseline.traces, strict=True):
        np.testing.assert_array_equal(one.rows, expected.rows[-NEW_TOKENS:])


@pytest.mark.parametrize("flag", ["--no-async-scheduling", "--async-scheduling"])
def test_preemption_changes_nothing(baseline, flag):
    # The cache admits several sequences while they are short, and cannot hold them as they grow.
    prompts = [random_prompt(length) for length in (3, 9, 14, 20)]
    with baseline.serve() as server:
        expected = [baseline.sample(server, [prompt], 100)[0] for prompt in prompts]
    with baseline.serve("--kv-cache-memory-bytes", baseline.small_cache, flag) as server:
        assert_identical(baseline.sample(server, prompts, 100), expected)
        assert "preempted" in server.log


def test_a_cached_prefix_changes_nothing(baseline):
    # Each prompt goes on into its own reply, so it reuses what prefill and decoding have cached.
    with baseline.serve() as server:
        baseline.sample(server, PROMPTS)
        # A recurrent state is reused only from a snapshot, which the short prompts do not get.
        for expected in (
            baseline.traces[1:3] if "recurrent state" in server.log else baseline.traces
        ):
            before = metric(server, "prefix_cache_hits_total")
            actual = trace(
                server, expected.tokens[:-1], 1, prompt_logprobs=None, model=baseline.model
            )
            assert metric(server, "prefix_cache_hits_total") > before
            np.testing.assert_array_equal(actual.rows, expected.rows[-1:])


def test_another_seed_samples_differently(baseline):
    with baseline.serve() as server:
        assert baseline.sample(server, PROMPTS[:1], seed=8)[0].tokens != baseline.traces[0].tokens


@pytest.mark.sanitize
def test_greedy_prompt_alone_and_eight_times_at_once(tiny_checkpoint):
    with serve(tiny_checkpoint, "--threads", 2) as server, ThreadPoolExecutor(8) as pool:
        alone = trace(server, PROMPTS[1], NEW_TOKENS)
        together = pool.map(lambda _: trace(server, PROMPTS[1], NEW_TOKENS), range(8))
        assert_identical(together, [alone] * 8)

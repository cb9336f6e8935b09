"""Images, recurrent state, MTP heads, adapters and the other fronts, on the emulated GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from harness.adapters import lora_flags, save_adapter
from harness.checkpoints import save_checkpoint
from harness.demo import FLOAT32, LOGITS, PROMPT
from harness.fleet import DEV_MODE, control
from harness.gpu import CUDA, PORTABLE, UNCHECKED, emulated
from harness.logits import (
    SMALL_VOCABULARY,
    assert_identical,
    errors,
    random_prompt,
    serve,
    trace,
    traces,
)
from harness.prefixes import COLD, reused
from harness.program import Server, environment, run, wait_until
from harness.python import IMPORTABLE, vllm_script
from harness.speculation import OFF, Predictor, draft_counts, speculating
from harness.vision import (
    chat_trace,
    noise,
    processed,
    save_vision_checkpoint,
    user,
    video,
    vision_logits,
    vision_model,
)
from harness.watching import metric

CONVERSATIONS = [
    [user("a", noise(45, 27), "b")],
    [user(video([noise(32, 16, seed) for seed in range(3)], 2), "c")],
]


@pytest.mark.parametrize(
    ("family", "flags", "is_adapted"),
    [("qwen3_vl", ("-tp", 2), True), ("qwen3_5_moe", ("-q", "int4"), False)],
)
def test_images_and_video_get_the_cpus_bits(tmp_path, family, flags, is_adapted):
    model, fields = save_vision_checkpoint(tmp_path, family, torch.bfloat16), {}
    if is_adapted:
        kind = transformers.AutoModelForImageTextToText
        adapter = save_adapter(model / "tuned", model, kind=kind, target_modules="all-linear")
        flags, fields = (*flags, *lora_flags({"tuned": adapter})), {"model": "tuned"}
    found = []
    for device in (("--device", "cpu"), (*PORTABLE, "--max-num-batched-tokens", 30)):
        with serve(model, *flags, *device, env=emulated(gpus=2)) as server:
            found.append([chat_trace(server, each, 3, **fields) for each in CONVERSATIONS])
    assert_identical(*found)


def test_an_images_native_logits_match_transformers_and_keep_their_bits(tmp_path):
    """Attention splits this image's patches at the 256th."""
    model, image = save_vision_checkpoint(tmp_path, dtype=torch.bfloat16), noise(72, 64)
    messages, found = [user("a", image, "b")], []
    for flags in ((), ("-tp", 3, "--max-num-batched-tokens", 50, *UNCHECKED)):
        with serve(model, *CUDA, *flags, env=emulated()) as server:
            found.append(chat_trace(server, messages, 3))
    assert_identical(found[:1], found[1:])
    inputs, tokens = processed(messages, images=[image]), found[0].tokens
    exact, rounded = (
        vision_logits(vision_model(model, dtype), inputs, tokens)
        for dtype in ("float32", "bfloat16")
    )
    assert errors(found[0].rows, exact).mean() <= errors(rounded, exact).mean()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    small = {"vocab_size": SMALL_VOCABULARY}
    folder = save_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5", **small)
    Predictor("qwen3_5", **small).add_to(folder, torch.bfloat16)
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        speculating("mtp", num_speculative_tokens=2),
        (*speculating("mtp", num_speculative_tokens=2), "-tp", 2),
        speculating("ngram", prompt_lookup_min=1),
    ],
    ids=["mtp", "mtp on two ranks", "ngram"],
)
def test_drafts_change_no_bit_of_a_hybrid(hybrid, flags):
    prompts = [random_prompt(length) for length in (3, 20)]
    fields = {"temperature": 0.8, "seed": 7, "allowed_token_ids": [7, 19, 40]}
    with serve(hybrid, *CUDA, *UNCHECKED, *OFF, env=emulated()) as server:
        expected = traces(server, prompts, 16, **fields)
    with serve(hybrid, *CUDA, *UNCHECKED, *flags, env=emulated()) as server:
        assert_identical(traces(server, prompts, 16, **fields), expected)
        _, checked, taken = draft_counts(server)
    assert 0 < taken < checked


def test_a_snapshot_changes_no_bit(hybrid):
    first, second = random_prompt(70), random_prompt(70) + random_prompt(9)
    with serve(hybrid, *CUDA, *UNCHECKED, COLD, env=emulated()) as server:
        expected = trace(server, second, 3, prompt_logprobs=None)
    with serve(hybrid, *CUDA, *UNCHECKED, env=emulated()) as server:
        trace(server, first, 1, prompt_logprobs=None)
        assert_identical([trace(server, second, 3, prompt_logprobs=None)], [expected])
        assert metric(server, "prefix_cache_hits_total") > 0


def test_adapters_and_the_base_model_share_a_batch(tiny_checkpoint, tiny_adapters):
    def ask(server, name):
        return trace(server, random_prompt(11), 8, model=name or server.model)

    names = [None, *tiny_adapters]
    flags = [*CUDA, "-q", "fp8", COLD]
    with serve(tiny_checkpoint, *flags, *UNCHECKED, env=emulated()) as server:
        base = ask(server, None)
    flags += [*lora_flags(tiny_adapters), "--max-loras", 2]
    with serve(tiny_checkpoint, *flags, env=emulated()) as server, ThreadPoolExecutor(4) as pool:
        alone = [ask(server, name) for name in names]
        assert_identical(pool.map(ask, [server] * 4, names), alone)
    assert_identical(alone[:1], [base])
    assert len({each.rows.tobytes() for each in alone}) == 4


def test_isoline_run_matches_logits(tiny_checkpoint):
    flags = [
        "--model-path",
        tiny_checkpoint,
        "--prompt",
        PROMPT,
        "--seq-len",
        24,
        *FLOAT32,
        *LOGITS,
    ]
    result = run("run", *flags, "--tp-degree", 2, env=emulated())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "device: cuda" in result.stderr


def test_the_python_api_takes_the_gpu(tiny_checkpoint, tiny_adapters, tmp_path):
    script = vllm_script(tmp_path, tiny_checkpoint, tiny_adapters["plain"])
    script.write_text(script.read_text().replace("max_tokens=256", "max_tokens=6"))
    env = environment(IMPORTABLE | emulated(gpus=2))
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert "device: cuda" in result.stderr
    with Server(tiny_checkpoint, *UNCHECKED, *lora_flags(tiny_adapters), env=emulated()) as server:
        expected = [server.complete("Hello", model=name, max_tokens=6) for name in ("plain", None)]
    assert json.loads(result.stdout) == [each["text"] for each in expected]


@pytest.mark.parametrize(("family", "loadable"), [("qwen3", 64), ("qwen3_5_text", 80)])
def test_the_hosts_memory_keeps_what_the_gpu_has_dropped(tmp_path, family, loadable):
    model, prompt = save_checkpoint(tmp_path, family), random_prompt(90)
    flags = (*PORTABLE, *UNCHECKED, "--kv-offloading-size", 0.01, "-tp", 1 + (family == "qwen3"))
    with Server(model, *flags, env=emulated() | DEV_MODE) as server, Server(model, COLD) as cold:
        reused(server, cold, prompt)
        wait_until(lambda: metric(server, "kv_cache_usage_perc") == 0)
        control(server, "/reset_prefix_cache")
        assert reused(server, cold, prompt) == loadable

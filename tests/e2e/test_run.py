"""`isoline run`: its command line, generation and benchmark."""

import copy
import json
import re
import shlex

import pytest
import torch

from harness.checkpoints import tiny_tokenizer
from harness.demo import FLOAT32, LOGITS, PROMPT, TOKENS, demo, json_after, lines_starting
from harness.program import run, without_effect
from harness.steering import encode, load_reference, variant

INFERENCE_DEMO = """
    --model-type qwen3 --task-type causal-lm run --model-path {model} --compiled-model-path out
    --torch-dtype bfloat16 --tp-degree 8 --batch-size 1 --max-context-length 16 --seq-len 32
    --enable-bucketing --pad-token-id 151645 --prompt "To be, or not to be"
    --check-accuracy-mode logit-matching --benchmark
"""
PERCENTILES = [f"latency_ms_p{percent}" for percent in [50, 90, 95, 99, 100]]


def output_lines(checkpoint, prompts, max_length):
    """What inference_demo prints for transformers' greedy generation."""
    model = load_reference(checkpoint)
    lines = f"Generating outputs...\nPrompts: {list(dict.fromkeys(prompts))}\nGenerated outputs:\n"
    for row, prompt in enumerate(prompts):
        tokens = model.generate(torch.tensor([encode(prompt)]), max_length=max_length)[0]
        lines += f"Output {row}: {tiny_tokenizer().decode(tokens, skip_special_tokens=True)}\n"
    return lines.replace("\r", "\n")  # As a pipe in text mode reads it.


@pytest.mark.sanitize
def test_inference_demos_command_works_as_typed(tiny_checkpoint, tmp_path):
    checkpoint = variant(tiny_checkpoint, tmp_path / "model", {})
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["To be"])  # So that the prompt fits in 16 tokens.
    tokenizer.save_pretrained(checkpoint)

    result = run(*shlex.split(INFERENCE_DEMO.format(model=checkpoint)), cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    shape = f"torch.Size([{32 - len(tokenizer.encode(PROMPT))}, 1, 331])"
    in_order = [
        "Expected Output: ",
        f"Expected Logits Shape: {shape}",
        "Actual Output: ",
        f"Actual Logits Shape: {shape}",
        "No divergence. Validating the remaining ",
        "Summary: Max divergence difference = ",
        "Complete Error Summary",
        "Test passes logit validation.",
        "Generating outputs...",
        "Prompts: ['To be, or not to be']",
        "Generated outputs:",
        "Output 0: To be, or not to be",
        "Benchmark completed and its result is as following",
        "Generated tokens per second: ",
    ]
    assert re.search(".*^".join(map(re.escape, in_order)), result.stdout, re.S | re.M)
    for flag in ["--enable-bucketing", "--pad-token-id"]:
        assert flag in without_effect(result.stderr)
    assert ", 8 ranks" in result.stderr
    assert "using the compiled model in out" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out", "benchmark_report.json"}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "prompt",
    [
        PROMPT,
        "[INST] a, b [/INST]",
        "[a,b]",
        "[]",
        "- an item",
        "-5",
        "--a_b means c",
        "run",
        'it\'s "so"\n\\ café',
        "'quoted'",
    ],
)
def test_prompt_is_taken_literally_and_continued_as_transformers_does(tiny_checkpoint, prompt):
    output = demo(tiny_checkpoint, *FLOAT32, prompt=prompt).stdout
    assert output == "\nSkipping accuracy check\n\n" + output_lines(tiny_checkpoint, [prompt], 32)


def test_one_prompt_fills_the_batch_and_several_take_a_row_each(tiny_checkpoint):
    flags = [*FLOAT32, "--batch-size", 2, "--max-length", 24, "--max-context-length", 20]
    for more, rows in [([], [PROMPT, PROMPT]), (["--prompt", "The dog"], [PROMPT, "The dog"])]:
        output = demo(tiny_checkpoint, *flags, *more).stdout
        assert output.endswith(output_lines(tiny_checkpoint, rows, 24))


def test_sampling_needs_do_sample_and_a_top_k(tiny_checkpoint):
    def output(*flags):
        return demo(tiny_checkpoint, "--seed", 1, *flags).stdout

    assert output("--top-k", 50, "--temperature", 2) == output("--do-sample") == output()
    assert output("--do-sample", "--top-k", 50) == output("--do-sample", "--top-k", 50) != output()


def test_long_prompt_is_cut_only_on_request(tiny_checkpoint):
    flags = ["--max-context-length", 4, *FLOAT32]
    assert "--allow-input-truncation" in demo(tiny_checkpoint, *flags, status=1).stderr
    result = demo(tiny_checkpoint, *flags, "--allow-input-truncation")
    start = tiny_tokenizer().decode(encode(PROMPT)[:4])
    assert "cutting a prompt" in result.stderr
    assert result.stdout.endswith(output_lines(tiny_checkpoint, [start], 32).split("outputs:")[1])


def test_compile_only_loads_and_stops(tiny_checkpoint):
    assert demo(tiny_checkpoint, "--compile-only", *LOGITS).stdout == ""


@pytest.mark.sanitize
def test_moot_flags_say_so_once_and_change_nothing(tiny_checkpoint):
    flags = "--context-encoding-buckets 8 16 --on-device-sampling --start_rank_id 0 --fused-qkv"
    result = demo(tiny_checkpoint, *flags.split())
    assert result.stdout == demo(tiny_checkpoint).stdout
    assert len(without_effect(result.stderr)) == 4


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--lora-ckpt-path", "a"], 2, "must be NAME:PATH"),
        (["--adapter-id", "a"], 1, "no adapter called 'a'"),
        (["--is-medusa"], 2, "--is-medusa is refused: EAGLE, Medusa"),
        (["--check-accuracy-mode", "draft-logit-matching"], 2, "refused: drafts cannot change"),
        (["--check-accuracy-mode", "vibes"], 2, "must be one of"),
        (["--no-such-flag"], 2, "--no-such-flag"),
        (["--task-type", "image-to-text"], 2, "causal-lm"),
        (["--torch-dtype", "int8"], 2, "--torch-dtype"),
        (["--batch-size", 0], 2, "--batch-size"),
        (["--prompt", "another"], 2, "2 prompts do not fit in --batch-size 1"),
        (["--max-length", 33], 2, "exceeds --seq-len 32"),
        (["--max-context-length", 33], 2, "exceeds the total length, 32"),
        (["--tol-map", "{5: 0.02}"], 2, "--tol-map must look like"),
        (["--divergence-difference-tol", "nan"], 2, "must be a number"),
        (["--report", "a.html", *TOKENS], 2, "--report needs"),
        (["--expected-outputs-path", "a"], 2, "needs --check-accuracy-mode"),
        (["--model-type", "llama"], 1, "is a qwen3 model"),
        (["--attention-dtype", "float32"], 1, "the model's own, bfloat16"),
        (["--seq-len", 2000], 1, "1024 positions"),
        (["--batch-size", 2, "--prompt", ""], 1, "a prompt is empty"),
        (["--top-p", 2], 1, "top_p"),
        (["--num-tokens-to-check", 3, *TOKENS], 1, "would check nothing"),
        (["--report", "absent/a.html", *LOGITS], 1, "cannot write absent/a.html"),
        (["--benchmark", "--benchmark-report-path", "."], 1, "cannot write ."),
    ],
)
def test_refusals(tiny_checkpoint, tmp_path, flags, status, message):
    result = demo(tiny_checkpoint, *flags, status=status, cwd=tmp_path)
    assert message in result.stderr
    assert not lines_starting("Output", result.stdout)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flags", "missing"), [(["--prompt", "a"], "--model-path"), (["--model-path", "a"], "--prompt")]
)
def test_required_flags(flags, missing):
    result = run("run", *flags)
    assert result.returncode == 2
    assert f"{missing} is required" in result.stderr


@pytest.mark.parametrize(
    ("flags", "rows", "generated", "credited"),
    [
        # Credited are the tokens of the whole run, of the prefill and of the decode steps.
        ("--max-context-length 16", 1, 16, [32, 16, 16]),
        ("--max-context-length 20 --batch-size 3", 3, 12, [96, 60, 36]),
        ("--max-context-length 16 --max-new-tokens 5 --max-batch-size 4", 1, 5, [128, 64, 20]),
        ("", 1, 16, [32, 32, 16]),
    ],
)
def test_benchmark_report(tiny_checkpoint, tmp_path, flags, rows, generated, credited):
    path = tmp_path / "report.json"
    flags = ["--benchmark", "--benchmark-report-path", path, *flags.split()]
    output = demo(tiny_checkpoint, *flags, prompt="Hi").stdout
    report = json.loads(path.read_text())
    assert json_after("Benchmark completed", output) == report
    assert list(report) == ["e2e_model", "context_encoding_model", "token_generation_model"]

    samples_per_run = [1, 1, generated - 1]
    for section, tokens, samples in zip(report.values(), credited, samples_per_run, strict=True):
        assert list(section) == [*PERCENTILES, "latency_ms_avg", "throughput"]
        latencies = [section[key] for key in PERCENTILES]
        assert latencies == sorted(latencies)
        seconds_per_run = samples * section["latency_ms_avg"] / 1000
        assert section["throughput"] == pytest.approx(tokens / seconds_per_run)

    whole, _, step = (section["latency_ms_avg"] / 1000 for section in report.values())
    rates = re.search(r"per second: (\S+) end to end, (\S+) while decoding", output).groups()
    true_rates = [rows * generated / whole, rows / step]
    assert list(map(float, rates)) == pytest.approx(true_rates, abs=0.01)


def test_benchmark_section_without_samples_is_null(tiny_checkpoint, tmp_path):
    output = demo(tiny_checkpoint, "--benchmark", "--max-context-length", 31, cwd=tmp_path).stdout
    assert json_after("Benchmark completed", output)["token_generation_model"] is None

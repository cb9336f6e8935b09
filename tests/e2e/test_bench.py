"""`isoline bench`: what it measures and how it reports, but nothing of how fast anything is."""

import json
import re

import pytest

from harness.editing import write_config
from harness.program import run

BRIEF = ["--prompt-tokens", 20, "--decode-tokens", 3, "--repeats", 2]


def bench(model, *flags):
    result = run("bench", model, *BRIEF, *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report_of(model, *flags):
    return json.loads(bench(model, "--json", *flags))


@pytest.mark.parametrize(
    ("flags", "workloads"),
    [
        # Each is a phase, sequences, depth and tokens.
        ("", ["prefill 1 0 20", "decode 1 0 3", "decode 4 0 3", "decode 16 0 3"]),
        ("--prompt-tokens 0 --batch-sizes 2 70", ["decode 2 0 3", "decode 70 0 3"]),
        (
            "--decode-tokens 0 --depths 100 1004",
            ["prefill 1 0 20", "prefill 1 100 20", "prefill 1 1004 20"],
        ),
        ("--prompt-tokens 0 --batch-sizes 2 --depths 64", ["decode 2 0 3", "decode 1 64 3"]),
    ],
)
def test_workloads(tiny_checkpoint, flags, workloads):
    results = report_of(tiny_checkpoint, *flags.split())["results"]
    assert ["{phase} {sequences} {depth} {tokens}".format(**each) for each in results] == workloads


def test_depth_of_4096_is_measured_where_it_fits(tmp_path):
    write_config(tmp_path, "llama", num_hidden_layers=1, max_position_embeddings=4116)

    def depths(*flags):
        report = report_of(tmp_path, "--load-format", "dummy", "--decode-tokens", 0, *flags)
        return {result["depth"] for result in report["results"]}

    assert depths() == {0, 4096}
    assert depths("--depths", 0) == depths("--max-model-len", 4115) == {0}


@pytest.mark.sanitize
def test_json(tiny_checkpoint):
    report = report_of(tiny_checkpoint, "--batch-sizes", 2, "--threads", 1, "--dtype", "float16")
    assert report["model"] == str(tiny_checkpoint)
    assert (report["dtype"], report["threads"], report["repeats"]) == ("float16", 1, 2)
    assert re.fullmatch(r"cpu, \w+ kernels", report["device"])
    assert list(report["machine"]) == ["bytes_per_second", "flops"]
    for result in report["results"]:
        rate = result["tokens_per_second"]
        assert rate["median"] == pytest.approx((rate["min"] + rate["max"]) / 2)
        assert result["share_of_limit"] == pytest.approx(rate["median"] / result["limit"])
        assert result["bound_by"] in ["memory", "arithmetic"]
        assert not {"profile", "distinct_experts"} & set(result)


@pytest.mark.sanitize
def test_text(tiny_checkpoint):
    output = bench(tiny_checkpoint, "--batch-sizes", 1, 2, "--depths", 70, "--threads", 2)
    machine, _, heading, *rows = output.splitlines()
    assert re.fullmatch(r"With 2 threads .* GB/s and computes \d+ GFLOPS in bfloat16\.", machine)
    assert " ".join(heading.split()) == "test tokens/s over 2 runs limit share bound by"
    row = re.compile(r"(.+?) +[\d.]+ +[\d.]+ to [\d.]+ +[\d.]+ +\d+%  (?:memory|arithmetic)")
    assert [row.fullmatch(line)[1] for line in rows] == [
        "prefill 20",
        "decode",
        "decode, 2 sequences",
        "prefill 20 at depth 70",
        "decode at depth 70",
    ]


def test_distinct_experts_are_counted_for_each_step(tmp_path):
    write_config(tmp_path, "qwen3_next", num_experts=40)
    flags = ["--load-format", "dummy", "--batch-sizes", 1, 4]
    counts = [result["distinct_experts"] for result in report_of(tmp_path, *flags)["results"]]
    # Each token takes 3. Dummy weights must spread them evenly, or they would flatter the speed.
    twenty, four = (40 * (1 - (37 / 40) ** tokens) for tokens in (20, 4))
    prefill = (twenty + twenty + 3) / 3  # The last layer routes only the last token.
    assert counts == pytest.approx([prefill, 3, four], rel=0.15)
    assert counts[1] == 3
    assert "distinct experts in a layer and step: 3.0\n" in bench(tmp_path, *flags)


def test_profile_counts_all_layers_together_and_puts_the_longest_first(tiny_checkpoint):
    flags = ["--profile", "--decode-tokens", 0]
    profile = report_of(tiny_checkpoint, *flags)["results"][0]["profile"]
    seconds = [op["seconds"] for op in profile]
    assert seconds == sorted(seconds, reverse=True)
    ops = {op["name"]: op["ops"] for op in profile}
    assert len(ops) == len(profile)
    assert ops["model.layers.*.self_attn.q_proj, k_proj, v_proj"] == "linear"
    assert ops["model.layers.*.self_attn"] == "rms_norm + rope + attention"
    assert ops["model.layers.*.mlp.down_proj"] == "linear + add"
    assert ops["lm_head"] == "linear"

    lines = re.findall(r" ms +([\d.]+)%  (.+) \((.+)\)", bench(tiny_checkpoint, *flags))
    assert {name: kind for _, name, kind in lines} == ops
    assert sum(float(share) for share, _, _ in lines) == pytest.approx(100, abs=0.05 * len(ops))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--repeats 0", 2, "--repeats must be"),
        ("--batch-sizes 1 0", 2, "--batch-sizes must be"),
        ("--depths deep", 2, "--depths must be"),
        ("--prompt-tokens 1.5", 2, "--prompt-tokens must be"),
        ("--prompt-tokens 0 --decode-tokens 0", 2, "nothing to measure"),
        ("--max-num-seqs 8", 2, "--max-num-seqs is refused: .*--batch-sizes"),
        ("--depths 1005", 1, "20 tokens at depth 1005 exceed the longest sequence, 1024"),
        ("--max-model-len 64 --kv-cache-memory-bytes 1M", 1, "16 sequences .* need a cache"),
    ],
)
def test_refusals_come_before_any_measurement(tiny_checkpoint, flags, status, message):
    result = run("bench", tiny_checkpoint, *BRIEF, *flags.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert re.search(message, result.stderr)

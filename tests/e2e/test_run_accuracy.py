"""Token matching and logit matching, on expected outputs that are wrong in known ways."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from harness.checkpoints import save_checkpoint, tiny_model, tiny_tokenizer
from harness.demo import (
    LOGITS,
    PROMPT,
    TOKENS,
    TOP_K,
    demo,
    expecting,
    greedy_outputs,
    lines_starting,
    top_k_error,
    worst_errors,
)
from harness.logits import FLOAT32_TOLERANCE
from harness.steering import EOS, encode, load_reference

PROMPT_LENGTH = len(encode(PROMPT))
STEPS = 32 - PROMPT_LENGTH
PASSES = ("Divergence at", "No divergence")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its vocabulary is larger than the largest k."""
    return save_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=1100)


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_reference(checkpoint)


@pytest.fixture
def truth(model):
    return greedy_outputs(model)


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def stacked(*rows):
    return {
        "logits": torch.cat([row["logits"] for row in rows], dim=1),
        "sequences": torch.cat([row["sequences"] for row in rows]),
    }


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_logits_match_the_reference_backend_by_default(checkpoint, truth, dtype):
    output = demo(checkpoint, *LOGITS, "--torch-dtype", dtype, "--batch-size", 2).stdout
    continuation = truth["sequences"][0, PROMPT_LENGTH:].tolist()
    assert f"{[continuation] * 2}\nExpected Logits Shape: torch.Size([{STEPS}, 2, 1100])" in output
    assert "Test passes logit validation." in output


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe"])
def test_hybrid_matches_again_after_each_divergence(tmp_path, family):
    """A recurrent state cannot be wound back, so going on from the expected token is harder."""
    folder = save_checkpoint(tmp_path / "model", family)
    model = load_reference(folder)
    flags = [*expecting(tmp_path, greedy_outputs(model, runner_up_at=(2, 9))), *LOGITS]
    output = demo(folder, *flags, "--divergence-difference-tol", 100).stdout
    assert len(lines_starting("Divergence at", output)) == 2
    assert worst_errors(output)[None]["error"] < FLOAT32_TOLERANCE

    output = demo(folder, *LOGITS, "--torch-dtype", "float32", "--batch-size", 2).stdout
    assert worst_errors(output)[None]["error"] < FLOAT32_TOLERANCE


def test_errors_follow_the_rule(checkpoint, truth, tmp_path):
    actual = truth["logits"].repeat(1, 2, 1)
    noise = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0))
    expected = 1.01 * actual + 0.02 * noise + 0.7
    expected[:, :, 100:110] = -torch.inf
    flags = expecting(tmp_path, {**stacked(truth, truth), "logits": expected})
    output = demo(checkpoint, *LOGITS, *flags, "--batch-size", 2, status=1).stdout

    masked = [EOS, *range(100, 110)]
    failures = set()
    for k, rtol in zip(TOP_K, [0.05, 0.03, 0.02, 0.01], strict=True):
        errors = np.zeros((2, STEPS))
        for row, step in np.ndindex(errors.shape):
            errors[row, step] = top_k_error(expected[step, row], actual[step, row], k, masked)
        row, step = np.unravel_index(errors.argmax(), errors.shape)
        error = pytest.approx(errors.max(), abs=2e-6)
        assert worst_errors(output)[k] == {"error": error, "batch_index": row, "token_index": step}
        assert re.search(
            rf"Top k = {k} max error = \S+ at index \(batch {row} token {step}\)", output
        )
        failures |= {(row, step, str(k)) for row, step in np.argwhere(errors.round(2) > rtol)}

    assert 0 < len(failures) < 2 * STEPS
    assert failures == {
        (int(row), int(step), k)
        for row, step, rest in re.findall(r"Test failed at batch (\d+) token (\d+)\.(.*)", output)
        for k in re.findall(r"Top k = (\w+) error \S+ > ", rest)
    }


@pytest.mark.parametrize(
    ("error", "tol_map", "status"),
    [
        (0.0149, None, 0),
        (0.0151, None, 1),
        (0.0151, "{5: (1e-5, 0.02)}", 0),
        (0.0149, "{5: (1e-5, 0.014)}", 1),
        (0.0144, "{5: (1e-5, 0.014)}", 0),
        (0.2, "{None: (1, 0.01)}", 0),
    ],
)
def test_error_is_rounded_like_the_tolerance(checkpoint, truth, tmp_path, error, tol_map, status):
    truth["logits"][3] /= 1 + error
    flags = [*expecting(tmp_path, truth), *(["--tol-map", tol_map] if tol_map else [])]
    output = demo(checkpoint, *LOGITS, *flags, status=status).stdout
    assert len(worst_errors(output)) == (1 if tol_map else 4)
    assert len(lines_starting("Test failed at batch 0 token 3. Top k = 5 ", output)) == status


def test_after_a_failure_it_explains_and_generates_but_does_not_benchmark(
    checkpoint, truth, tmp_path
):
    truth["logits"][5] *= 2
    flags = [*LOGITS, *expecting(tmp_path, truth), "--benchmark"]
    output = demo(checkpoint, *flags, status=1, cwd=tmp_path).stdout
    assert re.search(r"Test fails logit validation.\nNo op drifts.*Output 0: ", output, re.S)
    assert "Benchmark" not in output
    assert not (tmp_path / "benchmark_report.json").exists()


def test_rounding_that_builds_up_is_traced_to_its_first_op(checkpoint):
    output = demo(checkpoint, *LOGITS, "--tol-map", "{None: (0, 1e-4)}", status=1).stdout
    assert re.search(r"first op to drift .* is model.layers.0.input_layernorm \(", output)


@pytest.mark.sanitize
def test_a_differing_token_starts_a_prefill_longer_than_the_context(checkpoint, model, tmp_path):
    expected = stacked(greedy_outputs(model, 32, [9]), greedy_outputs(model, 32, [4]))
    flags = [*LOGITS, *expecting(tmp_path, expected), "--batch-size", 2]
    flags += ["--max-context-length", PROMPT_LENGTH]
    output = demo(checkpoint, *flags, status=1).stdout
    assert lines_starting(PASSES, output) == [
        "Divergence at index 5. Validating 5 tokens in each batch.",
        "Divergence at index 10. Validating 5 tokens in each batch.",
        f"No divergence. Validating the remaining {STEPS - 10} tokens in each batch.",
    ]
    assert max(worst["error"] for worst in worst_errors(output).values()) < 1e-5

    failures = re.findall(r"batch (\d) token (\d+)\. Divergence difference (\S+) > 0.001\.", output)
    assert [failure[:2] for failure in failures] == [("1", "4"), ("0", "9")]
    for row, step, difference in failures:
        best, second = expected["logits"][int(step), int(row)].topk(2).values.tolist()
        assert float(difference) == pytest.approx(best - second, abs=1e-5)

    output = demo(checkpoint, *flags, "--divergence-difference-tol", 5).stdout
    assert len(lines_starting(PASSES, output)) == 3


@pytest.mark.parametrize(("gap", "status"), [(0.007, 0), (0.016, 1)])
def test_a_gap_of_two_bf16_steps_is_a_tie(tmp_path, gap, status):
    """Two steps are between 1/128 and 1/64 of a value. Each token has a twin that is `gap` less."""
    model = tiny_model("qwen3", vocab_size=640)
    model.lm_head.weight.data[320:] = model.lm_head.weight.data[:320] * (1 - gap)
    flags = expecting(tmp_path, greedy_outputs(model, runner_up_at=[2]))
    output = demo(save(model, tmp_path), *LOGITS, *flags, status=status).stdout
    assert "Divergence at index 3." in output
    assert float(re.search(r"Max divergence difference = (\S+)", output)[1]) > 0.001


def test_num_tokens_to_check_counts_the_prompt_only_in_token_matching(checkpoint, model, tmp_path):
    flags = [*expecting(tmp_path, greedy_outputs(model, runner_up_at=[4])), "--num-tokens-to-check"]
    for mode, agreeing in [(LOGITS, 4), (TOKENS, PROMPT_LENGTH + 4)]:
        demo(checkpoint, *mode, *flags, agreeing, status=0)
        demo(checkpoint, *mode, *flags, agreeing + 1, status=1)


def test_tokens_match(checkpoint, truth, tmp_path):
    text = tiny_tokenizer().decode(truth["sequences"][0], skip_special_tokens=True)
    for flags in [["--torch-dtype", "float32"], expecting(tmp_path, truth)]:
        output = demo(checkpoint, *TOKENS, *flags, "--batch-size", 2).stdout
        assert f"Expected output: {[text] * 2}\nActual output  : {[text] * 2}\n" in output


def test_a_differing_token_ends_token_matching_at_once(checkpoint, model, truth, tmp_path):
    flags = expecting(tmp_path, stacked(truth, greedy_outputs(model, runner_up_at=[6])))
    result = demo(checkpoint, *TOKENS, *flags, "--batch-size", 2, status=1)
    assert f"batch 1 differs at token {PROMPT_LENGTH + 6}" in result.stderr
    assert "No op drifts" in result.stdout
    assert "Generating outputs" not in result.stdout


def test_end_of_sequence_stops_token_matching_and_is_masked_in_logit_matching(tmp_path):
    model = tiny_model("qwen3")
    tokens = greedy_outputs(model)["sequences"][0].tolist()
    ending = tokens[PROMPT_LENGTH + 3]
    model.lm_head.weight.data[EOS] = model.lm_head.weight.data[ending] * 1.0001
    checkpoint = save(model, tmp_path)

    text = tiny_tokenizer().decode(tokens[: tokens.index(ending, PROMPT_LENGTH)])
    assert f"Actual output  : {[text]}\n" in demo(checkpoint, *TOKENS).stdout
    assert f"{[tokens[PROMPT_LENGTH:]]}\nActual Logits Shape" in demo(checkpoint, *LOGITS).stdout


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def curves(self):
        """The heights of each solid line's points, counted from the top."""
        return [
            [float(point.split(",")[1]) for point in attributes["points"].split()]
            for tag, attributes in self.tags
            if tag == "polyline" and "stroke-dasharray" not in attributes
        ]


@pytest.mark.sanitize
def test_report_draws_the_error_by_position_and_by_layer(checkpoint, truth, tmp_path):
    truth["logits"][5] *= 2
    report = tmp_path / "report.html"
    demo(checkpoint, *LOGITS, *expecting(tmp_path, truth), "--report", report, status=1)
    page = Page(report)
    assert [len(curve) for curve in page.curves()] == [STEPS] * 4 + [3] * 2
    assert [np.argmin(curve) for curve in page.curves()[:4]] == [5] * 4
    assert np.isfinite(np.concatenate(page.curves())).all()
    for text in ["Logit matching fails", "No op drifts", "model.layers.2.mlp.down_proj"]:
        assert text in page.text


@pytest.mark.sanitize
def test_report_shows_the_models_name_as_text(checkpoint, tmp_path):
    name = tmp_path / "<b>&amp;{0}\"'"
    name.symlink_to(checkpoint)
    demo(name, *LOGITS, "--num-tokens-to-check", 1, "--report", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert "Logit matching passes" in page.text
    assert page.text.count(str(name)) == 2
    assert "b" not in dict(page.tags)

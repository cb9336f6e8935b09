"""The files of expected outputs, and the script that writes them."""

import pathlib

import pytest
import torch
from safetensors.torch import load_file

from harness.checkpoints import save_checkpoint
from harness.demo import (
    FLOAT32,
    LOGITS,
    PROMPT,
    TOKENS,
    demo,
    expected_outputs_script,
    expecting,
    greedy_outputs,
    worst_errors,
)
from harness.steering import encode, load_reference, variant

STEPS = 32 - len(encode(PROMPT))

LONG_PROMPT = (
    "The ferry to the island ran twice a day in summer and once a day in winter, and in the "
    "worst weeks of January it did not run at all. Marit had worked its ropes for eleven years. "
    "She knew which passengers would be sick before they knew it themselves, and which of the "
    "farmers would try to bring a sheep aboard without paying for it. On the morning that this "
    "story begins, the harbour was so still that the gulls seemed to be standing on glass. The "
    "captain, who distrusted good weather, tapped the barometer three times and said nothing.\n\n"
    "There were only four people on the quay. The first was the doctor, with her black bag and "
    "her flask of coffee. The second was a boy going home from school with a broken arm. The "
    "third was the postman, asleep on his feet. The fourth was a stranger in a grey coat, who "
    "carried a wooden box about the size of a loaf of bread and would not put it down, even to "
    "find his ticket. He asked how long the crossing took, and when Marit told him fifty "
    "minutes, he looked at his watch and asked whether it could be done in forty.\n\n"
    "It could not, and she said so. The engine was older than she was, the channel bent twice "
    "around the sandbanks, and the tide would be against them from the lighthouse onward. The "
    "stranger nodded as if he had expected nothing better. He went to the bow, sat down on a "
    "coil of rope, and set the box on his knees. They had been under way for a quarter of an "
    "hour when Marit, passing with a bucket, heard something inside it begin to tick. She "
    "stopped, put down the bucket, and"
)


@pytest.fixture(scope="module")
def truth(tiny_checkpoint):
    return greedy_outputs(load_reference(tiny_checkpoint))


def test_trained_model_matches_transformers_over_1024_tokens(trained_model, tmp_path):
    path = tmp_path / "expected.safetensors"
    expected_outputs_script(
        "generate", trained_model, "--prompt", LONG_PROMPT, "--seq-len", 1024, "-o", path
    )
    flags = [*LOGITS, *FLOAT32, "--max-context-length", 512, "--expected-outputs-path", path]
    result = demo(trained_model, *flags, prompt=LONG_PROMPT, seq_len=1024)
    path.unlink()
    assert "Test passes logit validation." in result.stdout
    assert "only that many" not in result.stderr
    assert max(worst["error"] for worst in worst_errors(result.stdout).values()) < 1e-4


def test_generate_ignores_the_checkpoints_sampling_settings(tiny_checkpoint, truth, tmp_path):
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0}
    checkpoint = variant(tiny_checkpoint, tmp_path, {"generation_config.json": settings})
    path = tmp_path / "expected"
    expected_outputs_script("generate", checkpoint, "--prompt", PROMPT, "--seq-len", 32, "-o", path)
    torch.testing.assert_close(load_file(path), truth)
    for mode in [LOGITS, TOKENS]:
        demo(checkpoint, *mode, *FLOAT32, "--expected-outputs-path", path)


def test_generate_needs_room_for_a_token(tiny_checkpoint, tmp_path):
    with pytest.raises(SystemExit, match="--seq-len is only 4"):
        expected_outputs_script(
            "generate", tiny_checkpoint, "--prompt", PROMPT, "--seq-len", 4, "-o", tmp_path / "a"
        )


@pytest.mark.parametrize(
    "config", [{}, {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}]
)
def test_convert_reads_what_inference_demo_reads(tmp_path, config):
    checkpoint = save_checkpoint(tmp_path, **config)
    output = load_reference(checkpoint).generate(
        torch.tensor([encode(PROMPT)] * 2),
        max_new_tokens=STEPS,
        min_new_tokens=STEPS,
        output_scores=True,
        return_dict_in_generate=True,
    )
    saved, converted = tmp_path / "goldens.pt", tmp_path / "converted"
    torch.save(output, saved)
    flags = [*LOGITS, *FLOAT32, "--batch-size", 2, "--expected-outputs-path"]
    assert "scripts/expected_outputs.py" in demo(checkpoint, *flags, saved, status=1).stderr

    expected_outputs_script("convert", saved, "-o", converted)
    assert f"remaining {STEPS} tokens" in demo(checkpoint, *flags, converted).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.zeros(3), "does not hold the `sequences` and `scores`"),
        ({"sequences": torch.zeros(1, 3)}, "does not hold the `sequences` and `scores`"),
        ({"scores": [pathlib.PurePosixPath("a")]}, "cannot read .*PurePosixPath"),
        (None, "cannot read .*No such file"),
    ],
)
def test_convert_refuses_other_files(tmp_path, content, message):
    if content is not None:
        torch.save(content, tmp_path / "other.pt")
    with pytest.raises(SystemExit, match=f"(?s){message}"):
        expected_outputs_script("convert", tmp_path / "other.pt", "-o", tmp_path / "converted")


def test_convert_takes_scores_that_are_already_stacked(truth, tmp_path):
    torch.save({"sequences": truth["sequences"], "scores": truth["logits"]}, tmp_path / "a.pt")
    expected_outputs_script("convert", tmp_path / "a.pt", "-o", tmp_path / "converted")
    torch.testing.assert_close(load_file(tmp_path / "converted"), truth)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types_and_one_row_for_the_whole_batch(tiny_checkpoint, truth, tmp_path, dtype):
    narrow = {"logits": truth["logits"].to(dtype), "sequences": truth["sequences"].int()}
    output = demo(tiny_checkpoint, *LOGITS, *expecting(tmp_path, narrow), "--batch-size", 3).stdout
    assert f"Actual Logits Shape: torch.Size([{STEPS}, 3, 331])" in output


def test_a_short_file_is_checked_as_far_as_it_goes(tiny_checkpoint, truth, tmp_path):
    result = demo(tiny_checkpoint, *LOGITS, *expecting(tmp_path, truth), seq_len=40)
    assert f"holds {STEPS} steps, so only that many of {STEPS + 8}" in result.stderr
    assert f"remaining {STEPS} tokens" in result.stdout


def with_element(index, value):
    def change(tensor):
        tensor = tensor.clone()
        tensor[index] = value
        return tensor

    return change


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("logits", None, "no tensor called logits"),
        ("sequences", None, "no tensor called sequences"),
        ("logits", torch.Tensor.double, "logits is F64"),
        ("logits", lambda x: x[:, 0], "where [steps, 1, 331] is needed"),
        ("logits", lambda x: x[:0], "where [steps, 1, 331] is needed"),
        ("logits", lambda x: x[:, :, :-1], "where [steps, 1, 331] is needed"),
        ("logits", lambda x: x.repeat(1, 2, 1), "where [steps, 1, 331] is needed"),
        ("logits", with_element((4, 0, 9), torch.nan), "step 4 are not finite"),
        ("logits", with_element((4, 0, 9), torch.inf), "step 4 are not finite"),
        ("logits", with_element(4, -torch.inf), "step 4 are not finite"),
        ("sequences", torch.Tensor.float, "sequences is F32"),
        ("sequences", lambda x: x[0], "need [1, 32]"),
        ("sequences", lambda x: x[:, 1:], "need [1, 32]"),
        ("sequences", with_element((0, -1), 331), "token id 331"),
        ("sequences", with_element((0, -1), -1), "token id -1"),
        ("sequences", with_element((0, 3), 0), "another prompt: its token 3 is 0"),
    ],
)
@pytest.mark.parametrize("mode", [LOGITS, TOKENS], ids=["logits", "tokens"])
def test_malformed_tensors(tiny_checkpoint, truth, tmp_path, mode, name, change, message):
    tensors = {key: tensor for key, tensor in truth.items() if key != name}
    if change:
        tensors[name] = change(truth[name])
    result = demo(tiny_checkpoint, *mode, *expecting(tmp_path, tensors), status=1)
    assert message in result.stderr
    assert "expected.safetensors" in result.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize("state", ["missing", "folder", "empty", "text", "truncated"])
def test_unreadable_files(tiny_checkpoint, truth, tmp_path, state):
    flags = expecting(tmp_path, truth)
    path = tmp_path / "expected.safetensors"
    contents = {"empty": b"", "text": b"logits, sequences\n", "truncated": path.read_bytes()[:-1]}
    path.unlink()
    if state == "folder":
        path.mkdir()
    elif state in contents:
        path.write_bytes(contents[state])
    result = demo(tiny_checkpoint, *LOGITS, *flags, status=1)
    assert str(path) in result.stderr
    assert "Generating outputs" not in result.stdout

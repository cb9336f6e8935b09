"""The check at start-up, as a user sees it. Faults in kernels are planted by the C++ tests."""

import re

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.checkpoints import save_checkpoint
from harness.editing import editing_tensors
from harness.logits import instruction_sets
from harness.program import Server, refusal, run
from harness.steering import encode, load_reference, variant

SENTENCE = "After the rain had stopped, she opened the window and looked out at the garden."
PASSED = re.compile(r"self-check: (\w+) passed in .* (\d+) values agree .* perplexity (\S+)")
NEAR_CHANCE = "DOES NOT PREDICT ORDINARY TEXT"


def start_up_log(model, *flags, env=None):
    with Server(model, *flags, env=env) as server:
        return server.log


def test_quick_check_is_the_default_and_comes_before_listening(tiny_checkpoint):
    log = start_up_log(tiny_checkpoint)
    assert PASSED.search(log)[1] == "quick"
    assert log.index("self-check") < log.index("listening on")


@pytest.mark.parametrize(
    "command",
    [
        ["chat", "--quick", "Hello", "--max-model-len", 64, "--model"],
        ["run", "--prompt", "Hello", "--compile-only", "--model-path"],
    ],
)
def test_other_commands_check_too(tiny_checkpoint, command):
    assert PASSED.search(run(*command, tiny_checkpoint).stderr)


@pytest.mark.sanitize
def test_depths(tiny_checkpoint):
    quick, full, off = (
        start_up_log(tiny_checkpoint, "--self-check", depth) for depth in ["quick", "full", "off"]
    )
    assert PASSED.search(full)[1] == "full"
    assert int(PASSED.search(full)[2]) > int(PASSED.search(quick)[2])
    assert "self-check" not in off

    result = run("serve", tiny_checkpoint, "--self-check", "thorough")
    assert result.returncode == 2
    assert "quick, full, off" in result.stderr


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_passes_on_every_instruction_set(tmp_path, family, dtype):
    checkpoint = save_checkpoint(tmp_path, family, getattr(torch, dtype))
    for name in instruction_sets():
        log = start_up_log(checkpoint, "--self-check", "full", env={"ISOLINE_ISA": name})
        assert f" {name} kernels" in log
        assert PASSED.search(log)


def test_random_model_has_transformers_perplexity_and_is_served_with_a_warning(tiny_checkpoint):
    tokens = torch.tensor([encode(SENTENCE)[:24]])
    loss = load_reference(tiny_checkpoint)(tokens, labels=tokens).loss
    log = start_up_log(tiny_checkpoint, "--dtype", "float32")
    assert float(PASSED.search(log)[3]) == pytest.approx(loss.exp().item(), abs=0.06)
    assert NEAR_CHANCE in log


@pytest.mark.parametrize(
    ("dtype", "depth"), [("bfloat16", "full"), ("float16", "quick"), ("float32", "quick")]
)
def test_trained_model_passes_without_a_warning(trained_model, dtype, depth):
    log = start_up_log(trained_model, "--dtype", dtype, "--self-check", depth)
    assert PASSED.search(log)[1] == depth
    assert NEAR_CHANCE not in log


def test_trained_model_with_gate_and_up_exchanged_passes_with_a_warning(trained_model, tmp_path):
    """Both backends read the same wrong weights, so only the perplexity can tell."""
    for name in ["config.json", "tokenizer.json"]:
        (tmp_path / name).symlink_to(huggingface_hub.hf_hub_download(trained_model, name))
    tensors = load_file(huggingface_hub.hf_hub_download(trained_model, "model.safetensors"))
    for gate in [name for name in tensors if "gate_proj" in name]:
        up = gate.replace("gate_proj", "up_proj")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    save_file(tensors, tmp_path / "model.safetensors")
    log = start_up_log(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert PASSED.search(log)
    assert NEAR_CHANCE in log


@pytest.mark.sanitize
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("tensor", "op"),
    [
        ("model.layers.1.input_layernorm", "model.layers.1.input_layernorm (rms_norm; layer 1;"),
        (
            "model.layers.0.self_attn.v_proj",
            "self_attn.v_proj (linear; layer 0; weights: bfloat16;",
        ),
        ("model.layers.2.mlp.up_proj", "model.layers.2.mlp.gate_up (linear + swiglu; layer 2;"),
        ("lm_head", "lm_head (linear; weights: bfloat16;"),
    ],
)
def test_one_weight_that_is_not_finite_is_refused(tiny_checkpoint, tmp_path, tensor, op, value):
    checkpoint = variant(tiny_checkpoint, tmp_path, {})
    with editing_tensors(checkpoint / "model.safetensors") as tensors:
        weight = tensors[f"{tensor}.weight"].view(-1)
        weight[len(weight) // 2] = value

    message = refusal(checkpoint)
    assert op in message
    assert "weights are not finite" in message


def test_overflow_of_float16_is_refused_with_the_remedy(tiny_checkpoint, tmp_path):
    checkpoint = variant(tiny_checkpoint, tmp_path, {})
    with editing_tensors(checkpoint / "model.safetensors") as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e6

    message = refusal(checkpoint, "--dtype", "float16")
    assert re.search(r"layers\.1\.self_attn .*float16 cache.*--dtype float32", message)
    assert PASSED.search(start_up_log(checkpoint, "--dtype", "float32"))

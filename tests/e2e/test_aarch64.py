"""The whole program, built for a DGX Spark's CPU and run under QEMU, gives this one's bits."""

import platform
import subprocess

import pytest
import torch

from harness.adapters import lora_flags
from harness.gpu import CUDA, UNCHECKED, emulated
from harness.logits import assert_identical, random_prompt, serve, traces
from harness.program import ROOT
from harness.vision import chat_trace, noise, save_vision_checkpoint, user

pytestmark = pytest.mark.long
QEMU = ROOT / "build/aarch64/qemu"
GB10 = {"sm": 121, "sms": 48}


@pytest.fixture(scope="module", autouse=True)
def built():
    if platform.machine() != "x86_64":
        pytest.skip("every other test already runs on Arm")
    subprocess.run([ROOT / "scripts/cross-build"], check=True)


def on_both(ask, model, *flags, gpu=None):
    """What `ask` gets from this machine's program, and from the other."""
    here = serve(model, *flags, env=gpu and emulated(**gpu))
    there = serve(
        model, *flags, env=gpu and emulated(**gpu) | {"LD_LIBRARY_PATH": QEMU / "emulator"}
    )
    there._arguments[0] = str(QEMU / "isoline")
    with here, there:
        assert "device: cuda" in there.log if gpu else "neon" in there.log
        return ask(here), ask(there)


@pytest.mark.parametrize("gpu", [None, GB10], ids=["cpu", "gb10"])
def test_text_with_an_adapter_and_a_grammar(tiny_checkpoint, tiny_adapters, gpu):
    def ask(server):
        prompts = [random_prompt(length) for length in (9, 2)]
        fields = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "model": "plain"}
        digits = server.complete("Hello", max_tokens=4, structured_outputs={"regex": "[0-9]+"})
        return traces(server, prompts, 3, **fields), digits["text"]

    flags = [*lora_flags(tiny_adapters), "--dtype", "bfloat16"]
    (ours, text), (theirs, their_text) = on_both(ask, tiny_checkpoint, *flags, gpu=gpu)
    assert_identical(ours, theirs)
    assert text == their_text


def test_int4_experts_and_an_image_on_two_ranks_of_a_gb10(tmp_path):
    model = save_vision_checkpoint(tmp_path, "qwen3_5_moe", torch.bfloat16)
    flags = [*CUDA, *UNCHECKED, "-q", "int4", "-tp", 2, "--kv-cache-dtype", "fp8"]
    messages = [user("a", noise(32, 16), "b")]
    found = on_both(lambda server: [chat_trace(server, messages, 2)], model, *flags, gpu=GB10)
    assert_identical(*found)

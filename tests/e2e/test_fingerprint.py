"""system_fingerprint changes with whatever changes the bits, and with nothing else."""

import json

import pytest

from harness.checkpoints import save_checkpoint
from harness.editing import editing_tensors
from harness.program import Server
from harness.steering import variant
from harness.wire import stream


def fingerprint(model, *flags, env=None):
    with Server(model, "--self-check", "off", *flags, env=env) as server:
        return server.call("/v1/completions", prompt="a", max_tokens=1)["system_fingerprint"]


@pytest.fixture(scope="module")
def usual(tiny_checkpoint):
    return fingerprint(tiny_checkpoint)


def test_every_kind_of_reply_carries_it(tiny_checkpoint, usual):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    with Server(tiny_checkpoint) as server:
        replies = [server.call("/v1/chat/completions", **chat)]
        replies += stream(server, "/v1/chat/completions", **chat)
        replies += stream(server, "/v1/completions", prompt="a")
    assert usual.startswith("isoline-")
    assert {reply["system_fingerprint"] for reply in replies} == {usual}


def test_each_setting_that_changes_the_bits_gives_another(tiny_checkpoint, usual):
    settings = [
        "--dtype float32",
        "--dtype float16",
        "--quantization fp8",
        "--quantization int8",
        "--quantization int4",
        "--quantization int4 --activation-bits 16",
        "--kv-cache-dtype fp8_e4m3",
        "--kv-cache-dtype fp8_e5m2",
        "--kv-cache-dtype int8",
        "--device reference",
        "--load-format dummy",
        "--hf-overrides.rope_theta 50",
    ]
    seen = {usual: ""}
    for flags in settings:
        assert seen.setdefault(fingerprint(tiny_checkpoint, *flags.split()), flags) == flags


def test_two_names_for_one_quantization_give_the_same(tiny_checkpoint):
    assert len({fingerprint(tiny_checkpoint, "-q", q) for q in ["fp8", "fp8_per_channel"]}) == 1


def test_longropes_choice_of_factors_counts_and_the_length_does_not(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.0] * 11, "long_factor": [9.0] * 11}
    lengths = {"original_max_position_embeddings": 512, "max_position_embeddings": 1024}
    save_checkpoint(tmp_path, "phi3", rope_scaling=scaling, hidden_size=132, **lengths)
    short, long = (
        {fingerprint(tmp_path, "--max-model-len", length) for length in each}
        for each in [("auto", 100, 512), (513, 1024)]
    )
    assert len(short) == len(long) == 1
    assert short != long


def test_one_weight_gives_another(tiny_checkpoint, tmp_path, usual):
    with editing_tensors(variant(tiny_checkpoint, tmp_path, {}) / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] *= -1
    assert fingerprint(tmp_path) != usual


def test_the_machine_and_the_scheduling_do_not_count(tiny_checkpoint, usual):
    flags = "--threads 3 --max-num-seqs 2 --max-num-batched-tokens 7 --no-enable-prefix-caching"
    flags += " --dtype bfloat16 --kv-cache-dtype bfloat16 --served-model-name other -tp 2"
    assert fingerprint(tiny_checkpoint, *flags.split(), env={"ISOLINE_ISA": "portable"}) == usual


def test_the_folder_and_the_sharding_do_not_count(tmp_path, usual):
    save_checkpoint(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert fingerprint(tmp_path) == usual


def test_the_order_of_the_configs_keys_does_not_count(tiny_checkpoint, tmp_path, usual):
    config = json.loads((tiny_checkpoint / "config.json").read_text())
    files = {"config.json": dict(reversed(config.items()))}
    assert fingerprint(variant(tiny_checkpoint, tmp_path, files)) == usual


def test_it_may_be_left_out_or_chosen(tiny_checkpoint):
    assert fingerprint(tiny_checkpoint, "--fingerprint-mode", "none") is None
    custom = ["--fingerprint-mode", "custom", "--fingerprint-value", "blue"]
    assert fingerprint(tiny_checkpoint, *custom) == "blue"

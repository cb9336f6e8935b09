"""`isoline inspect`."""

import math
import re

import pytest
import torch
import transformers

from harness.checkpoints import SHAPE, save_checkpoint, skeleton
from harness.dialects import twins_of
from harness.editing import editing_tensors
from harness.hollow import plain_tensors, save_hollow
from harness.inspecting import formats_of, inspect, report_of
from harness.program import Server, run
from harness.quantizers.layers import stored_tensors
from harness.steering import load_reference, variant
from harness.vision import save_vision_checkpoint


def with_tensors(checkpoint, folder, changes):
    with editing_tensors(variant(checkpoint, folder, {}) / "model.safetensors") as tensors:
        tensors.update(changes)
    return folder


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"max_shard_size": "100KB"}),
    ],
)
def test_family_and_sizes(tmp_path, family, config):
    report = report_of(save_checkpoint(tmp_path, family, **config))
    assert report["family"] == family
    assert report["set_aside"] == {}
    assert report["sizes"] == {
        "parameters": load_reference(tmp_path).num_parameters(),
        "layers": SHAPE["num_hidden_layers"],
        "hidden_size": SHAPE["hidden_size"],
        "mlp_size": SHAPE["intermediate_size"],
        "heads": SHAPE["num_attention_heads"],
        "kv_heads": SHAPE["num_key_value_heads"],
        "head_size": SHAPE["head_dim"],
        "vocabulary": SHAPE["vocab_size"],
        "positions": SHAPE["max_position_embeddings"],
    }


@pytest.mark.sanitize
def test_text_says_what_json_says(tiny_checkpoint):
    lines = [" ".join(line.split()) for line in inspect(tiny_checkpoint).splitlines()]
    report = report_of(tiny_checkpoint)
    assert {f"{name} {size:,}" for name, size in report["sizes"].items()} <= set(lines)
    assert {"family qwen3", "layers 0-2 bfloat16", "Tensors set aside: 0"} <= set(lines)
    assert "Memory for 1 x 1024 tokens in bfloat16" in lines
    assert f"cache {report['memory']['cache'] / 2**20:.2f} MiB" in lines
    assert lines[-1] == "It fits on this machine."


def test_a_long_name_is_set_apart_from_its_format(tmp_path):
    assert "language_model.embed_tokens float32\n" in inspect(save_vision_checkpoint(tmp_path))


def test_layers_are_grouped_by_format(tiny_checkpoint, tmp_path):
    wide = {
        "model.layers.2.mlp.up_proj.weight": torch.ones(149, 78),
        "lm_head.weight": torch.ones(331, 78),
    }
    assert formats_of(with_tensors(tiny_checkpoint, tmp_path, wide)) == [
        ("model.embed_tokens", "bfloat16"),
        ("layers 0-1", "bfloat16"),
        ("layer 2", "bfloat16, float32"),
        ("lm_head", "float32"),
    ]


def test_windows_and_ties_are_shown(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    checkpoint = save_checkpoint(tmp_path, dtype=torch.float16, tie_word_embeddings=True, **window)
    assert formats_of(checkpoint) == [
        ("model.embed_tokens", "float16"),
        ("layer 0", "float16"),
        ("layers 1-2", "float16, sliding window of 8"),
        ("lm_head", "float16, tied to model.embed_tokens.weight"),
    ]


def test_tensors_set_aside_are_named_with_the_reason(tiny_checkpoint, tmp_path):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    folder = with_tensors(tiny_checkpoint, tmp_path, {name: torch.ones(11)})
    assert report_of(folder)["set_aside"] == {name: "recomputed from the config"}
    assert f"Tensors set aside: 1\n  {name}: recomputed from the config\n" in inspect(folder)


@pytest.mark.parametrize(
    ("dialect", "endings"),
    [
        ("ct-fp8-tensor", ("input_scale",)),
        ("ct-w8a8-asymmetric", ("input_scale", "input_zero_point")),
        ("ct-nvfp4", ("input_global_scale",)),
        ("fp8-tensor-inv", ("activation_scale",)),
        ("modelopt-side-file", ("input_scale",)),
    ],
)
def test_activation_scales_are_set_aside_by_name(dialect, endings):
    folder = twins_of(dialect).quantized
    scales = {name for name in stored_tensors(folder) if name.endswith(endings)}
    assert set(report_of(folder)["set_aside"]) == scales != set()


@pytest.mark.parametrize("dialect", ["ct-w4-128", "fp8-block", "awq-128"])
def test_quantized_weights_keep_their_count_and_their_stored_width(dialect):
    twins = twins_of(dialect)
    report = report_of(twins.quantized)
    assert report["sizes"] == report_of(twins.plain)["sizes"]
    stored = sum(tensor.nbytes for tensor in stored_tensors(twins.quantized).values())
    assert report["memory"]["weights"] == pytest.approx(stored, rel=0.15)  # Panels are padded.


def test_quantized_layers_are_grouped_by_format():
    packed = "int4 in groups of 32, int8 in groups of 48 with zero points"
    assert formats_of(twins_of("ct-mixed").quantized) == [
        ("model.embed_tokens", "bfloat16"),
        ("layer 0", f"fp8, {packed}"),
        ("layer 1", f"bfloat16, {packed}"),
        ("layer 2", f"fp8, {packed}"),
        ("lm_head", "bfloat16"),
    ]


@pytest.mark.parametrize(
    ("method", "head"), [("fp8", "bfloat16"), ("int8", "rotated int8"), ("int4", "rotated int8")]
)
def test_only_integers_take_the_head_at_load(tiny_checkpoint, method, head):
    formats = dict(formats_of(tiny_checkpoint, "--quantization", method))
    assert formats["layers 0-2"].endswith(method)
    assert formats["lm_head"] == head


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_memory_is_what_the_server_plans(tiny_checkpoint, dtype):
    flags = ["--dtype", dtype, "--max-model-len", 200, "--max-num-seqs", 3]
    with Server(tiny_checkpoint, *flags) as server:
        planned = re.search(r"memory: (.+) of weights; the cache may grow to (.+) \(", server.log)
    text = inspect(tiny_checkpoint, *flags)
    assert re.findall(r"(?:weights|cache)  +(.+)", text) == list(planned.groups())

    memory = report_of(tiny_checkpoint, *flags)["memory"]
    assert (memory["dtype"], memory["length"], memory["sequences"]) == (dtype, 200, 3)
    assert memory["total"] == memory["weights"] + memory["workspace"] + memory["cache"]


def test_a_checkpoint_of_hundreds_of_gigabytes_is_measured_from_its_header(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=16384,
        intermediate_size=53248,
        num_hidden_layers=126,
        num_attention_heads=128,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    config.save_pretrained(tmp_path)
    size = save_hollow(tmp_path / "model.safetensors", plain_tensors(skeleton(config)))
    flags = ["--max-model-len", 131072, "--max-num-seqs", 4096]
    report = report_of(tmp_path, *flags)
    text = inspect(tmp_path, *flags)
    (tmp_path / "model.safetensors").unlink()

    assert report["sizes"]["parameters"] == size // 2 > 400e9
    assert report["memory"]["weights"] == pytest.approx(size, rel=1e-4)
    # Sequences, tokens, layers, keys and values, heads, their size, and bytes.
    assert report["memory"]["cache"] == math.prod([4096, 131072, 126, 2, 8, 128, 2])
    assert not report["memory"]["fits"]
    assert text.endswith("It does not fit on this machine.\n")


def test_a_model_on_the_hub_is_inspected_without_its_weights(trained_model, tmp_path):
    report = report_of(trained_model, env={"HF_HUB_CACHE": tmp_path})
    config = transformers.AutoConfig.from_pretrained(trained_model)
    assert report["sizes"]["parameters"] == skeleton(config).num_parameters()
    assert list(tmp_path.rglob("config.json"))
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*")) < 10e6


@pytest.mark.sanitize
def test_refusals(tiny_checkpoint, tmp_path):
    extra = with_tensors(tiny_checkpoint, tmp_path, {"odd": torch.ones(1)})
    for arguments, status, message in [
        ([], 2, "name a model"),
        ([tiny_checkpoint, "--max-num-seqs", 0], 2, "--max-num-seqs"),
        ([extra, "--json"], 1, "unexpected tensor odd"),
    ]:
        result = run("inspect", *arguments)
        assert (result.returncode, result.stdout) == (status, "")
        assert message in result.stderr

"""A checkpoint that cannot be run as it was meant is refused, with its fault named."""

import json
import shutil
import struct

import pytest
import torch

from harness.checkpoints import save_checkpoint
from harness.editing import editing_json, editing_tensors, write_config
from harness.logits import assert_identical, serve, trace
from harness.program import Server, refusal

pytestmark = pytest.mark.sanitize

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"
DUMMY = ("--load-format", "dummy")


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return save_checkpoint(tmp_path, max_shard_size="150KB")


def assert_refused(model, words, *flags):
    message = refusal(model, *flags, env={"HF_HUB_OFFLINE": 1})
    assert [word for word in map(str, words) if word not in message] == [], message


def with_header(edit):
    """Turns an edit of the header's text into an edit of the whole file."""

    def edit_file(data):
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = edit(data[8:end].decode()).encode()
        return struct.pack("<Q", len(header)) + header + data[end:]

    return edit_file


def with_entry(name, **fields):
    def edit(text):
        header = json.loads(text)
        return json.dumps(header | {name: header[name] | fields})

    return with_header(edit)


DAMAGED_WEIGHTS = {
    "empty": (lambda data: b"", ["truncated"]),
    "cut in the header": (lambda data: data[:100], ["truncated", "100 bytes"]),
    "cut by one byte": (lambda data: data[:-1], ["truncated", NORM]),
    "trailing bytes": (lambda data: data + bytes(3), ["3 bytes after"]),
    "all zeros": (lambda data: bytes(len(data)), ["not valid JSON"]),
    "a web page": (lambda data: b"<!DOCTYPE html>", ["not a safetensors file"]),
    "an LFS pointer": (lambda data: b"version 1\noid sha256:0\nsize 1\n", ["git lfs pull"]),
    "header cut short": (with_header(lambda text: text[:50]), ["not valid JSON"]),
    "header is a list": (with_header(lambda text: "[]"), ["must be a JSON object"]),
    "name repeated": (with_header(lambda text: text.replace(NORM, UP)), [UP, "twice"]),
    "unknown type": (with_entry(NORM, dtype="Q4"), [NORM, "Q4"]),
    "wrong size": (with_entry(NORM, shape=[79]), [NORM, "158 bytes"]),
    "negative extent": (with_entry(NORM, shape=[-78]), [NORM, "-78"]),
    "overflowing shape": (with_entry(NORM, shape=[2**40, 2**40]), [NORM, "impossibly large"]),
    "overlap": (with_entry(NORM, data_offsets=[2, 158]), [NORM, "starts at byte 2"]),
    "beyond the end": (with_entry(NORM, data_offsets=[2**63, 2**63 + 156]), [NORM, 2**63]),
}


@pytest.mark.parametrize(("damage", "words"), DAMAGED_WEIGHTS.values(), ids=DAMAGED_WEIGHTS)
def test_damaged_weight_file(folder, damage, words):
    path = folder / WEIGHTS
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, [path, *words])


WRONG_TENSORS = {
    "missing": (UP, None, ["has no tensor"]),
    "untied head missing": ("lm_head.weight", None, ["has no tensor"]),
    "bias not declared": ("model.layers.0.self_attn.q_proj.bias", torch.ones(132), ["unexpected"]),
    "scale not declared": (UP + "_scale", torch.ones(1), ["unexpected"]),
    "transposed": (UP, torch.ones(78, 149), ["[78, 149]", "[149, 78]"]),
    "one more axis": (NORM, torch.ones(1, 78), ["[1, 78]", "[78]"]),
    "integers": (UP, torch.ones(149, 78, dtype=torch.int8), ["I8"]),
    "eight-bit floats": (UP, torch.ones(149, 78).to(torch.float8_e4m3fn), ["F8_E4M3"]),
}


@pytest.mark.parametrize(("name", "value", "words"), WRONG_TENSORS.values(), ids=WRONG_TENSORS)
def test_wrong_tensor(folder, name, value, words):
    with editing_tensors(folder / WEIGHTS) as tensors:
        tensors.pop(name, None)
        if value is not None:
            tensors[name] = value
    assert_refused(folder, [folder, name, *words])


YARN = {"rope_type": "yarn", "factor": 4.0}

# The message must name config.json, and hold the words.
WRONG_CONFIGS = [
    ({"model_type": "mamba"}, ["mamba", "supported families", "qwen3"]),
    ({"model_type": None}, ["model_type", "missing"]),
    ({"model_type": "llama"}, ["unexpected", "k_norm"]),
    ({"model_type": "llama", "sliding_window": 64}, ["sliding_window"]),
    ({"architectures": ["Qwen3ForQuestionAnswering"]}, ["Qwen3ForQuestionAnswering"]),
    ({"quantization_config": {"quant_method": "hqq"}}, ["quant_method", "hqq"]),
    ({"compression_config": {"format": "pack-quantized"}}, ["compression_config"]),
    ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
    ({"is_causal": False}, ["is_causal"]),
    ({"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
    ({"dual_chunk_attention_config": {"chunk_size": 8}}, ["dual_chunk_attention_config"]),
    ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
    ({"rope_interleaved": True}, ["rope_interleaved"]),
    ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, ["rope_scaling.type", "dynamic"]),
    ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, ["low_freq_factor", "missing"]),
    ({"rope_scaling": YARN | {"mrope_section": [4, 4, 3]}}, ["mrope_section"]),
    ({"rope_scaling": YARN | {"factor": 0}}, ["rope_scaling.factor"]),
    ({"rope_scaling": {"factor": 4.0}}, ["rope_scaling.factor", "rope_type"]),
    ({"rope_parameters": YARN | {"rope_theta": 1}}, ["rope_theta"]),
    ({"rope_parameters": {"rope_theta": -1}}, ["rope_parameters.rope_theta", "-1"]),
    ({"layer_types": ["full_attention"]}, ["layer_types", "1 entries for 3 layers"]),
    ({"layer_types": ["linear_attention"] * 3}, ["layer_types", "linear_attention"]),
    ({"layer_types": ["sliding_attention"] * 3}, ["layer_types", "use_sliding_window"]),
    ({"num_hidden_layers": 2, "layer_types": None}, ["unexpected", "model.layers.2."]),
    ({"num_hidden_layers": 4, "layer_types": None}, ["has no tensor model.layers.3."]),
    ({"num_hidden_layers": 100_000}, ["num_hidden_layers", 100_000]),
    ({"num_key_value_heads": 4}, ["num_key_value_heads", "6 heads"]),
    ({"num_attention_heads": 0}, ["num_attention_heads"]),
    ({"head_dim": 21}, ["head_dim", 21]),
    ({"hidden_size": "78"}, ["hidden_size", '"78"']),
    ({"hidden_size": 2**40}, ["hidden_size", 2**40]),
    ({"vocab_size": 320}, ["embed_tokens", "[331, 78]", "[320, 78]"]),
    ({"max_position_embeddings": None}, ["max_position_embeddings", "missing"]),
    ({"rms_norm_eps": -1}, ["rms_norm_eps"]),
]


@pytest.mark.parametrize(("keys", "words"), WRONG_CONFIGS, ids=[str(c) for c, _ in WRONG_CONFIGS])
def test_wrong_config(folder, keys, words):
    with editing_json(folder / "config.json") as config:
        config |= keys
    assert_refused(folder, ["config.json", *words])


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", WEIGHTS])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, [folder, name])


@pytest.mark.parametrize("damage", ["halved", "UTF-16", "dangling link", "folder"])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_unreadable_json_file(folder, name, damage):
    path = folder / name
    text = path.read_text()
    path.unlink()
    {
        "halved": lambda: path.write_text(text[: len(text) // 2]),
        "UTF-16": lambda: path.write_text(text, encoding="utf-16"),
        "dangling link": lambda: path.symlink_to("nowhere"),
        "folder": path.mkdir,
    }[damage]()
    assert_refused(folder, [folder, name])


def test_path_that_is_no_checkpoint_folder(folder):
    assert_refused(folder / WEIGHTS, [folder / WEIGHTS, "give the folder"])
    assert_refused(folder / "absent", [folder / "absent", "not a folder"])


def test_pickled_weights_are_explained(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    assert_refused(folder, [WEIGHTS, ".bin"])


@pytest.mark.parametrize("pattern", [INDEX, "model-00002-*"])
def test_missing_part_of_a_sharded_checkpoint(sharded, pattern):
    [path] = sharded.glob(pattern)
    path.unlink()
    assert_refused(sharded, [path.name])


def test_tensor_in_two_shards(sharded):
    shard_of = json.loads((sharded / INDEX).read_text())["weight_map"]
    with editing_tensors(sharded / shard_of[UP]) as tensors:
        tensors[NORM] = torch.ones(78)
    assert_refused(sharded, [NORM, shard_of[NORM], shard_of[UP]])


@pytest.mark.parametrize(
    ("shard", "words"),
    [("../other.safetensors", ["outside"]), ("/other.safetensors", ["outside"]), (7, ["a string"])],
)
def test_index_with_a_bad_shard_name(sharded, shard, words):
    with editing_json(sharded / INDEX) as index:
        index["weight_map"][NORM] = shard
    assert_refused(sharded, [INDEX, NORM, *words])


def test_index_that_lists_an_absent_tensor(sharded):
    with editing_json(sharded / INDEX) as index:
        index["weight_map"]["model.extra.weight"] = index["weight_map"][NORM]
    assert_refused(sharded, [INDEX, "model.extra.weight"])


def test_model_larger_than_memory(tmp_path):
    write_config(tmp_path, "llama", hidden_size=2**22, intermediate_size=2**22)
    assert_refused(tmp_path, ["not enough memory", "288.0 TiB of weights", "available"], *DUMMY)


def test_length_beyond_the_models_positions(tiny_checkpoint):
    assert_refused(tiny_checkpoint, [1025, 1024], "--max-model-len", 1025)


def test_length_beyond_the_cache(tiny_checkpoint):
    flags = ("--max-model-len", 1000, "--kv-cache-memory-bytes", 100_000)
    assert_refused(tiny_checkpoint, ["1000 tokens", "--kv-cache-memory-bytes"], *flags)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_weight_fails_only_the_requests_that_meet_it(folder, value, device):
    poisoned, clean = 300, {"allowed_token_ids": list(range(300))}
    with editing_tensors(folder / WEIGHTS) as tensors:
        tensors["model.embed_tokens.weight"][poisoned, 5] = value
    with serve(folder, "--device", device) as server:
        before = trace(server, [5, 6, 7], 30, **clean)
        response = server.post("/v1/completions", {"prompt": [poisoned] * 60})
        assert response.status_code == 500
        assert "not finite" in response.text
        # This one is given the cache blocks that the failed request filled.
        assert_identical([trace(server, [5, 6, 7], 30, **clean)], [before])


def test_windows_text_files_and_an_awkward_path_change_nothing(tiny_checkpoint, tmp_path):
    folder = save_checkpoint(tmp_path / "mes modèles (été)" / "模型", max_shard_size="150KB")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    request = {"messages": [{"role": "user", "content": "café"}], "max_tokens": 8, "seed": 0}
    with Server(folder) as awkward, Server(tiny_checkpoint) as plain:
        replies = [
            server.call("/v1/chat/completions", **request, logprobs=True)["choices"]
            for server in (awkward, plain)
        ]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("family", "keys", "dtype"),
    [
        ("llama", {"torch_dtype": "float16", "mlp_bias": True}, "float16"),
        ("qwen2", {"dtype": "float32", "torch_dtype": "float16"}, "float32"),
        ("qwen3", {"tie_word_embeddings": True}, "bfloat16"),
    ],
)
def test_dummy_weights_need_only_a_config(tmp_path, family, keys, dtype):
    write_config(tmp_path, family, **keys)
    with serve(tmp_path, *DUMMY, "--threads", 1) as one, serve(tmp_path, *DUMMY) as other:
        assert f"({family}, {dtype}, dummy weights)" in one.log
        first = trace(one, [5, 6, 7])
        assert_identical([trace(other, [5, 6, 7])], [first])
    assert first.rows.std() > 0.1

"""Finding a GGUF file, on disk and on the hub, and refusing a bad one."""

import shutil
import struct

import numpy as np
import pytest

from harness.ggufs import TYPE, convert, rewrite, save_gguf
from harness.hub import Hub, Storage, client_environment
from harness.inspecting import report_of
from harness.logits import prefill, serve
from harness.program import refusal

NAME = "some-org/Tiny-GGUF"
TOKENS = [5, 6, 7, 8]
PARTS = [f"Q8_0/Tiny-Q8_0-0000{i}-of-00003.gguf" for i in (1, 2, 3)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("gguf"), "llama")


@pytest.fixture(scope="module")
def repository(model, tmp_path_factory):
    """Only Q4_K_M and the split Q8_0 are models. The others would be refused."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copy(model, folder / "Tiny-Q4_K_M.gguf")
    shutil.copy(model.with_name("model") / "config.json", folder)
    (folder / "Q8_0").mkdir()
    convert(model.with_name("model"), folder / "Q8_0/Tiny-Q8_0.gguf", "--split-max-tensors", 11)
    for name in ["Tiny-UD-Q4_K_M", "Tiny.Q6_K", "Other.Q6_K", "Tiny-IQ4_XS", "imatrix_unsloth"]:
        (folder / f"{name}.gguf").write_bytes(b"GGUF")
    return folder


def assert_serves(name, model, *flags, env=None):
    with serve(name, *flags, env=env) as found, serve(model) as direct:
        np.testing.assert_array_equal(prefill(found, TOKENS), prefill(direct, TOKENS))


@pytest.mark.parametrize("ending", ["", ":q4_k_m", ":Q8_0", f"/{PARTS[0]}", f"/{PARTS[2]}"])
def test_a_folder_is_named_as_a_repository_is(model, repository, ending):
    assert_serves(f"{repository}{ending}", model)


def test_a_blob_needs_no_extension_and_a_lone_model_no_label(model, tmp_path):
    assert_serves(shutil.copy(model, tmp_path / "sha256-0123"), model)
    shutil.copy(model, tmp_path / "any.gguf")
    assert_serves(tmp_path, model, "--load-format", "gguf", "--quantization", "gguf")


@pytest.mark.parametrize(
    ("label", "parts"),
    [
        ("Q5_K_M", ["no GGUF model in Q5_K_M", "Tiny-Q4_K_M.gguf", PARTS[0]]),
        ("Q4_XS", ["no GGUF model"]),
        ("Q6_K", ["more than one", "Other.Q6_K.gguf, Tiny.Q6_K.gguf"]),
    ],
)
def test_a_label_that_names_no_one_model_lists_them(repository, label, parts):
    message = refusal(f"{repository}:{label}")
    assert all(part in message for part in parts), message
    assert "imatrix" not in message


@pytest.fixture
def hub(repository):
    with Storage() as storage, Hub(NAME, storage) as hub:
        hub.publish(repository)
        yield hub


@pytest.mark.parametrize(
    ("ending", "files"),
    [("", ["Tiny-Q4_K_M.gguf"]), (":Q8_0", PARTS), ("/Tiny-Q4_K_M.gguf", ["Tiny-Q4_K_M.gguf"])],
)
def test_only_what_is_needed_is_fetched_and_then_kept(model, hub, tmp_path, ending, files):
    env = client_environment(hub.url, tmp_path)
    assert_serves(NAME + ending, model, env=env)
    assert sorted(set(hub.downloads())) == files
    assert_serves(NAME + ending, model, env=env | {"HF_HUB_OFFLINE": 1})


def test_a_name_means_the_same_model_offline(model, hub, tmp_path):
    env = client_environment(hub.url, tmp_path)
    assert_serves(f"{NAME}:Q8_0", model, env=env)
    message = refusal(NAME, env=env | {"HF_HUB_OFFLINE": 1})
    assert "means Tiny-Q4_K_M.gguf" in message
    assert f"name {NAME}/{PARTS[0]}" in message


def test_inspecting_and_refusing_leave_the_weights_on_the_hub(model, hub, tmp_path):
    env = client_environment(hub.url, tmp_path)
    assert report_of(f"{NAME}:Q8_0", env=env)["sizes"] == report_of(model)["sizes"]
    assert "cut short" in refusal(f"{NAME}:IQ4_XS", env=env)
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_missing_or_renamed_part_is_named(repository, tmp_path):
    folder = shutil.copytree(repository, tmp_path / "copy")
    shutil.copy(folder / PARTS[2], folder / PARTS[1])
    assert "is not the part that its name says" in refusal(folder / PARTS[0])
    (folder / PARTS[1]).unlink()
    assert PARTS[1] in refusal(folder / PARTS[0])
    assert "is one of 3 parts" in refusal((folder / PARTS[0]).rename(folder / "whole.gguf"))
    assert "there is no file" in refusal(folder / "absent.gguf")


def at(offset, layout, value):
    packed = struct.pack(layout, value)
    return lambda data: data[:offset] + packed + data[offset + len(packed) :]


def after(text, skipped, layout, value):
    return lambda data: at(data.index(text) + len(text) + skipped, layout, value)(data)


DAMAGE = {
    "empty": (lambda _: b"", "not GGUF"),
    "a Git LFS pointer": (lambda _: b"version https://", "git lfs pull"),
    "cut in the header": (lambda data: data[:900], "cut short"),
    "cut in the weights": (lambda data: data[:-99], "cut short"),
    "old": (at(4, "<I", 1), "version 1"),
    "big-endian": (at(4, ">I", 3), "big-endian"),
    "tensors": (at(8, "<Q", 2**60), "tensors; the limit is"),
    "keys": (at(16, "<Q", 2**60), "keys; the limit is"),
    "a text": (after(b"general.architecture", 4, "<Q", 2**64 - 1), "cut short"),
    "tokens": (after(b"tokenizer.ggml.tokens", 8, "<Q", 2**40), "the limit is"),
    "an axis": (after(b"token_embd.weight", 4, "<Q", 2**62), "an axis of"),
    "a type": (after(b"token_embd.weight", 20, "<I", TYPE.IQ2_XXS), "IQ2_XXS"),
    "part of a block": (after(b"token_embd.weight", 20, "<I", TYPE.Q4_K), "no whole blocks"),
    "an overlap": (after(b"token_embd.weight", 24, "<Q", 32), "does not start where"),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(model, tmp_path, name):
    damage, cause = DAMAGE[name]
    (tmp_path / "bad.gguf").write_bytes(damage(model.read_bytes()))
    message = refusal(tmp_path / "bad.gguf")
    assert cause in message
    assert "bad.gguf" in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "'mamba'"),
        ({"general.architecture": "clip"}, "vision tower"),
        ({"general.type": "adapter"}, "PEFT"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias' is not supported"),
        ({"prism.hadamard.version": 1}, "hadamard"),
        ({"llama.block_count": 2}, "layers.2."),
        ({"llama.block_count": 2**24}, "block_count"),
        ({"llama.attention.head_count": 0}, "head_count"),
        ({"llama.embedding_length": None}, "embedding_length' is missing"),
        ({"llama.feed_forward_length": 150}, "gate_proj"),
        ({"llama.rope.dimension_count": 10}, "partial_rotary_factor"),
        ({"tokenizer.ggml.eos_token_id": 999}, "eos_token_id"),
    ],
)
def test_metadata_that_is_not_understood_is_refused(model, tmp_path, keys, cause):
    assert cause in refusal(rewrite(model, tmp_path / "odd.gguf", keys))


def test_a_missing_tensor_is_named(model, tmp_path):
    def drop(name, *stored):
        return None if name == "blk.1.ffn_up.weight" else stored

    assert "layers.1.mlp.up_proj" in refusal(rewrite(model, tmp_path / "odd.gguf", change=drop))


def test_an_older_deepseek_v3_file_keeps_its_groups_of_experts(tmp_path):
    routing = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    model = save_gguf(tmp_path, "deepseek_v3", num_hidden_layers=2, **routing)
    keys = dict.fromkeys(["deepseek2.expert_group_count", "deepseek2.expert_group_used_count"])
    assert_serves(rewrite(model, tmp_path / "older.gguf", keys), model)

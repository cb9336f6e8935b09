"""What cannot be honoured is refused by name, and fails nothing but its own call."""

import os
import shutil

import pytest
import safetensors.torch
import torch

from harness.adapters import (
    CONFIG,
    PICKLE,
    TENSORS,
    UPDATING,
    lora_flags,
    post_adapter,
    save_adapter,
    served_names,
)
from harness.checkpoints import save_checkpoint
from harness.editing import editing_json, editing_tensors
from harness.logits import assert_identical, random_prompt, serve, trace
from harness.program import misuse, refusal

pytestmark = pytest.mark.sanitize

PROMPT = random_prompt(5)
UP = "base_model.model.model.layers.1.mlp.up_proj"
A, B = f"{UP}.lora_A.weight", f"{UP}.lora_B.weight"


@pytest.fixture(scope="module")
def refused(tiny_checkpoint, tiny_adapters):
    """Tries to replace a good adapter, and returns why that failed."""
    flags = (*lora_flags({"good": tiny_adapters["plain"]}), "--max-lora-rank", 32)
    with serve(tiny_checkpoint, *flags, env=UPDATING) as server:
        before = trace(server, PROMPT, 1, model="good")

        def attempt(folder):
            response = post_adapter(server, "good", folder, load_inplace=True)
            assert response.status_code == 400, response.text
            assert served_names(server) == [server.model, "good"]
            assert_identical([trace(server, PROMPT, 1, model="good")], [before])
            return response.json()["error"]["message"]

        yield attempt


@pytest.fixture
def draft(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["plain"], tmp_path / "draft")


def pickle_instead(folder, **more):
    torch.save(safetensors.torch.load((folder / TENSORS).read_bytes()) | more, folder / PICKLE)
    (folder / TENSORS).unlink()
    return folder / PICKLE


@pytest.mark.parametrize(
    ("model", "options", "named"),
    [
        ({"hidden_size": 80}, {}, "80]"),
        ({"num_key_value_heads": 3}, {}, "k_proj"),
        ({"num_hidden_layers": 2}, {}, "layers.2."),
        ({"num_hidden_layers": 4}, {}, "layers.3."),
        ({"vocab_size": 333}, {"target_modules": ["embed_tokens"]}, "333"),
        ({"vocab_size": 333}, {"modules_to_save": ["lm_head"]}, "333"),
        ({"attention_bias": True}, {"bias": "all"}, "bias"),
        ({"family": "phi3"}, {"target_modules": ["qkv_proj"]}, "qkv_proj"),
    ],
)
def test_another_models_adapter(refused, tmp_path, model, options, named):
    other = save_checkpoint(tmp_path / "other", **model)
    assert named in refused(save_adapter(tmp_path / "adapter", other, **options))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", v) for v in ["pissa", "pissa_niter_4", "olora", "corda", "loftq"]),
        ("peft_type", "IA3"),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", "all"),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        ("use_bdlora", {"nblocks": 2}),
        ("lora_alpha", "much"),
        ("rank_pattern", {"(": 5}),
        ("target_modules", "("),
        ("target_parameters", "("),
    ],
)
def test_a_setting_that_cannot_be_honoured(refused, draft, key, value):
    with editing_json(draft / CONFIG) as config:
        config[key] = value
    assert key in refused(draft)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"r": 4}, "[4, 78]"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_bias": True}, "lora_B.bias"),
        ({"target_modules": ["q_proj"]}, "k_proj"),
        ({"layers_to_transform": [0, 1]}, "layers.2."),
        ({"target_parameters": ["lm_head.weight"]}, "lm_head"),
        ({"trainable_token_indices": [0]}, "embed_tokens"),
        # peft too fails on this one, whose tensor was lost in saving.
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(refused, draft, settings, named):
    with editing_json(draft / CONFIG) as config:
        config |= settings
    assert named in refused(draft)


@pytest.mark.parametrize(
    ("indices", "named"),
    [
        ([5, 331], "trainable_token_indices"),
        ([5, -1], "trainable_token_indices"),
        ([5, 6.5], "trainable_token_indices"),
        ([5, 6, 7], "[3, 78]"),
        ({"embed_tokens": [5, 6], "lm_head": [7]}, "lm_head"),
        ({"embed_tokens": [5, 6], "wte": [7]}, "wte"),
        (None, "embed_tokens"),
    ],
    ids=str,
)
def test_token_indices_that_do_not_fit(refused, tiny_checkpoint, tmp_path, indices, named):
    save_adapter(tmp_path, tiny_checkpoint, trainable_token_indices=[5, 6])
    with editing_json(tmp_path / CONFIG) as config:
        config["trainable_token_indices"] = indices
    message = refused(tmp_path)
    assert named in message
    assert "not supported" not in message


def test_a_targeted_end_without_its_tensors(refused, draft):
    with editing_json(draft / CONFIG) as config:
        config["target_modules"].append("embed_tokens")
    assert "embed_tokens" in refused(draft)


@pytest.mark.parametrize("rank", [{"r": 64}, {"rank_pattern": {"2.mlp.down_proj": 64}}])
def test_a_rank_over_the_limit(refused, tiny_checkpoint, tmp_path, rank):
    message = refused(save_adapter(tmp_path, tiny_checkpoint, **rank))
    assert "rank is 64, and --max-lora-rank is 32" in message


DAMAGE = {
    "no tensors": (lambda t: t.clear(), "no tensors"),
    "half a pair": (lambda t: t.pop(B), "lora_B for model.layers.1.mlp.up_proj"),
    "a stranger": (lambda t: t.update({"score.weight": t[A].clone()}), "score.weight"),
    "not a number": (lambda t: t[B][-1].fill_(torch.nan), f"{B} is not finite"),
    "infinite": (lambda t: t[A][0].fill_(torch.inf), f"{A} is not finite"),
    "integers": (lambda t: t.update({A: t[A].to(torch.int8)}), A),
    "transposed": (lambda t: t.update({A: t[A].T.contiguous()}), A),
    "overflowing": (lambda t: [t[A].mul_(1e30), t[B].mul_(1e30)], "self-check"),
}


@pytest.mark.parametrize(("damage", "named"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_tensors(refused, draft, damage, named):
    with editing_tensors(draft / TENSORS) as tensors:
        damage(tensors)
    assert named in refused(draft)


@pytest.mark.parametrize("name", [CONFIG, TENSORS, PICKLE])
def test_a_file_that_is_cut_short_or_absent(refused, draft, name):
    path = pickle_instead(draft) if name == PICKLE else draft / name
    size = path.stat().st_size
    for kept in [size - 2, size // 2, 9, 0]:
        os.truncate(path, kept)
        assert name in refused(draft)
    path.unlink()
    assert name in refused(draft)


def test_a_flipped_bit_in_a_pickled_tensor(refused, draft):
    marker = torch.full((5, 78), 1.0)
    path = pickle_instead(draft, **{A: marker})
    contents = bytearray(path.read_bytes())
    contents[contents.index(marker.numpy().tobytes())] ^= 1
    path.write_bytes(contents)
    assert "damaged" in refused(draft)


def test_a_pickle_that_names_a_function_is_not_run(refused, draft, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pickle_instead(draft, extra=MakesFolder())
    assert "posix.mkdir" in refused(draft)
    assert not (tmp_path / "made").exists()


def test_a_folder_that_is_no_adapter(refused, tiny_checkpoint, tmp_path):
    assert CONFIG in refused(tiny_checkpoint)
    assert str(tmp_path / "absent") in refused(tmp_path / "absent")


def test_a_bad_adapter_stops_the_start_even_if_it_would_not_be_resident(
    tiny_checkpoint, tiny_adapters
):
    flags = lora_flags({"small": tiny_adapters["plain"], "large": tiny_adapters["dora"]})
    message = refusal(tiny_checkpoint, *flags, "--max-lora-rank", 8)
    assert "'large' is refused: its rank is 16, and --max-lora-rank is 8" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-modules a=b", "needs --enable-lora"),
        ("--enable-lora --lora-modules a", "NAME=PATH"),
        ("--enable-lora --lora-modules a=b --served-model-name a", "name of the base model"),
        ("--enable-lora --max-loras 3 --max-cpu-loras 2", "2 is less than --max-loras 3"),
    ],
)
def test_flags_that_make_no_sense(flags, message):
    assert message in misuse(*flags.split())

"""Prefixes that are kept on disk or in the host's memory give the bits of a cold run."""

import os
import random
import resource
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from harness.adapters import lora_flags
from harness.checkpoints import save_checkpoint
from harness.editing import editing_tensors
from harness.fleet import DEV_MODE, HAND_OVER, Killable, control, entries, offload_and_forget
from harness.prefixes import CHAT, COLD, PATH, cached_in, reused, same_reply, token_source
from harness.program import BUILD, IGNORING_LEAKS, Server, refusal, wait_until
from harness.ranks import Cluster, mpirun
from harness.vision import noise, save_vision_checkpoint, user
from harness.watching import metric

pytestmark = pytest.mark.sanitize

PROMPT = token_source(0)(300)
WINDOWS = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
KINDS = {"full": {}, "windows": WINDOWS, "recurrent": {"family": "qwen3_5_text"}}


@pytest.fixture(scope="module")
def cold(tiny_checkpoint):
    with Server(tiny_checkpoint, COLD) as server:
        yield server


@pytest.fixture(scope="module", params=KINDS)
def kind(request, tmp_path_factory):
    """A model, a cold server of it, and how much of PROMPT can be loaded."""
    model = save_checkpoint(tmp_path_factory.mktemp("model"), **KINDS[request.param])
    with Server(model, COLD) as server:
        yield model, server, 288 if request.param == "recurrent" else 256


def keeping(model, folder, *flags, server=Server, **options):
    return server(model, "--kv-cache-dir", folder, *flags, **{"env": DEV_MODE} | options)


def filled(model, folder, *flags):
    with keeping(model, folder, *flags) as server:
        server.complete(PROMPT, max_tokens=1)
    return folder


def test_a_prefix_outlasts_its_server(kind, tmp_path):
    model, cold, loadable = kind
    with keeping(model, filled(model, tmp_path), "--async-scheduling") as server:
        assert reused(server, cold, PROMPT) == loadable
        assert metric(server, "external_prefix_cache_hits_total") == loadable
        assert metric(server, "prefix_cache_hits_total") == 0


def test_a_conversation_goes_on_from_where_its_reply_ended(kind, tmp_path):
    model, cold, loadable = kind
    with keeping(model, tmp_path) as server:
        reply = server.complete(PROMPT, max_tokens=41, ignore_eos=True)["token_ids"]
    with keeping(model, tmp_path) as server:
        assert reused(server, cold, [*PROMPT, *reply, 7, 8]) == (340 if loadable == 288 else 320)


@pytest.mark.parametrize(
    "flags", [(), ("--async-scheduling", "-tp", 2)], ids=["plain", "overlapped"]
)
def test_prompts_that_evict_each_other_keep_their_bits(kind, tmp_path, flags):
    model, cold, _ = kind
    tokens, rng = token_source(1), random.Random(1)
    starts = [tokens(200) for _ in range(8)]
    prompts = [
        rng.choice(starts)[: rng.randrange(60, 200)] + tokens(rng.randrange(1, 70))
        for _ in range(100)
    ]
    small = ("--num-gpu-blocks-override", 80, "--max-num-batched-tokens", 50)
    with keeping(model, tmp_path, *small, *flags) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: reused(server, cold, prompt), prompts))
        assert metric(server, "external_prefix_cache_hits_total") > 0
        assert "bug" not in server.log


def test_a_running_server_finds_what_another_has_handed_over(kind, tmp_path):
    model, cold, loadable = kind
    with keeping(model, tmp_path) as prefill, keeping(model, tmp_path, "--threads", 1) as decode:
        first = prefill.call(PATH, prompt=PROMPT, max_tokens=1, **HAND_OVER)
        assert (
            reused(decode, cold, PROMPT, kv_transfer_params=first["kv_transfer_params"]) == loadable
        )
    assert "--kv-cache-dir" in cold.post(PATH, {"prompt": PROMPT, **HAND_OVER}).text


def test_other_weights_numerics_and_layouts_find_nothing(tiny_checkpoint, tmp_path):
    unhashed = ("--fingerprint-mode", "none")
    folder = filled(tiny_checkpoint, tmp_path / "cache", *unhashed)
    other = shutil.copytree(tiny_checkpoint, tmp_path / "other")
    with editing_tensors(other / "model.safetensors") as tensors:
        tensors["model.layers.0.self_attn.k_proj.weight"][3, 3] += 1
    for expected, model, *flags in [
        (0, other),
        (0, tiny_checkpoint, "--dtype", "float16"),
        (0, tiny_checkpoint, "-q", "int8"),
        (0, tiny_checkpoint, "-tp", 2),
        (256, tiny_checkpoint),
    ]:
        with keeping(model, folder, *unhashed, *flags, env=None) as server:
            assert cached_in(server.call(PATH, prompt=PROMPT, max_tokens=1)) == expected, flags


def test_keys_salts_and_adapters_share_nothing(tiny_checkpoint, tiny_adapters, tmp_path):
    def cached(server, key, **fields):
        body = {"prompt": PROMPT, "max_tokens": 1, **fields}
        return cached_in(server.post(PATH, body, headers={"x-api-key": key}).json())

    def serving(keys, adapter):
        return keeping(
            tiny_checkpoint,
            tmp_path,
            *lora_flags({"tuned": tiny_adapters[adapter]}),
            "--api-key",
            *keys,
        )

    with serving("ab", "plain") as server:
        assert (cached(server, "a"), cached(server, "a", model="tuned")) == (0, 0)
    with serving("ba", "dora") as server:  # Each key has the other's place.
        assert cached(server, "b") == cached(server, "a", cache_salt="s") == 0
        assert (cached(server, "a", model="tuned"), cached(server, "a")) == (0, 256)


def test_an_image_is_known_by_its_pixels_after_a_restart(tmp_path):
    model = save_vision_checkpoint(tmp_path / "model")
    first, second = (
        {"messages": [user(noise(96, 96, seed), "What?")], "logprobs": True} for seed in (0, 1)
    )
    with keeping(model, tmp_path) as server:
        server.call(CHAT, **first, max_tokens=1)
    with keeping(model, tmp_path) as server, Server(model, COLD) as cold:
        assert cached_in(same_reply(server, cold, CHAT, **second)) == 0
        assert cached_in(same_reply(server, cold, CHAT, **first)) == 128


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: own[:-1],
        lambda own, other: b"",
        lambda own, other: bytes(len(own)),
        lambda own, other: other,
    ],
    ids=["bit", "cut", "empty", "zeros", "another's"],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tiny_checkpoint, cold, tmp_path, damage):
    first, second, *_ = entries(filled(tiny_checkpoint, tmp_path))
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    with keeping(tiny_checkpoint, tmp_path) as server:
        assert reused(server, cold, PROMPT, **HAND_OVER) < 256
        assert "damaged" in server.log
        control(server, "/reset_prefix_cache")
        assert reused(server, cold, PROMPT) == 256


def test_a_full_disk_or_a_deleted_folder_costs_only_speed(tiny_checkpoint, cold, tmp_path):
    with keeping(tiny_checkpoint, tmp_path / "cache") as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8000, -1))
        offload_and_forget(server, PROMPT)
        assert reused(server, cold, PROMPT, **HAND_OVER) == 0
        assert (list(tmp_path.glob("*/*/*")), server.log.count("not being saved")) == ([], 1)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        shutil.rmtree(tmp_path / "cache")
        control(server, "/reset_prefix_cache")
        offload_and_forget(server, PROMPT)
        assert reused(server, cold, PROMPT, **HAND_OVER) == 256
        control(server, "/reset_prefix_cache?reset_external=true")
        assert entries(tmp_path / "cache") == []


def test_a_kill_at_any_moment_leaves_nothing_wrong(tiny_checkpoint, cold, tmp_path):
    tokens, rng = token_source(2), random.Random(2)
    prompts = []
    for _ in range(4):
        prompts += [tokens(400) for _ in range(8)]
        enough = len(entries(tmp_path)) + rng.randrange(1, 40)
        with (
            keeping(tiny_checkpoint, tmp_path, server=Killable) as server,
            ThreadPoolExecutor() as pool,
        ):
            pool.submit(requests.post, server.url + PATH, json={"prompt": prompts[-8:]})
            wait_until(lambda enough=enough: len(entries(tmp_path)) >= enough)
            server.kill()
    with keeping(tiny_checkpoint, tmp_path) as server:
        assert sum(reused(server, cold, prompt) for prompt in prompts) > 0


def test_the_folder_keeps_to_its_size_and_drops_what_is_least_used(tiny_checkpoint, cold, tmp_path):
    limit = 20 * entries(filled(tiny_checkpoint, tmp_path))[0].stat().st_size
    tokens = token_source(3)
    others = [tokens(300) for _ in range(10)]
    with keeping(tiny_checkpoint, tmp_path, "--kv-cache-dir-size", limit) as server:
        for other in others:
            offload_and_forget(server, other)
            assert reused(server, cold, PROMPT) == 256
            assert sum(entry.stat().st_size for entry in entries(tmp_path)) <= limit
        assert (reused(server, cold, others[-1]), reused(server, cold, others[0])) == (256, 0)


def test_the_entries_are_private_and_other_files_are_left_alone(tiny_checkpoint, tmp_path):
    (tmp_path / "notes").write_text("mine")
    first, *_ = entries(filled(tiny_checkpoint, tmp_path))
    assert [stat.S_IMODE(path.stat().st_mode) for path in (first, first.parent)] == [0o600, 0o700]
    filled(tiny_checkpoint, tmp_path, "--kv-cache-dir-size", 1)
    assert (entries(tmp_path), (tmp_path / "notes").read_text()) == ([], "mine")
    os.chmod(first.parent, 0o777)
    assert "with mode 700" in refusal(tiny_checkpoint, "--kv-cache-dir", tmp_path)
    assert "cannot keep" in refusal(tiny_checkpoint, "--kv-cache-dir", tmp_path / "notes")


def test_vllms_offloading_connector_names_the_folder(tiny_checkpoint, tmp_path):
    extra = f'{{"secondary_tiers": [{{"type": "fs", "root_dir": "{tmp_path}"}}]}}'
    config = f'{{"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {extra}}}'
    with Server(tiny_checkpoint, "--kv-transfer-config", config) as server:
        server.complete(PROMPT, max_tokens=1)
    assert len(entries(tmp_path)) == 4


@pytest.mark.skipif(BUILD.name == "tsan", reason="TSan cannot see how Open MPI synchronizes")
def test_ranks_that_are_processes_send_their_shares(kind, tmp_path):
    model, cold, loadable = kind
    with Cluster(
        mpirun(2), model, "--kv-cache-dir", tmp_path, env=DEV_MODE | IGNORING_LEAKS
    ) as server:
        offload_and_forget(server, PROMPT)
        assert reused(server, cold, PROMPT) == loadable
    with keeping(model, tmp_path, "-tp", 2) as server:
        assert reused(server, cold, PROMPT) == loadable

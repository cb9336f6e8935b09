"""Fetching by name, from a hub on loopback, into the cache that huggingface_hub keeps."""

import contextlib
import hashlib
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from harness.checkpoints import save_checkpoint
from harness.dialects import twins_of
from harness.editing import editing_json
from harness.hub import (
    Fault,
    Hub,
    Proxy,
    Storage,
    client_environment,
    make_certificate,
    with_huggingface_hub,
)
from harness.program import PATIENCE, Server, command, environment, refusal, run

NAME = "some-org/tiny.model"
FOLDER = "models--some-org--tiny.model"
WEIGHTS = "model.safetensors"
TOKEN = "made-up-token"
PART = 100_000  # Bytes, well short of the weights.
# As FAT, exFAT and many network mounts answer.
NO_SYMLINKS = """
#include <errno.h>
int symlink(const char* target, const char* path) { return errno = EPERM, -1; }
int symlinkat(const char* target, int folder, const char* path) { return errno = EPERM, -1; }
"""


@pytest.fixture
def storage():
    with Storage() as storage:
        yield storage


@pytest.fixture
def hub(storage, tiny_checkpoint):
    with Hub(NAME, storage) as hub:
        hub.publish(tiny_checkpoint)
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    return client_environment(hub.url, tmp_path / "home")


@pytest.fixture
def cache(env):
    return env["HF_HOME"] / "hub" / FOLDER


@pytest.fixture
def draft(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "draft")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("sharded"), max_shard_size="150KB", seed=1)


@pytest.fixture
def dead_endpoint():
    with socket.socket() as held:  # Bound, so that nobody else takes the port, but not listening.
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(params=["unsupported", "disabled"])
def no_symlinks(request, tmp_path):
    """Changes to the environment."""
    if request.param == "disabled":
        return {"HF_HUB_DISABLE_SYMLINKS": 1}
    library = tmp_path / "no_symlinks.so"
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=NO_SYMLINKS, text=True, check=True)
    return {"LD_PRELOAD": library}


def assert_serves(folder, *flags, env):
    """The model by name answers as the folder does. Returns its log."""
    with Server(NAME, *flags, env=env) as fetched, Server(folder) as local:
        answers = [server.complete("The dog", logprobs=5) for server in (fetched, local)]
        assert answers[0] == answers[1]
        return fetched.log


def snapshot_download(env):
    return Path(with_huggingface_hub(f"snapshot_download('{NAME}')", env))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def layout(cache):
    paths = (path for part in ("refs", "snapshots", "blobs") for path in (cache / part).rglob("*"))
    return {
        path.relative_to(cache): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in paths
        if not path.is_dir()
    }


@contextlib.contextmanager
def stalled_download(storage, cache, env):
    """A process that has PART bytes of the weights on disk, and an event that lets it go on."""
    go_on = threading.Event()
    storage.faults.append(Fault(stop_after=PART, until=go_on))
    arguments = command("serve", NAME, "--host", "127.0.0.1", "--port", 0)
    with subprocess.Popen(arguments, env=environment(env), stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (storage.ranges_asked() and partial_sizes(cache) == [PART]):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.005)
            yield process, go_on
        finally:
            process.kill()
            go_on.set()


def partial_sizes(cache):
    return [path.stat().st_size for path in cache.glob("blobs/*.incomplete")]


def test_huggingface_hub_accepts_the_mock(hub, env, tiny_checkpoint):
    hub.token = TOKEN
    assert contents(snapshot_download(env | {"HF_TOKEN": TOKEN})) == contents(tiny_checkpoint)
    assert hub.storage.ranges_asked() == [None]


def test_cache_is_laid_out_as_huggingface_hub_does(env, cache, tiny_checkpoint, tmp_path):
    assert_serves(tiny_checkpoint, env=env)
    snapshot_download(env | {"HF_HOME": tmp_path / "theirs"})
    assert layout(cache) == layout(tmp_path / "theirs/hub" / FOLDER)
    assert contents(snapshot_download(env | {"HF_HUB_OFFLINE": 1})) == contents(tiny_checkpoint)


def test_so_is_one_without_symlinks(hub, env, cache, no_symlinks, tiny_checkpoint, tmp_path):
    env |= no_symlinks
    snapshot_download(env | {"HF_HOME": tmp_path / "theirs"})
    assert_serves(tiny_checkpoint, env=env)
    assert layout(cache) == layout(tmp_path / "theirs/hub" / FOLDER)
    hub.requests.clear()
    assert_serves(tiny_checkpoint, env=env)
    assert hub.downloads() == []


def test_without_symlinks_older_snapshots_keep_their_blobs(hub, env, cache, no_symlinks, draft):
    older = snapshot_download(env)
    commit = hub.publish(draft)
    hub.requests.clear()
    assert_serves(draft, env=env | no_symlinks)
    assert hub.downloads() == []
    assert not any(map(Path.is_symlink, (cache / "snapshots" / commit).iterdir()))
    assert contents(older) == contents(cache / "snapshots" / commit) == contents(draft)


def test_what_huggingface_hub_fetched_is_not_fetched_again(hub, env, tiny_checkpoint):
    snapshot_download(env)
    hub.requests.clear()
    assert_serves(tiny_checkpoint, env=env)
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("variables", "root"),
    [
        ({"HF_HUB_CACHE": "~/a", "HUGGINGFACE_HUB_CACHE": "~/b", "HF_HOME": "~/c"}, "a"),
        ({"HUGGINGFACE_HUB_CACHE": "~/b", "HF_HOME": "~/c"}, "b"),
        ({"HF_HOME": "~/c", "XDG_CACHE_HOME": "~/d"}, "c/hub"),
        ({"XDG_CACHE_HOME": "~/d"}, "d/huggingface/hub"),
        ({"HF_HOME": "$HOME/${E}s/$E.$NOT_SET/${E/$", "E": "e"}, "es/e.$NOT_SET/${E/$/hub"),
        ({}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(env, tiny_checkpoint, tmp_path, variables, root):
    env |= {"HOME": tmp_path, "HF_HOME": None, "XDG_CACHE_HOME": None} | variables
    assert_serves(tiny_checkpoint, env=env)
    assert list(tmp_path.rglob("refs")) == [tmp_path / root / FOLDER / "refs"]


def test_download_dir_places_the_cache(env, tiny_checkpoint, tmp_path):
    assert_serves(tiny_checkpoint, "--download-dir", tmp_path / "mes modèles", env=env)
    assert list(tmp_path.rglob("refs")) == [tmp_path / "mes modèles" / FOLDER / "refs"]


@pytest.mark.sanitize
def test_only_needed_files_are_fetched_and_each_shows_progress(hub, env, sharded, tmp_path):
    crowded = shutil.copytree(sharded, tmp_path / "crowded")
    for name in ["README.md", "pytorch_model.bin", "consolidated.safetensors", "model.py"]:
        (crowded / name).write_text(name)
    hub.publish(crowded)
    log = assert_serves(sharded, env=env)
    assert hub.downloads() == sorted(contents(sharded))
    assert [line.split()[0] for line in sorted(log.splitlines()) if "100%" in line] == (
        hub.downloads()
    )


def test_shards_that_a_single_file_replaced_are_not_fetched(hub, env, sharded, draft):
    for path in sharded.glob("model*"):
        shutil.copy(path, draft)
    hub.publish(draft)
    assert_serves(draft, env=env)
    assert [name for name in hub.downloads() if name.endswith(".safetensors")] == [WEIGHTS]


def test_dummy_weights_fetch_no_weights(hub, env):
    with Server(NAME, "--load-format", "dummy", env=env):
        assert "config.json" in hub.downloads()
        assert hub.storage.requests == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mamba"),
        ("quantization_config", {"quant_method": "hqq"}),
        ("hidden_act", "gelu"),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
    ],
)
def test_unsupported_model_is_refused_before_its_weights(hub, env, draft, key, value):
    with editing_json(draft / "config.json") as config:
        config[key] = value
    hub.publish(draft)
    assert key in refusal(NAME, env=env)
    assert hub.storage.requests == []


@pytest.mark.sanitize
def test_index_cannot_write_outside_the_cache(hub, env, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "draft")
    with editing_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = "../../stray.safetensors"
    hub.publish(folder)
    assert "outside the checkpoint" in refusal(NAME, env=env)
    assert hub.storage.requests == []


@pytest.mark.parametrize(
    ("faults", "first_bytes"),
    [
        ([Fault(stop_after=PART)], [0, PART]),
        ([Fault(stop_after=PART), Fault(ignore_range=True)], [0, PART]),
        ([Fault(stop_after=PART), Fault(status=503)], [0, PART, PART]),
        ([Fault(status=429)], [0, 0]),
        ([Fault(stop_after=1000)] * 4, [0, 1000, 2000, 3000, 4000]),
    ],
    ids=["cut", "range ignored", "outage", "rate limit", "many cuts"],
)
@pytest.mark.sanitize
def test_interrupted_download_goes_on(storage, env, tiny_checkpoint, faults, first_bytes):
    storage.faults.extend(faults)
    assert_serves(tiny_checkpoint, env=env)
    assert storage.ranges_asked() == [f"bytes={first}-" if first else None for first in first_bytes]


@pytest.mark.sanitize
def test_download_that_never_advances_is_given_up(storage, env):
    storage.faults.extend([Fault(status=503)] * 10)
    message = refusal(NAME, env=env).splitlines()[-1]
    assert WEIGHTS in message
    assert "503" in message


@pytest.mark.parametrize(
    ("request_line", "headers"),
    [
        ("GET /api", {"RateLimit": '"api";r=0;t=1'}),
        ("HEAD .*/config.json", {"RateLimit": '"resolvers"; r=0; t=1', "Retry-After": 999}),
        (f"GET .*/{WEIGHTS}", {"RateLimit": '"resolvers";r=5;t=999', "Retry-After": 1}),
    ],
)
def test_rate_limit_is_waited_out(hub, env, request_line, headers):
    hub.refusals[request_line] = (429, headers)
    result = run("inspect", NAME, env=env)
    assert result.returncode == 0, result.stderr
    assert "asks to wait 1 s; trying again" in result.stderr


def test_rate_limit_that_lasts_too_long_is_named(hub, env):
    hub.refusals[f"GET .*/{WEIGHTS}"] = (429, {"Retry-After": 301})
    assert "asks to wait 301 s" in refusal(NAME, env=env)


def test_gated_model_is_refused_in_the_hubs_words(hub, env):
    reason = "Your request to access this model awaits a review"
    hub.refusals["/resolve/"] = (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
    assert reason in refusal(NAME, env=env)


def test_storage_need_not_answer_head(storage, env, tiny_checkpoint, tmp_path):
    storage.head_status = 403
    snapshot_download(env | {"HF_HOME": tmp_path / "theirs"})
    assert_serves(tiny_checkpoint, env=env)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_next_process_resumes_after_a_signal(storage, env, cache, tiny_checkpoint, stop):
    with stalled_download(storage, cache, env) as (process, _):
        process.send_signal(stop)
        process.wait(PATIENCE)
    assert_serves(tiny_checkpoint, env=env)
    assert storage.ranges_asked() == [None, f"bytes={PART}-"]


@pytest.mark.parametrize("size", [PART, 10 * PART], ids=["short", "too long"])
def test_damaged_partial_file_is_fetched_afresh(env, cache, tiny_checkpoint, size):
    checksum = hashlib.sha256((tiny_checkpoint / WEIGHTS).read_bytes()).hexdigest()
    (cache / "blobs").mkdir(parents=True)
    (cache / "blobs" / f"{checksum}.incomplete").write_bytes(bytes(size))
    assert_serves(tiny_checkpoint, env=env)


@pytest.mark.sanitize
def test_wrong_checksum_is_refused_and_not_kept(storage, env, cache, tiny_checkpoint):
    storage.faults.append(Fault(corrupt=True))
    assert f"{WEIGHTS} arrived damaged" in refusal(NAME, env=env)
    assert partial_sizes(cache) == []
    assert_serves(tiny_checkpoint, env=env)


def test_deleted_blobs_are_fetched_again(env, cache, tiny_checkpoint):
    assert_serves(tiny_checkpoint, env=env)
    shutil.rmtree(cache / "blobs")
    assert_serves(tiny_checkpoint, env=env)


def assert_download_is_shared(storage, cache, env):
    arguments = command("chat", NAME)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with (
        stalled_download(storage, cache, env) as (_, go_on),
        subprocess.Popen(arguments, env=environment(env), text=True, **pipes) as second,
    ):
        first_line = second.stderr.readline()
        go_on.set()
        assert f"another process that is downloading {WEIGHTS}" in first_line
        assert second.wait(PATIENCE) == 0
    assert storage.ranges_asked() == [None]


@pytest.mark.sanitize
def test_two_processes_share_one_download(storage, env, cache):
    assert_download_is_shared(storage, cache, env)


def test_so_they_do_without_symlinks(storage, env, cache, no_symlinks):
    """The first has moved the blob into the snapshot by the time the second has the lock."""
    assert_download_is_shared(storage, cache, env | no_symlinks)


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_token_reaches_the_hub_and_not_the_storage(hub, env, tiny_checkpoint, tmp_path, source):
    hub.token = TOKEN
    (tmp_path / "token").write_text(TOKEN + "\r\n")
    values = {"HF_TOKEN": TOKEN, "HF_TOKEN_PATH": tmp_path / "token", "HF_HOME": tmp_path}
    log = assert_serves(tiny_checkpoint, env=env | {source: values[source]})
    assert {request.headers["Authorization"] for request in hub.storage.requests} == {None}
    assert TOKEN not in log


def test_token_can_be_withheld(hub, env, tiny_checkpoint):
    env |= {"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}
    assert_serves(tiny_checkpoint, env=env)
    assert {request.headers["Authorization"] for request in hub.requests} == {None}


def test_token_on_the_command_line_is_not_withheld(hub, env, tiny_checkpoint):
    hub.token = TOKEN
    env |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}
    assert_serves(tiny_checkpoint, "--hf-token", TOKEN, env=env)


@pytest.mark.sanitize
def test_private_model_asks_for_a_token(hub, env):
    hub.token = TOKEN
    message = refusal(NAME, env=env)
    assert all(word in message for word in ["401", NAME, "HF_TOKEN"])


def test_unknown_revision_is_named(env):
    message = refusal(NAME, "--revision", "v9", env=env)
    assert all(word in message for word in ["404", "RevisionNotFound", "v9"])


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", None], ids=["tag", "pull", "commit"])
def test_revision_is_fetched_and_remembered(hub, env, sharded, tiny_checkpoint, revision):
    commit = hub.publish(sharded, revision or "unnamed")
    for offline in [0, 1]:
        env["HF_HUB_OFFLINE"] = offline
        assert_serves(sharded, "--revision", revision or commit, env=env)
        assert_serves(tiny_checkpoint, env=env)


def test_moved_branch_fetches_only_what_changed(hub, env, tiny_checkpoint, draft):
    assert_serves(tiny_checkpoint, env=env)
    with editing_json(draft / "config.json") as config:
        config["rms_norm_eps"] = 0.5
    hub.publish(draft)
    hub.requests.clear()
    assert_serves(draft, env=env)
    assert_serves(draft, env=env | {"HF_HUB_OFFLINE": 1})
    assert hub.downloads() == ["config.json"]


def test_failed_update_leaves_the_cached_model_usable(hub, env, tiny_checkpoint, sharded):
    assert_serves(tiny_checkpoint, env=env)
    hub.publish(sharded)
    hub.storage.faults.append(Fault(status=403))
    assert "403" in refusal(NAME, env=env)
    assert_serves(tiny_checkpoint, env=env | {"HF_HUB_OFFLINE": 1})


@pytest.mark.sanitize
def test_offline_sends_nothing(hub, env, tiny_checkpoint):
    offline = env | {"HF_HUB_OFFLINE": "True"}
    assert "HF_HUB_OFFLINE" in refusal(NAME, env=offline)
    assert hub.requests == []
    assert_serves(tiny_checkpoint, env=env)
    hub.requests.clear()
    assert_serves(tiny_checkpoint, env=offline)
    assert hub.requests == []


def test_unreachable_hub_needs_a_cache(hub, env, dead_endpoint, tiny_checkpoint):
    cut_off = env | {"HF_ENDPOINT": dead_endpoint}
    assert f"cannot reach {dead_endpoint}" in refusal(NAME, env=cut_off)
    assert_serves(tiny_checkpoint, env=env)
    assert "using the cached copy" in assert_serves(tiny_checkpoint, env=cut_off)
    hub.outage = 500
    assert "using the cached copy" in assert_serves(tiny_checkpoint, env=env)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxy_carries_every_request(hub, storage, env, tiny_checkpoint, variable):
    with Proxy(hub, storage) as proxy:
        assert_serves(tiny_checkpoint, env=env | {variable: proxy.url})
    assert len(proxy.requests) == len(hub.requests) + len(storage.requests)


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY"])
def test_no_proxy_exempts_a_host(env, dead_endpoint, tiny_checkpoint, variable):
    assert_serves(tiny_checkpoint, env=env | {variable: dead_endpoint, "NO_PROXY": "127.0.0.1"})


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_tls_needs_a_trusted_certificate_and_tunnels(tiny_checkpoint, tmp_path, variable):
    certificate = make_certificate(tmp_path)
    with (
        Storage(certificate) as storage,
        Hub(NAME, storage, certificate) as hub,
        Proxy(hub, storage) as proxy,
    ):
        hub.publish(tiny_checkpoint)
        env = client_environment(hub.url, tmp_path / "home")
        assert "certificate" in refusal(NAME, env=env)
        assert hub.requests == []
        env |= {variable: certificate[0], "HTTPS_PROXY": proxy.url}
        assert_serves(tiny_checkpoint, env=env)
    assert {request.method for request in proxy.requests} == {"CONNECT"}


@pytest.mark.parametrize("dialect", ["modelopt-side-file", "gptq-side-file"])
def test_side_file_of_a_quantized_checkpoint_is_fetched(hub, env, dialect):
    folder = twins_of(dialect).quantized
    hub.publish(folder)
    with Server(NAME, env=env) as fetched, Server(folder) as local:
        assert fetched.complete([5, 6], logprobs=1) == local.complete([5, 6], logprobs=1)
    [side_file] = folder.glob("*quant*.json")
    assert side_file.name in hub.downloads()

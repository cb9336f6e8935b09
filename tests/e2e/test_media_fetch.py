"""What a URL may reach. Every address here is that of a loopback server that the test starts."""

import concurrent.futures
import os
import subprocess

import numpy as np
import pytest

from harness.hub import make_certificate
from harness.logits import serve
from harness.media import CHAT, Site, ask, frames_of_noise, logprobs, video, why_refused
from harness.program import wait_until
from harness.vision import encoded, noise, save_vision_checkpoint, user

PICTURE = encoded(noise(24, 16))
LIMIT = 128 << 20
TOO_LARGE = f"it is larger than the limit of {LIMIT} bytes"
OUTSIDE = "there is no such file under --allowed-local-media-path"
MEDIA_THREADS = 4
SILENT_RESOLVER = """
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char* name, const char* port, const struct addrinfo* hints,
                struct addrinfo** found) {
  while (name && strcmp(name, "127.0.0.1") != 0) pause();
  return ((typeof(&getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo"))(name, port, hints, found);
}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has neighbours that must stay out of reach."""
    root = tmp_path_factory.mktemp("files")
    for name in ("open/a.png", "open/deep/b c.png", "secret.png", "open-not/a.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(PICTURE)
    for name, target in {"in.png": "a.png", "out.png": "../secret.png", "up": ".."}.items():
        (root / "open" / name).symlink_to(target)
    return root / "open"


@pytest.fixture
def site():
    with Site(PICTURE) as site:
        yield site


@pytest.fixture(scope="module")
def unlisted():
    """Nothing may ever connect to it."""
    with Site(PICTURE, "127.0.0.2") as site:
        yield site


@pytest.fixture(scope="module")
def server(model, folder, unlisted):
    flags = ["--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1"]
    env = {"VLLM_IMAGE_FETCH_TIMEOUT": 300, "no_proxy": None, "NO_PROXY": None}
    env |= dict.fromkeys(["http_proxy", "all_proxy"], unlisted.url)
    with serve(model, "--allow-private-media-addresses", *flags, env=env) as server:
        yield server


def is_picture(server, url):
    return np.array_equal(logprobs(server, url), logprobs(server, PICTURE))


def test_private_addresses_and_files_are_refused_by_default(model, site, folder):
    with serve(model) as server:
        for kind in ("image", "video"):
            assert "its host has no public address" in why_refused(server, site.url, kind)
            cause = why_refused(server, (folder / "a.png").as_uri(), kind)
            assert cause == "a file URL needs --allowed-local-media-path"
    assert site.connections == 0


def test_a_listed_domain_still_needs_a_public_address(model, site):
    with serve(model, "--allowed-media-domains", "127.0.0.1") as server:
        assert "its host has no public address" in why_refused(server, site.url)
    assert site.connections == 0


def test_media_is_fetched_and_not_through_a_proxy(server, site, unlisted):
    assert is_picture(server, f"{site.url}/a.gif?size=2")
    site.contents = video(frames_of_noise(4))
    fetched = logprobs(server, f"{site.url}/b", "video")
    assert np.array_equal(fetched, logprobs(server, site.contents, "video"))
    assert (site.paths, unlisted.connections) == (["/a.gif?size=2", "/b"], 0)


def test_a_space_in_a_url_is_encoded(server, site):
    assert is_picture(server, f"{site.url}/a b%20c.png")
    assert site.paths == ["/a%20b%20c.png"]


def test_only_listed_domains_are_reached_even_by_a_redirect(server, site, unlisted):
    disguised = unlisted.url.replace("//", f"//127.0.0.1:{site.server_port}@")
    for url in (unlisted.url, disguised, f"{site.url}/to/{unlisted.url}"):
        cause = why_refused(server, url)
        assert cause == "the host '127.0.0.2' is not among --allowed-media-domains"
    assert (site.connections, unlisted.connections) == (1, 0)


def test_five_redirects_are_followed(server, site):
    assert is_picture(server, f"{site.url}/hops/5")
    assert why_refused(server, f"{site.url}/hops/6") == "it redirects more than 5 times"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("status/404", "its server answered 404"),
        ("status/302", "its server answered 302"),
        (f"claims/{LIMIT + 1}", TOO_LARGE),
        ("mebibytes/129", TOO_LARGE),
        ("claims/100000", "it cannot be fetched"),
    ],
)
def test_a_bad_answer_is_refused(server, site, path, cause):
    assert cause in why_refused(server, f"{site.url}/{path}")


def test_other_schemes_are_refused_even_by_a_redirect(server, site, folder):
    urls = {scheme: site.url.replace("http", scheme) for scheme in ("ftp", "gopher", "dict")}
    for scheme, url in urls.items():
        assert why_refused(server, url) == f"the scheme '{scheme}' is not fetched"
    assert site.connections == 0
    for scheme, url in (urls | {"file": (folder / "a.png").as_uri()}).items():
        cause = why_refused(server, f"{site.url}/to/{url}")
        assert cause == f"the scheme '{scheme}' is not fetched"


def test_the_environment_sets_the_timeout_and_forbids_redirects(model, site):
    env = {"VLLM_IMAGE_FETCH_TIMEOUT": 1, "VLLM_MEDIA_URL_ALLOW_REDIRECTS": 0}
    with serve(model, "--allow-private-media-addresses", env=env) as server:
        assert "Timeout" in why_refused(server, f"{site.url}/held/forever")
        cause = why_refused(server, f"{site.url}/hops/1", "video")
        assert "VLLM_MEDIA_URL_ALLOW_REDIRECTS" in cause
    assert "/hops/0" not in site.paths


def test_the_timeout_covers_a_name_that_is_never_resolved(model, tmp_path):
    library = tmp_path / "resolver.so"
    compiler = ["gcc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=SILENT_RESOLVER, text=True, check=True)
    with serve(model, env={"LD_PRELOAD": library, "VLLM_IMAGE_FETCH_TIMEOUT": 1}) as server:
        assert "Timeout" in why_refused(server, "http://silent.invalid/a.png")


def test_https_needs_a_trusted_certificate(server, model, tmp_path):
    certificate = make_certificate(tmp_path)
    env = {"SSL_CERT_FILE": certificate[0]}
    with (
        Site(PICTURE, certificate=certificate) as site,
        serve(model, "--allow-private-media-addresses", env=env) as trusting,
    ):
        assert "certificate" in why_refused(server, site.url)
        assert is_picture(trusting, site.url)


def test_slow_fetches_do_not_hold_up_text(server, site):
    gate = site.gates["a"]
    count = 12  # More than the threads that parse requests.
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        try:
            slow = [pool.submit(ask, server, f"{site.url}/held/a") for _ in range(count)]
            wait_until(lambda: len(site.paths) >= MEDIA_THREADS)
            server.call(CHAT, messages=[user("hello")], max_tokens=2)
            assert not any(each.done() for each in slow)
        finally:
            gate.set()
        assert [each.result().status_code for each in slow] == [200] * count


@pytest.mark.parametrize("path", ["a.png", "deep/b%20c.png", "deep/../a.png", "in.png"])
def test_a_file_under_the_allowed_folder_is_read(server, folder, path):
    assert is_picture(server, f"{folder.as_uri()}/{path}")


@pytest.mark.parametrize(
    "path",
    [
        "../secret.png",
        "%2e%2e/secret.png",
        "..%2fsecret.png",
        "../open-not/a.png",
        "out.png",
        "up/secret.png",
        "../absent.png",
        "absent.png",
        "a.png%00",
    ],
)
def test_a_file_outside_it_looks_like_one_that_is_missing(server, folder, path):
    assert why_refused(server, f"{folder.as_uri()}/{path}") == OUTSIDE


def test_only_regular_files_within_the_limit_are_read(server, folder):
    os.mkfifo(folder / "pipe")
    for name in ("pipe", "deep"):
        assert why_refused(server, (folder / name).as_uri()) == "there is no such file"
    with (folder / "sparse").open("wb") as file:
        file.truncate(LIMIT + 1)
    assert why_refused(server, (folder / "sparse").as_uri()) == TOO_LARGE

"""Who may reach the server, and how: keys, CORS, TLS, a Unix socket and a proxy's prefix."""

import socket
import ssl

import openai
import pytest
import requests

from harness import wire
from harness.hub import make_certificate
from harness.program import Server, refusal, run
from harness.steering import spell

pytestmark = pytest.mark.sanitize

PATH = "/v1/completions"
SAYS_AB = {"prompt": [0], **spell("A", "B")}
KEYS = ["first-secret", "second-secret"]
SITE = "https://app.example"


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    flags = ["--api-key", *KEYS, "--root-path", "/llm/", "--allowed-origins", f'["{SITE}"]']
    flags += ["--allowed-methods", '["POST"]', "--allowed-headers", '["Authorization"]']
    env = {"VLLM_API_KEY": "from-the-variable", "VLLM_SERVER_DEV_MODE": 1}
    with Server(tiny_checkpoint, *flags, "--allow-credentials", env=env) as server:
        yield server


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_key_guards_every_route_but_health_metrics_the_description_and_the_page(server):
    described = server.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path in described for method in described[path]}
    routes |= {("POST", "/invocations"), ("POST", "/tokenize"), ("POST", "/reset_prefix_cache")}
    for prefix in ("", "/llm"):
        unguarded = {
            path
            for method, path in routes
            if server.request(method, prefix + path, json=SAYS_AB).status_code != 401
        }
        page = {"/", "/page/{id}"}  # It must load before it can ask for a key.
        assert unguarded - {"/openapi.json"} == {"/health", "/ping", "/metrics", *page}


@pytest.mark.parametrize(
    "headers", [*map(bearer, KEYS), {"Authorization": f"bearer {KEYS[0]}"}, {"x-api-key": KEYS[1]}]
)
def test_any_of_the_keys_admits(server, headers):
    assert server.post(PATH, SAYS_AB, headers=headers).json()["choices"][0]["text"] == "AB"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *map(bearer, ["", KEYS[0][:-1], KEYS[0] + "x", KEYS[0].upper(), "from-the-variable"]),
        {"Authorization": KEYS[0]},
        {"Authorization": f"Basic {KEYS[0]}"},
        {"x-api-key": ""},
    ],
    ids=str,
)
def test_anything_else_is_refused_as_vllm_does(server, headers):
    response = server.post(PATH, SAYS_AB, headers=headers)
    assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"})
    assert response.headers["WWW-Authenticate"] == "Bearer"


def test_a_key_does_not_outlast_its_request_or_reach_the_log(server):
    with wire.Connection(server) as connection:
        for headers, status in [([f"x-api-key: {KEYS[0]}"], 200), ([], 401)] * 2:
            connection.send(wire.request(PATH, SAYS_AB, headers=headers))
            assert connection.read_json()[0] == status
    assert "secret" not in server.log


def test_a_large_body_is_not_awaited_without_a_key(server):
    head = wire.post_head(PATH, "Content-Length: 10000000", "Expect: 100-continue")
    with wire.Connection(server, head) as connection:
        assert connection.read_json()[0] == 401


def test_the_key_may_come_from_the_environment(tiny_checkpoint):
    with Server(tiny_checkpoint, env={"VLLM_API_KEY": "from-the-variable"}) as server:
        assert server.client().with_options(api_key="from-the-variable").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client().models.list()


def test_without_a_key_or_a_host_only_this_machine_can_connect(tiny_checkpoint):
    with Server(tiny_checkpoint, host=None) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.log.count("set --api-key or --host 0.0.0.0") == 1
    with Server(tiny_checkpoint, "--api-key", KEYS[0], host=None) as server:
        assert server.url.startswith("http://0.0.0.0:")
    with Server(tiny_checkpoint, host=None, env={"ISOLINE_HOST": "127.0.0.2"}) as server:
        assert server.url.startswith("http://127.0.0.2:")


RESTRICTIONS = ["api-key", "host", "uds", "ssl-certfile", "ssl-cert-reqs", "allowed-media-domains"]
RESTRICTIONS += ["allowed-methods", "allowed-headers"]


@pytest.mark.parametrize(
    "line",
    [f"{name}:{value}" for name in RESTRICTIONS for value in ("", ' ""', " #Abc123", " ~")]
    + ["api-key: []", "api-key:\n  -", "api-key: [a, null]", "allowed-media-domains: []"],
)
def test_an_empty_setting_that_would_widen_access_stops_the_start(tmp_path, line):
    (tmp_path / "serve.yaml").write_text(line)
    result = run("serve", "./absent", "--port", 0, "--config", tmp_path / "serve.yaml")
    assert result.returncode == 2
    assert line.split(":")[0] in result.stderr
    assert "empty" in result.stderr


@pytest.mark.parametrize("name", ["VLLM_API_KEY", "VLLM_MEDIA_URL_ALLOW_REDIRECTS"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_variable_that_would_widen_access_stops_the_start(name, value):
    result = run("serve", "./absent", "--port", 0, env={name: value})
    assert result.returncode == 2
    assert f"{name} is set but empty" in result.stderr


def test_a_browser_cannot_reach_a_keyless_server_by_another_sites_name(tiny_checkpoint):
    def status(host, **headers):
        return server.post(PATH, SAYS_AB, headers={"Host": host, **headers}).status_code

    with Server(tiny_checkpoint, "--allowed-origins", f'["{SITE}"]') as server:
        for host in ("rebound.example:8000", "localhost.example", "127.0.0.1.example"):
            assert status(host, Origin=f"http://{host}") == 403
            assert status(host) == 200  # Not a browser.
        own = ["localhost:8000", "LOCALHOST.", "a.localhost", "127.0.0.1:1", "[::1]:1", "[::1]"]
        for host in [*own, "app.example"]:
            assert status(host, Origin=f"http://{host}") == 200
        assert status("proxy.internal", Origin=SITE) == 200
        browser = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en", "Host": "rebound.example"}
        assert server.get("/v1/models", headers=browser).status_code == 403


def test_a_key_lets_a_browser_use_any_name(server):
    headers = {"Host": "llm.example", "Origin": "http://llm.example", **bearer(KEYS[0])}
    assert server.post(PATH, SAYS_AB, headers=headers).status_code == 200


@pytest.mark.parametrize("shared", [False, True])
def test_a_key_sees_what_another_has_cached_or_stored_only_if_they_share(tiny_checkpoint, shared):
    def cached_for(key):
        body = {"prompt": list(range(3, 53)), "max_tokens": 1}
        usage = server.post(PATH, body, headers=bearer(key)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    flags = ["--api-key", *KEYS, *["--share-between-keys"] * shared]
    with Server(tiny_checkpoint, *flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": 1}) as server:
        assert [cached_for(key) for key in KEYS * 2] == [0, 48 * shared, 48, 48]

        body = {"input": "Hi", "max_output_tokens": 1}
        owner, other = map(bearer, KEYS)
        stored = server.post("/v1/responses", body, headers=owner).json()["id"]
        path = f"/v1/responses/{stored}"
        attempts = [
            server.get(path, headers=other),
            server.post("/v1/responses", body | {"previous_response_id": stored}, headers=other),
            server.request("DELETE", path, headers=other),
        ]
        assert {attempt.status_code for attempt in attempts} == {200 if shared else 404}
        assert server.get(path, headers=owner).status_code == (404 if shared else 200)


def test_a_key_that_fills_the_store_drops_its_own_responses(tiny_checkpoint):
    def store(key, size):
        body = {"input": "Hi", "max_output_tokens": 1, "user": "a" * size}
        return server.post("/v1/responses", body, headers=bearer(key)).json()["id"]

    env = {"VLLM_ENABLE_RESPONSES_API_STORE": 1}
    with Server(tiny_checkpoint, "--api-key", *KEYS, env=env) as server:
        modest, greedy = store(KEYS[0], 1), [store(KEYS[1], 7 << 20) for _ in range(40)]
        assert server.get(f"/v1/responses/{modest}", headers=bearer(KEYS[0])).status_code == 200
        assert server.get(f"/v1/responses/{greedy[0]}", headers=bearer(KEYS[1])).status_code == 404


def test_a_prompt_cannot_forge_or_reorder_a_line_of_the_log(tiny_checkpoint):
    with Server(tiny_checkpoint, "--enable-log-requests") as server:
        server.complete("a\n\x1b\x85\x9b\u2028\u2029\u202e\u2066é\u200d語", max_tokens=1)
        escaped = r"a\x0a\x1b\u{0085}\u{009b}\u{2028}\u{2029}\u{202e}\u{2066}"
        assert f"{escaped}é\u200d語\n" in server.log


def test_routes_answer_with_and_without_the_root_path(server):
    paths = ["/health", "/llm/health", "/llmhealth", "/llm/llm/health", "/llm"]
    assert [server.get(path).status_code for path in paths] == [200, 200, 404, 404, 404]
    assert server.post("/llm" + PATH, SAYS_AB, headers=bearer(KEYS[0])).status_code == 200


def preflight(server, origin=SITE, method="POST", headers="authorization, content-type"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return server.request("OPTIONS", PATH, headers={"Origin": origin, **asked})


def test_a_preflight_from_an_allowed_site_needs_no_key(server):
    response = preflight(server)
    assert response.status_code == 200
    assert {
        "Access-Control-Allow-Origin": SITE,
        "Access-Control-Allow-Methods": "POST",
        "Access-Control-Allow-Headers": "authorization, content-type",
        "Access-Control-Allow-Credentials": "true",
        "Vary": "Origin",
    }.items() <= dict(response.headers).items()


@pytest.mark.parametrize(
    "change", [{"origin": SITE + ".org"}, {"method": "DELETE"}, {"headers": "x-other"}], ids=str
)
def test_any_other_preflight_is_refused(server, change):
    assert preflight(server, **change).status_code == 400


@pytest.mark.parametrize(("origin", "allowed"), [(SITE, SITE), ("null", None), (SITE[:-1], None)])
def test_only_an_allowed_site_may_read_replies_streams_and_refusals(server, origin, allowed):
    for body, key in [(SAYS_AB, KEYS[0]), (SAYS_AB | {"stream": True}, KEYS[0]), (SAYS_AB, "no")]:
        response = server.post(PATH, body, headers={"Origin": origin, **bearer(key)})
        assert response.headers.get("Access-Control-Allow-Origin") == allowed


@pytest.mark.parametrize(
    ("flags", "status", "allowed"), [([], 400, None), (["--allowed-origins", '["*"]'], 200, "*")]
)
def test_no_site_is_allowed_unless_it_is_asked_for(tiny_checkpoint, flags, status, allowed):
    with Server(tiny_checkpoint, *flags) as server:
        response = preflight(server)
        assert "anyone who can reach" not in server.log
    assert response.status_code == status
    assert response.headers.get("Access-Control-Allow-Origin") == allowed


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """The files of the server's, a client's and a stranger's, each with its key."""
    return [tuple(map(str, make_certificate(tmp_path_factory.mktemp("tls")))) for _ in range(3)]


def tls_flags(certificate, key):
    return ["--ssl-certfile", certificate, "--ssl-keyfile", key]


def test_https_serves_replies_and_streams_and_outlives_bad_clients(tiny_checkpoint, certificates):
    ours, _, other = certificates
    with Server(tiny_checkpoint, *tls_flags(*ours), "--http-timeout", 2) as server:
        assert server.url.startswith("https://")
        for data in (wire.request("/health"), b"\x16\x03\x01"):  # Plain HTTP, and a stall.
            with wire.Connection(server, data) as connection:
                assert b"HTTP" not in connection.read_to_end()
        with pytest.raises(requests.exceptions.SSLError):
            server.get("/health", verify=other[0])

        padded = SAYS_AB | {"user": "." * 200_000}
        assert server.post(PATH, padded, verify=ours[0]).json()["choices"][0]["text"] == "AB"
        events = server.post(PATH, SAYS_AB | {"stream": True}, verify=ours[0]).content
        assert [chunk["choices"][0]["text"] for chunk in wire.parse_events(events)] == ["A", "B"]


def test_tls_is_closed_properly_so_that_a_client_can_tell_the_end(tiny_checkpoint, certificates):
    context = ssl.create_default_context(cafile=certificates[0][0])
    context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
    strict = {"server_hostname": "127.0.0.1", "suppress_ragged_eofs": False}
    with (
        Server(tiny_checkpoint, *tls_flags(*certificates[0])) as server,
        context.wrap_socket(wire.connect(server), **strict) as client,
    ):
        # Over HTTP/1.0, which nginx speaks to its upstream by default, only closing ends a stream.
        client.sendall(wire.request(PATH, SAYS_AB | {"stream": True}, "1.0"))
        assert b"".join(iter(lambda: client.recv(4096), b"")).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("version", ["TLSv1_2", "TLSv1_3"])
def test_a_refused_client_may_finish_sending_over_tls(tiny_checkpoint, certificates, version):
    context = ssl.create_default_context(cafile=certificates[0][0])
    context.maximum_version = ssl.TLSVersion[version]
    with (
        Server(tiny_checkpoint, *tls_flags(*certificates[0]), "--api-key", KEYS[0]) as server,
        context.wrap_socket(wire.connect(server), server_hostname="127.0.0.1") as client,
    ):
        client.sendall(wire.request(PATH, b" " * 2**24))  # More than the sockets' buffers hold.
        assert client.recv(4096).startswith(b"HTTP/1.1 401 ")


@pytest.mark.parametrize(("demand", "admitted"), [(1, [1, 1, 0]), (2, [1, 0, 0])])
def test_a_clients_certificate_is_checked(tiny_checkpoint, certificates, demand, admitted):
    ours, client, stranger = certificates

    def admits(server, certificate):
        try:
            return server.get("/health", verify=ours[0], cert=certificate).ok
        except requests.ConnectionError:
            return False

    flags = [*tls_flags(*ours), "--ssl-ca-certs", client[0], "--ssl-cert-reqs", demand]
    with Server(tiny_checkpoint, *flags) as server:
        assert [admits(server, shown) for shown in (client, None, stranger)] == admitted


def test_an_unusable_certificate_is_named_before_the_model_is_read(certificates, tmp_path):
    (certificate, key), (_, other_key), _ = certificates
    assert other_key in refusal(tmp_path, *tls_flags(certificate, other_key))
    assert f"cannot use {key}" in refusal(tmp_path, *tls_flags(key, key))
    assert "absent.pem" in refusal(tmp_path, *tls_flags(tmp_path / "absent.pem", key))
    assert "--ssl-ciphers" in refusal(tmp_path, *tls_flags(certificate, key), "--ssl-ciphers", "x")


@pytest.fixture
def socket_path(tmp_path_factory):
    return tmp_path_factory.mktemp("uds") / "s"  # Such a path may have only some 100 bytes.


def test_a_unix_socket_is_served_kept_from_a_second_server_and_removed(
    tiny_checkpoint, socket_path
):
    with socket.socket(socket.AF_UNIX) as stale:  # What a killed server leaves.
        stale.bind(str(socket_path))
    with Server(tiny_checkpoint, "--uds", socket_path) as server:
        assert "in use" in refusal(tiny_checkpoint, "--uds", socket_path)
        with wire.Connection(server, wire.request(PATH, SAYS_AB)) as connection:
            assert connection.read_json()[1]["choices"][0]["text"] == "AB"
    assert not socket_path.exists()


def test_a_file_in_the_sockets_place_is_left_alone(tiny_checkpoint, socket_path):
    socket_path.write_text("mine")
    assert f"cannot listen on {socket_path}" in refusal(tiny_checkpoint, "--uds", socket_path)
    assert socket_path.read_text() == "mine"

"""Who may reach the server, and how: keys, CORS, TLS, a Unix socket and a proxy's prefix."""

import socket
import ssl

import openai
import pytest
import requests

from harness import wire
from harness.hub import make_certificate
from harness.program import Server, refusal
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

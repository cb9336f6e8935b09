"""HTTP/1.1 on the wire, clients that leave or stall, and the server's own start and end."""

import contextlib
import json
import os
import signal
import socket
import struct
from pathlib import Path

import pytest

from harness import wire
from harness.program import PATIENCE, Server, refusal, wait_until
from harness.steering import save_endless_model, spell

pytestmark = pytest.mark.sanitize

PATH = "/v1/completions"
# On the endless model, each of these would take hours.
DECODING = {"prompt": [5], "max_tokens": None, "ignore_eos": True}
PREFILL = {"prompt": [5] * 300_000, "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint, "--max-logprobs", -1, "--threads", 1) as server:
        yield server


@pytest.fixture
def endless(tmp_path):
    """A server with one place, so that a request completes only if the last one has let go."""
    flags = ["--load-format", "dummy", "--max-num-seqs", 1, "--max-num-batched-tokens", 16]
    flags += ["--max-logprobs", -1, "--shutdown-timeout", 0]
    with Server(save_endless_model(tmp_path), *flags) as server:
        yield server


def saying(*pieces, **fields):
    return {"prompt": [0], **spell(*pieces), **fields}


def read_text(connection):
    status, body = connection.read_json()
    assert status == 200, body
    return body["choices"][0]["text"]


def text_of(events):
    return "".join(chunk["choices"][0]["text"] for chunk in wire.parse_events(events))


@contextlib.contextmanager
def busy_with(server, data):
    """Sends a request and waits until it runs. Before any reply, only the CPU time shows that."""

    def cpu_seconds():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    idle = cpu_seconds()
    with wire.Connection(server, data) as connection:
        wait_until(lambda: cpu_seconds() > idle + 0.2)
        yield connection


def assert_has_a_free_place(server):
    assert len(server.complete([5], max_tokens=2, ignore_eos=True)["token_ids"]) == 2


def test_one_connection_serves_replies_streams_and_refusals_in_turn(server):
    with wire.Connection(server) as connection:
        for letter in "ABC":
            connection.send(wire.request(PATH, saying(letter)))
            assert read_text(connection) == letter
            connection.send(wire.request(PATH, saying(letter, "!", stream=True)))
            assert text_of(connection.read_stream().read()) == letter + "!"
            connection.send(wire.request(PATH, {}))
            assert connection.read_json()[0] == 400


@pytest.mark.parametrize("padding", [0, 100_000])
def test_pipelined_requests_are_answered_in_order(server, padding):
    letters = "ABCDEFGH"
    slow = wire.request(PATH, {"prompt": [0], "max_tokens": 200, "ignore_eos": True})
    with wire.Connection(server, slow) as connection:
        for letter in letters:
            connection.send(wire.request(PATH, saying(letter, user="." * padding)))
        assert connection.read_json()[1]["usage"]["completion_tokens"] == 200
        assert "".join(read_text(connection) for _ in letters) == letters


def test_a_request_may_arrive_a_byte_at_a_time(server):
    with wire.Connection(server) as connection:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in wire.request(PATH, saying("A")):
            connection.send(bytes([byte]))
        assert read_text(connection) == "A"


@pytest.mark.parametrize("options", [{"version": "1.0"}, {"headers": ["Connection: close"]}])
def test_the_connection_closes_after_a_reply_if_the_client_asks(server, options):
    with wire.Connection(server, wire.request(PATH, saying("A"), **options)) as connection:
        assert read_text(connection) == "A"
        assert connection.read_to_end() == b""


def test_a_stream_over_http_1_0_is_not_chunked_and_ends_by_closing(server):
    headers = ["Connection: keep-alive", "Expect: 100-continue"]
    data = wire.request(PATH, saying("A", "B", stream=True), "1.0", headers)
    with wire.Connection(server, data) as connection:
        head, events = connection.read_to_end().split(b"\r\n\r\n")
    assert b"Connection: close" in head
    assert text_of(events) == "AB"


def test_head_gives_the_length_without_the_body(server):
    data = wire.head("HEAD /version HTTP/1.1", "Connection: close")
    with wire.Connection(server, data) as connection:
        head, body = connection.read_to_end().split(b"\r\n\r\n")
    assert b"Content-Length: %d\r\n" % len(server.get("/version").content) in head
    assert body == b""


def test_a_client_that_expects_100_continue_is_told_to_go_on(server):
    body = json.dumps(saying("A")).encode()
    head = wire.post_head(PATH, f"Content-Length: {len(body)}", "Expect: 100-continue")
    with wire.Connection(server, head) as connection:
        assert connection.read_line() + connection.read_line() == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.send(body)
        assert read_text(connection) == "A"


@pytest.mark.parametrize("size", [7, 150_000])
def test_a_body_may_come_in_chunks(server, size):
    body = json.dumps(saying("A", user="." * 200_000)).encode()
    parts = [body[start : start + size] for start in range(0, len(body), size)]
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])
    head = wire.post_head(PATH, "Transfer-Encoding: chunked")
    with wire.Connection(server, head + chunks) as connection:
        assert read_text(connection) == "A"


def test_many_connections_each_get_their_own_reply(server):
    words = [(first, second) for first in "ABCDEFGHIJKLMNOPQRST" for second in "abcdefghijklmno"]
    with contextlib.ExitStack() as stack:
        for _ in range(50):  # These never finish their requests.
            stack.enter_context(wire.Connection(server, wire.request(PATH, saying("A"))[:-5]))
        connections = [
            stack.enter_context(wire.Connection(server, wire.request(PATH, saying(*word))))
            for word in words
        ]
        assert [tuple(read_text(connection)) for connection in connections] == words


def test_clients_that_leave_at_any_point_leave_no_socket_behind(endless):
    before = endless.sockets()
    data = wire.request(PATH, DECODING | {"stream": True})
    for size in [*range(0, len(data), 5), *[len(data)] * 20]:
        for reset in (False, True):
            with wire.Connection(endless, data[:size]) as connection:
                linger = struct.pack("ii", reset, 0)
                connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    assert_has_a_free_place(endless)
    wait_until(lambda: endless.sockets() == before + 1)  # The one that the harness keeps alive.


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "body", [PREFILL, DECODING, DECODING | {"n": 3}], ids=["prefill", "decoding", "choices"]
)
def test_a_client_that_leaves_frees_its_place(endless, body, stream):
    with busy_with(endless, wire.request(PATH, body | {"stream": stream})):
        pass
    assert_has_a_free_place(endless)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_the_queue_never_takes_a_place(endless, stream):
    data = wire.request(PATH, DECODING | {"stream": stream})
    with busy_with(endless, data), busy_with(endless, data):
        pass
    assert_has_a_free_place(endless)


@pytest.mark.parametrize("extra", [b"\r\n", wire.request("/health")], ids=["newline", "request"])
def test_a_client_that_sends_more_and_then_leaves_frees_its_place(endless, extra):
    with busy_with(endless, wire.request(PATH, DECODING)) as connection:
        connection.send(extra)
    assert_has_a_free_place(endless)


# About 12 kB an event, so that a few hundred fill the buffers of both sockets.
WORDY = {"stream": True, "logprobs": -1, "return_tokens_as_token_ids": True, "ignore_eos": True}


def test_a_client_that_stops_reading_stalls_nobody_and_loses_nothing(server):
    body = {"prompt": [5], "max_tokens": 700, "temperature": 0, "return_token_ids": True}
    with wire.Connection(server, wire.request(PATH, body | WORDY)) as connection:
        response = connection.read_stream()
        # The same request, begun later, so the first has ended by the time that it has.
        expected = server.complete(**body, ignore_eos=True)["token_ids"]
        chunks = wire.parse_events(response.read())
    assert [chunk["choices"][0]["token_ids"][0] for chunk in chunks] == expected


def test_a_client_that_never_reads_is_dropped(endless):
    # Many short replies are written far faster than one long one, and these come to gigabytes.
    prompts = {"prompt": [[5]] * 1024, "max_tokens": 1000}
    with wire.Connection(endless, wire.request(PATH, prompts | WORDY)) as connection:
        assert connection.read_line() == b"HTTP/1.1 200 OK\r\n"
        assert_has_a_free_place(endless)
        assert b"[DONE]" not in connection.read_to_end()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_ends_the_server_cleanly_with_requests_in_flight(endless, number):
    data = wire.request(PATH, DECODING)
    with (
        busy_with(endless, wire.request(PATH, DECODING | {"stream": True})) as streaming,
        busy_with(endless, data) as queued,
        wire.Connection(endless, data[:-5]),
    ):
        endless.process.send_signal(number)
        assert endless.process.wait(PATIENCE) == 0, endless.log
        assert b'data: {"error":{"message":"the server is shutting down"' in streaming.read_to_end()
        assert queued.read_json()[0] == 503


def test_a_port_in_use_is_named_before_the_model_is_read(server, tmp_path):
    assert f"port {server.port}: Address already in use" in refusal(tmp_path, "--port", server.port)

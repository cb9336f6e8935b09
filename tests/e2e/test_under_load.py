"""A full queue, priorities, clients that dawdle, and a server that is told to stop."""

import contextlib
import signal

import pytest

from harness import wire
from harness.clients import checked_events, messages_of
from harness.fleet import free_port
from harness.program import PATIENCE, Server, wait_until
from harness.steering import save_endless_model
from harness.text import HELLO
from harness.watching import ENDLESS, metric, occupied, wait_for_load

pytestmark = pytest.mark.sanitize

PATH = "/v1/completions"
SHORT = {"prompt": [5], "max_tokens": 3, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def one_place(tmp_path_factory):
    """Starts servers that run one sequence at a time, so that the others must queue."""
    model = save_endless_model(tmp_path_factory.mktemp("endless"))
    common = ["--load-format", "dummy", "--max-num-seqs", 1, "--threads", 1]
    return lambda *flags, env=None: Server(model, *common, *flags, env=env)


def post(server, body):
    return wire.Connection(server, wire.request(PATH, body))


def status_of(server, data):
    with wire.Connection(server, data) as connection:
        return int(connection.read_line().split()[1])


def assert_completed(connection):
    status, body = connection.read_json()
    assert (status, body["usage"]["completion_tokens"]) == (200, 3)


@pytest.mark.parametrize(
    ("flag", "bound"), [("--max-num-queued-reqs", 3), ("--max-num-queued-tokens", 20)]
)
def test_a_full_queue_refuses_at_once_and_recovers(one_place, flag, bound):
    body = SHORT | {"prompt": [5] * 10}
    with (
        one_place(flag, bound) as server,
        occupied(server) as running,
        post(server, body) as first,
        post(server, body) as second,
    ):
        wait_for_load(server, 1, 2)
        for stream in (False, True):
            response = server.post(PATH, SHORT | {"stream": stream})
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert f"{flag} is {bound}" in response.json()["error"]["message"]
        assert server.get("/health").status_code == 200
        assert server.get("/load").json() == {"server_load": 3}
        assert metric(server, "admission_rejections_total") == 2

        running.close()
        assert_completed(first)
        assert_completed(second)
        assert server.post(PATH, SHORT).status_code == 200


def test_a_client_that_leaves_the_queue_gives_back_its_room(one_place):
    flags = ["--max-num-queued-reqs", 2, "--max-num-queued-tokens", 10]
    with one_place(*flags) as server, occupied(server):
        for _ in range(3):
            with post(server, SHORT | {"prompt": [5] * 10}):
                wait_for_load(server, 1, 1)
            wait_for_load(server, 1, 0)


def test_choices_are_queued_all_or_none(one_place):
    with one_place("--max-num-queued-reqs", 3) as server:
        # One that could never fit is not worth retrying.
        assert server.post(PATH, SHORT | {"n": 4}).status_code == 400
        assert server.post(PATH, SHORT | {"n": 3}).status_code == 200
        with occupied(server):
            assert server.post(PATH, SHORT | {"n": 3}).status_code == 503
            assert server.get("/load").json() == {"server_load": 1}


def test_the_queue_is_bounded_by_default(one_place):
    with one_place() as server, occupied(server), contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(post(server, SHORT | {"n": 1024}))
        wait_for_load(server, 1, 4096)
        assert server.post(PATH, SHORT).status_code == 503


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [3, 1, 2, 0])])
def test_a_lower_priority_goes_first_if_the_policy_says_so(one_place, policy, order):
    with (
        one_place("--scheduling-policy", policy, "--sse-keep-alive-interval", 0) as server,
        occupied(server, priority=-9) as running,
        contextlib.ExitStack() as stack,
    ):
        queue = []
        for priority in (5, 0, 0, -1):
            body = ENDLESS | {"priority": priority, "stream": True}
            queue.append(stack.enter_context(post(server, body)))
            wait_for_load(server, 1, len(queue))
        # Each holds the place until it is closed, so only the next in order can answer.
        for index in order:
            running.close()
            running = queue[index]
            assert any(line.startswith(b'data: {"id"') for line in iter(running.read_line, b""))


def test_clients_that_dawdle_are_timed_out_but_a_long_wait_for_a_reply_is_not(one_place):
    data = wire.request(PATH, SHORT)
    with (
        one_place("--http-timeout", 2) as server,
        occupied(server) as running,
        post(server, SHORT) as queued,
        wire.Connection(server) as silent,
        wire.Connection(server, data[:20]) as in_header,
        wire.Connection(server, data[:-5]) as in_body,
    ):
        assert silent.read_to_end() == b""
        for connection in (in_header, in_body):
            status, body = connection.read_json()
            assert (status, connection.read_to_end()) == (408, b"")
            assert "over 2 s" in body["error"]["message"]
        running.close()
        assert_completed(queued)


def test_a_client_that_stops_reading_is_timed_out(one_place):
    # Some 25 MB: more than the sockets hold, and less than a client is dropped for in any case.
    wordy = ENDLESS | {"stream": True, "logprobs": -1, "max_tokens": 20, "n": 100}
    with one_place("--http-timeout", 1, "--max-logprobs", -1) as server:
        before = server.sockets()
        with post(server, wordy) as connection:
            assert connection.read_line() == b"HTTP/1.1 200 OK\r\n"
            wait_until(lambda: server.sockets() == before)
            assert b"[DONE]" not in connection.read_to_end()


def test_an_idle_connection_is_closed_after_the_keep_alive_time(one_place):
    flags = ["--http-timeout", 2 * PATIENCE]
    with (
        one_place(*flags, env={"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": 1}) as server,
        post(server, SHORT) as connection,
    ):
        assert_completed(connection)
        connection.socket.settimeout(30)  # Under the default, which would close it too.
        assert connection.read_to_end() == b""


def test_a_silent_stream_gets_heartbeats_and_then_its_reply(one_place):
    with (
        one_place("--sse-keep-alive-interval", 1) as server,
        occupied(server) as running,
        post(server, SHORT) as whole,
        post(server, SHORT | {"stream": True}) as streamed,
    ):
        response = streamed.read_stream()
        beat = b": keep-alive\n\n"
        assert response.read(2 * len(beat)) == 2 * beat
        running.close()
        assert len(wire.parse_events(response.read().replace(beat, b""))) == 3
        assert_completed(whole)


def test_a_stream_opens_while_its_request_is_queued(one_place, tiny_checkpoint):
    flags = ("--sse-keep-alive-interval", 0, "--tokenizer", tiny_checkpoint)
    with one_place(*flags) as server, occupied(server) as running:
        client = server.client().with_options(timeout=PATIENCE)
        request = {"model": server.model, "max_tokens": 2, "stream": True}
        chat = client.chat.completions.create(**request, messages=HELLO)
        message = messages_of(server).create(**request, messages=HELLO, timeout=PATIENCE)
        response = client.responses.create(input="Hello", max_output_tokens=2, stream=True)
        assert next(response).type == "response.created"
        wait_for_load(server, 1, 3)
        running.close()
        assert list(chat)[-1].choices[0].finish_reason
        assert list(message)[-1].type == "message_stop"
        assert list(response)[-1].response.usage


def test_a_silent_response_repeats_that_it_is_in_progress(one_place, tiny_checkpoint):
    """Codex does not count a comment as a sign of life."""
    flags = ("--sse-keep-alive-interval", 1, "--tokenizer", tiny_checkpoint)
    with one_place(*flags) as server, occupied(server) as running:
        stream = server.client().responses.create(input="Hi", max_output_tokens=2, stream=True)
        early = [next(stream) for _ in range(3)]
        assert [event.type for event in early[1:]] == ["response.in_progress"] * 2
        running.close()
        assert checked_events([*early, *stream])[-1]["response"]["usage"]


def test_sigterm_finishes_the_requests_in_flight_and_takes_no_more(one_place):
    data = wire.request(PATH, SHORT)
    with (
        one_place("--shutdown-timeout", 2 * PATIENCE) as server,
        wire.Connection(server, data[:-5]) as arriving,
        wire.Connection(server) as idle,
        occupied(server) as running,
        post(server, SHORT) as whole,
        post(server, SHORT | {"stream": True}) as streamed,
    ):
        wait_for_load(server, 1, 2)
        server.process.terminate()
        assert idle.read_to_end() == b""
        assert status_of(server, data) == status_of(server, wire.request("/health")) == 503
        assert status_of(server, wire.request("/metrics")) == 200
        lingering = wire.connect(server)  # It came too late to be waited for.

        arriving.send(data[-5:])
        running.close()
        assert_completed(whole)
        assert_completed(arriving)
        assert len(wire.parse_events(streamed.read_stream().read())) == 3
        assert server.process.wait(PATIENCE) == 0
        lingering.close()


@pytest.mark.parametrize(
    ("timeout", "second"), [(1, None), (2 * PATIENCE, signal.SIGTERM)], ids=["timeout", "signal"]
)
def test_draining_ends_at_its_timeout_or_at_a_second_signal(one_place, timeout, second):
    with one_place("--shutdown-timeout", timeout) as server, occupied(server) as running:
        server.process.terminate()
        server.wait_for_log("finishing the requests in flight")
        if second:
            server.process.send_signal(second)
        assert server.process.wait(PATIENCE) == 0
        status, body = running.read_json()
        assert (status, body["error"]["message"]) == (503, "the server is shutting down")


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        (PATH, ENDLESS, b'data: {"error":'),
        ("/v1/responses", {"input": "Hi"}, b"event: response.failed"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2**20}, b"event: error"),
    ],
    ids=["completions", "responses", "messages"],
)
def test_a_stream_that_outlasts_the_drain_ends_with_an_error(
    one_place, tiny_checkpoint, path, body, event
):
    request = wire.request(path, body | {"stream": True, "ignore_eos": True})
    with (
        one_place("--shutdown-timeout", 0, "--tokenizer", tiny_checkpoint) as server,
        wire.Connection(server, request) as connection,
    ):
        response = connection.read_stream()
        server.process.terminate()
        assert b"the server is shutting down" in response.read().split(event)[1]
        server.process.wait(PATIENCE)  # A second signal could meet it on its way out.


def test_sigint_does_not_drain(one_place):
    with one_place("--shutdown-timeout", 2 * PATIENCE) as server, occupied(server):
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("flag", ["--uds", "--port"])
def test_a_successor_may_take_over_the_address_while_the_server_drains(
    one_place, tmp_path_factory, flag
):
    flags = [flag, tmp_path_factory.mktemp("uds") / "s" if flag == "--uds" else free_port()]
    with one_place(*flags) as old, post(old, ENDLESS | {"stream": True}) as running:
        running.read_line()
        old.process.terminate()
        old.wait_for_log("finishing the requests in flight")
        with one_place(*flags) as new:
            running.close()
            old.process.wait(PATIENCE)
            with post(new, SHORT) as connection:
                assert_completed(connection)

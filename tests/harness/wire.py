"""HTTP as bytes on a socket, for what a client library would not send or would hide."""

import http.client
import json
import socket

from harness.program import PATIENCE


def request(path, body=None, version="1.1", headers=()):
    """The bytes of a GET, or of a POST if there is a body."""
    if body is None:
        return head(f"GET {path} HTTP/{version}", *headers)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return post_head(path, f"Content-Length: {len(data)}", *headers, version=version) + data


def post_head(path, *headers, version="1.1"):
    return head(f"POST {path} HTTP/{version}", "Content-Type: application/json", *headers)


def head(first_line, *headers):
    return "\r\n".join([first_line, "Host: 127.0.0.1", *headers, "", ""]).encode()


def connect(server):
    if server.port is not None:
        return socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE)
    local = socket.socket(socket.AF_UNIX)
    local.settimeout(PATIENCE)
    local.connect(server.url.removeprefix("unix:"))
    return local


class Connection:
    """Sends any bytes, and reads responses with the standard library's parser."""

    def __init__(self, server, data=b""):
        self.socket = connect(server)
        # Unbuffered, so that reading one response takes nothing from the next.
        self._input = self.socket.makefile("rb", buffering=0)
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._input.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def read_line(self):
        return self._input.readline()

    def read_to_end(self):
        return self._input.readall()

    def read_json(self):
        """The status and body of a response that is not streamed."""
        status = int(self.read_line().split()[1])
        length = int(http.client.parse_headers(self._input)["Content-Length"])
        body = b""
        while len(body) < length:
            part = self._input.read(length - len(body))
            assert part, "the body was cut short"
            body += part
        return status, json.loads(body or "null")

    def read_stream(self):
        """The head of a streamed response, ready to be read as a file. No response may follow."""
        response = http.client.HTTPResponse(self.socket)
        response.begin()
        assert response.status == 200, response.read()
        return response


def parse_events(data):
    """The chunks of a whole stream, each of which must be valid UTF-8 by itself."""
    *events, last, rest = data.split(b"\n\n")
    assert (last, rest) == (b"data: [DONE]", b"")
    events = [event for event in events if event != b": keep-alive"]
    assert all(event.startswith(b"data: ") for event in events)
    return [json.loads(event.removeprefix(b"data: ").decode()) for event in events]


def stream(server, path, **body):
    response = server.post(path, {**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["Content-Type"].startswith("text/event-stream")
    return parse_events(response.content)

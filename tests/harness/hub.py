"""A hub, its file storage and a proxy on loopback, which record requests and can misbehave."""

import collections
import contextlib
import dataclasses
import hashlib
import http.client
import http.server
import json
import os
import re
import select
import socket
import ssl
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

from harness.program import PATIENCE, environment

_SETTING = re.compile(r"HF_|HUGGING|TRANSFORMERS_|SSL_CERT_|.*_CA_BUNDLE$|.*_PROXY$", re.IGNORECASE)


def client_environment(endpoint, home):
    """Changes to the environment that leave a client with this hub, and none of the user's."""
    return {name: None for name in os.environ if _SETTING.match(name)} | {
        "HF_ENDPOINT": endpoint,
        "HF_HOME": home,
        "HF_HUB_ETAG_TIMEOUT": PATIENCE,
        "HF_HUB_DOWNLOAD_TIMEOUT": PATIENCE,
    }


def with_huggingface_hub(expression, env):
    """Evaluates a call in a fresh process, since the library reads its variables on import."""
    program = f"import huggingface_hub; print(huggingface_hub.{expression})"
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def make_certificate(folder):
    """Returns the files of a self-signed certificate for 127.0.0.1 and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    )
    arguments = ["openssl", *options.split(), "-out", certificate, "-keyout", key]
    subprocess.run(arguments, check=True, capture_output=True)
    return certificate, key


@dataclasses.dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage


class _Handler(http.server.BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def respond(self):
        self.server.service.requests.append(Request(self.command, self.path, self.headers))
        self.server.service.respond(self)

    do_GET = do_HEAD = do_CONNECT = respond

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Some tests kill the client.
            super().handle()

    def log_message(self, *arguments):
        pass

    def begin(self, status, length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        self.begin(status, len(body), headers or {})
        if self.command != "HEAD":
            self.wfile.write(body)


class _Service:
    def __init__(self, certificate=None):
        self.requests = []
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.address = self._server.server_address
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.address[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


@dataclasses.dataclass
class Fault:
    """What goes wrong with one download."""

    status: int | None = None
    ignore_range: bool = False
    corrupt: bool = False
    stop_after: int | None = None  # Bytes. The connection is then cut,
    until: threading.Event | None = None  # unless it is to wait for this and go on.


class Storage(_Service):
    """Holds the weights on another origin, to which the hub redirects."""

    def __init__(self, certificate=None):
        super().__init__(certificate)
        self.blobs = {}
        self.faults = collections.deque()  # Each download takes the next.
        self.head_status = 200

    def ranges_asked(self):
        return [request.headers["Range"] for request in self.requests if request.method == "GET"]

    def respond(self, handler):
        body = self.blobs[handler.path]
        if handler.command == "HEAD":
            return handler.reply(self.head_status, body, {"ETag": '"not-the-checksum"'})
        fault = self.faults.popleft() if self.faults else Fault()
        if fault.status:
            return handler.reply(fault.status)
        if fault.corrupt:
            body = body[:-1] + bytes([body[-1] ^ 1])

        status, headers = 200, {}
        if "Range" in handler.headers and not fault.ignore_range:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", handler.headers["Range"]).groups()
            first, last = int(first), int(last or len(body) - 1)
            status, headers = 206, {"Content-Range": f"bytes {first}-{last}/{len(body)}"}
            body = body[first : last + 1]
        handler.begin(status, len(body), headers)
        handler.wfile.write(body[: fault.stop_after])
        if fault.until and fault.until.wait(PATIENCE):
            handler.wfile.write(body[fault.stop_after :])


def _git_hash(body):
    return hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest()


def _large_hash(name, body):
    return hashlib.sha256(body).hexdigest() if name.endswith((".safetensors", ".bin")) else None


class Hub(_Service):
    """Serves one repository."""

    def __init__(self, repository, storage, certificate=None):
        super().__init__(certificate)
        self.repository = repository
        self.storage = storage
        self.token = None  # If set, the repository is private.
        self.outage = None  # If set, the status of every reply.
        self.refusals = {}  # A status and headers, for the first request that matches a pattern.
        self._commits = {}
        self._refs = {}

    def publish(self, folder, revision="main", read=Path.read_bytes):
        """Commits the folder's files, and returns the commit's hash."""
        commit = hashlib.sha1(b"%d" % len(self._commits)).hexdigest()
        self._commits[commit] = {
            path.relative_to(folder).as_posix(): read(path)
            for path in folder.rglob("*")
            if path.is_file()
        }
        self._refs |= {revision: commit, commit: commit}
        return commit

    def downloads(self):
        """The name of each file whose contents were asked for."""
        paths = (request.path for request in self.requests if request.method == "GET")
        matches = (re.search(r"/resolve/[^/]+/(.+)", path) for path in paths)
        return sorted(urllib.parse.unquote(match[1]) for match in matches if match)

    def respond(self, handler):
        path = urllib.parse.urlsplit(handler.path).path
        match = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve|small)/([^/]+)/?(.*))?", path
        )
        for pattern in list(self.refusals):
            if re.search(pattern, f"{handler.command} {path}"):
                status, headers = self.refusals.pop(pattern)
                return handler.reply(status, headers=headers)
        if self.outage or not match:
            return handler.reply(self.outage or 404)
        repository, action, revision, name = map(urllib.parse.unquote, match.groups(""))
        allowed = not self.token or handler.headers["Authorization"] == f"Bearer {self.token}"
        if repository != self.repository or not allowed:
            return handler.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = self._refs.get(revision or "main")
        if not commit:
            return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action in ("resolve", "small"):
            return self._send_file(handler, commit, name, redirected=action == "small")
        listing = self._tree(commit) if action == "tree" else self._summary(commit)
        handler.reply(200, json.dumps(listing).encode())

    def _summary(self, commit):
        siblings = [{"rfilename": name} for name in self._commits[commit]]
        return {"id": self.repository, "sha": commit, "siblings": siblings}

    def _tree(self, commit):
        entries = []
        for name, body in self._commits[commit].items():
            entries.append(
                {"type": "file", "path": name, "size": len(body), "oid": _git_hash(body)}
            )
            if checksum := _large_hash(name, body):
                entries[-1]["lfs"] = {"oid": checksum, "size": len(body), "pointerSize": 130}
        return entries

    def _send_file(self, handler, commit, name, redirected):
        headers = {"X-Repo-Commit": commit}
        body = self._commits[commit].get(name)
        if body is None:
            handler.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        elif checksum := _large_hash(name, body):
            self.storage.blobs[f"/{checksum}"] = body
            headers |= {"X-Linked-Etag": f'"{checksum}"', "X-Linked-Size": len(body)}
            handler.reply(302, b"Found", headers | {"Location": f"{self.storage.url}/{checksum}"})
        elif redirected:
            handler.reply(200, body, headers | {"ETag": f'W/"{_git_hash(body)}"'})
        else:
            relative = f"/{self.repository}/small/{commit}/{urllib.parse.quote(name)}"
            handler.reply(307, b"Moved", headers | {"Location": relative})


class Proxy(_Service):
    """Relays plain requests and tunnels, to the given services and nowhere else."""

    def __init__(self, *services):
        super().__init__()
        self._addresses = {service.url.split("//")[1]: service.address for service in services}

    def respond(self, handler):
        tunnel = handler.command == "CONNECT"
        target = urllib.parse.urlsplit("//" + handler.path if tunnel else handler.path)
        with socket.create_connection(self._addresses[target.netloc]) as upstream:
            if tunnel:
                handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                lines = [f"{handler.command} {target.path} HTTP/1.1"]
                lines += [f"{name}: {value}" for name, value in handler.headers.items()]
                upstream.sendall("\r\n".join([*lines, "", ""]).encode())
            peers = {upstream: handler.connection, handler.connection: upstream}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)

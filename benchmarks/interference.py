"""Measures how much one heavy request delays the other clients of a server.

    python benchmarks/interference.py MODEL [FLAGS]

Beside each heavy request run a stream, probes of /health, and short requests. Without speculation
the stream has a token in every step, so it counts the steps that a short request takes. One that
waits for nothing takes two: the rest of the step that is running, and its own.
"""

import base64
import contextlib
import http.client
import json
import random
import struct
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from serving import serve

Body = dict[str, Any]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TANGLED = 'root ::= part+\npart ::= [a-z ] | part part | "(" part ")" | part part part'


def tokens(count: int) -> list[int]:
    """Random, so that no prefix is cached."""
    return random.choices(range(10, 300), k=count)


def blank_png(side: int) -> str:
    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT" + zlib.compress(bytes((side + 1) * side)))
    file = b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND")
    return "data:;base64," + base64.b64encode(file).decode()


def heavy_requests(takes_images: bool) -> dict[str, tuple[str, Body]]:
    hello = [{"role": "user", "content": "Hello"}]
    endless = {"prompt": tokens(4), "ignore_eos": True}
    logprobs = {"messages": hello, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    requests: dict[str, tuple[str, Body]] = {
        "A stream like the other": (COMPLETIONS, endless | {"max_tokens": 100}),
        "A prompt of 3,000 tokens": (COMPLETIONS, {"prompt": tokens(3000), "max_tokens": 1}),
        "1,024 choices": (COMPLETIONS, endless | {"n": 1024, "max_tokens": 16}),
        "32 choices with 20 logprobs": (CHAT, logprobs | {"n": 32, "max_tokens": 1000}),
        "A tangled grammar": (
            COMPLETIONS,
            endless | {"guided_grammar": TANGLED, "min_tokens": 30, "max_tokens": 30},
        ),
        "A word of 30 MB": (COMPLETIONS, {"prompt": "a" * 30_000_000}),
    }
    if takes_images:
        parts = [{"type": "image_url", "image_url": blank_png(8000)}] * 4
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        small = {"mm_processor_kwargs": {"min_pixels": 1, "max_pixels": 4096}}
        requests["Four images of 64 megapixels"] = (CHAT, body | small)
    return requests


class Client:
    def __init__(self, port: int) -> None:
        self._address = f"127.0.0.1:{port}"

    @contextlib.contextmanager
    def open(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, {"Content-Type": "application/json"})
            yield connection.getresponse()

    def call(self, path: str, body: bytes | None = None) -> int:
        with self.open(path, body) as response:
            while response.read(1 << 16):
                pass
            return response.status


class Bystanders:
    """The other clients. Each runs on a thread, and keeps the worst that it has seen."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._done = threading.Event()
        self.steps = 0
        self.health = self.gap = self.short = 0.0
        self.short_steps = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def repeat(action: Callable[[], None], pause: float) -> None:
            while not self._done.wait(pause):
                action()

        actions = [(self._stream, 0), (self._probe, 0.01), (self._ask, 0.2)]
        threads = [threading.Thread(target=repeat, args=action) for action in actions]
        for thread in threads:
            thread.start()
        time.sleep(1)
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join()

    def _stream(self) -> None:
        body = {"prompt": tokens(1), "max_tokens": 2000, "ignore_eos": True, "stream": True}
        last = time.monotonic()
        with self._client.open(COMPLETIONS, json.dumps(body).encode()) as response:
            for _ in filter(lambda line: line.startswith(b"data: {"), response):
                now = time.monotonic()
                self.gap, last = max(self.gap, now - last), now
                self.steps += 1
                if self._done.is_set():
                    return

    def _probe(self) -> None:
        start = time.monotonic()
        self._client.call("/health")
        self.health = max(self.health, time.monotonic() - start)

    def _ask(self) -> None:
        start, steps = time.monotonic(), self.steps
        self._client.call(COMPLETIONS, json.dumps({"prompt": tokens(8), "max_tokens": 1}).encode())
        self.short = max(self.short, time.monotonic() - start)
        self.short_steps = max(self.short_steps, self.steps - steps)


def measure(client: Client) -> None:
    with client.open("/about") as response:
        takes_images = json.load(response)["takes_images"]

    print("| Beside | Its status and time | `/health` | A stream's gap | A short request |")
    print("|---|---|---|---|---|")
    for name, (path, body) in heavy_requests(takes_images).items():
        data, others = json.dumps(body).encode(), Bystanders(client)
        with others.running():
            start = time.monotonic()
            status = client.call(path, data)
            seconds = time.monotonic() - start
        print(
            f"| {name} | {status}, {seconds:.1f} s | {1000 * others.health:.0f} ms "
            f"| {others.gap:.2f} s | {others.short:.2f} s, {others.short_steps} steps |",
            flush=True,
        )


if __name__ == "__main__":
    with serve(Path(sys.argv[1]), "--spec-method", "none", *sys.argv[2:]) as server:
        measure(Client(server.port))

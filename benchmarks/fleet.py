"""Measures what a replica, a router, an offloaded cache, tracing and a batch job cost."""

import argparse
import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from overheads import SHAPE, first_token
from serving import BINARY, Server, describe, peak_memory, serve

DUMMY = ("--load-format", "dummy")
PREFIX = 8000


def tiny_shape(folder: Path) -> Path:
    """A model with almost no weights, which leaves only the overheads."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1024}
    config = json.loads((SHAPE / "config.json").read_text()) | sizes
    config |= {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def replicas(_: Path, rounds: int) -> None:
    for count in (1, 2):
        with serve(SHAPE, *DUMMY, "-dp", str(count)) as server:
            memory = server.peak_memory() / 1e6
            print(f"-dp {count}: ready in {server.seconds_to_ready:.1f} s, in {memory:.0f} MB")
            prefill = [
                4 * 512 / max(map(max, server.token_times(4, 512, 1))) for _ in range(rounds)
            ]
            print(f"  prefill of 4 prompts: {describe(prefill)} tokens/s")
            for users in (1, 16):
                rates = [server.decode_rate(users, 1, 16) for _ in range(rounds)]
                print(f"  decoding for {users}: {describe(rates)} tokens/s", flush=True)


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(folder: Path, rounds: int) -> None:
    prefix = random.choices(range(1000), k=PREFIX)
    with serve(SHAPE, *DUMMY) as server:
        print(f"First token after {PREFIX}, cold: {first_token(server, prefix):.2f} s")
        times = [1000 * first_token(server, prefix) for _ in range(rounds)]
        print(f"  from memory: {describe(times)} ms")
    flags = (*DUMMY, "--kv-cache-dir", str(folder))
    with serve(SHAPE, *flags) as server:
        print(f"  cold, while it is saved: {first_token(server, prefix):.2f} s")
    print(f"  on disk: {sum(path.stat().st_size for path in folder.glob('*/*')) / 1e6:.0f} MB")
    for source in ("the page cache", "the disk"):
        times = []
        for _ in range(rounds):
            if source == "the disk":
                drop_from_page_cache(folder)
            with serve(SHAPE, *flags) as server:
                times.append(1000 * first_token(server, prefix))
        print(f"  after a restart, from {source}: {describe(times)} ms", flush=True)


def milliseconds(server: Server, tokens: int) -> float:
    """For a streamed reply, on a new connection."""
    return 1000 * statistics.median(server.token_times(1, 8, tokens)[0][-1] for _ in range(200))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return int(holder.getsockname()[1])


def router(folder: Path, rounds: int) -> None:
    with serve(tiny_shape(folder), *DUMMY, "--threads", "1") as direct:
        routed = replace(direct, port=free_port())
        flags = f"""--host 127.0.0.1 --port {routed.port} --prometheus-host 127.0.0.1
            --prometheus-port {free_port()} --policy round_robin --log-level error
            --worker-urls http://127.0.0.1:{direct.port}"""
        command = [sys.executable, "-m", "vllm_router.launch_router", *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                time.sleep(5)
                for tokens in (1, 256):
                    for name, server in (("directly", direct), ("through the router", routed)):
                        times = [1000 * milliseconds(server, tokens) for _ in range(rounds)]
                        print(f"A reply of {tokens}, {name}: {describe(times)} µs", flush=True)
            finally:
                process.kill()


def tracing(folder: Path, rounds: int) -> None:
    flags = (*DUMMY, "--threads", "1")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        serve(tiny_shape(folder), *flags) as plain,
        serve(
            folder, *flags, f"--otlp-traces-endpoint=127.0.0.1:{silent.getsockname()[1]}"
        ) as down,
    ):
        pairs = [[1000 * milliseconds(each, 1) for each in (plain, down)] for _ in range(rounds)]
    for name, times in zip(
        ("no tracing", "a silent collector"), zip(*pairs, strict=True), strict=True
    ):
        print(f"A reply of 1, with {name}: {describe(list(times))} µs")


def batch(folder: Path, _: int) -> None:
    for lines in (10_000, 100_000):
        with (folder / "in").open("w") as file:
            for i in range(lines):
                body = {"prompt": [i % 1000] * 8, "max_tokens": 8}
                print(
                    json.dumps({"custom_id": i, "url": "/v1/completions", "body": body}), file=file
                )
        files = ["-i", str(folder / "in"), "-o", str(folder / f"out{lines}")]
        start = time.perf_counter()
        command = [str(BINARY), "run-batch", str(tiny_shape(folder)), *DUMMY, *files]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            memory = 0.0
            while process.poll() is None:
                with contextlib.suppress(IndexError):  # It has just ended.
                    memory = peak_memory(process.pid) / 1e6
                time.sleep(0.05)
        assert (folder / f"out{lines}").read_text().count('"status_code":200') == lines
        print(f"A batch of {lines} lines: {time.perf_counter() - start:.1f} s, {memory:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (replicas, cache, router, tracing, batch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()

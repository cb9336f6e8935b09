"""Starts `isoline serve` and times it over HTTP, as a client sees it."""

import http.client
import json
import os
import random
import re
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BINARY = Path(__file__).resolve().parent.parent / "build/release/isoline"
# After a request, a server faults in its next cache blocks. Nothing is timed meanwhile.
SECONDS_TO_IDLE = 0.3
# The peers run on the CPU, and a GPU would become isoline's default device.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


@dataclass
class Server:
    pid: int
    port: int
    seconds_to_ready: float
    log: str  # Up to then.

    def post(
        self, body: Mapping[str, object], path: str = "/v1/completions"
    ) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request("POST", path, json.dumps(body), headers)
        return connection.getresponse()

    def token_times(
        self, sequences: int, prompt: int, reply: int, prefix: Sequence[int] = ()
    ) -> list[list[float]]:
        """Streams random prompts, and returns when each token of each reply came."""
        body = {
            "prompt": [[*prefix, *random.choices(range(1000), k=prompt)] for _ in range(sequences)],
            "max_tokens": reply,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        times: list[list[float]] = [[] for _ in range(sequences)]
        start = time.perf_counter()
        for line in self.post(body):
            if line.startswith(b"data: {"):
                times[json.loads(line[6:])["choices"][0]["index"]].append(
                    time.perf_counter() - start
                )
        if any(len(each) != reply for each in times):
            raise RuntimeError("the server did not send the tokens that were asked for")
        return times

    def prefill_rate(self, prompt: int) -> float:
        return prompt / self.token_times(1, prompt, 1)[0][0]

    def decode_rate(self, sequences: int, prompt: int, steps: int) -> float:
        """Tokens per second, from when the last sequence starts until the first one ends."""
        times = self.token_times(sequences, prompt, steps + 1)
        last = max(times, key=lambda each: each[0])
        shared = steps - max(sum(t < last[0] for t in each[1:]) for each in times)
        return sequences * shared / (last[shared] - last[0])

    def peak_memory(self) -> int:
        return peak_memory(self.pid)


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def describe(rates: list[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})"


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, so that a change in the machine's speed touches both sides of a ratio."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


@contextmanager
def serve(model: Path | str, *flags: str, launcher: Sequence[str] = ()) -> Iterator[Server]:
    command = [*launcher, str(BINARY), "serve", str(model), "--host", "127.0.0.1", "--port", "0"]
    # Random weights repeat themselves, which would flatter speculation.
    if "dummy" in flags and "-sc" not in flags:
        command += ["--spec-method", "none"]
    command += ["--disable-uvicorn-access-log", *flags]  # Nobody reads the pipe once it is ready.
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or ():
                log += line
                if ready := re.search(r"listening on http://127\.0\.0\.1:(\d+)", line):
                    yield Server(process.pid, int(ready[1]), time.perf_counter() - start, log)
                    return
            raise RuntimeError(f"the server did not start:\n{log}")
        finally:
            process.terminate()

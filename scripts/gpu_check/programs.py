"""Runs the bundle's programs."""

import contextlib
import dataclasses
import hashlib
import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent.parent
ISOLINE, CUDA_TEST = BUNDLE / "isoline", BUNDLE / "cuda_test"
CUDA = ("--device", "cuda")
UNCHECKED = ("--self-check", "off")


def environment(changes: dict[str, str]) -> dict[str, str]:
    libraries = [str(BUNDLE / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {"LD_LIBRARY_PATH": ":".join(libraries)} | changes


def output_of(*command: object, **env: str) -> str:
    result = subprocess.run(
        list(map(str, command)), env=environment(env), capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise RuntimeError(
            f"status {result.returncode}:\n{(result.stdout + result.stderr)[-6000:]}"
        )
    return result.stdout


def random_prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(300), k=length)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@dataclasses.dataclass
class Server:
    port: int
    log: str  # Up to when it was ready.

    def logged(self, pattern: str) -> str:
        match = re.search(pattern, self.log)
        assert match, self.log
        return match[1]

    def complete(self, prompts: list[list[int]], tokens: int, **fields: Any) -> list[Any]:
        """Each prompt's sampled tokens, with their exact logprobs."""
        body = {"prompt": prompts, "max_tokens": tokens, "seed": 1, "top_p": 0.9, "logprobs": 5}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body | fields), headers)
        reply = json.load(connection.getresponse())
        assert "choices" in reply, reply
        return [choice | {"index": 0} for choice in reply["choices"]]

    def rows(self, prompt: list[int]) -> list[list[float]]:
        """All the logprobs that follow each token but the last."""
        [choice] = self.complete([prompt], 1, prompt_logprobs=-1)
        rows = choice["prompt_logprobs"][1:]
        return [[row[str(token)]["logprob"] for token in range(len(row))] for row in rows]


@contextlib.contextmanager
def serve(*arguments: object, **env: str) -> Iterator[Server]:
    command = [ISOLINE, "serve", *arguments, "--port", 0, "--max-logprobs", -1]
    with tempfile.NamedTemporaryFile() as file:
        process = subprocess.Popen(list(map(str, command)), env=environment(env), stderr=file)
        try:
            log = Path(file.name)
            while not (match := re.search(r"listening on \S+:(\d+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            yield Server(int(match[1]), log.read_text())
        finally:
            process.kill()
            process.wait()

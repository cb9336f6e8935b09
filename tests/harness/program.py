"""Runs the built program."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import openai
import requests

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("ISOLINE_BUILD", "build/release")
BINARY = BUILD / "isoline"
PATIENCE = 300  # Seconds. It only keeps a hang from lasting forever.
# For a program that loads Open MPI or XLA, which leak.
IGNORING_LEAKS = {"ASAN_OPTIONS": "detect_leaks=0"}


def command(*arguments):
    return [str(BINARY), *map(str, arguments)]


def environment(changes):
    """The current environment with these changes. None removes a variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*arguments, env=None, stdin="", cwd=None):
    """Runs a command to its end."""
    return subprocess.run(
        command(*arguments),
        env=environment(env),
        input=stdin,
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=PATIENCE,
        check=False,
    )


def misuse(*flags, env=None):
    """Expects `isoline serve` to reject its flags before it looks for the model."""
    result = run("serve", "./absent", "--host", "127.0.0.1", "--port", 0, *flags, env=env)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def without_effect(log):
    """The flags and variables that a log calls moot."""
    gathered = " ".join(re.findall(r"no effect here: (.*)", log))
    names = re.sub(r"\([^()]+\)", "", gathered).replace(",", " ").replace(";", " ").split()
    return sorted(names + re.findall(r"(\S+) has no effect: \w", log))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def refusal(model, *flags, env=None):
    """Expects `isoline serve` to fail before it listens, and returns what it said."""
    try:
        with Server(model, *flags, env=env):
            raise AssertionError("the server started")
    except StartupFailed as failure:
        if failure.status != 1:
            raise
        return failure.log


class StartupFailed(Exception):
    def __init__(self, status, log):
        super().__init__(f"the server exited with status {status}:\n{log}")
        self.status = status
        self.log = log


class Server:
    """`isoline serve` on a free loopback port. It must exit cleanly when the block ends."""

    def __init__(self, model, *flags, env=None, host="127.0.0.1"):
        self.model = str(model)
        named = [] if model is None else [model]  # Or the flags hold --model.
        address = [] if host is None else ["--host", host]
        self._arguments = command("serve", *named, *address, "--port", 0, *flags)
        self._env = environment(env)

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self._arguments, env=self._env, stderr=log)
        try:
            self.url = self.wait_for_log(r'listening on (\S+?)(?:"})?\n')[1]
        except BaseException:
            self.process.kill()
            self.process.wait()
            self._folder.cleanup()
            raise
        self.port = None if self.url.startswith("unix:") else int(self.url.rsplit(":", 1)[1])
        self._session = requests.Session()
        self._session.trust_env = False
        return self

    def __exit__(self, *exception):
        self._session.close()
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0, self.log
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (match := re.search(pattern, self.log)):
            if self.process.poll() is not None:
                raise StartupFailed(self.process.returncode, self.log)
            assert time.monotonic() < deadline, self.log
            time.sleep(0.005)
        return match

    def sockets(self):
        """How many the process has open."""
        return sum(entry.is_socket() for entry in Path(f"/proc/{self.process.pid}/fd").iterdir())

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def request(self, method, path, **options):
        return self._session.request(method, self.url + path, timeout=PATIENCE, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        return self.request("POST", path, json=body, **options)

    def call(self, path, **body):
        """Posts a request that must succeed, and returns the reply's JSON."""
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return response.json()

    def complete(self, prompt, **fields):
        """The first choice of a greedy completion."""
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True, **fields}
        return self.call("/v1/completions", **body)["choices"][0]

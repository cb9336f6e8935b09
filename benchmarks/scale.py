"""Measures the server's CPU time and peak memory for jobs of a usual size, and of ten times it.

The model has almost no weights, so that arithmetic hides nothing that grows faster than the job.
For the same reason its attention has a window, except in the first job. The tokenizer is a trained
one, and the chat template is Qwen3.5's. Each measurement has a new server.
"""

import argparse
import http.client
import importlib.metadata
import json
import random
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from serving import Server, serve

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "trl/chat_templates/qwen3_5_think.jinja"
CHAT = "/v1/chat/completions"
FLAGS = [
    *("--load-format", "dummy", "--threads", "1"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"),
]
WINDOW = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0}
WORDS = (
    "the contour follows constant elevation through valleys, around mountains and between "
    "surveyed benchmarks. Cartographers measured every kilometre"
)


def write_small_model(folder: Path) -> None:
    config = json.loads((SHAPE / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    config |= {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(hf_hub_download(TRAINED, "tokenizer.json"), folder)
    template = importlib.metadata.distribution("trl").locate_file(TEMPLATE)
    shutil.copy(str(template), folder / "chat_template.jinja")


def text(size: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=size // 5))[:size]


def tokens(count: int) -> list[int]:
    return random.choices(range(1000), k=count)


def finish(response: http.client.HTTPResponse) -> None:
    reply = response.read()
    if response.status != 200:
        raise RuntimeError(f"the server refused the job: {reply.decode()}")


def call(server: Server, body: Mapping[str, object], path: str = "/v1/completions") -> None:
    finish(server.post(body, path))


def read_prompt(server: Server, size: int) -> None:
    call(server, {"prompt": tokens(size), "max_tokens": 1})


def score_prompt(server: Server, size: int) -> None:
    call(server, {"prompt": tokens(size), "max_tokens": 1, "prompt_logprobs": 5})


def share_prompt(server: Server, size: int) -> None:
    prefix = tokens(size)
    call(server, {"prompt": [prefix + tokens(8) for _ in range(32)], "max_tokens": 1})


def stream_reply(server: Server, size: int) -> None:
    stops = [text(40) for _ in range(64)]
    body = {"prompt": [5], "max_tokens": size, "ignore_eos": True, "stop": stops, "stream": True}
    call(server, body)


def tokenize(server: Server, size: int) -> None:
    call(server, {"prompt": text(size)}, "/tokenize")


def render_conversation(server: Server, size: int) -> None:
    messages = [{"role": ("user", "assistant")[i % 2], "content": text(1000)} for i in range(size)]
    call(server, {"messages": messages}, "/tokenize")


def require_call(server: Server, size: int) -> None:
    def tool(number: int) -> dict[str, object]:
        fields = {
            "query": {"type": "string", "description": text(100)},
            "count": {"type": "integer", "minimum": 1, "maximum": 10 + number},
            "day": {"type": "string", "format": "date"},
            "order": {"enum": ["newest", "oldest"]},
        }
        schema = {"type": "object", "properties": fields, "required": ["query"]}
        return {"type": "function", "function": {"name": f"find_{number}", "parameters": schema}}

    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32, "seed": 0}
    call(server, {**body, "tools": list(map(tool, range(size))), "tool_choice": "required"}, CHAT)


def serve_crowd(server: Server, size: int) -> None:
    """Every request is sent before any reply is read."""
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(size)]
    for connection in connections:
        body = {"prompt": tokens(32), "max_tokens": 16, "ignore_eos": True, "stream": True}
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
    for connection in connections:
        finish(connection.getresponse())
    for connection in connections:
        connection.close()


@dataclass
class Job:
    title: str
    usual: int
    run: Callable[[Server, int], None]
    windowed: bool = True


JOBS = [
    Job("Prompt tokens, with full attention", 4000, read_prompt, windowed=False),
    Job("Prompt tokens", 4000, read_prompt),
    Job("Prompt tokens, with 5 logprobs each", 4000, score_prompt),
    Job("Prompt tokens that 32 prompts share", 4000, share_prompt),
    Job("Reply tokens, streamed past 64 stop strings", 2000, stream_reply),
    Job("Bytes to tokenize", 1_000_000, tokenize),
    Job("Messages of 1,000 bytes, to render and tokenize", 100, render_conversation),
    Job("Tools, with a call required", 20, require_call),
    Job("Connections, each with a stream of 16 tokens", 200, serve_crowd),
]


def cpu_seconds(server: Server) -> float:
    """By the clock that clock_getcpuclockid gives, which is finer than /proc's ticks."""
    return time.clock_gettime(~server.pid << 3 | 2)


def measure(model: Path, job: Job, size: int) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which the peak exceeds the idle server's memory."""
    overrides = json.dumps(WINDOW if job.windowed else {})
    with serve(model, *FLAGS, "--hf-overrides", overrides) as server:
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Forgets the peak of loading.
        seconds, idle = cpu_seconds(server), server.peak_memory()
        job.run(server, size)
        return cpu_seconds(server) - seconds, (server.peak_memory() - idle) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="the quickest counts")
    arguments = parser.parse_args()
    random.seed(0)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print("| Job | Sizes | CPU seconds | Growth | Added memory, MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_small_model(Path(name))
        for job in JOBS:
            (seconds, memory), (more_seconds, more_memory) = (
                min(measure(Path(name), job, size) for _ in range(arguments.rounds))
                for size in (job.usual, 10 * job.usual)
            )
            print(
                f"| {job.title} | {job.usual:,} → {10 * job.usual:,} "
                f"| {seconds:.3f} → {more_seconds:.3f} | {more_seconds / seconds:.1f} "
                f"| {memory:.0f} → {more_memory:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

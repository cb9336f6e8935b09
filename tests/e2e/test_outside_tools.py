"""What gateways, fuzzers and load generators expect of the server."""

import json
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import schemathesis

from harness.program import PATIENCE, Server, environment
from harness.text import HELLO
from harness.tools import parsing

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    flags = ("--max-model-len", 128, "--reasoning-parser", "qwen3", *parsing("hermes"))
    with Server(tiny_checkpoint, *flags, env={"VLLM_ENABLE_RESPONSES_API_STORE": 1}) as server:
        yield server


@pytest.mark.sanitize
def test_sagemaker_s_routes_answer(server):
    assert server.get("/ping").status_code == server.post("/ping", None).status_code == 200
    for path, body in {"/v1/completions": {"prompt": "hello"}, CHAT: {"messages": HELLO}}.items():
        body |= {"seed": 1, "max_tokens": 8}
        assert (
            server.call("/invocations", **body)["choices"] == server.call(path, **body)["choices"]
        )


@pytest.fixture(scope="module")
def description(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_the_description_is_valid_openapi_and_lists_the_routes(description):
    description.validate()
    assert {*POSTED, "/health", "/v1/models"} <= set(description.raw_schema["paths"])


POSTED = [
    *("/v1/completions", CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/v1/embeddings", "/invocations", "/tokenize", "/detokenize", "/v1/responses/input_tokens"),
]


@pytest.mark.parametrize("path", POSTED)
def test_schemathesis_finds_no_server_error(description, server, path):
    @hypothesis.settings(max_examples=10, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(description[path]["POST"].as_strategy())
    def check(case):
        case.body.pop("model", None)  # Or most would end at the unknown name.
        case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])

    check()


def test_guidellm_measures_the_server(server, tiny_checkpoint, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--tokenizer": f"kind=huggingface_auto,model={tiny_checkpoint}",
        "--data": "kind=synthetic_text,prompt_tokens=20,output_tokens=9",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console"]
    subprocess.run(
        [*command, *sum(options.items(), ())],
        env=environment(
            {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path, "GUIDELLM__MAX_WORKER_PROCESSES": 1}
        ),
        cwd=tmp_path,
        timeout=PATIENCE,
        check=True,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [9] * 6

"""Agents as their makers ship them, in a network namespace that has only the server."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from harness.accelerator import CACHE
from harness.program import PATIENCE, ROOT, Server
from harness.scripted import save_dialogue
from harness.tools import OSLO, hermes

pytestmark = pytest.mark.long

FLAGS = ("--reasoning-parser", "qwen3")
MODEL = "tiny"
ANSWER, FAREWELL = "It is cold in Oslo 🙂", "Dress warmly."
PATCH = "*** Begin Patch\n*** Add File: plan.txt\n+Pack a coat.\n*** End Patch\n"
# How the model calls a function in a namespace, and a custom tool.
NAMESPACED_CALL = hermes("mcp__town__weather", {"town": "Oslo"})
CUSTOM_CALL = hermes("apply_patch", {"input": PATCH})
# Each phrase is in a user's turn or a tool's result, so a reply shows what reached the prompt.
REPLIES = {
    "Is it cold?": "Let me look.\n" + hermes(*OSLO),
    "Plan my trip.": "Let me look.\n" + hermes("exec_command", {"cmd": "cat trip.txt"}),
    "Bound for Oslo.": NAMESPACED_CALL,
    "Write it down.": CUSTOM_CALL,
    "A plan.txt": "It is written.",
    "Oslo has frost.": ANSWER,
    "Thank you.": FAREWELL,
}

WEATHER = '''
def weather(town: str) -> str:
    """The weather in a town."""
    with open("asked.txt", "a") as asked:
        print(town, file=asked)
    return f"{town} has frost."
'''

# These two print each turn's answer, input tokens and cached tokens.
AGENTS_SDK = """
import asyncio, json, sys
import agents, openai

url, name, api, streamed = sys.argv[1:]
agents.set_tracing_disabled(True)
kind = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}[api]
model = kind(name, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
settings = agents.ModelSettings(include_usage=True)  # Or it asks only OpenAI for a stream's usage.
agent = agents.Agent("guide", instructions="Be brief.", model=model, model_settings=settings,
                     tools=[agents.function_tool(weather)])

async def main():
    history = []
    for text in ["Is it cold?", "Thank you."]:
        history.append({"role": "user", "content": text})
        if streamed == "True":
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, history)
        history, usage = result.to_input_list(), result.context_wrapper.usage
        cached = usage.input_tokens_details.cached_tokens
        print(json.dumps([result.final_output, usage.input_tokens, cached]))

asyncio.run(main())
"""

PYDANTIC_AI = """
import json, sys
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

url, name, api, streamed = sys.argv[1:]
if api == "messages":
    model = AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="none"))
else:
    kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[api]
    model = kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
agent = Agent(model, instructions="Be brief.", tools=[weather])

async def listen(context, events):
    async for _ in events:
        pass

history, handler = [], listen if streamed == "True" else None
for text in ["Is it cold?", "Thank you."]:
    result = agent.run_sync(text, message_history=history, event_stream_handler=handler)
    history, usage = result.all_messages(), result.usage
    print(json.dumps([result.output, usage.input_tokens, usage.cache_read_tokens]))
"""

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("town")
server.tool(annotations=ToolAnnotations(read_only_hint=True))(weather)  # So it needs no approval.
server.run()
"""

# Codex offers apply_patch only to a model in its catalog. It requires all the other keys.
CATALOG_ENTRY = {
    "slug": MODEL,
    "apply_patch_tool_type": "freeform",
    "base_instructions": "You are a coding agent.",
    "display_name": MODEL,
    "experimental_supported_tools": [],
    "priority": 0,
    "shell_type": "unified_exec",
    "support_verbosity": False,
    "supported_in_api": True,
    "supported_reasoning_levels": [],
    "truncation_policy": {"mode": "tokens", "limit": 10000},
    "visibility": "list",
}


@pytest.fixture(scope="module")
def python():
    """Installs the clients on first use, since they take 600 MB."""
    requirements = ROOT / "tests/agents-requirements.txt"
    venv = CACHE / f"agents-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:12]}"
    if not (venv / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        options = ["--quiet", "--only-binary", ":all:", "--requirement", requirements]
        # The clients get a bare environment, so their bytecode must lie beside them.
        subprocess.run([venv / "bin/python", "-I", "-m", "pip", "install", *options], check=True)
        (venv / "complete").touch()
    return venv / "bin/python"


class IsolatedServer(Server):
    def __init__(self, model, *flags):
        super().__init__(model, *flags)
        self._arguments[:0] = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

    def run_beside(self, home, *arguments):
        """Runs a client in the server's namespace, and returns its lines of JSON."""
        enter = ["nsenter", "-t", self.process.pid, "--user", "--net", "--preserve-credentials"]
        result = subprocess.run(
            [str(word) for word in [*enter, *arguments]],
            env={"HOME": home, "PATH": os.defpath},
            cwd=home,
            input="",
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    replies = {phrase: f"<think>\nHm.\n</think>\n\n{reply}" for phrase, reply in REPLIES.items()}
    return save_dialogue(tmp_path_factory.mktemp("dialogue"), replies, "qwen3")


@pytest.fixture
def server(model):
    """A new one for each test, so that only the test's own turns fill the cache."""
    with IsolatedServer(model, "--served-model-name", MODEL, *FLAGS) as server:
        yield server


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("client", "api"),
    [
        *(("agents-sdk", api) for api in ["chat", "responses"]),
        *(("pydantic-ai", api) for api in ["chat", "responses", "messages"]),
    ],
)
def test_a_library_runs_a_tool_and_talks_on(python, server, tmp_path, client, api, streamed):
    program = WEATHER + {"agents-sdk": AGENTS_SDK, "pydantic-ai": PYDANTIC_AI}[client]
    turns = server.run_beside(tmp_path, python, "-c", program, server.url, MODEL, api, streamed)
    (answer, _, _), (farewell, tokens, cached) = turns
    assert (answer.strip(), farewell.strip()) == (ANSWER, FAREWELL)
    assert (tmp_path / "asked.txt").read_text() == "Oslo\n"
    assert tokens / 2 < cached < tokens


def configure_codex(python, server, home, settings=""):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "isoline"
        {settings}

        [model_providers.isoline]
        name = "isoline"
        base_url = "{server.url}/v1"

        [mcp_servers.town]
        command = "{python}"
        args = ["-c", {json.dumps(WEATHER + MCP_SERVER)}]
        required = true  # Or a turn may start before it is up.
    """)


def codex(python, server, home, *arguments):
    """What a turn said and did, and the thread's usage so far."""
    (program,) = python.parents[1].glob("lib/*/site-packages/codex_cli_bin/bin/codex")
    events = server.run_beside(home, program, "exec", "--json", "--skip-git-repo-check", *arguments)
    assert "error" not in [event["type"] for event in events], events  # It retries after one.
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    steps = [
        item["text"].strip() if item["type"] == "agent_message" else (item["type"], item["status"])
        for item in items
        if item["type"] not in ["reasoning", "error"]  # It warns of a model that it does not know.
    ]
    return steps, events[-1]["usage"]


def test_codex_runs_a_command_and_an_mcp_tool_and_resumes(python, server, tmp_path):
    configure_codex(python, server, tmp_path)
    (tmp_path / "trip.txt").write_text("Bound for Oslo.\n")
    steps, before = codex(python, server, tmp_path, "Plan my trip.")
    calls = [("command_execution", "completed"), ("mcp_tool_call", "completed")]
    assert steps == ["Let me look.", *calls, ANSWER]
    assert (tmp_path / "asked.txt").read_text() == "Oslo\n"
    assert before["cached_input_tokens"] > 0.6 * before["input_tokens"]  # Two requests of three.

    steps, after = codex(python, server, tmp_path, "resume", "--last", "Thank you.")
    assert steps == [FAREWELL]
    tokens, cached = (after[key] - before[key] for key in ["input_tokens", "cached_input_tokens"])
    assert 0.95 * tokens < cached < tokens


def test_codex_applies_a_patch(python, server, tmp_path):
    catalog = tmp_path / "models.json"
    catalog.write_text(json.dumps({"models": [CATALOG_ENTRY]}))
    configure_codex(python, server, tmp_path, f'model_catalog_json = "{catalog}"')
    steps, usage = codex(python, server, tmp_path, "--sandbox", "workspace-write", "Write it down.")
    assert steps == [("file_change", "completed"), "It is written."]
    assert (tmp_path / "plan.txt").read_text() == "Pack a coat.\n"
    assert usage["cached_input_tokens"] > 0.45 * usage["input_tokens"]  # One request of two.

"""Files as editors and systems save them give the same result, or a message that says why not."""

import json
import shutil
import subprocess
import sys

import pytest

from harness import wire
from harness.adapters import CONFIG, lora_flags
from harness.checkpoints import CHATML
from harness.program import PATIENCE, Server, environment, run
from harness.python import IMPORTABLE

CHAT = "/v1/chat/completions"
BODY = {"model": "café", "messages": [{"role": "user", "content": "été"}], "max_tokens": 8}
BODY |= {"seed": 0, "logprobs": True}

# Each changes the reply. The YAML names the others, and the adapter's config lies in its folder.
FILES = {
    "serve.yaml": """\
# Réglages
override-neuron-config:
  lora_ckpt_json: {folder}/adapters.json
generation-config: {folder}
chat-template: {folder}/chat.jinja
override-generation-config:
  repetition_penalty: 1.5
""",
    "adapters.json": '{\n  "lora-ckpt-paths": {"café": "adaptateur réglé"}\n}\n',
    "generation_config.json": '{\n  "note": "réglé",\n  "temperature": 0.25\n}\n',
    "chat.jinja": f"Répondez.\n{CHATML}\n",
}
ADAPTER_CONFIG = f"adaptateur réglé/{CONFIG}"


@pytest.fixture
def folder(tiny_adapters, tmp_path):
    folder = tmp_path / "mes réglages (2)"
    shutil.copytree(tiny_adapters["plain"], (folder / ADAPTER_CONFIG).parent)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace("{folder}", str(folder)), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def plain(tiny_checkpoint, tiny_adapters):
    """The same settings, from the command line."""
    flags = ["--chat-template", FILES["chat.jinja"], *lora_flags({"café": tiny_adapters["plain"]})]
    flags += ["--override-generation-config", '{"temperature": 0.25, "repetition_penalty": 1.5}']
    with Server(tiny_checkpoint, *flags) as server:
        yield server


def save_again(path, encoding, newline="\r\n"):
    path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline=newline)


def why_not_started(model, folder):
    result = run(
        "serve", model, "--host", "127.0.0.1", "--port", 0, "--config", folder / "serve.yaml"
    )
    assert result.returncode in (1, 2), result.stderr
    return result.stderr


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_marks_line_ends_and_an_awkward_path_change_nothing(
    tiny_checkpoint, folder, plain, encoding, newline
):
    for name in [*FILES, ADAPTER_CONFIG]:
        save_again(folder / name, encoding, newline)
    with Server(tiny_checkpoint, "--config", folder / "serve.yaml") as server:
        assert server.call(CHAT, **BODY)["choices"] == plain.call(CHAT, **BODY)["choices"]


@pytest.mark.parametrize("name", [*FILES, ADAPTER_CONFIG])
def test_utf_16_is_refused_with_the_file_s_name(tiny_checkpoint, folder, name):
    save_again(folder / name, "utf-16")
    assert f"{name} is saved as UTF-16" in why_not_started(tiny_checkpoint, folder)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(",\n}", "no comma may"), ("\n// note\n}", "no comments"), (',\n"top_p": 0,9}', "number")],
)
def test_a_slip_in_json_is_refused_with_its_line(tiny_checkpoint, folder, ending, cause):
    path = folder / "generation_config.json"
    path.write_text('{"top_k": 5' + ending)
    message = why_not_started(tiny_checkpoint, folder)
    assert f"{path} is not valid JSON" in message
    assert "line 2" in message
    assert cause in message


def test_a_decimal_comma_in_yaml_is_not_read_as_another_number(tiny_checkpoint, folder):
    (folder / "serve.yaml").write_text("gpu-memory-utilization: 0,9")
    assert "not '0,9'" in why_not_started(tiny_checkpoint, folder)
    (folder / "serve.yaml").write_text("override-generation-config:\n  temperature: 0,6")
    assert "'temperature' must be a number" in why_not_started(tiny_checkpoint, folder)


def post_file(server, encoding):
    """As `curl --data-binary @FILE` does."""
    text = json.dumps(BODY, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    with wire.Connection(server, wire.request(CHAT, text.encode(encoding))) as connection:
        return connection.read_json()[1]


def test_a_body_saved_on_windows_gets_the_same_reply(plain):
    assert post_file(plain, "utf-8-sig")["choices"] == plain.call(CHAT, **BODY)["choices"]


@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "is UTF-16"), ("latin-1", "UTF-8")])
def test_a_body_in_another_encoding_is_told_so(plain, encoding, cause):
    assert cause in post_file(plain, encoding)["error"]["message"]


IN_GERMAN = """
import json, locale, sys
locale.setlocale(locale.LC_ALL, "de_DE.UTF-8")
assert locale.str(0.5) == "0,5"
from isoline import LLM, SamplingParams

llm = LLM(sys.argv[1], chat_template=sys.argv[2], config=sys.argv[3])
params = SamplingParams(temperature=0.25, seed=0, max_tokens=8, logprobs=0)
(output,) = llm.chat([{"role": "user", "content": "Hallo"}], params, use_tqdm=False)
(reply,) = output.outputs
logprobs = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs)]
print(json.dumps([output.prompt_token_ids, logprobs]))
"""


def test_a_process_with_a_decimal_comma_gets_the_server_s_reply(tiny_checkpoint, tmp_path):
    subprocess.run(
        ["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"], check=True
    )
    template = "{{ 1234.5 * 2.5 }} {{ '0.5' | float }} {{ [0.25] | tojson }}" + CHATML
    template += "{{ strftime_now('%p') | length }}"  # German has no AM or PM.
    config = tmp_path / "serve.yaml"
    config.write_text("hf-overrides:\n  rms_norm_eps: 0.5")
    output = subprocess.check_output(
        [sys.executable, "-c", IN_GERMAN, tiny_checkpoint, template, config],
        env=environment({**IMPORTABLE, "LOCPATH": tmp_path}),
        timeout=PATIENCE,
    )
    with Server(tiny_checkpoint, "--chat-template", template, "--config", config) as server:
        body = {"messages": [{"role": "user", "content": "Hallo"}], "temperature": 0.25, "seed": 0}
        reply = server.call(CHAT, **body, max_tokens=8, logprobs=True, return_token_ids=True)
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    assert json.loads(output) == [reply["prompt_token_ids"], logprobs]

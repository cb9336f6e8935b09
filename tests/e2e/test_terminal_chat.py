"""`isoline chat`, through pipes and on a terminal. Its replies must be those of the server."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import termios
import unicodedata

import pytest

from harness.program import PATIENCE, Server, command, run
from harness.steering import save_endless_model, variant
from harness.watching import wait_for_load

GREEDY = ["--temperature", 0, "--max-tokens", 24]
PROMPT = "\n> "


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        yield server


def printable(text):
    return "".join(
        "\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
    )


def transcript(server, *questions, system=None):
    """What one conversation should print."""
    messages = [{"role": "system", "content": system}] if system else []
    printed = ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = server.call("/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)
        text = reply["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": text})
        printed += printable(text) + "\n"
    return printed


def chat(model, lines, *flags):
    return run("chat", model, *GREEDY, *flags, stdin=lines)


class Terminal:
    def __init__(self, descriptor, process):
        self.process = process
        self._descriptor = descriptor

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read(self):
        assert select.select([self._descriptor], [], [], PATIENCE)[0]
        return os.read(self._descriptor, 65536)

    def read_to_prompt(self):
        seen = b""
        while not seen.endswith(PROMPT.encode()):
            seen += self.read()
        return seen.decode(errors="replace").removesuffix(PROMPT)

    def ask(self, line):
        self.type(line + "\n")
        return self.read_to_prompt()


@contextlib.contextmanager
def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)
    # Exactly what the program writes: no echo, no carriage returns, nothing dropped on Ctrl-C.
    settings[1] &= ~termios.OPOST
    settings[3] = settings[3] & ~termios.ECHO | termios.NOFLSH
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    # Only a controlling terminal turns Ctrl-C into a signal.
    line = ["setsid", "--ctty", *command("chat", *arguments)]
    process = subprocess.Popen(line, stdin=theirs, stdout=theirs)
    os.close(theirs)
    try:
        terminal = Terminal(ours, process)
        assert "/help" in terminal.read_to_prompt()
        yield terminal
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_turns_accumulate(server):
    result = chat(server.model, "one\r\n\n  \ntwo")
    assert (result.returncode, result.stdout) == (0, transcript(server, "one", "two"))
    assert result.stdout != transcript(server, "one") + transcript(server, "two")


def test_clear_forgets_all_but_the_system_prompt_and_exit_leaves(server):
    result = chat(server.model, "one\n/clear\ntwo\n/exit\nthree\n", "--system-prompt", "Be kind.")
    expected = [transcript(server, question, system="Be kind.") for question in ("one", "two")]
    assert (result.returncode, result.stdout) == (0, "".join(expected))


def test_quick_answers_one_message(server):
    result = chat(server.model, "ignored\n", "--quick", "one")
    assert (result.returncode, result.stdout) == (0, transcript(server, "one"))


def test_control_characters_in_a_reply_do_not_reach_the_terminal(tiny_checkpoint):
    flags = ["--seed", 1, "--temperature", 100, "--max-tokens", 200]
    printed = chat(tiny_checkpoint, "one\n/clear\n" * 10, *flags).stdout
    assert len(printed) > 1000  # An eighth of the bytes are control characters.
    assert printed == printable(printed)


@pytest.mark.sanitize
def test_a_message_that_is_too_long_is_left_out_of_the_conversation(server):
    result = chat(server.model, f"one\n{'~' * 2000}\ntwo\n")
    assert (result.returncode, result.stdout) == (1, transcript(server, "one", "two"))
    assert "maximum context length is 1024" in result.stderr


def test_a_model_without_a_template_fails_before_the_first_question(server, tmp_path):
    result = chat(variant(server.model, tmp_path, {"chat_template.jinja": None}), "")
    assert result.returncode == 1
    assert "--chat-template" in result.stderr


def test_a_reply_that_cannot_be_written_is_a_failure(tiny_checkpoint):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken:
        line = command("chat", tiny_checkpoint, "--quick", "one")
        assert subprocess.run(line, stdout=broken, timeout=PATIENCE, check=False).returncode == 1


def test_a_terminal_prompts_for_each_turn_and_survives_a_refusal(server):
    with on_a_terminal(server.model, *GREEDY) as terminal:
        replies = [terminal.ask(line) for line in ("one", "~" * 2000, "two")]
        assert "".join(replies) == transcript(server, "one", "two")
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE) == 0


@pytest.mark.sanitize
def test_ctrl_c_cuts_a_reply_short_and_at_the_prompt_leaves(tiny_checkpoint, tmp_path):
    # With no end-of-sequence token, nothing else ends a reply.
    tokenizer = variant(tiny_checkpoint, tmp_path / "tokenizer", {"tokenizer_config.json": {}})
    flags = ["--load-format", "dummy", "--tokenizer", tokenizer, "--seed", 1]
    with on_a_terminal(save_endless_model(tmp_path / "model"), *flags) as terminal:
        for _ in range(2):  # The second reply starts only if the first has let go of the engine.
            terminal.type("one\n")
            terminal.read()
            terminal.type("\x03")
            terminal.read_to_prompt()
        terminal.type("\x03")
        assert terminal.process.wait(PATIENCE) == -signal.SIGINT


def test_a_running_server_holds_the_same_conversation(server):
    lines = f"one\n{'~' * 2000}\ntwo\n/clear\nthree\n"
    result = run("chat", "--url", f"{server.url}/v1/", *GREEDY, stdin=lines)
    assert result.stdout == transcript(server, "one", "two") + transcript(server, "three")
    assert (result.returncode, "maximum context length" in result.stderr) == (1, True)
    assert run("chat", "--url", server.url, *GREEDY, "-q", "one").stdout == transcript(
        server, "one"
    )


def test_complete_continues_each_line_alone(server):
    expected = "".join(
        printable(server.complete(line, max_tokens=24)["text"]) + "\n" for line in ("one", "/clear")
    )
    for source in ([server.model], ["--url", server.url]):
        assert run("complete", *source, *GREEDY, stdin="one\n/clear\n").stdout == expected


def test_help_lists_the_commands(server):
    assert {"/image", "/clear", "/exit,"} < set(chat(server.model, "/help\n").stdout.split())


def test_a_server_that_cannot_be_used_says_what_to_try(tiny_checkpoint):
    with Server(tiny_checkpoint, "--api-key", "k") as server:
        quick = ("chat", "--url", server.url, "--max-tokens", 1, "--quick", "one")
        assert "set --api-key" in run(*quick).stderr
        assert run(*quick, env={"VLLM_API_KEY": "k"}).returncode == 0
        assert "does not exist" in run(*quick, "--api-key", "k", "--model-name", "x").stderr
    assert "isoline serve MODEL" in run(*quick).stderr


def test_ctrl_c_hangs_up_on_a_running_server(tiny_checkpoint, tmp_path):
    tokenizer = variant(tiny_checkpoint, tmp_path / "tokenizer", {"tokenizer_config.json": {}})
    flags = ("--load-format", "dummy", "--tokenizer", tokenizer)
    with (
        Server(save_endless_model(tmp_path / "model"), *flags) as server,
        on_a_terminal("--url", server.url, "--temperature", 0) as terminal,
    ):
        terminal.type("one\n")
        wait_for_load(server, 1)
        terminal.type("\x03")
        terminal.read_to_prompt()
        wait_for_load(server, 0)

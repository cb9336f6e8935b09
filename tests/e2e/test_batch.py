"""isoline run-batch answers a file as the server would, and goes on after a kill."""

import json
import os
import pty
import subprocess

import pytest

from harness.prefixes import CHAT, PATH
from harness.program import Server, command, run, wait_until
from harness.text import HELLO

GREEDY = {"max_tokens": 5, "temperature": 0}


def line(name, url=PATH, **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def arguments(model, folder):
    return "run-batch", "-i", folder / "in", "-o", folder / "out", "--model", model


def results_of(model, folder, lines=None, *flags):
    if lines is not None:
        (folder / "in").write_bytes(
            lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        )
    result = run(*arguments(model, folder), *flags)
    assert result.returncode == 0, result.stderr
    return [json.loads(each) for each in (folder / "out").read_bytes().splitlines()]


def choices_of(results):
    return [(each["custom_id"], each["response"]["body"]["choices"]) for each in results]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        (
            ("-dp", 2),
            [
                (PATH, "choices", {"prompt": "Hi", "seed": 1, "n": 2}),
                (CHAT, "choices", {"messages": HELLO, **GREEDY}),
                ("/v1/messages", "content", {"messages": HELLO, **GREEDY}),
                ("/v1/responses", "usage", {"input": "Something else", **GREEDY}),
                (
                    "/inference/v1/generate",
                    "choices",
                    {"token_ids": [5], "sampling_params": GREEDY},
                ),
                ("/tokenize", "tokens", {"prompt": "Hi"}),
            ],
        ),
        (
            ("--runner", "pooling"),
            [
                ("/v1/embeddings", "data", {"input": ["a", "b"]}),
                ("/v1/score", "data", {"queries": "a", "documents": ["b"]}),
                ("/rerank", "results", {"query": "a", "documents": ["b", "c"]}),
            ],
        ),
    ],
    ids=["generating", "pooling"],
)
def test_every_route_answers_as_the_server_does(tiny_checkpoint, tmp_path, flags, requests):
    flags += ("--no-enable-prefix-caching",)
    results = results_of(
        tiny_checkpoint, tmp_path, [line(url, url, **body) for url, _, body in requests], *flags
    )
    with Server(tiny_checkpoint, *flags) as server:
        for result, (url, key, body) in zip(results, requests, strict=True):
            assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
                url,
                None,
                200,
            )
            assert result["response"]["body"][key] == server.call(url, **body)[key]


@pytest.mark.sanitize
def test_a_bad_line_gets_its_own_error(tiny_checkpoint, tmp_path):
    good = line("good", prompt="a")
    cases = [
        (good[:-3], None, 400, "line 1"),
        ("[]", None, 400, "object"),
        (good.replace("custom_id", "id"), None, 400, "custom_id"),
        (good.replace("POST", "GET"), "good", 400, "POST"),
        (line("url", "/metrics"), "url", 400, "route"),
        (line("stream", prompt="a", stream=True), "stream", 400, "stream"),
        (line("model", prompt="a", model="absent"), "model", 404, "does not exist"),
        (
            line("late", prompt="a", allowed_token_ids=[5], guided_choice=["b"]),
            "late",
            400,
            "no token",
        ),
        (line("long", prompt="a" * 2**25), None, 413, "limit"),
    ]
    *bad, last = results_of(tiny_checkpoint, tmp_path, [*(case[0] for case in cases), good])
    for result, (_, name, status, words) in zip(bad, cases, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (name, status)
        assert words in result["error"]["error"]["message"]
    assert last["response"]["status_code"] == 200


def test_a_file_as_editors_save_it_gives_the_same_results(tiny_checkpoint, tmp_path):
    lines = [
        line(f"é{i}", prompt="naïve\u2028" * (1 + i), user="u" * 16300 + "u" * i) for i in range(40)
    ]
    clean = choices_of(results_of(tiny_checkpoint, tmp_path, lines))
    (tmp_path / "out").unlink()
    saved = "\ufeff\r\n" + " \r\n\r\n".join(lines) + "\r\n\r\n"
    assert choices_of(results_of(tiny_checkpoint, tmp_path, saved.encode())) == clean
    piped = run(
        "run-batch",
        "-i",
        "/dev/stdin",
        "-o",
        "/dev/stdout",
        tiny_checkpoint,
        stdin="\n".join(lines),
    )
    assert choices_of(map(json.loads, piped.stdout.split("\n")[:-1])) == clean
    (tmp_path / "in").write_text(saved, encoding="utf-16")
    assert "UTF-16" in run(*arguments(tiny_checkpoint, tmp_path)).stderr


def test_a_job_that_is_killed_goes_on_to_the_same_results(tiny_checkpoint, tmp_path):
    lines = [line(str(i), prompt="Hi", max_tokens=1 + i % 50) for i in range(1500)]
    expected = choices_of(results_of(tiny_checkpoint, tmp_path, lines))
    assert (
        len({json.dumps(choices) for _, choices in expected[49::50]}) == 30
    )  # Each has its own seed.
    out = tmp_path / "out"
    out.write_text("")
    with subprocess.Popen(
        command(*arguments(tiny_checkpoint, tmp_path), "--max-inflight", 1),
        stderr=subprocess.DEVNULL,
    ) as process:
        wait_until(lambda: out.stat().st_size > 5000)
        process.kill()
    os.truncate(out, out.stat().st_size - 7)  # As if it had been in the midst of a line.
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert choices_of(results_of(tiny_checkpoint, tmp_path, None, "--threads", 1)) == expected
    assert out.read_bytes().startswith(kept)
    assert (
        "1500 from an earlier run, 0 answered" in run(*arguments(tiny_checkpoint, tmp_path)).stderr
    )


def test_the_results_of_another_job_are_left_alone(tiny_checkpoint, tmp_path):
    lines = [line(name, prompt="Hi") for name in "ab"]
    results_of(tiny_checkpoint, tmp_path, lines)
    before = (tmp_path / "out").read_bytes()
    for changed, flags in [
        (lines[::-1], ()),
        (lines[:1], ()),
        (lines, ("-q", "int8")),
        (lines, ("--seed", 1)),
        (lines, ("--logprobs-mode", "raw_logits")),
        (lines, ("--merge-system-messages",)),
    ]:
        (tmp_path / "in").write_text("\n".join(changed))
        result = run(*arguments(tiny_checkpoint, tmp_path), *flags)
        assert (result.returncode, "delete that file" in result.stderr) == (1, True)
        assert (tmp_path / "out").read_bytes() == before
    assert (
        run("run-batch", "-i", tmp_path / "in", "-o", tmp_path / "in", tiny_checkpoint).returncode
        == 2
    )


def test_lines_that_find_no_room_wait_for_it(tiny_checkpoint, tmp_path):
    """Together, their prompts' logprobs would take more than all the memory for replies."""
    lines = [line(str(i), prompt=[5] * 400, prompt_logprobs=20, max_tokens=1) for i in range(12)]
    results = results_of(tiny_checkpoint, tmp_path, lines, "--reply-memory-bytes", "8M")
    assert [each["response"]["status_code"] for each in results] == [200] * 12


def test_a_terminal_gets_a_progress_bar(tiny_checkpoint, tmp_path):
    (tmp_path / "in").write_text("\n".join(line(str(i), prompt="Hi") for i in range(3)))
    screen, terminal = pty.openpty()
    subprocess.run(
        command(*arguments(tiny_checkpoint, tmp_path), "--log-level", "error"),
        stderr=terminal,
        check=True,
    )
    assert f"[{'#' * 30}] 3 of 3 lines" in os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)

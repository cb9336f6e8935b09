"""Each example runs, and the C++ one builds against an installed copy."""

import json
import re
import subprocess
import sys

import pytest
import torch

from harness.media import frames_of_noise, video
from harness.program import BUILD, PATIENCE, ROOT, Server, environment
from harness.python import IMPORTABLE
from harness.vision import noise, save_vision_checkpoint

EXAMPLES = ROOT / "examples"


def output_of(*command, env=IMPORTABLE):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    result = subprocess.run(list(map(str, command)), env=environment(env), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def example(name, *arguments):
    return output_of(sys.executable, EXAMPLES / f"{name}.py", *arguments)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", BUILD, "--prefix", prefix)
    return prefix


@pytest.mark.parametrize("name", ["generate", "stream"])
def test_a_trained_model_knows_the_capital(trained_model, name):
    assert "Paris" in example(name, trained_model)


def test_chat(trained_model):
    plain, *_, structured = example("chat", trained_model).splitlines()
    assert "Paris" in plain
    assert list(json.loads(structured)) == ["city"]


def test_openai_client(trained_model):
    with Server(trained_model) as server:
        assert "Paris" in example("openai_client", server.url)
        assert "Paris" in example("resume", server.url)


def test_lora(tiny_checkpoint, tiny_adapters):
    base, tuned = example("adapter", tiny_checkpoint, tiny_adapters["plain"]).splitlines()
    assert base.removeprefix("base:") != tuned.removeprefix("tuned:")


def test_image(tmp_path):
    noise(160, 160).save(tmp_path / "image.jpg")
    model = save_vision_checkpoint(tmp_path, "qwen3_vl", torch.bfloat16)
    assert int(example("image", model, tmp_path / "image.jpg").split()[1]) > 64


def test_embed(tiny_checkpoint):
    same, other = example("embed", tiny_checkpoint).splitlines()
    assert same == "similarity 1.000" != other


def test_cpp(installed, trained_model, tmp_path):
    output_of("cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={installed}")
    output_of("cmake", "--build", tmp_path)
    assert "Paris" in output_of(tmp_path / "chat", trained_model, "--quantization", "int8")
    wrong = subprocess.run([tmp_path / "chat", "a", "--thread=x"], capture_output=True, text=True)
    assert (wrong.returncode, wrong.stderr.split()[0]) == (1, "--threads")


def test_the_installed_program_finds_its_modules_and_needs_neither(installed, tmp_path):
    assert not re.search("libav|libmpi", output_of("ldd", installed / "bin/isoline"))
    model = save_vision_checkpoint(tmp_path, "qwen3_vl")
    clip = tmp_path / "clip.mp4"
    clip.write_bytes(video(frames_of_noise(4)))
    chat = [installed / "bin/isoline", "chat", model, "--max-tokens", "1"]

    def attach():
        return subprocess.run(chat, input=f"/video {clip}\nHi\n", capture_output=True, text=True)

    assert attach().returncode == 0
    (module,) = installed.rglob("libisoline-ffmpeg.so")
    module.unlink()
    assert "video needs FFmpeg's libraries" in attach().stderr


@pytest.mark.parametrize(
    ("words", "expected"), [("se", "serve"), ("serve --max-num-s", "--max-num-seqs")]
)
def test_bash_completes(installed, words, expected):
    script = f"""
        source {installed}/share/bash-completion/completions/isoline
        COMP_WORDS=(isoline {words}) COMP_CWORD={len(words.split())}
        _isoline {installed}/bin/isoline
        echo "${{COMPREPLY[@]}}"
    """
    assert output_of("bash", "-c", script).split() == [expected]


def test_a_missing_library_is_named_in_the_line_that_installs_it(tmp_path):
    hidden = ["-DCMAKE_DISABLE_FIND_PACKAGE_GIF=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON"]
    command = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path, *hidden]
    result = subprocess.run(command, capture_output=True)
    assert b" sudo apt-get install libgif-dev libspdlog-dev\n" in result.stderr

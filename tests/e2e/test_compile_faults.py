"""Whatever befalls a compiler or its folder, nothing is lost and no wrong token is served."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess

import pytest

from harness.adapters import lora_flags
from harness.compiled import (
    INDEX,
    MANIFEST,
    WEIGHTS,
    compile_model,
    compile_refusal,
    contents,
    resealing,
)
from harness.editing import editing_json, write_config
from harness.program import PATIENCE, Server, command, refusal, wait_until

DUMMY = ["--load-format", "dummy"]


@pytest.fixture(scope="module")
def pristine(tiny_checkpoint, tiny_adapters, tmp_path_factory):
    flags = ["-q", "int4", *lora_flags({"tuned": tiny_adapters["plain"]})]
    return compile_model(tiny_checkpoint, tmp_path_factory.mktemp("compiled"), *flags)


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "models/compiled")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The config of 200 MB of weights, which take long enough to be interrupted."""
    folder = tmp_path_factory.mktemp("large")
    write_config(folder, "qwen3", hidden_size=1024, intermediate_size=10_000)
    return folder


def start_compiler(model, folder, *flags):
    arguments = command("compile", model, "-o", folder, *DUMMY, "--threads", 1, *flags)
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)


def stop_mid_write(compiler, folder):
    wait_until(lambda: any(p.stat().st_size for p in folder.parent.glob(f".*/*/{WEIGHTS}")))
    compiler.send_signal(signal.SIGSTOP)


@pytest.mark.sanitize
def test_damage_to_any_file_is_refused_by_its_name(folder):
    generator = random.Random(0)
    for name, data in contents(folder).items():
        if name == "README.md":
            continue
        flipped = []
        for at in [0, len(data) - 1, *generator.sample(range(len(data)), 3)]:
            flipped.append(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        for damaged in [*flipped, data[:-1], b"", data + b"\n"]:
            (folder / name).write_bytes(damaged)
            assert f"{folder / name} is damaged" in refusal(folder)
        (folder / name).unlink()
        assert f"{folder / name} is damaged: it is missing" in refusal(folder)
        (folder / name).write_bytes(data)
    (folder / "special_tokens_map.json").write_text("{}")
    assert "special_tokens_map.json was not compiled with the model" in refusal(folder)


def test_a_newer_format_names_the_release_that_it_needs(folder):
    (folder / MANIFEST).write_text(json.dumps({"format": 1000, "needs_release": "99.1.0"}))
    assert "has format 1000, which needs isoline 99.1.0 or later" in refusal(folder)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["files"][0].update(name="../outside"), "is not one of ours"),
        (lambda m: m["defaults"].update({"--allowed-local-media-path": "/"}), "no compiled model"),
        (lambda m: m["defaults"].update({"--max-num-seqs": "0"}), "a default that is refused"),
        (
            lambda m: m["defaults"].update(
                {"--additional-config": '{"override_neuron_config":{}}'}
            ),
            "a default that is refused",
        ),
        (lambda m: m.update(adapters=[""]), "gives an adapter no name"),
    ],
)
def test_a_manifest_with_good_checksums_is_still_not_trusted(folder, edit, message):
    with resealing(folder) as manifest:
        edit(manifest)
    assert message in refusal(folder)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda i: i["weights"][0].update(at=[0, 2**40]), "places a weight outside"),
        (lambda i: i["weights"][0].update(at=[7, 0]), "places a weight outside"),
        (lambda i: i["weights"][0].update(at=[0, 3]), "at an odd offset"),
        (lambda i: i["weights"][0].update(form=999), "is out of range"),
        (lambda i: i["weights"][0].update(rows=1), "has shape"),
        (lambda i: i["weights"][0].update(groups=[0, 0]), "a table of groups does not fit"),
        (lambda i: i["weights"].pop(), "has no tensor"),
        (lambda i: i["forms"][0]["scales"].update(first=2**30), "reaches outside its panel"),
        (lambda i: i["forms"][0]["values"].update(first=2**30), "reaches outside its panel"),
        (lambda i: i["forms"][0]["values"]["by_index"][0].update(stride=2**30), "reaches outside"),
        (lambda i: i["forms"][0].update(code="int3"), "is not known"),
    ],
)
def test_nor_is_an_index(folder, edit, message):
    with resealing(folder), editing_json(folder / INDEX) as index:
        edit(index)
    assert message in refusal(folder)


@pytest.mark.parametrize("existed", [False, True])
def test_a_compiler_that_is_killed_leaves_what_was_there(large, folder, existed):
    if not existed:
        shutil.rmtree(folder)
    before = contents(folder)
    with start_compiler(large, folder) as compiler:
        stop_mid_write(compiler, folder)
        compiler.kill()
    assert (folder.exists(), contents(folder)) == (existed, before)
    compile_model(large, folder, *DUMMY, "-q", "fp8")
    assert list(folder.parent.iterdir()) == [folder]


def test_two_compilers_take_turns_while_a_server_goes_on(large, folder, tmp_path):
    with Server(folder) as server, start_compiler(large, folder) as first:
        before = server.complete([5], model="tuned", logprobs=1)
        stop_mid_write(first, folder)
        with start_compiler(large, folder, "-q", "fp8") as second:
            line = second.stderr.readline()
            first.send_signal(signal.SIGCONT)
            assert "waiting for another process" in line
            assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
        assert server.complete([5], model="tuned", logprobs=1) == before
    assert list(folder.parent.iterdir()) == [folder]
    assert contents(folder) == contents(
        compile_model(large, tmp_path / "alone", *DUMMY, "-q", "fp8")
    )


@pytest.mark.parametrize("target", ["disk/compiled", "disk"], ids=["folder", "mount point"])
def test_a_full_disk_leaves_what_was_there(tiny_checkpoint, tmp_path, target):
    """The disk is filled by steps, so that each of the writes is at some time the one to fail."""
    size = sum(map(len, contents(compile_model(tiny_checkpoint, tmp_path / "plain")).values()))
    compile_model(tiny_checkpoint, tmp_path / "small", "-q", "int4")
    compiler = shlex.join(command("compile", tiny_checkpoint, "-o", target))
    script = f"""
        mkdir disk && mount -t tmpfs -o size=16m none disk && {compiler} -q int4 || exit 1
        used=$(du -sk disk | cut -f1)
        for room in 0 $(seq {size // 1024 - 16} 4 {size // 1024 + 64}); do
            mount -o remount,size=$((used + room))k disk
            {compiler} && break
            diff -r small {target} && [ -z "$(find disk -name '.*')" ] || exit 1
        done
        diff -r plain {target}
    """
    arguments = ["unshare", "--mount", "--map-root-user", "bash", "-c", script]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "and the disk has room for" in result.stderr
    assert "No space left on device" in result.stderr


def test_a_limit_on_the_size_of_files_is_reported(tiny_checkpoint, tmp_path):
    limited = ["prlimit", "--fsize=65536", *command("compile", tiny_checkpoint, "-o", tmp_path)]
    result = subprocess.run(limited, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert f"{WEIGHTS}: File too large" in result.stderr


def test_a_model_larger_than_memory_is_compiled(large, tmp_path):
    """The limit is on the memory that no file backs, and is less than half of the weights."""
    flags = [*DUMMY, "--threads", 1, "--hf-overrides", '{"num_hidden_layers": 6}']
    compiler = command("compile", large, "-o", tmp_path, *flags)
    subprocess.run(["prlimit", f"--data={150 << 20}", *compiler], check=True, timeout=PATIENCE)
    assert (tmp_path / WEIGHTS).stat().st_size > 350 << 20


def test_only_its_own_folders_are_overwritten(tiny_checkpoint, folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    source = shutil.copytree(tiny_checkpoint, tmp_path / "source")
    before = contents(tmp_path)
    assert "holds notes.txt, which isoline did not write" in compile_refusal(source, folder)
    assert "which isoline did not write" in compile_refusal(source, source)
    assert "is a file" in compile_refusal(source, folder / "notes.txt")
    assert contents(tmp_path) == before


def test_weights_that_are_cut_short_in_use_stop_the_server(folder):
    server = Server(folder).__enter__()
    os.truncate(folder / WEIGHTS, 0)
    with pytest.raises(OSError, match="Connection"):
        server.complete([5])
    assert server.process.wait(PATIENCE) == 1
    assert "has been truncated" in server.log

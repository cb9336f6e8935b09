"""NEURON_COMPILED_ARTIFACTS, --compiled-model-path, --compile-only and --skip-compile."""

import shutil

import pytest

from harness.adapters import served_names
from harness.compiled import MANIFEST, WEIGHTS, compile_refusal, contents
from harness.demo import demo
from harness.editing import editing_json, editing_tensors
from harness.program import Server, refusal, run
from harness.ranks import Cluster, mpirun


@pytest.fixture
def source(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "source")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "artifacts/model"


def start(source, folder, *flags):
    """Returns the log and a reply."""
    with Server(source, *flags, env={"NEURON_COMPILED_ARTIFACTS": folder}) as server:
        assert served_names(server) == [str(source)]
        assert "NEURON_COMPILED_ARTIFACTS" not in server.log
        return server.log, server.complete([5, 6], logprobs=2)


@pytest.mark.sanitize
def test_it_compiles_once_and_again_when_stale(source, folder):
    def expect(reason, *flags):
        log, reply = start(source, folder, *flags)
        assert f"{reason}; compiling" in log if reason else "; compiling" not in log
        assert f"using the compiled model in {folder}" in log
        assert reply == start(source, None, *flags)[1]

    expect("holds no compiled model")
    expect(None, "-tp", 2, "--max-model-len", 50, "--kv-cache-dtype", "fp8")
    expect("its quantization is none, not int8", "-q", "int8")
    expect(
        "its quantization is int8, not none; its dtype is bfloat16, not float32",
        "--dtype",
        "float32",
    )
    expect("its dtype is float32, not bfloat16")
    with editing_tensors(source / "model.safetensors") as tensors:
        tensors["lm_head.weight"][7, 3] += 1
    expect("the checkpoint's tensors differ")
    with editing_json(source / "config.json") as config:
        config["rms_norm_eps"] = 0.1
    expect("config.json differs")
    (folder / WEIGHTS).write_bytes(bytes((folder / WEIGHTS).stat().st_size))
    expect(f"{WEIGHTS} is damaged: it does not match its checksum")
    (folder / MANIFEST).write_text('{"format": 1000, "needs_release": "99.1.0"}')
    assert "needs isoline 99.1.0" in refusal(source, "--compiled-model-path", folder)


def test_compile_only_and_then_skip_compile(source, folder):
    path, quantized = ["--compiled-model-path", folder], ["--quantized"]
    assert "holds no compiled model" in demo(source, *path, "--skip-compile", status=1).stderr
    assert demo(source, *path, "--compile-dry-run").stdout == ""
    assert not folder.exists()
    assert demo(source, *path, *quantized, "--compile-only").stdout == ""
    made, expected = contents(folder), demo(source, *quantized).stdout
    stale = demo(source, *path, "--skip-compile", status=1).stderr
    assert "is stale: its quantization is int8 per tensor, not none" in stale
    shutil.rmtree(source)
    assert demo(source, *path, *quantized, "--skip-compile").stdout == expected
    assert contents(folder) == made


def test_ranks_that_share_a_folder_compile_it_once(source, folder):
    with Cluster(
        mpirun(3), source, "--compiled-model-path", folder, "--log-level", "info"
    ) as server:
        assert server.log.count(f"compiled {source} into") == 1
        assert server.complete([5, 6], logprobs=2) == start(source, None)[1]


def test_neurons_own_folder_is_left_untouched(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "neuron_config.json").write_text("{}")
    (folder / "model.pt").write_text("graphs")
    before = contents(folder)
    for flags in [[], ["--skip-compile"]]:
        log, reply = start(source, folder, *flags)
        assert "Neuron's own compiled artifacts, and is left untouched; serving from the" in log
        assert reply == start(source, None)[1]
    assert "Neuron's own compiled artifacts" in compile_refusal(source, folder)
    assert "name the checkpoint that they were compiled from" in refusal(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("place", ["source", "source/config.json/below"])
def test_a_folder_that_cannot_be_used_stops_only_compile_only(source, tmp_path, place):
    before = contents(tmp_path)
    assert "serving from the checkpoint" in start(source, tmp_path / place)[0]
    only = run("serve", source, "--compiled-model-path", tmp_path / place, "--compile-only")
    assert only.returncode == 1
    assert contents(tmp_path) == before


def test_only_an_edited_model_card_outlasts_compiling(source, folder):
    card = folder / "README.md"
    start(source, folder)
    start(source, folder, "-q", "int8")
    assert "rotated int8" in card.read_text()
    edited = card.read_bytes() + "Réglé à la main.\r\n".encode()
    card.write_bytes(edited)
    assert "so it is kept" in start(source, folder)[0]
    assert card.read_bytes() == edited


@pytest.mark.parametrize(
    "command", [("complete", "--quick", "Hi", "--max-tokens", 1), ("bench", "--batch-sizes", 2)]
)
def test_a_commands_own_batch_size_is_not_saved(source, folder, command):
    result = run(command[0], source, *command[1:], env={"NEURON_COMPILED_ARTIFACTS": folder})
    assert result.returncode == 0, result.stderr
    assert "--max-num-seqs" not in (folder / MANIFEST).read_text()

"""Finding a plug-in, compiling for it, keeping the executables, and refusing wrong ones."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.accelerator import (
    FAULTY_PLUGIN,
    ONE_OF_EACH,
    PLUGIN,
    breaches,
    counts,
    needs_plugin,
    on_device,
)
from harness.checkpoints import save_checkpoint
from harness.compiled import compile_model
from harness.hub import Hub, Storage, client_environment
from harness.logits import assert_identical, random_prompt, serve, traces
from harness.program import BINARY, Server, command, environment, refusal, run
from harness.ranks import Cluster, mpirun
from harness.vision import save_vision_checkpoint

pytestmark = needs_plugin

WRAPPING = {"WRAPPED_PLUGIN": PLUGIN}
NO_PYTHON = {"PATH": "/nowhere", "PYTHONPATH": None, "VIRTUAL_ENV": None, "CONDA_PREFIX": None}
VISIBLE_CORES, NUM_CORES = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"
NO_CORES = WRAPPING | {VISIBLE_CORES: None, NUM_CORES: None}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


def log_of(*arguments, env=None):
    """Starts a model, checks it, and stops."""
    result = run("serve", *arguments, "--compile-only", env=env)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("marker", "old", "new", "message"),
    [
        ("tensor<24x", "stablehlo.subtract", "stablehlo.add", "program for prefill of 24 tokens"),
        ("x192xf32", "direction GE", "direction GT", "in a context of 192.*self_attn"),
        ("tensor<3x1xi32>", "direction LT", "direction GT", "program for decode of 3 sequences"),
    ],
)
def test_a_miscompiled_bucket_is_refused(tiny_checkpoint, marker, old, new, message):
    """No fault is in a bucket that the self-check's own sentence takes."""
    flags = "--context-encoding-buckets 23 24 --token-generation-buckets 64 --max-model-len 192"
    env = WRAPPING | {"MISCOMPILE_IF": marker, "MISCOMPILE_FROM": old, "MISCOMPILE_TO": new}
    device = on_device("off", FAULTY_PLUGIN)
    found = refusal(tiny_checkpoint, *device, *flags.split(), "--max-num-seqs", 3, env=env)
    assert re.search(f"self-check failed .*{message}", found)


def test_so_is_one_of_the_tower(tmp_path):
    env = WRAPPING | {"MISCOMPILE_IF": "tensor<44x", "MISCOMPILE_FROM": "stablehlo.subtract"}
    flags = [*on_device("off", FAULTY_PLUGIN), *ONE_OF_EACH, "--vision-buckets", 8, 44]
    found = refusal(
        save_vision_checkpoint(tmp_path), *flags, env=env | {"MISCOMPILE_TO": "stablehlo.add"}
    )
    assert "self-check failed in the tower's program for prefill of 44 tokens" in found


def test_executables_are_kept_and_layers_share_them(tmp_path):
    flags = [*on_device(tmp_path / "programs"), *ONE_OF_EACH]
    shallow = save_checkpoint(tmp_path / "shallow", num_hidden_layers=5)
    compiled, found = counts(log_of(shallow, *flags))
    assert found == 0
    deeper = save_checkpoint(tmp_path / "deeper", num_hidden_layers=21)
    assert counts(log_of(deeper, *flags)) == (0, compiled)

    damaged = next((tmp_path / "programs").glob("*.bin"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    log = log_of(shallow, *flags)
    assert counts(log) == (1, compiled - 1)
    assert f"{damaged} is of no use, and is compiled again" in log
    assert "tf.aliasing_output" in "".join(map(Path.read_text, damaged.parent.glob("*.mlir")))


def test_a_compiled_model_carries_its_executables(tiny_checkpoint, tmp_path, cache):
    folder = compile_model(tiny_checkpoint, tmp_path / "model", *on_device(cache), *ONE_OF_EACH)
    assert counts(log_of(folder, *on_device("off")))[0] == 0
    assert counts(log_of(folder, *on_device("off", FAULTY_PLUGIN), env=WRAPPING))[1] == 0
    assert "bits saved when compiling" in log_of(folder)
    with Storage() as storage, Hub("some-org/compiled", storage) as hub:
        hub.publish(folder)
        env = client_environment(hub.url, tmp_path / "home")
        assert "not used without --trust-remote-code" in log_of(
            hub.repository, *on_device(cache), env=env
        )
        assert (
            counts(log_of(hub.repository, *on_device("off"), "--trust-remote-code", env=env))[0]
            == 0
        )


def test_the_cache_is_sized_by_the_devices_memory(tiny_checkpoint):
    flags = [*on_device("off", FAULTY_PLUGIN), "--no-enable-bucketing", "--max-model-len", 64]
    assert "977.0 KiB is available" in refusal(
        tiny_checkpoint, *flags, env=WRAPPING | {"DEVICE_BYTES": 1000448}
    )


def as_vendor(name, cache):
    """The flags that let the faulty plug-in stand in for a vendor's."""
    return ["--device", name, "--pjrt-plugin", FAULTY_PLUGIN, "--program-cache", cache]


@pytest.mark.parametrize(("asked", "share"), [(None, 0.9), (0.5, 0.5), (0.95, 0.95)])
def test_cuda_gets_the_share_of_its_memory_that_is_asked_for(
    tiny_checkpoint, tmp_path, asked, share
):
    """Left to itself, XLA's plug-in has three quarters, and reports that as all there is."""
    plugin = tmp_path / "xla_cuda_plugin.so"
    plugin.symlink_to(FAULTY_PLUGIN)
    flags = [*on_device("off", plugin), "--no-enable-bucketing", "--max-model-len", 64]
    flags += ["--gpu-memory-utilization", asked] if asked else []
    env = WRAPPING | {"LIKE_CUDA": 1, "DEVICE_BYTES": 1000 * 1024}
    available = re.search(r"([\d.]+) KiB is available", refusal(tiny_checkpoint, *flags, env=env))
    assert float(available[1]) == pytest.approx(1000 * share, abs=1)


@pytest.mark.parametrize("device", ["pjrt", "neuron"])
def test_other_plug_ins_get_none_of_cudas_options(tiny_checkpoint, cache, device):
    flags = [*as_vendor(device, cache), *ONE_OF_EACH, "--gpu-memory-utilization", 0.5]
    flags += ["--num-gpu-blocks-override", 16]
    log_of(tiny_checkpoint, *flags, env=WRAPPING | {"DEVICE_BYTES": 2**30})


@pytest.mark.parametrize("ranks", [1, 2])
def test_executions_ask_for_completion_events_and_destroy_them(tiny_checkpoint, cache, ranks):
    flags = [*as_vendor("neuron", cache), *ONE_OF_EACH, "-tp", ranks]
    with Server(tiny_checkpoint, *flags, env=WRAPPING | {"NEEDS_EVENTS": 1}) as server:
        assert len(server.complete([5, 6], max_tokens=40, ignore_eos=True)["token_ids"]) == 40


def test_downloads_do_not_depend_on_the_devices_layout(tiny_checkpoint, cache):
    def answers(env):
        flags = [*on_device(cache, FAULTY_PLUGIN), *ONE_OF_EACH]
        with serve(tiny_checkpoint, *flags, env=WRAPPING | env) as server:
            return traces(server, [random_prompt(20)])

    assert_identical(answers({"COLUMN_MAJOR": 1}), answers({}))


def cores_reserved(log):
    return sorted(set(re.findall(r"cores reserved: (.*)", log)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ["0", "1"]),
        ({VISIBLE_CORES: "4-7"}, ["4", "5"]),
        ({VISIBLE_CORES: "2,6"}, ["2", "6"]),
        ({NUM_CORES: 1}, ["any 1"]),
    ],
    ids=["of all", "of a range", "of a list", "left to the runtime"],
)
def test_processes_on_one_host_take_a_neuron_core_each(tiny_checkpoint, cache, given, expected):
    """Neuron's runtime gives the first process every core that it can see."""
    flags = [*as_vendor("neuron", cache), *ONE_OF_EACH]
    with Cluster(mpirun(2), tiny_checkpoint, *flags, env=NO_CORES | given) as cluster:
        assert cores_reserved(cluster.log) == expected


def test_a_core_that_each_process_was_given_stays(tiny_checkpoint, cache):
    wrapper = ["sh", "-c", f'{VISIBLE_CORES}=$((7 - OMPI_COMM_WORLD_RANK)) exec "$@"', "sh"]
    flags = [*as_vendor("neuron", cache), *ONE_OF_EACH]
    with Cluster([*mpirun(2), *wrapper], tiny_checkpoint, *flags, env=NO_CORES) as cluster:
        assert cores_reserved(cluster.log) == ["6", "7"]


@pytest.mark.parametrize(
    ("ranks", "given", "expected"),
    [(1, {}, ["any 1"]), (1, {VISIBLE_CORES: "2-3"}, ["2-3"]), (2, {}, [])],
    ids=["one rank", "the user's choice", "several ranks"],
)
def test_a_server_of_one_rank_leaves_the_other_neuron_cores_free(
    tiny_checkpoint, cache, ranks, given, expected
):
    """Trainium 2 refuses any other count than one, or that of whole devices."""
    flags = [*as_vendor("neuron", cache), *ONE_OF_EACH, "-tp", ranks]
    assert cores_reserved(log_of(tiny_checkpoint, *flags, env=NO_CORES | given)) == expected


def test_what_cannot_be_used_is_named(tiny_checkpoint, tmp_path):
    def message(*flags):
        return refusal(tiny_checkpoint, *flags, env=NO_PYTHON | {"HOME": tmp_path})

    assert "needs --pjrt-plugin" in message("--device", "pjrt")
    assert "use --device pjrt" in message("--device", "cuda", "--pjrt-plugin", PLUGIN)
    assert "does not go with a PJRT" in message(*on_device("off"), "--numerics", "portable")
    assert "install libneuronxla 3" in message("--device", "neuron")
    assert "cannot load the PJRT plug-in" in message("--pjrt-plugin", tmp_path / "absent.so")
    library = re.search(r"=> (\S+libm\.so\S*)", subprocess.check_output(["ldd", BINARY], text=True))
    assert "is not a PJRT plug-in" in message("--pjrt-plugin", library[1])
    assert "does not go with" in message("--device", "cpu", "--pjrt-plugin", PLUGIN)
    flags = ["--max-model-len", 100, "--token-generation-buckets", 101]
    assert "a bucket of 101 is longer than" in message(*on_device("off"), *flags)


def test_a_vendors_plug_in_is_found_and_given_what_it_needs(tiny_checkpoint, tmp_path, cache):
    """The CPU's plug-in stands in for Neuron's, and an empty file for the hardware."""

    def with_hardware(*flags):
        start = command("serve", tiny_checkpoint, "--program-cache", cache, *ONE_OF_EACH, *flags)
        script = "/bin/mount -t tmpfs none /dev && : > /dev/neuron0 && " + shlex.join(start)
        arguments = ["/usr/bin/unshare", "-mr", "/bin/sh", "-c", script + " --compile-only"]
        return subprocess.run(
            arguments, env=environment(env), capture_output=True, text=True, check=True
        ).stderr

    env = NO_PYTHON | {"HOME": tmp_path, "VIRTUAL_ENV": tmp_path / "venv"}
    assert "but not its plug-in, so THE CPU IS SERVING; install libneuronxla" in with_hardware()
    package = tmp_path / "venv/lib/python3.12/site-packages/libneuronxla"
    package.mkdir(parents=True)
    (package / "libneuronpjrt.so").symlink_to(PLUGIN)
    assert "device: PJRT" in with_hardware()
    assert "device: cpu" in with_hardware("--device", "cpu")
    with Server(tiny_checkpoint, env=env) as server:
        assert "device: cpu" in server.log
    named = ["--device", "neuron", "--program-cache", cache, *ONE_OF_EACH]
    assert counts(log_of(tiny_checkpoint, *named, env=env))[0] == 0
    assert counts(log_of(tiny_checkpoint, *named, env=env | {"NEURON_CC_FLAGS": "-O1"}))[1] == 0


@pytest.mark.parametrize(
    "line",
    [
        '%1 = "stablehlo.sort"(%0) : (tensor<4xf32>) -> (tensor<4xf32>)',
        '%1 = "stablehlo.convert"(%0) : (tensor<4xf32>) -> (tensor<4xi32>)',
        '%1 = "stablehlo.abs"(%0) : (tensor<?xf32>) -> (tensor<?xf32>)',
        '%1 = "stablehlo.convert"(%0) : (tensor<4xf8E4M3FN>) -> (tensor<4xf32>)',
        '%1 = "stablehlo.while"(%0) ({',
    ],
)
def test_the_rules_for_neuron_can_be_broken(line):
    assert breaches(line)


def test_an_int8_cache_is_refused(tiny_checkpoint):
    found = refusal(tiny_checkpoint, *on_device("off"), "--kv-cache-dtype", "int8")
    assert "--kv-cache-dtype int8 is not implemented for PJRT" in found

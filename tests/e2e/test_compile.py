"""A compiled model stands alone, and gives the bits of its checkpoint."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from harness.adapters import lora_flags, served_names
from harness.checkpoints import save_checkpoint
from harness.compiled import (
    MANIFEST,
    WEIGHTS,
    Weights,
    compile_model,
    compile_refusal,
    contents,
    resealing,
)
from harness.demo import LOGITS, demo, lines_starting
from harness.dialects import twins_of
from harness.editing import write_config
from harness.hub import Hub, Storage, client_environment
from harness.inspecting import report_of
from harness.logits import assert_identical, instruction_sets, random_prompt, serve, traces
from harness.program import Server, refusal, run, wait_until
from harness.ranks import Cluster, mpirun
from harness.vision import chat_trace, noise, save_vision_checkpoint, user

PROMPTS = [random_prompt(length) for length in (70, 5)]
SAVED_BITS = "the logits have the bits saved when compiling"


def answers(model, *flags, names=(None,), says="", env=None):
    with serve(model, *flags, env=env) as server:
        assert says in server.log
        return [one for name in names for one in traces(server, PROMPTS, model=name)]


def fingerprint(model, *flags):
    with Server(model, *flags) as server:
        return server.call("/v1/completions", prompt=[1])["system_fingerprint"]


@pytest.mark.sanitize
def test_it_works_moved_and_read_only_with_its_sources_gone(
    tiny_checkpoint, tiny_adapters, tmp_path
):
    source = shutil.copytree(tiny_checkpoint, tmp_path / "source/model")
    adapters = {k: shutil.copytree(v, tmp_path / "source" / k) for k, v in tiny_adapters.items()}
    flags, names = ["-q", "int4", *lora_flags(adapters)], [None, *adapters]
    expected, identity = answers(source, *flags, names=names), fingerprint(source, *flags)

    moved = compile_model(source, tmp_path / "made", *flags).rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "source")
    for path in [moved, *moved.rglob("*")]:
        path.chmod(0o555)
    before = contents(moved)
    for more in [
        [],
        ["-tp", 3, "-pp", 2],
        ["--safetensors-load-strategy", "eager"],
        ["-q", "int4"],
    ]:
        assert_identical(answers(moved, *more, names=names, says=SAVED_BITS), expected)
    assert fingerprint(moved) == identity
    assert contents(moved) == before


def test_the_same_input_gives_the_same_bytes(tiny_checkpoint, tmp_path):
    first = compile_model(tiny_checkpoint, tmp_path / "a", "-q", "int8", "--threads", 1)
    elsewhere = shutil.copytree(tiny_checkpoint, tmp_path / "elsewhere")
    for isa in instruction_sets():
        flags = ["-q", "int8", "--threads", 3, "-tp", 2]
        again = compile_model(elsewhere, tmp_path / "b", *flags, env={"ISOLINE_ISA": isa})
        assert contents(again) == contents(first)
    assert contents(compile_model(first, tmp_path / "b")) == contents(first)
    assert "rotated int8" in (first / "README.md").read_text()


@pytest.mark.parametrize(
    "name", ["ct-kv-head", "gptq-act-order", "gptq-side-file", "ct-nvfp4", "modelopt-kv"]
)
def test_stored_formats_mean_the_same_to_the_reference_too(tmp_path, name):
    source = twins_of(name).quantized
    compile_model(source, tmp_path)
    for flags in [["--kv-cache-dtype", "fp8"], ["--device", "reference"]]:
        assert_identical(answers(tmp_path, *flags), answers(source, *flags))


@pytest.mark.long
def test_weights_that_take_two_files(tmp_path):
    """4.3 GiB, so that the last layers are in the second."""
    shape = {"hidden_size": 2048, "intermediate_size": 16384, "num_hidden_layers": 23}
    write_config(tmp_path, "qwen3", dtype="bfloat16", **shape)
    dummy = ["--load-format", "dummy"]
    expected = answers(tmp_path, *dummy)
    compiled = compile_model(tmp_path, tmp_path / "compiled", *dummy)
    for flags in [[], ["--safetensors-load-strategy", "eager", "-pp", 2]]:
        assert_identical(answers(compiled, *flags, says=SAVED_BITS), expected)

    with open(compiled / "weights-1.bin", "r+b") as second:
        second.write(b"damaged")
    assert "weights-1.bin" in refusal(compiled)
    shutil.rmtree(compiled)


def test_pictures_and_leaving_the_tower_out(tmp_path):
    source = save_vision_checkpoint(tmp_path / "source")
    flags = ["-q", "fp8", "--mm-processor-kwargs", '{"max_pixels": 900}']
    messages = [user(noise(50, 40), "What is it?")]
    with serve(source, *flags) as server:
        expected = chat_trace(server, messages)
    with serve(compile_model(source, tmp_path / "whole", *flags), "-tp", 2) as server:
        assert_identical([chat_trace(server, messages)], [expected])
    text = answers(source, *flags, "--language-model-only")
    assert_identical(answers(tmp_path / "whole", "--language-model-only"), text)
    assert_identical(
        answers(compile_model(tmp_path / "whole", tmp_path / "text", "--language-model-only")), text
    )
    assert "vision_parameters" not in report_of(tmp_path / "text")["sizes"]


def test_embeddings(tiny_checkpoint, tmp_path):
    def embed(*arguments):
        with Server(*arguments) as server:
            return server.call("/v1/embeddings", input=PROMPTS)["data"]

    flags = ["--runner", "pooling", "--pooler-config", '{"pooling_type": "MEAN"}']
    assert embed(compile_model(tiny_checkpoint, tmp_path, *flags)) == embed(tiny_checkpoint, *flags)


def test_settings_become_defaults_that_flags_override(tiny_checkpoint, tiny_adapters, tmp_path):
    flags = ["--max-model-len", 99, "--kv-cache-dtype", "fp8", "--no-enable-prefix-caching"]
    flags += ["--hf-overrides", '{"rope_theta": 77}', "--chat-template", "{{ 'the dog' }}"]
    private = ["--threads", 1, "--allowed-local-media-path", "/", "--hf-token", "secret"]
    compile_model(tiny_checkpoint, tmp_path, *flags, *private, *lora_flags(tiny_adapters))
    assert json.loads((tmp_path / MANIFEST).read_text())["defaults"] == {
        "--enable-lora": "true",
        "--enable-prefix-caching": "false",
        "--kv-cache-dtype": "fp8_e4m3",
        "--max-model-len": "99",
    }
    with serve(tmp_path) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 99
        ids = server.call("/tokenize", messages=[user("Hello")])["tokens"]
        assert server.call("/detokenize", tokens=ids)["prompt"] == "the dog"
        assert_identical(traces(server, PROMPTS), answers(tiny_checkpoint, *flags))

    # Even where the flag gives the program's own default.
    plain = ["--kv-cache-dtype", "auto", "--max-model-len", "auto", "--no-enable-lora"]
    with serve(tmp_path, *plain) as server:
        assert served_names(server) == [str(tmp_path)]
        assert SAVED_BITS not in server.log
        assert_identical(traces(server, PROMPTS), answers(tiny_checkpoint, *flags, *plain))
    swapped = lora_flags({"plain": tiny_adapters["dora"]})
    assert_identical(
        answers(tmp_path, *swapped, names=["plain"]), answers(tmp_path, names=["dora"])
    )


def test_what_was_fixed_cannot_be_asked_otherwise(tmp_path):
    source = save_checkpoint(tmp_path / "source", dtype=torch.float32)
    rounded = compile_model(source, tmp_path / "rounded", "--dtype", "bfloat16")
    assert "was rounded to bfloat16" in refusal(rounded, "--dtype", "float32")
    small = compile_model(source, tmp_path / "small", "-q", "int4")
    assert "quantization int4, and fp8 is asked for" in refusal(small, "-q", "fp8")
    exact = compile_model(source, tmp_path / "exact")
    for flags in [["--dtype", "bfloat16"], ["-q", "int4"]]:
        assert_identical(answers(exact, *flags, says="repacking"), answers(source, *flags))


def test_the_documented_layout_holds_the_checkpoints_bytes(tiny_checkpoint, tmp_path):
    weights = Weights(compile_model(tiny_checkpoint, tmp_path))
    tensors = safetensors.torch.load_file(tiny_checkpoint / "model.safetensors")
    for entry in weights.index["weights"]:
        stored = np.packbits(weights.bits_of(entry)["values"], bitorder="little")
        assert stored.tobytes() == tensors.pop(entry["name"]).view(torch.uint8).numpy().tobytes()
    assert not tensors


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["fp8", "int4", "ct-w4-24-asymmetric", "ct-w4-group-order"])
def test_a_layout_that_no_kernel_has_is_repacked(tiny_checkpoint, tmp_path, name):
    source = [twins_of(name).quantized] if "-" in name else [tiny_checkpoint, "-q", name]
    Weights(compile_model(source[0], tmp_path, *source[1:])).lay_out_otherwise()
    with serve(tmp_path, "-tp", 2) as server:
        assert re.search(r"repacking (\d+) of \1 matrices", server.log)
        assert SAVED_BITS in server.log
        assert_identical(traces(server, PROMPTS), answers(*source))


def test_saved_results_that_do_not_repeat_bring_the_whole_check(tiny_checkpoint, tmp_path):
    weights = Weights(compile_model(tiny_checkpoint, tmp_path))
    at = next(e["at"][1] for e in weights.index["weights"] if "1.mlp.up_proj" in e["name"])
    with resealing(tmp_path), (tmp_path / WEIGHTS).open("r+b") as file:
        file.seek(at)
        file.write(b"\xff\x7f")
    message = refusal(tmp_path)
    assert "not those saved with the compiled model" in message
    assert "self-check failed at model.layers.1.mlp" in message


def test_the_weights_are_the_files_own_pages(tiny_checkpoint, tmp_path):
    def is_read_in_steps(*flags):
        """A step looks at the file after it has used it."""
        with Server(tmp_path, *flags) as server:
            (tmp_path / WEIGHTS).touch()
            reply = server.post("/v1/completions", {"prompt": [1]})
            maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert reply.ok or re.search(rf" r--s .*{WEIGHTS}", maps)
        return f"{WEIGHTS} has been written to while in use" in reply.text

    compile_model(tiny_checkpoint, tmp_path)
    assert is_read_in_steps()
    assert not is_read_in_steps("--safetensors-load-strategy", "eager")


def test_health_fails_for_as_long_as_mapped_weights_look_changed(tiny_checkpoint, tmp_path):
    compile_model(tiny_checkpoint, tmp_path)
    before = (tmp_path / WEIGHTS).stat()
    with Server(tmp_path) as server:
        (tmp_path / WEIGHTS).touch()
        health = server.get("/health")
        assert (health.status_code, "has been written to" in health.text) == (503, True)
        assert server.post("/v1/completions", {"prompt": [1]}).status_code == 500
        # No request is needed to show that steps succeed again.
        os.utime(tmp_path / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
        wait_until(lambda: server.get("/health").ok)


def test_every_command_takes_it(tiny_checkpoint, tmp_path):
    compile_model(tiny_checkpoint, tmp_path)
    outputs = [
        (
            lines_starting(("Actual", "Output"), demo(model, *LOGITS).stdout),
            run("chat", model, "--temperature", 0, "--max-tokens", 9, stdin="Hello\n").stdout,
            [report_of(model)[key] for key in ["sizes", "formats"]],
        )
        for model in [tmp_path, tiny_checkpoint]
    ]
    assert outputs[0] == outputs[1]
    assert all(outputs[0])
    flags = "--repeats 1 --prompt-tokens 0 --decode-tokens 2 --batch-sizes 1"
    assert run("bench", tmp_path, *flags.split()).returncode == 0
    with Cluster(mpirun(3), tmp_path, "--max-logprobs", -1) as server:
        assert_identical(traces(server, PROMPTS), answers(tiny_checkpoint))


def test_from_the_hub(tiny_checkpoint, tiny_adapters, tmp_path):
    flags, name = ["--kv-cache-dtype", "fp8", *lora_flags(tiny_adapters)], "some-org/compiled"
    expected = answers(tiny_checkpoint, *flags, names=[None, "dora"])
    with Storage() as storage, Hub(name, storage) as hub:
        hub.publish(compile_model(tiny_checkpoint, tmp_path / "compiled", *flags))
        env = client_environment(hub.url, tmp_path / "home")
        assert run("inspect", name, env=env).returncode == 0
        assert WEIGHTS not in hub.downloads()
        assert_identical(answers(name, names=[None, "dora"], env=env), expected)
        hub.outage = 503
        assert_identical(answers(name, names=[None, "dora"], env=env), expected)


def test_what_no_server_would_take_is_not_compiled(tiny_checkpoint, tiny_adapters, tmp_path):
    out = tmp_path / "out"
    assert "has only" in compile_refusal(tiny_checkpoint, out, "--max-model-len", 10**6)
    flags = [*lora_flags(tiny_adapters), "--max-lora-rank", 9]
    assert "the adapter 'dora' is refused" in compile_refusal(tiny_checkpoint, out, *flags)
    assert "with -o" in run("compile", tiny_checkpoint).stderr
    assert not list(tmp_path.iterdir())


def test_a_trained_model(trained_model, tmp_path):
    def reply(*arguments):
        with Server(*arguments) as server:
            return server.complete("The capital of France is", max_tokens=8, logprobs=3)

    expected = reply(trained_model, "-q", "int8")
    assert "Paris" in expected["text"]
    assert reply(compile_model(trained_model, tmp_path, "-q", "int8"), "-tp", 2) == expected

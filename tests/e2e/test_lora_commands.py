"""Each way of naming an adapter, in vLLM's words and NxD Inference's, reaches that adapter."""

import contextlib
import json
import shlex
import shutil

import pytest
import torch

from harness.adapters import (
    CONFIG,
    PICKLE,
    TENSORS,
    adapted,
    base_model,
    lora_flags,
    peft_logits,
    save_adapter,
    served_names,
)
from harness.checkpoints import tiny_tokenizer
from harness.demo import FLOAT32, LOGITS, PROMPT, TOKENS, demo, expecting, greedy_outputs
from harness.hub import Hub, Storage, client_environment
from harness.logits import FLOAT32_TOLERANCE, errors, random_prompt, serve, trace
from harness.program import Server, run
from harness.steering import encode

AS_TYPED = """
    --quantization fp8 --enable-lora --max-loras 2 --max-lora-rank 32
    --lora-modules main_adapter={0} main_adapter_green={1}
"""


def assert_serves(server, name, base, adapter):
    actual = trace(server, random_prompt(9), 2, model=name)
    assert errors(actual.rows, peft_logits(base, adapter, actual.tokens)).max() <= FLOAT32_TOLERANCE


def serve_exactly(model, *flags, env=None):
    return serve(model, "--dtype", "float32", *flags, env=env)


def test_a_command_written_for_vllm_works_as_typed(tiny_checkpoint, tmp_path):
    folders = [save_adapter(tmp_path / str(seed), tiny_checkpoint, seed, r=32) for seed in (0, 1)]
    with Server(tiny_checkpoint, *shlex.split(AS_TYPED.format(*folders))) as server:
        names = served_names(server)
        replies = [server.complete("Hello", model=name, logprobs=1) for name in names]
        unnamed = server.complete("Hello", logprobs=1)
    assert names[1:] == ["main_adapter", "main_adapter_green"]
    assert len({str(reply) for reply in replies}) == 3
    with Server(tiny_checkpoint, "--quantization", "fp8") as server:
        assert unnamed == replies[0] == server.complete("Hello", logprobs=1)


def test_every_route_that_generates_uses_the_adapter(tiny_checkpoint, tiny_adapters):
    messages = [{"role": "user", "content": "Hello"}]
    flags = lora_flags(tiny_adapters)

    def texts(model):
        greedy = {"model": model, "temperature": 0}
        chat = server.call("/v1/chat/completions", messages=messages, max_tokens=9, **greedy)
        message = server.call("/v1/messages", messages=messages, max_tokens=9, **greedy)
        response = server.call("/v1/responses", input=messages, max_output_tokens=9, **greedy)
        assert chat["model"] == message["model"] == response["model"] == model
        return {
            chat["choices"][0]["message"]["content"],
            message["content"][0]["text"],
            response["output"][0]["content"][0]["text"],
        }

    with Server(tiny_checkpoint, *flags) as server:
        [tuned], [base] = texts("saved"), texts(server.model)
    assert tuned != base


def test_terminal_chat_talks_to_the_adapter_that_is_named(tiny_checkpoint, tiny_adapters):
    def chat(*flags):
        greedy = ("--temperature", 0, "--max-tokens", 9)
        return run("chat", tiny_checkpoint, *greedy, *flags, stdin="Hello\n")

    lora = lora_flags(tiny_adapters)
    base, unnamed, tuned = chat(), chat(*lora), chat(*lora, "--model-name", "saved")
    assert tuned.returncode == 0, tuned.stderr
    assert base.stdout == unnamed.stdout != tuned.stdout
    assert "no adapter called 'other'" in chat(*lora, "--model-name", "other").stderr


def test_bench_reports_what_adapters_cost(tiny_checkpoint, tiny_adapters):
    brief = ("--prompt-tokens", 20, "--decode-tokens", 3, "--repeats", 2, "--json")
    result = run("bench", tiny_checkpoint, *brief, *lora_flags(tiny_adapters))
    assert result.returncode == 0, result.stderr
    assert ["adapter_cost" in each for each in json.loads(result.stdout)["results"]] == [True] * 4


@pytest.mark.parametrize("weights", [TENSORS, PICKLE])
def test_an_adapter_is_fetched_from_the_hub(tiny_checkpoint, tmp_path, weights):
    folder = save_adapter(tmp_path / "adapter", tiny_checkpoint, pickled=True)
    if weights == TENSORS:  # With both, the pickle is not needed.
        save_adapter(folder, tiny_checkpoint, seed=1)
    (folder / "training_args.bin").write_text("of no use")
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "copy").rename(folder / "checkpoint-500")
    flags = lora_flags({"tuned": "some-org/tuned"})
    with Storage() as storage, Hub("some-org/tuned", storage) as hub:
        hub.publish(folder)
        env = client_environment(hub.url, tmp_path / "home")
        for offline in [0, 1]:
            with serve_exactly(
                tiny_checkpoint, *flags, env=env | {"HF_HUB_OFFLINE": offline}
            ) as server:
                assert_serves(server, "tuned", tiny_checkpoint, folder)
        assert set(hub.downloads()) == {CONFIG, weights}


@pytest.mark.parametrize("in_working_directory", [False, True])
def test_a_relative_folder_in_the_adapter_file(
    tiny_checkpoint, tiny_adapters, tmp_path, in_working_directory
):
    file = tmp_path / "settings/adapters.json"
    shutil.copytree(tiny_adapters["plain"], file.parent / "adapters/first")
    # Its rank is over the limit, which grows to fit.
    second = save_adapter(file.parent / "adapters/second", tiny_checkpoint, r=17)
    if in_working_directory:
        shutil.copytree(tiny_adapters["dora"], tmp_path / "adapters/first")
    listing = {
        "lora-ckpt-dir": "adapters",
        "lora-ckpt-paths": {"one": "first"},
        "lora-ckpt-paths-cpu": {"one": "first", "two": "second"},
    }
    file.write_text(json.dumps(listing))
    config = json.dumps({"override_neuron_config": {"lora_ckpt_json": "settings/adapters.json"}})
    flags = ("--enable-lora", "--additional-config", config)
    with contextlib.chdir(tmp_path), serve_exactly(tiny_checkpoint, *flags) as server:
        first = tiny_adapters["dora" if in_working_directory else "plain"]
        assert_serves(server, "one", tiny_checkpoint, first)
        assert_serves(server, "two", tiny_checkpoint, second)
        assert served_names(server)[1:] == ["one", "two"]


def test_adapters_may_be_named_in_both_dialects_at_once(tiny_checkpoint, tiny_adapters, tmp_path):
    """Someone who moves a command to Neuron adds the file, and keeps --lora-modules."""
    file = tmp_path / "adapters.json"
    file.write_text(json.dumps({"lora-ckpt-paths": {"plain": str(tiny_adapters["plain"])}}))
    config = json.dumps({"override_neuron_config": {"lora_ckpt_json": str(file)}})
    flags = (*lora_flags(tiny_adapters), "--additional-config", config)
    with serve_exactly(tiny_checkpoint, *flags) as server:
        assert_serves(server, "plain", tiny_checkpoint, tiny_adapters["plain"])


@pytest.mark.parametrize("from_file", [False, True])
def test_each_row_of_a_run_has_its_own_adapter(tiny_checkpoint, tiny_adapters, tmp_path, from_file):
    paths = {name: str(folder) for name, folder in tiny_adapters.items()}
    (tmp_path / "adapters.json").write_text(json.dumps({"lora-ckpt-paths": paths}))
    flags = ["--enable-lora", "--max-loras", 1, "--max-lora-rank", 8, "--batch-size", 3]
    flags += ["--lora-ckpt-json", tmp_path / "adapters.json"] * from_file
    expected = ""
    for row, name in enumerate(reversed(paths)):
        flags += ["--adapter-id", name] + ["--lora-ckpt-path", f"{name}:{paths[name]}"] * (
            not from_file
        )
        model = adapted(base_model(tiny_checkpoint), paths[name])
        tokens = model.generate(torch.tensor([encode(PROMPT)]), max_length=32)[0]
        expected += f"Output {row}: {tiny_tokenizer().decode(tokens, skip_special_tokens=True)}\n"
    output = demo(tiny_checkpoint, *flags, *FLOAT32).stdout
    assert expected.replace("\r", "\n") in output


@pytest.mark.parametrize("mode", [LOGITS, TOKENS], ids=["logits", "tokens"])
def test_a_runs_accuracy_check_uses_the_adapter(tiny_checkpoint, tiny_adapters, tmp_path, mode):
    flags = ["--enable-lora", *mode]
    for name, folder in tiny_adapters.items():
        flags += ["--lora-ckpt-path", f"{name}:{folder}"]
    outputs = greedy_outputs(adapted(base_model(tiny_checkpoint), tiny_adapters["dora"]))
    from_peft = expecting(tmp_path, outputs)
    demo(tiny_checkpoint, *flags, *from_peft, "--adapter-id", "dora")
    demo(tiny_checkpoint, *flags, *from_peft, "--adapter-id", "plain", status=1)
    # Without a file, the reference backend is given the adapter too.
    demo(tiny_checkpoint, *flags, *FLOAT32, "--adapter-id", "dora", "--benchmark", cwd=tmp_path)


def test_serving_an_adapters_folder_says_how_adapters_are_served(tiny_adapters):
    folder = tiny_adapters["plain"]
    assert f"--enable-lora --lora-modules NAME={folder}" in run("serve", folder, "--port", 0).stderr

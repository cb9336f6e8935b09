"""A trained model, fetched by name, talks sense and gives transformers' logits."""

import shlex
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from harness.adapters import lora_flags, peft_logits, save_adapter
from harness.dialects import preset
from harness.gpu import CUDA, PORTABLE, UNCHECKED, emulated
from harness.logits import assert_accurate, assert_identical, serve, trace, transformers_logits
from harness.program import Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "The keeper climbed 214 steps, and then she"  # Short, as a row is megabytes of JSON.
NEURON_FLAGS = """
    --max-model-len 4096 --max-num-seqs 1 --no-enable-prefix-caching --tensor-parallel-size 2
    --additional-config '{"override_neuron_config": {"async_mode": true}}'
"""


@pytest.fixture(scope="module")
def cache(trained_model, tmp_path_factory):
    """A cache that started empty, and that isoline alone has filled."""
    folder = tmp_path_factory.mktemp("hub")
    with Server(trained_model, env={"HF_HUB_CACHE": folder}) as server:
        assert "model.safetensors" in server.log
    return folder


@pytest.fixture(scope="module")
def snapshot(trained_model, cache):
    """The model's folder, as huggingface_hub finds it in that cache without asking the hub."""
    config = huggingface_hub.hf_hub_download(
        trained_model, "config.json", cache_dir=cache, local_files_only=True
    )
    return Path(config).parent


def offline(cache):
    return {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 1}


def test_streams_a_sensible_answer_to_the_openai_client(trained_model, cache):
    request = {"model": trained_model, "messages": QUESTION, "temperature": 0, "max_tokens": 100}
    with Server(trained_model, env=offline(cache)) as server, server.client() as client:
        choices = [
            chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)
        ]
        whole = client.chat.completions.create(**request).choices[0].message.content
    assert "Paris" in whole
    assert "".join(choice.delta.content for choice in choices) == whole
    assert choices[-1].finish_reason == "stop"


def test_greedy_chat_is_transformers_token_for_token(trained_model, cache, snapshot):
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    with Server(trained_model, "--dtype", "float32", env=offline(cache)) as server:
        reply = server.call(
            "/v1/chat/completions", messages=QUESTION, temperature=0, return_token_ids=True
        )
    assert reply["prompt_token_ids"] == prompt
    tokens = reply["choices"][0]["token_ids"]
    logits = transformers_logits(snapshot, prompt + tokens)
    assert logits[len(prompt) - 1 :].argmax(axis=1).tolist() == tokens


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_match_transformers(trained_model, cache, snapshot, dtype):
    with serve(trained_model, "--dtype", dtype, env=offline(cache)) as server:
        actual = trace(server, STORY, new_tokens=4)
    assert_accurate(actual, transformers_logits(snapshot, actual.tokens), snapshot, dtype)


@pytest.mark.long
def test_a_gpus_logits_match_transformers(trained_model, cache, snapshot):
    with serve(trained_model, *CUDA, env=offline(cache) | emulated()) as server:
        actual = trace(server, STORY, new_tokens=4)
    assert_accurate(actual, transformers_logits(snapshot, actual.tokens), snapshot, "bfloat16")


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("-q", "int4")], ids=str)
def test_a_gpu_can_give_the_cpus_bits(trained_model, cache, flags):
    found = []
    for device in (("--device", "cpu"), (*PORTABLE, *UNCHECKED)):
        with serve(trained_model, *flags, *device, env=offline(cache) | emulated()) as server:
            found.append(trace(server, STORY, new_tokens=3, temperature=1, seed=0))
    assert_identical(found[:1], found[1:])


def test_an_adapters_logits_match_peft(trained_model, cache, snapshot, tmp_path):
    flags = ("--dtype", "float32", *lora_flags({"tuned": save_adapter(tmp_path, snapshot, r=16)}))
    with serve(trained_model, *flags, env=offline(cache)) as server:
        actual = trace(server, "The keeper climbed", new_tokens=2, model="tuned")
    assert_accurate(actual, peft_logits(snapshot, tmp_path, actual.tokens), snapshot, "float32")


def test_fp8_checkpoint_talks_sense_under_a_command_written_for_neuron(snapshot, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(snapshot)
    preset("FP8_DYNAMIC").apply(model, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot)
    tokenizer.save_pretrained(tmp_path)
    with Server(None, "--model", tmp_path, *shlex.split(NEURON_FLAGS)) as server:
        reply = server.complete("My name is", max_tokens=20)
        answer = server.call("/v1/chat/completions", messages=QUESTION, temperature=0)
    assert "Paris" in answer["choices"][0]["message"]["content"]

    # Sense is what the unquantized model might have said. Gibberish ranks in the thousands.
    prompt, tokens = tokenizer.encode("My name is"), reply["token_ids"]
    logits = transformers_logits(snapshot, prompt + tokens)[len(prompt) - 1 :]
    ranks = [(row > row[token]).sum() for row, token in zip(logits, tokens, strict=True)]
    assert max(ranks) < 5, reply["text"]


def test_reads_the_cache_that_huggingface_hub_wrote(trained_model):
    huggingface_hub.snapshot_download(
        trained_model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    with Server(trained_model, env={"HF_HUB_OFFLINE": 1}) as server:
        assert "Paris" in server.complete("The capital of France is")["text"]

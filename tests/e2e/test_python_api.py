"""The Python package gives what the server does, through vLLM's classes."""

import asyncio
import dataclasses
import json
import math
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.adapters import lora_flags
from harness.checkpoints import tiny_tokenizer
from harness.logits import FLOAT32_TOLERANCE, errors, random_prompt, transformers_logits
from harness.program import PATIENCE, Server, environment, run, wait_until
from harness.python import IMPORTABLE, ModuleServer, vllm_script
from harness.steering import save_endless_model, variant
from harness.vision import END, IMAGE, START, VIDEO, noise, save_vision_checkpoint, user, video
from isoline import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from isoline.lora.request import LoRARequest
from isoline.sampling_params import RequestOutputKind, StructuredOutputsParams

SAMPLED = {"temperature": 1.1, "top_k": 40, "seed": 5, "max_tokens": 12, "ignore_eos": True}
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_checkpoint):
    return LLM(tiny_checkpoint, enable_lora=True, max_loras=2, max_logprobs=-1)


@pytest.fixture(scope="module")
def server(tiny_checkpoint, tiny_adapters):
    with Server(tiny_checkpoint, *lora_flags(tiny_adapters)) as started:
        yield started


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return save_endless_model(tmp_path_factory.mktemp("endless"))


def tokens_of(outputs):
    return [each.outputs[0].token_ids for each in outputs]


def value_of(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


def test_logprobs_are_transformers(tiny_checkpoint):
    llm = LLM(tiny_checkpoint, dtype=torch.float32, max_logprobs=-1)
    params = SamplingParams(**SAMPLED, logprobs=-1, prompt_logprobs=-1)
    (output,) = llm.generate({"prompt_token_ids": np.array(random_prompt(9))}, params)
    reply = output.outputs[0]
    positions = output.prompt_logprobs[1:] + reply.logprobs
    rows = np.array([[each[token].logprob for token in range(331)] for each in positions])
    exact = transformers_logits(tiny_checkpoint, output.prompt_token_ids + reply.token_ids)
    assert errors(rows, exact).max() <= FLOAT32_TOLERANCE
    assert (output.prompt, output.prompt_logprobs[0]) == (None, None)
    chosen = [each[token] for each, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert reply.cumulative_logprob == pytest.approx(sum(each.logprob for each in chosen))
    assert [each.decoded_token for each in chosen] == [
        tiny_tokenizer().decode(token) for token in reply.token_ids
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "repetition_penalty": 1.3, "logit_bias": {70: 3.0}},
        {"allowed_token_ids": [70, 71], "stop": "de", "min_tokens": 2},
        {"allowed_token_ids": [70, 71], "stop_token_ids": [71], "bad_words": ["dd"]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-c]{5}"), "ignore_eos": False},
    ],
)
def test_generate_is_the_servers_completion(llm, server, fields):
    (output,) = llm.generate("The dog", SamplingParams(**SAMPLED | fields))
    body = json.loads(json.dumps(SAMPLED | fields, default=dataclasses.asdict))
    reply = server.call("/v1/completions", prompt="The dog", return_token_ids=True, **body)
    keys = ["index", "text", "token_ids", "finish_reason", "stop_reason"]
    assert [[getattr(each, key) for key in keys] for each in output.outputs] == [
        [each[key] for key in keys] for each in reply["choices"]
    ]
    assert (output.prompt, output.finished) == ("The dog", True)


def test_chat_uses_the_template(llm):
    params, tokenizer = SamplingParams(**SAMPLED, logprobs=2), tiny_tokenizer()
    conversations = [HELLO, [{"role": "system", "content": "Be brief."}, *HELLO]]
    texts = tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)
    outputs = llm.chat(conversations, params)
    assert [each.prompt for each in outputs] == texts
    assert [each.outputs for each in outputs] == [
        each.outputs for each in llm.generate(texts, params)
    ]
    tools = [{"type": "function", "function": {"name": "look"}}]
    own = {
        "chat_template": "{{ tools[0].function.name }} {{ x }}",
        "chat_template_kwargs": {"x": 7},
    }
    assert llm.chat(HELLO, params, tools=tools, **own)[0].prompt == "look 7"


def test_each_prompt_may_have_its_own_adapter_and_params(llm, server, tiny_adapters):
    names = [None, "plain", "dora", "plain"]
    adapters = [name and LoRARequest(name, len(name), tiny_adapters[name]) for name in names]
    params = [SamplingParams(**SAMPLED | {"seed": seed}) for seed in range(4)]
    outputs = llm.generate(["Hello"] * 4, params, lora_request=adapters)
    assert tokens_of(outputs) == [
        server.complete("Hello", model=name, **SAMPLED | {"seed": seed})["token_ids"]
        for seed, name in enumerate(names)
    ]
    with pytest.raises(ValueError, match="load_inplace"):
        llm.generate("Hello", lora_request=LoRARequest("plain", 1, tiny_adapters["dora"]))


def test_the_script_of_vllm_neurons_users(tiny_checkpoint, tiny_adapters, server, tmp_path):
    script = vllm_script(tmp_path, tiny_checkpoint, tiny_adapters["plain"])
    result = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment(IMPORTABLE), capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert b"Processed prompts: 100%" in result.stderr
    expected = [server.complete("Hello", model=name, max_tokens=256) for name in ("plain", None)]
    assert json.loads(result.stdout) == [each["text"] for each in expected]


def test_pictures_in_memory_are_those_of_a_file(tmp_path):
    folder = save_vision_checkpoint(tmp_path, "qwen3_vl", torch.bfloat16)
    image, clip = noise(45, 27), video([noise(32, 16, seed) for seed in range(4)], 2)
    glassy = image.copy()
    glassy.putalpha(noise(45, 27, 1).convert("L"))
    llm, params = LLM(folder), SamplingParams(**SAMPLED, logprobs=1)

    def reply_to(*parts):
        return llm.chat([user(*parts)], params)[0].outputs

    def completed(text, **data):
        prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        return llm.generate({"prompt": prompt, "multi_modal_data": data}, params)[0].outputs

    place, reel = START + IMAGE + END, START + VIDEO + END
    with Server(folder) as server:
        body = {"messages": [user(image, "a")], "return_token_ids": True, **SAMPLED}
        expected = server.call("/v1/chat/completions", **body)["choices"][0]["token_ids"]
    assert reply_to(image, "a")[0].token_ids == expected
    for each in (image, glassy, image.convert("L"), image.convert("P")):
        expected = reply_to(each, "a")
        assert reply_to({"type": "image_pil", "image_pil": each}, "a") == expected
        assert (
            completed(place + "a", image=each if each.mode == "P" else np.array(each)) == expected
        )
    assert completed(place, image=np.array(image).transpose(2, 0, 1)) == reply_to(image)
    both = completed(place + reel + place, video=clip["video_url"]["url"], image=[image, glassy])
    assert both == reply_to(image, clip, glassy)
    prompt = {"prompt": place, "multi_modal_data": {"image": noise(96, 96)}}
    small = {"min_pixels": 1, "max_pixels": 1024}
    whole, shrunk = (llm.generate(prompt, params, mm_processor_kwargs=k)[0] for k in (None, small))
    assert len(shrunk.prompt_token_ids) < len(whole.prompt_token_ids)
    with pytest.raises(ValueError, match="placeholders for 0 images"):
        completed("a", image=image)
    with pytest.raises(ValueError, match="uint8"):
        completed(place, image=np.zeros((9, 9, 3)))


def test_embeddings_are_the_servers(tiny_checkpoint):
    outputs = LLM(tiny_checkpoint, runner="pooling").embed(["a dog", "the fox"])
    with Server(tiny_checkpoint, "--runner", "pooling") as server:
        data = server.call("/v1/embeddings", input=["a dog", "the fox"])["data"]
    for output, expected in zip(outputs, data, strict=True):
        assert np.float32(output.outputs.embedding).tolist() == expected["embedding"]


def test_the_tokenizer_is_transformers(llm):
    ours, theirs, text = llm.get_tokenizer(), tiny_tokenizer(), "naïve 你好<|im_end|>"
    tokens = theirs.encode(text)
    assert (ours.encode(text), ours.eos_token_id, len(ours)) == (tokens, 2, len(theirs))
    assert ours.decode(tokens, skip_special_tokens=True) == "naïve 你好"
    assert ours.convert_tokens_to_ids(theirs.convert_ids_to_tokens(tokens)) == tokens
    assert ours.apply_chat_template(HELLO) == theirs.apply_chat_template(HELLO)["input_ids"]


def test_the_models_defaults_hold_only_without_params(tiny_checkpoint, tmp_path):
    llm = LLM(variant(tiny_checkpoint, tmp_path, {"generation_config.json": {"top_k": 1}}))
    greedy = tokens_of(llm.generate("a", SamplingParams(temperature=0)))
    assert tokens_of(llm.generate("a")) == greedy != tokens_of(llm.generate("a", SamplingParams()))
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1)


def test_metrics_and_the_prefix_cache(llm):
    prompt, before = random_prompt(40), value_of(llm, "generation_tokens")
    params = SamplingParams(**SAMPLED)
    assert [llm.generate(prompt, params)[0].num_cached_tokens for _ in range(2)] == [0, 32]
    llm.reset_prefix_cache()
    assert llm.generate(prompt, params)[0].num_cached_tokens == 0
    assert value_of(llm, "generation_tokens") == before + 36
    (lengths,) = (each for each in llm.get_metrics() if each.name == "vllm:request_prompt_tokens")
    assert 3 <= lengths.count == lengths.buckets["+Inf"] <= lengths.sum


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda llm: LLM("./absent"), (RuntimeError, ValueError), "absent"),
        (lambda llm: LLM("a", max_num_seq=1), ValueError, "did you mean --max-num-seqs"),
        (lambda llm: LLM("a", dtype="int3"), ValueError, "--dtype must be one of"),
        (lambda llm: LLM("a", dtype=object()), TypeError, "object"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=2)), ValueError, "top_p"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=math.nan)), ValueError, "range"),
        (lambda llm: llm.generate(["a", [5] * 1024]), ValueError, "maximum context length"),
        (lambda llm: llm.generate({"prompt": "a", "promt": 1}), ValueError, "promt"),
        (lambda llm: llm.generate(["a"], [SamplingParams()] * 2), ValueError, "2 entries"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("b", 1, " ")), ValueError, "'b'"),
        (lambda llm: llm.chat([user(noise(9, 9))]), ValueError, "only text"),
        (lambda llm: llm.embed("a"), ValueError, "runner='pooling'"),
    ],
)
def test_a_mistake_is_an_ordinary_exception(llm, call, error, named):
    with pytest.raises(error, match=named):
        call(llm)
    assert llm.generate("a", use_tqdm=False)[0].finished


def test_engines_and_threads_coexist(llm, tiny_checkpoint):
    other, params = LLM(tiny_checkpoint, tensor_parallel_size=2), SamplingParams(**SAMPLED)
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda each: tokens_of(each.generate("a", params)), [llm, other] * 3)
        assert list(replies) == [tokens_of(llm.generate("a", params))] * 6


def test_deleting_an_engine_frees_its_memory_and_threads(endless):
    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    big = {
        "load_format": "dummy",
        "hf_overrides": {"intermediate_size": 2**19},
        "self_check": "off",
    }
    memory, threads = status("RssAnon"), status("Threads")
    llm = LLM(endless, **big, max_num_batched_tokens=4)
    assert llm.generate([1], use_tqdm=False)[0].finished
    assert status("RssAnon") > memory + 90_000
    llm.sleep()
    assert status("RssAnon") < memory + 10_000
    llm.wake_up()
    assert llm.generate([1], use_tqdm=False)[0].finished
    del llm
    assert status("RssAnon") < memory + 10_000
    wait_until(lambda: status("Threads") <= threads + 1)  # tqdm keeps one.


def test_ctrl_c_cancels_while_other_threads_run(endless, request):
    # A job in the background inherits a SIGINT that is ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    llm = LLM(endless, load_format="dummy")

    def interrupt():
        wait_until(lambda: value_of(llm, "num_requests_running") == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1], [2]], ENDLESS)
    wait_until(lambda: value_of(llm, "num_requests_running") == 0)
    assert llm.generate([1])[0].finished


def test_streams_add_up_to_the_whole_reply(llm, tiny_checkpoint):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_checkpoint))
    expected = llm.generate("a", SamplingParams(**SAMPLED))[0].outputs[0]

    async def stream(kind):
        params = SamplingParams(**SAMPLED, output_kind=kind)
        return [each.outputs[0] async for each in engine.generate("a", params, kind.name)]

    async def together():
        return await asyncio.gather(*map(stream, RequestOutputKind))

    cumulative, deltas, final = asyncio.run(together())
    assert [cumulative[-1]] == final == [expected]
    assert "".join(each.text for each in deltas) == expected.text
    assert [token for each in deltas for token in each.token_ids] == expected.token_ids


def test_a_stream_that_is_aborted_or_closed_gives_up_its_place(endless):
    engine = AsyncLLMEngine(endless, load_format="dummy", max_num_seqs=1)

    async def one_after_another():
        closed = engine.generate([1], ENDLESS, "closed")
        assert not (await anext(closed)).finished
        await closed.aclose()
        async for output in engine.generate([1], ENDLESS, "aborted"):
            await engine.abort(output.request_id)
        assert output.outputs[0].finish_reason == "abort"
        return [each async for each in engine.generate([1], SamplingParams(), "last")][-1]

    assert asyncio.run(asyncio.wait_for(one_after_another(), PATIENCE)).finished


def test_the_module_that_starts_a_server(tiny_checkpoint, server):
    with ModuleServer(sys.executable, tiny_checkpoint, env=IMPORTABLE) as started:
        assert started.complete("a") == server.complete("a")


def test_loading_a_compiled_model_installs_no_signal_handler(tiny_checkpoint, tmp_path):
    assert run("compile", tiny_checkpoint, "-o", tmp_path / "compiled").returncode == 0
    script = """if True:
        import re, sys, threading
        from isoline import LLM
        def handled():
            return re.findall(r"Sig(?:Cgt|Ign).*", open("/proc/self/status").read())
        threading.Thread().start()  # With its first thread, the C library takes signals of its own.
        before = handled()
        LLM(sys.argv[1]).generate("Hello")
        assert handled() == before
    """
    command = [sys.executable, "-c", script, tmp_path / "compiled"]
    subprocess.run(command, env=environment(IMPORTABLE), check=True)

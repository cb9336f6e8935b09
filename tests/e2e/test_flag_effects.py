"""What the flags that shape a reply, or the memory, do."""

import json
import re
from pathlib import Path

import pytest
import torch

from harness.checkpoints import save_checkpoint
from harness.editing import write_config
from harness.logits import assert_accurate, serve, trace, transformers_logits
from harness.program import Server, refusal
from harness.steering import encode, load_reference, logits_of, spell
from harness.watching import samples
from harness.wire import stream

PATH = "/v1/completions"
PROMPT = encode("The quick brown fox")


def cache_bytes(server):
    amount, unit = re.search(r"cache may grow to ([\d.]+) (\w)iB", server.log).groups()
    return float(amount) * 1024 ** (1 + "KMGT".index(unit))


def total_memory():
    sizes = [int(Path("/proc/meminfo").read_text().split()[1]) * 1024]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and path.read_text().strip().isdigit():
            sizes.append(int(path.read_text()))
    return min(sizes)


def test_gpu_memory_utilization_is_a_share_of_the_machines_memory(tiny_checkpoint):
    with Server(tiny_checkpoint, "--gpu-memory-utilization", 0.1) as server:
        assert 0.07 < cache_bytes(server) / total_memory() < 0.1


@pytest.mark.parametrize(("experts", "method"), [(70, "int8"), (110, "int4")])
def test_a_model_beyond_the_share_names_the_quantization_that_fits(tmp_path, experts, method):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256}  # 1.2 MB for each expert.
    write_config(tmp_path, "qwen3_moe", num_experts=experts, **sizes)
    flags = ["--load-format", "dummy", "--gpu-memory-utilization", 80e6 / total_memory()]
    flags += ["--max-num-batched-tokens", 16, "--max-model-len", 64]
    assert f"with --quantization {method} it would fit, in " in refusal(tmp_path, *flags)
    with Server(tmp_path, *flags, "--quantization", method) as server:
        assert server.complete([1, 2], max_tokens=1)["token_ids"]


def test_a_share_that_is_too_small_is_refused_unless_the_cache_is_sized(tiny_checkpoint):
    share = ["--gpu-memory-utilization", "0.000001"]
    assert "not enough memory" in refusal(tiny_checkpoint, *share)
    with Server(tiny_checkpoint, *share, "--kv-cache-memory-bytes", "8M") as server:
        assert cache_bytes(server) == pytest.approx(2**23, rel=0.01)


def test_the_cache_may_be_sized_in_blocks(tiny_checkpoint):
    with Server(tiny_checkpoint, "--num-gpu-blocks-override", 10, "--block-size", 32) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 320
        (info,) = (sample for sample in samples(server) if "config_info" in sample.name)
        assert (info.labels["num_gpu_blocks"], info.labels["block_size"]) == ("10", "32")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (["--hf-overrides.rms_norm_eps", 0.5], {"rms_norm_eps": 0.5}),
        (["--hf-overrides", '{"rope_theta": 50}'], {"rope_theta": 50.0}),
        (["--hf-overrides", json.dumps({"rope_parameters": YARN})], {"rope_scaling": YARN}),
        (["--rope-scaling", json.dumps(YARN)], {"rope_scaling": YARN}),
    ],
    ids=["a key", "rope_theta", "yarn", "yarn as it was spelled"],
)
def test_hf_overrides_act_as_a_changed_config(tiny_checkpoint, tmp_path, flags, config):
    changed = save_checkpoint(tmp_path, **json.loads(json.dumps(config)))
    with serve(tiny_checkpoint, "--dtype", "float32", *flags) as server:
        actual = trace(server, PROMPT)
    assert_accurate(actual, transformers_logits(changed, actual.tokens), changed, "float32")


def test_override_generation_config_gives_defaults_that_a_request_may_change(tiny_checkpoint):
    flags = ["--override-generation-config", '{"top_k": 1, "repetition_penalty": 1.5}']
    fields = {"temperature": 1, "seed": 1, "ignore_eos": True}
    with Server(tiny_checkpoint, *flags) as server, Server(tiny_checkpoint) as plain:
        greedy = plain.complete(PROMPT, repetition_penalty=1.5, ignore_eos=True)
        assert server.complete(PROMPT, **fields) == greedy
        neutral = server.complete(PROMPT, top_k=0, repetition_penalty=1, **fields)
        assert neutral == plain.complete(PROMPT, **fields) != greedy


def test_max_new_tokens_from_the_operator_caps_every_reply(tiny_checkpoint):
    with Server(tiny_checkpoint, "--override-generation-config.max_new_tokens", 5) as server:
        replies = [server.complete(PROMPT, max_tokens=n, ignore_eos=True) for n in (None, 3, 9)]
    assert [len(reply["token_ids"]) for reply in replies] == [5, 3, 5]


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_mode(tiny_checkpoint, mode):
    row = logits_of(load_reference(tiny_checkpoint), PROMPT)[-1]
    if mode.startswith("processed"):
        row[7] += 50
        row = torch.where(row >= row.topk(4).values[-1], row / 20, -torch.inf)
    if mode.endswith("logprobs"):
        row = row.log_softmax(-1)
    fields = {"temperature": 20, "top_k": 4, "logit_bias": {"7": 50}, "seed": 1, "max_tokens": 1}
    flags = ["--logprobs-mode", mode, "--dtype", "float32", "--return-tokens-as-token-ids"]
    with Server(tiny_checkpoint, *flags) as server:
        choice = server.complete(PROMPT, logprobs=3, **fields)
    shown = [*choice["token_ids"], *row.topk(3).indices.tolist()]
    expected = {f"token_id:{token}": row[token].item() for token in shown}
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(expected, abs=1e-4)]


def test_stream_interval_groups_tokens_after_the_first(tiny_checkpoint):
    with Server(tiny_checkpoint, "--stream-interval", 3) as server:
        chunks = stream(server, PATH, prompt=[0], logprobs=0, **spell(*"ABCDEFGH"))
    parts = [chunk["choices"][0] for chunk in chunks]
    assert [part["text"] for part in parts] == ["A", "BCD", "EFG", "H"]
    assert [part["logprobs"]["text_offset"] for part in parts] == [[0], [1, 2, 3], [4, 5, 6], [7]]


def test_usage_can_be_forced_into_every_stream(tiny_checkpoint):
    with Server(tiny_checkpoint, "--enable-force-include-usage") as server:
        chunks = stream(server, PATH, prompt=[0], **spell("A", "B"))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 2]

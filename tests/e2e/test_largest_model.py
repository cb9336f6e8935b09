"""The names and shapes of Qwen3.5-397B-A17B in INT4 AutoRound, in files that are all holes."""

import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import transformers

from harness.checkpoints import skeleton, tiny_tokenizer
from harness.hollow import plain_tensors, read_without_hole, save_hollow
from harness.hub import Hub, Storage, client_environment
from harness.inspecting import report_of
from harness.logits import random_prompt
from harness.program import Server, refusal
from harness.watching import metric

TEXT = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
LAYERS = "model.language_model.layers"
AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "data_type": "int",
    "block_name_to_quantize": LAYERS,
    "extra_config": {".*shared_expert_gate": {"bits": 16, "data_type": "fp"}},
}
SHARDS = 40
TOWER, UNUSED = "model.visual.", "mtp."


def as_exported(name, dtype, shape):
    """The tensors that AutoRound writes for one of transformers'."""
    module, _, last = name.rpartition(".")
    if module.endswith(".experts"):
        parts = last.removesuffix("_proj").split("_")
        for expert in range(shape[0]):
            for part in parts:
                matrix = (shape[1] // len(parts), shape[2])
                yield from as_exported(f"{module}.{expert}.{part}_proj.weight", dtype, matrix)
    elif "proj" in module and "layers" in module:
        rows, columns = shape
        yield f"{module}.qweight", ("I32", (columns // 8, rows))
        yield f"{module}.qzeros", ("I32", (columns // 128, rows // 8))
        yield f"{module}.scales", ("F16", (columns // 128, rows))
    else:
        yield name, (dtype, shape)


@dataclasses.dataclass
class Hollow:
    folder: Path
    parameters: int  # Of the language model.
    unused: set
    size: int


def save(folder, layers):
    config = transformers.Qwen3_5MoeConfig(
        text_config=TEXT | {"num_hidden_layers": layers},
        vision_config={"out_hidden_size": 4096},
        architectures=["Qwen3_5MoeForConditionalGeneration"],
        dtype="bfloat16",
    )
    plain = plain_tensors(skeleton(config))
    for name in [name for name in plain if name.startswith(f"{LAYERS}.3.")]:
        plain[name.replace(f"{LAYERS}.3", "mtp.layers.0")] = plain[name]
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        plain[f"mtp.{norm}.weight"] = ("BF16", (4096,))
    plain["mtp.fc.weight"] = ("BF16", (4096, 8192))
    tensors = [tensor for name, one in plain.items() for tensor in as_exported(name, *one)]

    size, shard_of = 0, {}
    for place in range(SHARDS):
        name, shard = (
            f"model-{place + 1:05}-of-{SHARDS:05}.safetensors",
            dict(tensors[place::SHARDS]),
        )
        size += save_hollow(folder / name, shard)
        shard_of |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    config.quantization_config = AUTO_ROUND
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    parameters = sum(
        math.prod(one[1]) for name, one in plain.items() if not name.startswith((TOWER, UNUSED))
    )
    return Hollow(folder, parameters, {name for name in shard_of if name.startswith(UNUSED)}, size)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    hollow = save(tmp_path_factory.mktemp("397b"), layers=60)
    yield hollow
    for path in hollow.folder.glob("*.safetensors"):  # They would alarm whatever copies /tmp.
        path.unlink()


@pytest.fixture(scope="module")
def report(whole):
    return report_of(whole.folder, "--kv-cache-dtype", "fp8", "--max-num-seqs", 1)


def test_inspect_accounts_for_every_tensor(whole, report):
    sizes, memory = report["sizes"], report["memory"]
    assert sizes["parameters"] == whole.parameters == pytest.approx(397e9, rel=0.005)
    assert set(report["set_aside"]) == whole.unused
    assert (sizes["experts"], sizes["experts_per_token"], sizes["expert_size"]) == (512, 10, 1024)
    assert (sizes["layers"], sizes["recurrent_layers"], sizes["recurrent_heads"]) == (60, 45, 64)
    assert memory["weights"] == pytest.approx(whole.size, rel=0.03)
    keys_and_values = math.prod([262144, 15, 2, 2, 256])
    state = 45 * 4 * (64 * 128 * 128 + 3 * (2 * 16 + 64) * 128)
    assert memory["cache"] - keys_and_values == pytest.approx(state, rel=0.05)


def assert_too_large(report, model, env=None):
    if report["memory"]["weights"] < report["memory"]["available"]:
        pytest.skip("this machine can hold the model")
    message = refusal(model, env=env)
    assert f"not enough memory: {report['memory']['weights'] / 2**30:.1f} GiB of weights" in message
    assert re.search(r"it has 396 billion parameters, and about [\d.]+ billion would fit", message)


def test_serve_says_what_it_needs_and_what_would_fit(whole, report):
    assert_too_large(report, whole.folder)


def test_only_headers_are_fetched_before_that(whole, report, tmp_path):
    with Storage() as storage, Hub("some-org/large", storage) as hub:
        hub.publish(whole.folder, read=read_without_hole)
        assert_too_large(report, hub.repository, client_environment(hub.url, tmp_path))
    assert max(int(asked.removeprefix("bytes=0-")) for asked in storage.ranges_asked()) < 2e6
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.long
@pytest.mark.parametrize("weights", ["auto", "dummy"], ids=["zeros from files", "random"])
def test_four_layers_run(tmp_path, weights):
    save(tmp_path, layers=4)
    flags = ["--load-format", weights, "--kv-cache-dtype", "fp8"]
    flags += ["--max-model-len", 512, "--max-num-seqs", 2, "--max-num-batched-tokens", 128]
    memory = report_of(tmp_path, *flags)["memory"]
    if not memory["fits"]:
        pytest.skip(f"it needs {memory['total']:,} bytes, and {memory['available']:,} are free")
    with Server(tmp_path, *flags) as server:
        fields = {"max_tokens": 8, "ignore_eos": True, "logprobs": 1}
        cold, warm = (server.complete(random_prompt(200), **fields) for _ in range(2))
        assert metric(server, "prefix_cache_hits_total") > 0
    assert cold == warm
    assert len(cold["token_ids"]) == 8
    assert min(cold["logprobs"]["token_logprobs"]) > -math.log(TEXT["vocab_size"]) - 1e-3

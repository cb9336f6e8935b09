"""What a plug-in computes is what the checkpoint means. `scripts/test --plugin FILE` runs this."""

import contextlib
import dataclasses
import itertools
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from harness import pairwise
from harness.accelerator import ONE_OF_EACH, assert_neuron_could_take, needs_plugin, on_device
from harness.adapters import (
    PROJECTIONS,
    UPDATING,
    load_adapter,
    lora_flags,
    peft_logits,
    save_adapter,
)
from harness.checkpoints import save_checkpoint
from harness.cuda import cuda_failures
from harness.demo import FLOAT32, LOGITS, demo, lines_starting
from harness.dialects import UNEVEN_EXPERTS, twins_of
from harness.editing import editing_tensors
from harness.families import FAMILIES, MIXTURES
from harness.logits import (
    FLOAT32_TOLERANCE,
    errors,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
    transformers_logits,
)
from harness.matrix import IMPOSSIBLE, MODEL_AXES, combine, prepare, with_every_family
from harness.mixtures import choose_all_experts, sizes_for
from harness.prefixes import cached_in
from harness.program import IGNORING_LEAKS, Server, StartupFailed, refusal, run
from harness.ranks import Cluster, mpirun
from harness.rounding import Rounding, assert_explained
from harness.twins import make_twins
from harness.vision import (
    chat_trace,
    noise,
    processed,
    save_vision_checkpoint,
    user,
    vision_logits,
    vision_model,
)

pytestmark = needs_plugin

EXACT = ("--dtype", "float32")
AXES = {name: list(values) for name, values in MODEL_AXES.items() if name != "bits"}
AXES["ranks"] = ["1x1", "2x1", "4x1", "2x2"]
# Every value of every axis is in one of these. All pairs take too long for each run.
CELLS = """
    llama             bfloat16 bfloat16 tied full   plain               auto     lora 1x1
    qwen2             float16  float16  own  window ct-fp8-block        fp8_e5m2 base 2x1
    qwen3             float32  float32  own  full   ct-w4-group-order   auto     dora 4x1
    qwen3             bfloat16 float32  tied window int4                fp8_e4m3 lora 1x1
    qwen2             float32  bfloat16 own  full   ct-w8a8-asymmetric  auto     base 2x2
    llama             float16  float32  own  full   ct-nvfp4            auto     base 1x1
    llama             bfloat16 float32  own  full   ct-mxfp4            auto     base 1x1
    mistral           bfloat16 float32  own  window ct-w4-128           auto     lora 2x1
    phi3              bfloat16 float32  tied window ct-fp8-block        auto     lora 4x1
    qwen3_moe         bfloat16 float32  own  window fp8                 auto     lora 2x1
    qwen3_moe         bfloat16 float32  own  full   ct-w4-group-order   auto     base 1x1
    qwen3_next        bfloat16 float32  own  full   int8                auto     base 1x1
    qwen3_5_text      bfloat16 bfloat16 tied full   ct-fp8-channel      auto     dora 1x1
    qwen3_5_moe_text  bfloat16 float32  own  full   ct-w4-24-asymmetric auto     base 4x1
"""
ROWS = [line.split() for line in CELLS.strip().split("\n")]
REFUSED = [name for name, row in FAMILIES.items() if not row.on_pjrt]
QUICK = with_every_family([dict(zip(AXES, row, strict=True)) for row in ROWS])
QUICK = [cell for cell in QUICK if cell["family"] not in REFUSED]
AXES["family"] = [name for name in AXES["family"] if name not in REFUSED]
PAIRS = [pytest.param(cell, marks=pytest.mark.long) for cell in pairwise.cover(AXES, IMPOSSIBLE)]


@pytest.fixture
def device(tmp_path):
    """The flags for the plug-in. Whatever it is given to compile must suit Neuron too."""
    yield on_device(tmp_path / "programs")
    if (tmp_path / "programs").exists():  # Or the test was skipped.
        assert_neuron_could_take(tmp_path / "programs")


@contextlib.contextmanager
def serve_ranks(*arguments):
    try:
        with serve(*arguments) as server:
            yield server
    except StartupFailed as failure:
        if "ranks need a device each" not in failure.log:
            raise
        pytest.skip("the plug-in has too few devices")


def assert_exact(actual, exact):
    assert errors(actual.rows, exact).max() <= FLOAT32_TOLERANCE


@pytest.mark.parametrize("family", REFUSED)
def test_an_op_that_is_not_lowered_is_refused_by_name(tmp_path, family):
    folder = save_checkpoint(tmp_path / "model", family)
    flags = on_device(tmp_path / "programs")
    assert "a linear for each head" in refusal(folder, *flags)
    assert "a linear for each head" in run("inspect", folder, *flags).stderr


@pytest.mark.parametrize("cell", QUICK + PAIRS, ids=lambda cell: "-".join(cell.values()))
def test_cell(tmp_path, device, cell):
    tensor, pipeline = cell["ranks"].split("x")
    cell = {axis: value for axis, value in cell.items() if axis in MODEL_AXES}
    model = prepare(tmp_path, cell)
    if cell["family"] in MIXTURES and (cell["dtype"], cell["cache"]) != ("float32", "auto"):
        choose_all_experts(model.folder, model.plain)
    flags = [
        *combine(cell).flags,
        *model.lora,
        *device,
        *ONE_OF_EACH,
        "-tp",
        tensor,
        "-pp",
        pipeline,
    ]
    with serve_ranks(model.folder, *flags) as server:
        actual = traces(server, [random_prompt(70), random_prompt(5)], 6, **model.fields)
    reference = ("--device", "reference", *MODEL_AXES["format"][cell["format"]].flags)
    with serve(model.folder, *reference, *model.lora) as server:
        exact = prefill(server, actual[0].tokens, **model.fields)
    rounding = dataclasses.replace(
        Rounding(cell["dtype"], cache=cell["cache"]), adapter=model.adapter
    )
    assert_explained(actual[0], exact, model.plain, rounding)


@pytest.mark.parametrize(
    ("family", "shape"),
    [("qwen3", {"num_hidden_layers": 9}), ("qwen3_5_moe_text", {})],
    ids=["several programs deep", "hybrid"],
)
def test_across_the_edges_of_buckets_in_batches_and_from_the_cache(tmp_path, device, family, shape):
    folder = save_checkpoint(tmp_path / "model", family, **shape)
    buckets = "--context-encoding-buckets 8 40 --token-generation-buckets 64 --max-model-len 150"
    prompts = [random_prompt(length) for length in (1, 8, 9, 40, 41, 61, 64, 130)]
    with serve(folder, *EXACT, *device, *buckets.split(), "--max-num-seqs", 4) as server:
        for one in traces(server, prompts, 6):
            assert_exact(one, transformers_logits(folder, one.tokens))
        for prompt in [prompts[-1][:100] + tail for tail in ([7, 8], [9], [9, 10, 11])]:
            one = trace(server, prompt, 4, prompt_logprobs=None)
            assert_exact(one, transformers_logits(folder, one.tokens)[-4:])
        assert cached_in(server.call("/v1/completions", prompt=[*prompt, 5], max_tokens=1)) >= 96


def test_ranks_do_not_launch_far_ahead_of_their_devices(tmp_path, device):
    """A step here has dozens of programs, each far slower to run than to launch."""
    shape = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 2048}
    folder = save_checkpoint(tmp_path / "model", **shape)
    sizes = "--no-enable-bucketing --max-model-len 128 --max-num-seqs 2 --self-check off"
    with serve_ranks(folder, *EXACT, *device, *sizes.split(), "-tp", 4) as server:
        for length in range(70, 76):
            one, _ = traces(server, [random_prompt(length), [1, 2, 3]], 2, prompt_logprobs=None)
    assert_exact(one, transformers_logits(folder, one.tokens)[-2:])


def test_a_sequence_that_is_not_finite_spoils_no_other(tmp_path, device):
    """Its blocks go to the next sequence, and token 0 is what padding reads."""
    folder = save_checkpoint(tmp_path / "model")
    with editing_tensors(folder / "model.safetensors") as tensors:
        tensors["model.embed_tokens.weight"][0] = float("nan")
    cache = ["--num-gpu-blocks-override", 8, "--no-enable-prefix-caching"]
    with serve(folder, *EXACT, *device, *ONE_OF_EACH, *cache) as server:
        assert (
            server.post("/v1/completions", {"prompt": [0] * 120, "max_tokens": 2}).status_code
            == 500
        )
        one = trace(server, [5, 6, 7], 3, logit_bias={0: -100})
    assert_exact(one, transformers_logits(folder, one.tokens))


def test_loading_an_adapter_compiles_nothing(tiny_checkpoint, tiny_adapters, tmp_path, device):
    prompts, flags = [random_prompt(37)], ["--enable-lora", "--max-loras", 3, "--dtype", "float32"]
    with serve(tiny_checkpoint, *flags, *device, *ONE_OF_EACH, env=UPDATING) as server:
        before = set((tmp_path / "programs").iterdir())
        names = [load_adapter(server, name, tiny_adapters[name]) for name in ["plain", "dora"]]
        assert set((tmp_path / "programs").iterdir()) == before
        names.append(load_adapter(server, "saved", tiny_adapters["saved"]))
        with ThreadPoolExecutor() as pool:
            found = list(
                pool.map(lambda name: traces(server, prompts, model=name)[0], [None, *names])
            )
    assert_exact(found[0], transformers_logits(tiny_checkpoint, found[0].tokens))
    for name, one in zip(names, found[1:], strict=True):
        assert_exact(one, peft_logits(tiny_checkpoint, tiny_adapters[name], one.tokens))


def test_four_processes_with_a_device_each(tmp_path, device):
    twins = twins_of("ct-w4-128")
    adapter = save_adapter(tmp_path / "adapter", twins.plain, target_modules=PROJECTIONS)
    flags = [*EXACT, *device, *ONE_OF_EACH, *lora_flags({"tuned": adapter})]
    with Cluster(mpirun(4), twins.quantized, *flags) as server:
        one = trace(server, random_prompt(40), 4, model="tuned")
    assert_exact(one, peft_logits(twins.plain, adapter, one.tokens))


def test_experts_of_several_formats(tmp_path, device):
    sizes = sizes_for(UNEVEN_EXPERTS) | {"num_hidden_layers": 1}
    twins = make_twins(UNEVEN_EXPERTS, tmp_path / "model", family="qwen3_moe", **sizes)
    with serve(twins.quantized, *EXACT, *device, *ONE_OF_EACH) as server:
        one = trace(server, random_prompt(12), 4)
    assert_exact(one, transformers_logits(twins.plain, one.tokens))


def test_stored_scales_of_an_fp8_cache(device):
    """The self-check holds the cache's rounding to the reference, and so to the stored scales."""
    twins = twins_of("ct-kv-head")
    flags = [*EXACT, "--kv-cache-dtype", "fp8", "--self-check", "full", *device, *ONE_OF_EACH]
    with serve(twins.quantized, *flags) as server:
        one = trace(server, random_prompt(12), 4)
    with serve(twins.quantized, *flags[:4]) as server:
        assert_exact(one, prefill(server, one.tokens))


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_vl", 1), ("qwen3_5_moe", 2)])
def test_pictures(tmp_path, device, family, ranks):
    folder = save_vision_checkpoint(tmp_path / "model", family)
    images = [noise(32, 24), noise(45, 27, 1)]
    messages = [user(images[0], "and", images[1], "?")]
    config = '{"vision_neuron_config": {"buckets": [48, 96]}}'
    flags = [*device, *ONE_OF_EACH, "--override-neuron-config", config, "-tp", ranks]
    with serve_ranks(folder, *flags) as server:
        assert "an image may have up to 24 tokens" in server.log
        one = chat_trace(server, messages, 3)
    assert_exact(
        one, vision_logits(vision_model(folder), processed(messages, images=images), one.tokens)
    )


@pytest.mark.sanitize
def test_embeddings(tiny_checkpoint, device):
    def embed(*flags):
        pooling = ["--runner", "pooling", "--pooler-config", '{"pooling_type": "MEAN"}']
        with Server(tiny_checkpoint, *pooling, *EXACT, *flags, env=IGNORING_LEAKS) as server:
            data = server.call("/v1/embeddings", input=[random_prompt(45), [5]])["data"]
        return list(itertools.chain(*(each["embedding"] for each in data)))

    assert embed(*device, *ONE_OF_EACH) == pytest.approx(embed(), abs=1e-5)


def test_inference_demos_logit_matching(tiny_checkpoint, device):
    flags = "--enable-bucketing --context-encoding-buckets 8 16 --token-generation-buckets 16 32"
    result = demo(tiny_checkpoint, *LOGITS, *FLOAT32, *device, *flags.split())
    assert "no effect" not in result.stderr
    assert lines_starting("Output", result.stdout) == lines_starting(
        "Output", demo(tiny_checkpoint, *FLOAT32).stdout
    )


compiles_for_cuda = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the CUDA plug-in is pinned for x86-64"
)


def assert_cuda_compiles(cache, *arguments):
    flags = [*on_device(cache), *ONE_OF_EACH, "--self-check", "off", "--compile-only"]
    result = run("serve", *arguments, *flags)
    assert result.returncode == 0, result.stderr
    programs = sorted(cache.glob("*.mlir"))
    assert programs
    assert cuda_failures(programs) == []


@pytest.mark.long
@compiles_for_cuda
@pytest.mark.parametrize("cell", QUICK, ids=lambda cell: "-".join(cell.values()))
def test_cuda_compiles_a_cell(tmp_path, cell):
    tensor, pipeline = cell["ranks"].split("x")
    cell = {axis: value for axis, value in cell.items() if axis in MODEL_AXES}
    model = prepare(tmp_path, cell)
    flags = [*combine(cell).flags, *model.lora, "-tp", tensor, "-pp", pipeline]
    assert_cuda_compiles(tmp_path / "programs", model.folder, *flags)


@pytest.mark.long
@compiles_for_cuda
def test_cuda_compiles_a_tower(tmp_path):
    model = save_vision_checkpoint(tmp_path / "model", "qwen3_vl")
    assert_cuda_compiles(tmp_path / "programs", model, "--vision-buckets", 48)


@pytest.mark.long
@compiles_for_cuda
def test_cuda_can_refuse_a_program(tmp_path):
    program = tmp_path / "wrong.mlir"
    program.write_text("func.func @main(%0: tensor<2xf32>) -> tensor<3xf32> { return %0 }")
    [failure] = cuda_failures([program])
    assert f"{program}: " in failure


def test_a_trained_model(trained_model, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained_model)
    prompt = tokenizer.encode("The capital of France is")
    with Server(trained_model, *EXACT, *device, *ONE_OF_EACH) as server:
        reply = server.complete(prompt, max_tokens=8)
    assert "Paris" in reply["text"]
    logits = transformers_logits(trained_model, prompt + reply["token_ids"])
    assert logits[len(prompt) - 1 :].argmax(axis=1).tolist() == reply["token_ids"]

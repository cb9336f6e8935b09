"""The stages that need another's software, where this machine has it."""

import importlib.util
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_check.programs import CUDA, random_prompt, serve
from gpu_check.stage import TINY, TINY_HYBRID, Config, Skipped, Stage

FLOAT32_TOLERANCE = 1e-4  # Of the logits' standard deviation, as in the tests.
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 69}
# Each of the PJRT backend's ops and ways to hold a weight. The self-check judges 16-bit cases.
PJRT_CASES: dict[str, tuple[Config, str]] = {
    "qwen3": ({}, "--dtype float32"),
    "llama in bfloat16": ({"model_type": "llama", "tie_word_embeddings": True}, ""),
    "fp8 in float16": ({"model_type": "qwen2"}, "-q fp8 --dtype float16 --kv-cache-dtype fp8_e4m3"),
    "int4": ({"model_type": "mistral", "sliding_window": 19}, "-q int4 --dtype float32"),
    "int8 experts": ({"model_type": "qwen3_moe"} | EXPERTS, "-q int8 --dtype float32"),
    "gated deltanet": (TINY_HYBRID, "--dtype float32"),
}


def errors_of(rows: list[list[float]], exact: list[list[float]]) -> dict[str, float]:
    """As shares of the logits' spread. A constant added to a row does not count."""
    ours, theirs = (
        [x - mean for row in matrix for mean in [statistics.fmean(row)] for x in row]
        for matrix in (rows, exact)
    )
    spread = statistics.fmean(x * x for x in theirs) ** 0.5
    errors = [abs(a - b) / spread for a, b in zip(ours, theirs, strict=True)]
    return {"mean": statistics.fmean(errors), "worst": max(errors)}


def transformers(stage: Stage) -> None:
    """A random Qwen3-8B must be as close to float32 as transformers' own BF16 is."""
    if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        raise Skipped("transformers is not installed")
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if not stage.is_small and not torch.cuda.is_available():
        raise Skipped("PyTorch cannot use the GPU")
    prompt = random_prompt(7)
    torch.manual_seed(0)
    with torch.device("cpu" if stage.is_small else "cuda"), torch.no_grad():
        config = AutoConfig.for_model(**stage.config())
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(stage.folder)
        tokens = torch.tensor([prompt[:-1]])
        rounded = model(tokens).logits[0].tolist()
        exact = model.float()(tokens).logits[0].tolist()
    del model
    torch.cuda.empty_cache()

    with serve(stage.folder, *CUDA, "--skip-tokenizer-init") as server:
        ours, theirs = errors_of(server.rows(prompt), exact), errors_of(rounded, exact)
        stage.record(ours=ours, theirs=theirs, ready=server.logged(r"ready in ([\d.]+ s)"))
    assert all(ours[kind] <= theirs[kind] for kind in ours)


def find_plugin() -> Path:
    if given := os.environ.get("ISOLINE_TEST_PLUGIN"):
        return Path(given)
    package = importlib.util.find_spec("jax_plugins")
    for folder in (package and package.submodule_search_locations) or []:
        for plugin in Path(folder).glob("xla_cuda*/xla_cuda_plugin.so"):
            return plugin
    raise Skipped("JAX's CUDA plug-in is not installed")


def pjrt(stage: Stage) -> None:
    """Every op under the full self-check, and float32 logits against the reference backend's."""
    device: list[object] = ["--device", "pjrt", "--pjrt-plugin", find_plugin()]
    device += ["--program-cache", "off", "--no-enable-bucketing", "--self-check", "full"]
    device += ["--max-num-batched-tokens", 32, "--max-num-seqs", 2, "--gpu-memory-utilization", 0.1]
    prompt = random_prompt(70)
    models = {
        name: [*stage.model(TINY | config), "--max-model-len", 128, *flags.split()]
        for name, (config, flags) in PJRT_CASES.items()
    }

    def check(name: str) -> bool:
        result: Any
        try:
            with serve(*models[name], *device) as server:
                rows = server.rows(prompt)
            with serve(*models[name], "--device", "reference") as server:
                result = errors_of(rows, server.rows(prompt))
        except AssertionError as error:
            stage.record(**{name: str(error)[-3000:]})
            return False
        stage.record(**{name: result})
        return "float32" not in models[name] or result["worst"] <= FLOAT32_TOLERANCE

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = dict(zip(models, pool.map(check, models), strict=True))
    assert all(passed.values()), passed

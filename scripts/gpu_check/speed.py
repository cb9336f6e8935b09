"""The stages that time `isoline bench`."""

import importlib.util
import json
import os
import time
from collections.abc import Callable
from typing import Any

from gpu_check.programs import CUDA, ISOLINE, UNCHECKED, output_of
from gpu_check.stage import QWEN3_5_35B, TINY_HYBRID, Config, Stage

DECODE_FLOOR = 0.6  # Of the bandwidth that is measured.
PREFILL_FLOOR = 0.45  # Of cuBLAS's rate.


def bench(stage: Stage, *arguments: object, **env: str) -> Any:
    if stage.is_small:
        arguments += ("--prompt-tokens", 4, "--decode-tokens", 1, "--repeats", 1)
    return json.loads(output_of(ISOLINE, "bench", *arguments, *UNCHECKED, "--json", **env))


def rates_of(report: Any) -> dict[str, float]:
    return {
        "{phase} {sequences} x {tokens} at {depth}".format(**each): round(rate, 1)
        for each in report["results"]
        for rate in [each["tokens_per_second"]["median"]]
    }


def pytorch_times(stage: Stage, config: Config, tokens: int) -> dict[str, float] | None:
    """cuBLAS's best rate, and the seconds of all layers' matmuls and attention in a prefill."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    if not stage.is_small and not torch.cuda.is_available():
        return None

    def seconds_of(work: Callable[[], Any], rounds: int = 20) -> float:
        for _ in ("warm-up", "timed"):
            start = time.perf_counter()
            for _ in range(rounds):
                result = work()
            result.flatten()[0].item()  # Waits for the GPU.
        return (time.perf_counter() - start) / rounds

    def random(*shape: int) -> Any:
        return torch.randn(shape, device="cpu" if stage.is_small else "cuda", dtype=torch.bfloat16)

    size = 64 if stage.is_small else 8192
    a, b = random(2, size, size)
    q = random(1, config["num_attention_heads"], tokens, config["head_dim"])
    k, v = random(2, 1, config["num_key_value_heads"], tokens, config["head_dim"])
    attend = torch.nn.functional.scaled_dot_product_attention
    layer = seconds_of(lambda: attend(q, k, v, is_causal=True, enable_gqa=True))
    hidden, mlp, layers = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    queries, keys = q[0, :, 0].numel(), k[0, :, 0].numel()

    def matmul(outputs: int, inputs: int) -> float:
        x, weights = random(tokens, inputs), random(outputs, inputs)
        return seconds_of(lambda: x @ weights.T)

    # After its attention, the last layer takes only the last token.
    later = matmul(hidden, queries) + matmul(2 * mlp, hidden) + matmul(hidden, mlp)
    return {
        "matmul_seconds": matmul(queries + 2 * keys, hidden) * layers + later * (layers - 1),
        "cublas_flops": 2 * size**3 / seconds_of(lambda: a @ b),
        "attention_seconds": layer * layers,
    }


def goals(stage: Stage) -> None:
    """Qwen3-8B's shape, with the time of each op."""
    model = [*stage.model(stage.config()), *CUDA, "--profile", "--repeats", 3, "--depths", 0]
    model += ["--batch-sizes", 1, 2] if stage.is_small else ["--batch-sizes", 1, 4, 16, 64]
    model += [] if stage.is_small else ["--prompt-tokens", 4096, "--batch-depth", 1024]
    plain = bench(stage, *model)
    prefill, decode = plain["results"][:2]
    stage.record(bfloat16=plain, decode_share_of_bandwidth=decode["share_of_limit"])
    misses = ["decoding"] if decode["share_of_limit"] < DECODE_FLOOR else []
    if pytorch := pytorch_times(stage, stage.config(), prefill["tokens"]):
        flops = prefill["tokens_per_second"]["median"] * prefill["flops_per_token"]
        share = flops / pytorch["cublas_flops"]
        # This time includes the heads' norms and rotations, which PyTorch's does not.
        attention = sum(op["seconds"] for op in prefill["profile"] if "attention" in op["ops"])
        # And this one the activations and residuals.
        matmuls = sum(op["seconds"] for op in prefill["profile"] if "linear" in op["ops"])
        stage.record(matmul_share_of_cublas=pytorch["matmul_seconds"] / matmuls)
        stage.record(pytorch=pytorch, prefill_share_of_cublas=share)
        stage.record(attention_share_of_pytorch=pytorch["attention_seconds"] / attention)
        misses += ["prefill"] if share < PREFILL_FLOOR else []
    stage.record(below_the_floor=misses)
    for method in ("fp8", "int4"):
        stage.record(**{method: bench(stage, *model, "-q", method)})
    assert stage.is_small or not misses, f"below the floor: {misses}"


def features(stage: Stage) -> None:
    """Two adapters beside the base model, and Qwen3.5-35B-A3B's shape in INT4."""
    config = stage.config()
    adapter, common = stage.adapter(config), [*CUDA, "--depths", 0, "--repeats", 3, "--profile"]
    dense = [*stage.model(config), *common, "--batch-sizes", 2 if stage.is_small else 16]
    adapters = ["--enable-lora", "--max-loras", 2, "--lora-modules", f"a={adapter}", f"b={adapter}"]
    stage.record(adapted=bench(stage, *dense, *adapters))
    mixture = stage.model(TINY_HYBRID if stage.is_small else QWEN3_5_35B)
    stage.record(mixture=bench(stage, *mixture, *common, "-q", "int4", "--batch-sizes", 1, 4))


def tiles(stage: Stage) -> None:
    """Each tile for all matmuls, beside the backend's own choice. The weights exceed any L2."""
    model = [*stage.model(stage.config(num_hidden_layers=4, vocab_size=4096)), *CUDA]
    model += ["--depths", 0, "--decode-tokens", 8, "--repeats", 3, "--batch-sizes", 1]
    model += [] if stage.is_small else [8, 16, 32, 64, 128, 256, "--prompt-tokens", 2048]
    for weights, count in (([], 9), (["-q", "fp8"], 5), (["-q", "int4"], 5)):
        for tile in ["", *map(str, range(1 if stage.is_small else count))]:
            rates = rates_of(bench(stage, *model, *weights, ISOLINE_CUDA_TILE=tile))
            stage.record(**{" ".join([*weights, f"tile {tile or 'chosen'}"]): rates})


def cpu_scaling(stage: Stage) -> None:
    """The CPU backend on two of Qwen3-8B's layers, from all threads down to one."""
    model = [*stage.model(stage.config(num_hidden_layers=2, vocab_size=4096)), "--device", "cpu"]
    model += ["--prompt-tokens", 128, "--decode-tokens", 8, "--batch-sizes", 1]
    threads = len(os.sched_getaffinity(0))
    while threads > 0:
        report = bench(stage, *model, "--depths", 0, "--repeats", 2, "--threads", threads)
        stage.record(device=report["device"], **{f"{threads} threads": rates_of(report)})
        threads //= 2

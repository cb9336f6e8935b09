"""The stages that hold the GPU to the emulator, to the CPU and to itself."""

import json
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.programs import (
    BUNDLE,
    CUDA,
    CUDA_TEST,
    UNCHECKED,
    digest,
    output_of,
    random_prompt,
    serve,
)
from gpu_check.stage import QWEN3_5_35B, TINY, TINY_HYBRID, Skipped, Stage

PREDICTIONS = BUNDLE / "predictions.json"
PREDICTED = ["", "--dtype float16 --kv-cache-dtype fp8_e4m3", "-q fp8", "-q int8", "-q int4"]
# Between them, these launch every kind of kernel.
SANITIZED = (
    "*/OddSizes:*/Int4In128WithZeros:*/Nvfp4:*/Fp8In24:DeviceSampler.GivesTheHostsSamples:"
    "Wgmma.*:Adapters.*:*/WindowAcrossSegments"
)
# The tools that follow synchronization are much slower.
SYNCHRONIZED = "Models/*Native*/WholeTiles:Models/*Native*/RowsInQuads:DeepMatmuls.*"
# Racecheck reports any hand-over by bar.arrive and bar.sync, as in each matmul's sliced tile.
WITHOUT_SLICED = ["--kernel-name-exclude", "regex=^gemm_.*_0$"]


def count_tests(pattern: str, *wrapper: object) -> int:
    # After a fault every later test would fail too, and bury the first.
    options = ["--gtest_brief=1", "--gtest_fail_fast", f"--gtest_filter={pattern}"]
    output = output_of(*wrapper, CUDA_TEST, *options)
    passed = re.search(r"PASSED +\] ([1-9]\d*)", output)
    assert passed, output
    return int(passed[1])


def primitives(stage: Stage) -> None:
    stage.record(tests=count_tests("TensorCores.*"))


def kernels(stage: Stage) -> None:
    """Portable numerics against the CPU, and native ones against the reference, with every tile."""
    try:
        stage.record(tests=count_tests("*/Int4In32" if stage.is_small else "-TensorCores.*"))
    except RuntimeError:
        if program := shutil.which("compute-sanitizer"):  # It names a kernel that faults.
            count_tests("-TensorCores.*", program, "--print-limit", 1, "--show-backtrace", "no")
        raise


def sanitizer(stage: Stage) -> None:
    program = shutil.which("compute-sanitizer")
    if not program or stage.is_small:
        raise Skipped("it needs compute-sanitizer and a real GPU")
    # Not initcheck: rows are padded, and the padding is read but never used.
    tools = ["memcheck", "racecheck", "synccheck"]

    def check(tool: str) -> None:
        tests = SANITIZED if tool == "memcheck" else SYNCHRONIZED
        options = ["--tool", tool, "--error-exitcode", "1"]
        options += WITHOUT_SLICED if tool == "racecheck" else []
        stage.record(**{tool: count_tests(tests, program, *options)})

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, tools))


def tiny_digests(stage: Stage, *flags: object, **env: str) -> tuple[str, dict[str, str]]:
    """The device's description, and a digest of a tiny model's replies for each format."""
    digests = {}
    for case in PREDICTED:
        model = stage.model(TINY_HYBRID if case == "-q int4" else TINY)
        with serve(*model, *CUDA, *case.split(), *flags, **env) as server:
            prompts = [random_prompt(length) for length in ((3, 20) if case else (3, 254))]
            digests[case] = digest(server.complete(prompts, 5))
    return server.logged(r"device: cuda, (.*), \d+ threads"), digests


def arithmetic_of(device: str) -> str:
    return device.rpartition(", ")[2]


def predict() -> None:
    """Runs under the emulator, while the bundle is made."""
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder), is_small=True)
        found = [tiny_digests(stage, *UNCHECKED, ISOLINE_EMULATED_SM=sm) for sm in ("80", "90")]
    PREDICTIONS.write_text(json.dumps({arithmetic_of(name): digests for name, digests in found}))


def predictions(stage: Stage) -> None:
    """With native numerics, the GPU gives the very bits that the emulator did."""
    device, actual = tiny_digests(stage, "--gpu-memory-utilization", 0.1)
    expected = json.loads(PREDICTIONS.read_text())[arithmetic_of(device)]
    stage.record(device=device, digests=actual)
    assert actual == expected, f"the emulator gave {expected}"


def sameness(stage: Stage) -> None:
    """At Qwen3-8B's widths. Four layers show what all would."""
    model = stage.model(stage.config(num_hidden_layers=4))
    lengths, tokens, repeats = ((1, 70), 3, 2) if stage.is_small else ((1, 60, 250, 3000), 40, 100)
    prompts = [random_prompt(length) for length in lengths]
    cold = ["--no-enable-prefix-caching", "--no-async-scheduling"]
    plain = {f"ISOLINE_CUDA_{name}": "0" for name in ("GRAPHS", "OVERLAP", "WGMMA")}
    cold += ["--speculative-config", '{"method": "none"}']
    with serve(*model, *CUDA, *cold, **plain) as server:
        alone = [server.complete([prompt], tokens)[0] for prompt in prompts]
        stage.record(digest=digest(alone))

    drafts = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    settings: dict[str, list[object]] = {
        "batched, and then cached": [],
        "chunked": ["--max-num-batched-tokens", 37],
        "on three ranks": ["-tp", 3],
        "with drafts": ["--speculative-config", json.dumps(drafts)],
    }
    for name, flags in settings.items():
        with serve(*model, *CUDA, *UNCHECKED, *flags) as server:
            for i in range(1 if flags else repeats):
                copies = 1 + i % 8
                assert server.complete(prompts * copies, tokens) == alone * copies, name
        stage.record(**{name: "same"})

    # A shared expert and DeltaNet's gates run on a second stream.
    cut = QWEN3_5_35B | {"num_hidden_layers": 2, "layer_types": TINY_HYBRID["layer_types"]}
    hybrid = [*stage.model(TINY_HYBRID if stage.is_small else cut), *CUDA, *UNCHECKED, "-q", "int4"]
    with serve(*hybrid, *cold, **plain) as server:
        alone = server.complete(prompts[:2], tokens)
    with serve(*hybrid) as server:
        for _ in range(repeats):
            assert server.complete(prompts[:2], tokens) == alone, "on two streams"
    stage.record(**{"on two streams": "same"})

    for weights in ([], ["-q", "int4"]):
        replies = []
        for device in ("cpu", "cuda"):
            flags = [*weights, *UNCHECKED, "--device", device, "--numerics", "portable"]
            with serve(*model, *flags) as server:
                replies.append(server.complete(prompts[:3], 8))
        assert replies[0] == replies[1], f"portable numerics differ from the CPU's with {weights}"
        stage.record(**{" ".join(["portable", *weights]): "the CPU's bits"})

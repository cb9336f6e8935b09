"""Compares isoline with OpenVINO GenAI or vLLM, whichever this Python has, in its own process.

The checkpoint has random weights. The other engine's rate of decoding is the difference between a
long reply and a reply of one token.
"""

import argparse
import importlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from serving import SECONDS_TO_IDLE, describe, median_ratio, serve
from startup import SHAPE, write_checkpoint

Generate = Callable[[list[list[int]], int], object]
# Sequences, prompt and steps. With no steps, the prefill is what is timed.
TESTS = {"prefill 512": (1, 512, 0), "decode": (1, 16, 32), "decode, 16 sequences": (16, 16, 32)}


def load_openvino(folder: Path, weights: str) -> Generate:
    openvino, genai, numpy = map(importlib.import_module, ("openvino", "openvino_genai", "numpy"))
    exported = folder / weights
    kind = {"bfloat16": "fp16"}.get(weights, weights)
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino"]
    command += ["--task", "text-generation-with-past", "--weight-format", kind]
    if not (exported / "openvino_model.bin").exists():
        subprocess.run([*command, "-m", str(folder), str(exported)], check=True)
    alone = genai.LLMPipeline(str(exported), "CPU")
    scheduling = genai.SchedulerConfig()
    scheduling.cache_size, scheduling.max_num_batched_tokens = 2, 512
    batching = genai.ContinuousBatchingPipeline(str(exported), scheduling, "CPU")

    def generate(prompts: list[list[int]], tokens: int) -> object:
        inputs = [openvino.Tensor(numpy.array([each], dtype=numpy.int64)) for each in prompts]
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        if len(inputs) == 1:
            return alone.generate(inputs[0], config)
        return batching.generate(inputs, [config] * len(inputs))

    return generate


def load_vllm(folder: Path, weights: str) -> Generate:
    if weights != "bfloat16":
        raise ValueError("vLLM does not quantize to integers as it loads")
    vllm = importlib.import_module("vllm")
    llm = vllm.LLM(str(folder), max_model_len=1024, enforce_eager=True)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        params = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        given = [{"prompt_token_ids": each} for each in prompts]
        return llm.generate(given, params, use_tqdm=False)

    return generate


def rate_of(generate: Generate, sequences: int, prompt: int, steps: int) -> float:
    def seconds(tokens: int) -> float:
        prompts = [random.choices(range(1000), k=prompt) for _ in range(sequences)]
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    return sequences * steps / (seconds(steps + 1) - seconds(1)) if steps else prompt / seconds(1)


def compare(generate: Generate, folder: Path, weights: str, rounds: int) -> None:
    flags = ["--spec-method", "none", "-q", "none" if weights == "bfloat16" else weights]
    with serve(folder, *flags) as server:
        for name, (sequences, prompt, steps) in TESTS.items():
            ours, theirs = [], []
            for _ in range(rounds + 1):  # The first warms up.
                theirs.append(rate_of(generate, sequences, prompt, steps))
                time.sleep(0.3)  # Its threads spin for a while.
                ours.append(
                    server.decode_rate(sequences, prompt, steps)
                    if steps
                    else server.prefill_rate(prompt)
                )
                time.sleep(SECONDS_TO_IDLE)
            ratio = median_ratio(ours[1:], theirs[1:])
            cells = [weights, name, describe(ours[1:]), describe(theirs[1:]), f"{ratio:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    engines = {"openvino": load_openvino, "vllm": load_vllm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("--formats", nargs="+", default=["bfloat16"])
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--keep", type=Path, help="a folder for the models, to use them again")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")  # Else it leaves a core unused.
    with tempfile.TemporaryDirectory() as name:
        folder = arguments.keep or Path(name)
        if not (folder / "tokenizer.json").exists():
            folder.mkdir(exist_ok=True)
            write_checkpoint(arguments.shape, folder)
        for weights in arguments.formats:
            compare(engines[arguments.engine](folder, weights), folder, weights, arguments.rounds)


if __name__ == "__main__":
    main()

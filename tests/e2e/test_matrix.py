"""Every pair of features works together: as transformers does, and to the same bits."""

import dataclasses

import pytest

from harness import pairwise
from harness.compiled import compile_model
from harness.families import MIXTURES
from harness.fleet import DEV_MODE, offload_and_forget
from harness.logits import (
    FLOAT32_TOLERANCE,
    assert_identical,
    errors,
    instruction_sets,
    prefill,
    random_prompt,
    serve,
    trace,
    traces,
)
from harness.matrix import IMPOSSIBLE, MODEL_AXES, Choice, combine, prepare, rounding_of
from harness.mixtures import choose_all_experts
from harness.prefixes import FIELDS, PATH, cached_in
from harness.rounding import Rounding, assert_explained
from harness.routing import widen_margins
from harness.speculation import speculating

# These must not change a bit of it. The first value of each is the baseline.
EXECUTION_AXES = {
    "isa": {name: Choice(env={"ISOLINE_ISA": name}) for name in instruction_sets()},
    "threads": {count: Choice(flags=("--threads", count)) for count in [1, 2, 3]},
    "chunk": {size: Choice(flags=("--max-num-batched-tokens", size)) for size in [512, 13]},
    "ranks": {
        f"{tensor}x{pipeline}": Choice(flags=("-tp", tensor, "-pp", pipeline))
        for tensor, pipeline in [(1, 1), (3, 1), (2, 2)]
    },
    "drafts": {n: Choice(flags=speculating(n, prompt_lookup_min=1)) for n in ["none", "ngram"]},
    "source": {name: Choice() for name in ["checkpoint", "compiled"]},
}
# Qwen3.5's mixture meets every format, and has every kind of matrix that these have.
NEEDLESS = [
    {"family": family, "format": name}
    for family in ["qwen3_moe", "qwen3_next", "qwen3_5_text"]
    for name in MODEL_AXES["format"]
]

AXES = MODEL_AXES | EXECUTION_AXES
VALUES = {axis: list(values) for axis, values in AXES.items()}
# Any other family only adds cells. These stay the same cases, so that a new failure means a change.
FIRST = ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
CORE = VALUES | {"family": FIRST}
SECOND = VALUES | {"family": ["llama", "mistral", "phi3", *FIRST[1:]]}
CELLS = pairwise.cover(SECOND, IMPOSSIBLE, NEEDLESS, pairwise.cover(CORE, IMPOSSIBLE, NEEDLESS))
# The rest meet every format only in the long tests.
LATER = [name for name in VALUES["family"] if name not in SECOND["family"]]
POSTPONED = [{"family": family, "format": name} for family in LATER for name in VALUES["format"]]
CELLS = pairwise.cover(VALUES, IMPOSSIBLE, NEEDLESS + POSTPONED, CELLS)
LONG = pairwise.cover(VALUES, IMPOSSIBLE, NEEDLESS, CELLS)[len(CELLS) :]
# Only the CPU has an int8 cache. It meets every family and format only in the long tests.
AXES["cache"] = AXES["cache"] | {"int8": Choice(flags=("--kv-cache-dtype", "int8"))}
INT8 = VALUES | {"cache": ["int8"]}
RARE = [{axis: name, "cache": "int8"} for axis in ["family", "format"] for name in VALUES[axis]]
CELLS += pairwise.cover(INT8, IMPOSSIBLE, NEEDLESS + RARE, CELLS + LONG)[len(CELLS + LONG) :]
LONG += pairwise.cover(INT8, IMPOSSIBLE, NEEDLESS, CELLS + LONG)[len(CELLS + LONG) :]
BASELINE = {axis: next(iter(values)) for axis, values in EXECUTION_AXES.items()}
# Rounding moves one token of this cell far more than it would with the weights before quantizing.
SENSITIVE = (
    {"family": "qwen3_next", "stored": "bfloat16", "dtype": "float32", "head": "own"}
    | {"attention": "full", "format": "int4", "bits": 8, "cache": "fp8_e5m2", "adapter": "dora"}
    | BASELINE
)


@pytest.mark.parametrize(
    "cell",
    [*CELLS, SENSITIVE, *(pytest.param(cell, marks=pytest.mark.long) for cell in LONG)],
    ids=lambda cell: "-".join(map(str, cell.values())),
)
def test_cell(tmp_path, cell):
    run, baseline = combine(cell, AXES), combine(cell | BASELINE, AXES)
    folder, plain, layers, adapter, lora, fields = dataclasses.astuple(prepare(tmp_path, cell))
    prompts = [random_prompt(length) for length in (70, 5)]
    model = [folder, *run.flags, *lora]
    if cell["source"] == "compiled":  # It keeps all that decides the answer.
        execution = combine({axis: cell[axis] for axis in EXECUTION_AXES}, AXES)
        model = [compile_model(folder, tmp_path / "compiled", *model[1:]), *execution.flags]
    fleet = ("-dp", 2, "--kv-cache-dir", tmp_path / "cache")
    with serve(*model, *fleet, env=run.env | DEV_MODE) as server:
        together = traces(server, prompts, **fields)
        offload_and_forget(server, random_prompt(90), **fields)
        loaded = server.call(PATH, **FIELDS | fields, prompt=random_prompt(90))
        assert cached_in(loaded) >= 64
    with serve(folder, *baseline.flags, *lora, env=baseline.env) as server:
        assert_identical(together, [trace(server, prompt, **fields) for prompt in prompts])
        assert (
            loaded["choices"]
            == server.call(PATH, **FIELDS | fields, prompt=random_prompt(90))["choices"]
        )
    if cell["family"] in MIXTURES:
        # The first is so with all its experts. Only Qwen's routers can be fitted.
        if cell is SENSITIVE or cell["family"] in LATER:
            choose_all_experts(folder, plain)
            reply = {}
        else:
            reply = widen_margins(folder, plain, adapter, prompts[0], new_tokens=12)
        with serve(folder, *run.flags, *lora, env=run.env) as server:
            together = traces(server, prompts, **fields, **reply)
    reference = ("--device", "reference", *AXES["format"][cell["format"]].flags)
    with serve(folder, *reference, *lora) as server:
        exact = prefill(server, together[0].tokens, **fields)
    expected = Rounding(adapter=adapter).logits(plain, together[0].tokens)
    assert errors(exact, expected).max() <= FLOAT32_TOLERANCE
    rounding = dataclasses.replace(rounding_of(cell, layers), adapter=adapter)
    if (cell["family"], cell["cache"]) == ("gemma4_unified_text", "fp8_e5m2"):
        # This cache moves one token in transformers as far as twice its rounding does.
        exact = rounding.logits(plain, together[0].tokens)
    assert_explained(together[0], exact, plain, rounding)

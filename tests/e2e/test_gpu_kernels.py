"""What can be known of the kernels' speed and rounding without a GPU. A spill fails the build."""

import collections
import re
import struct
import subprocess

import pytest

from harness.accelerator import CACHE
from harness.editing import write_config
from harness.gpu import CUDA, UNCHECKED, emulated
from harness.program import BINARY, BUILD, Server

FATBIN = BUILD / "isoline.fatbin"
NVDISASM = CACHE / "nvdisasm-13.5/nvidia/cu13/bin/nvdisasm"
# Every other one has no exact model, or lets ptxas fuse a multiply with an add.
EXACT = re.compile(
    r"(add|sub|mul|fma|div|rcp|sqrt)\.rn(\.ftz\.f32|\.f64)|(abs|neg|max|min)(\.ftz\.f32|\.f64)"
    r"|(cvt|mov|selp|setp|ld|st|mma|wgmma|testp)\..*"
)


@pytest.fixture(scope="module", params=["80", "90a", "120f"])
def instructions(request):
    """By kernel, in the PTX that nvcc gave to ptxas."""
    text = (BUILD / f"nvcc/kernels.compute_{request.param}.ptx").read_text()
    names_and_bodies = re.split(r"\.entry (\w+)", text)[1:]
    return {
        name: set(re.findall(r"(?:^|;)\s*(?:@\S+\s+)?([a-z][\w.:]+)", body, re.MULTILINE))
        for name, body in zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True)
    }


def test_matmuls_and_attention_use_tensor_cores_behind_asynchronous_copies(instructions):
    fast = [name for name in instructions if re.match(r"gemm_(?!fma)|attention_(?!fma)", name)]
    assert len(fast) > 30
    for name in fast:
        prefixes = ["mma.sync", "ldmatrix"]
        if re.search(r"wgmma|gemm_b?f16_[5-8]|gemm_(e4m3|int\d_by)_\w+_[34]", name):
            prefixes = ["wgmma.mma_async", "cp.async.bulk" if "gemm" in name else "fence.proxy"]
        for prefix in [*prefixes, "cp.async.cg"]:
            assert any(each.startswith(prefix) for each in instructions[name]), (name, prefix)


def test_all_float_arithmetic_is_exactly_specified(instructions):
    used = {
        each
        for kernel in instructions.values()
        for each in kernel
        if re.search(r"\.f(32|64)", each)
    }
    assert "fma.rn.ftz.f32" in used
    assert [each for each in used if not EXACT.fullmatch(each)] == []


def test_each_kernel_waits_for_the_one_before_it(instructions, request):
    """A load through the read-only cache could be moved ahead of the wait."""
    for name, used in instructions.items():
        assert not any(each.startswith("ld.global.nc") for each in used), name
        assert ("griddepcontrol.wait" in used) == ("[80]" not in request.node.name), name


@pytest.mark.parametrize("target", ["90a", "120f"])
def test_each_memory_descriptor_is_a_pair_of_registers_that_the_kernel_sets(target):
    """ptxas has broken this rule without a warning, and an H100 then faults."""
    cubin = BUILD / f"nvcc/kernels.compute_{target}.cubin"
    listing = subprocess.check_output([NVDISASM, "--print-code", "--no-dataflow", cubin], text=True)
    _, *names_and_bodies = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)
    kernels = dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))
    used = {name: set(re.findall(r"\bdesc\[UR(\d+)\]", body)) for name, body in kernels.items()}
    assert used["gemm_bf16_0"]
    broken = [
        name
        for name, registers in used.items()
        if any(int(each) % 2 or f" UR{each}," not in kernels[name] for each in registers)
    ]
    assert broken == []


def test_the_program_holds_code_for_each_generation_and_ptx():
    data = FATBIN.read_bytes()
    assert data in BINARY.read_bytes()
    entries, at = [], struct.unpack_from("<H", data, 6)[0]
    while at < len(data):
        kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", data, at)
        entries.append(({1: "ptx", 2: "cubin"}[kind], architecture))
        at += header + size
    assert sorted(entries) == [("cubin", 80), ("cubin", 90), ("cubin", 120), ("ptx", 80)]


@pytest.mark.parametrize("weights", [(), ("-q", "fp8"), ("-q", "int8"), ("-q", "int4")], ids=str)
def test_accesses_suit_the_banks_and_the_sectors(tmp_path, weights):
    """With sizes that are whole tiles, as those of real models are."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "vocab_size": 256}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    write_config(tmp_path, "qwen3", num_hidden_layers=2, **sizes, **heads)
    flags = [*CUDA, *weights, "--load-format", "dummy", "--skip-tokenizer-init", *UNCHECKED]
    counts = tmp_path / "traffic"
    for tile in range(5 if weights else 9):
        env = emulated(traffic=counts) | {"ISOLINE_CUDA_TILE": tile}
        with Server(tmp_path, *flags, env=env) as server:
            server.complete(list(range(32)), max_tokens=2)

    totals = collections.defaultdict(collections.Counter)
    for kernel, *figures in map(str.split, counts.read_text().splitlines()):
        totals[kernel].update(dict(enumerate(map(int, figures))))
    excess = {
        kernel: (sums[0] / max(sums[1], 1), sums[2] / sums[3]) for kernel, sums in totals.items()
    }
    print(excess)
    hot = [kernel for kernel in excess if re.match("gemm|attention_(decode_)?bfloat", kernel)]
    assert len(hot) >= 4
    assert {kernel: excess[kernel] for kernel in hot if max(excess[kernel]) > 1.1} == {}


@pytest.mark.parametrize(
    ("family", "weights", "most"),
    [
        ("qwen3", (), 7),
        ("qwen3", ("-q", "fp8"), 7),
        ("qwen3", ("-q", "int4"), 9),
        ("qwen3_5_moe_text", ("-q", "int4"), 12),
    ],
    ids=str,
)
def test_few_of_a_layers_launches_wait_for_each_other(tmp_path, family, weights, most):
    # Odd sizes, which no real model has, are not fused.
    shape = {"num_hidden_layers": 4, "hidden_size": 128, "head_dim": 128}
    if family == "qwen3":
        shape["intermediate_size"] = 256
    else:
        shape |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
        shape["linear_value_head_dim"] = 32
        shape["layer_types"] = 3 * ["linear_attention"] + ["full_attention"]
    write_config(tmp_path, family, **shape)
    flags = [*CUDA, *weights, "--load-format", "dummy", "--skip-tokenizer-init", *UNCHECKED]
    env = emulated(idle=1, sms=132, launches=tmp_path / "launches")
    with Server(tmp_path, *flags, "--spec-method", "none", env=env) as server:
        server.complete([1] * 600, max_tokens=2, ignore_eos=True)
    launches = [line.split() for line in (tmp_path / "launches").read_text().splitlines()]
    mixer = "attention" if family == "qwen3" else "gated_delta"
    *_, first, second, _ = (int(chain) for name, *_, chain in launches if name.startswith(mixer))
    assert 0 < second - first <= most, launches[-70:]

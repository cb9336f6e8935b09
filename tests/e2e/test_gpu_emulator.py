"""The emulator has the arithmetic of MMA-Sim, and is as unhelpful as NVIDIA's driver may be."""

import ctypes
import shutil
import struct
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from harness.accelerator import CACHE
from harness.gpu import EMULATOR, Driver, DriverError

INVALID_CONTEXT, ILLEGAL_ADDRESS = 201, 700
DTYPES = {"f16": (1, torch.float16), "bf16": (2, torch.bfloat16)}  # With base/dtype.h's number.
WARPS = 60
# The PTX manual's fragments of m16n8k16, as (row, column) by lane and element.
LANE, E = np.arange(32)[:, None], np.arange(8)[None]
A = (LANE // 4 + E // 2 % 2 * 8, LANE % 4 * 2 + E % 2 + E // 4 * 8)
B = (LANE % 4 * 2 + E[:, :4] % 2 + E[:, :4] // 2 * 8, LANE // 4 + 0 * E[:, :4])
C = (LANE // 4 + E[:, :4] // 2 * 8, LANE % 4 * 2 + E[:, :4] % 2)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each copy of the library is a machine of its own."""

    def load(architecture=90):
        monkeypatch.setenv("ISOLINE_EMULATED_SM", str(architecture))
        return Driver(shutil.copy(EMULATOR / "libcuda.so.1", tmp_path))

    return load


@pytest.fixture
def mma_sim(monkeypatch):
    monkeypatch.syspath_prepend(CACHE / "gpu-references-1")
    # Importing its float64 instructions would run a compiler.
    monkeypatch.setitem(sys.modules, "mmasim.arithmetic.fma", types.ModuleType("fma"))
    from mmasim.nv_ptx.sim import MMA

    return MMA


def extreme(generator, dtype, *shape):
    """Each warp's numbers lie around an exponent of their own, from subnormal to infinite."""
    info = torch.finfo(dtype)
    low, high = np.log2(info.tiny) - 8, np.log2(info.max)
    centres = generator.choice([0, 0, low, low / 2, high / 2, high], (WARPS, 1, 1))
    spreads = generator.choice([0.5, 3, 12], (WARPS, 1, 1))
    values = 2 ** (centres + spreads * generator.standard_normal((WARPS, *shape)))
    values *= generator.choice([-1, 1, 1, 0, -0.0], values.shape)
    values[::7] *= generator.choice([0, 0, 0, 1], values[::7].shape)
    values[generator.random(values.shape) < 1e-3] = np.nan
    return torch.tensor(values).to(dtype)


def fragments(matrices, places):
    return matrices[:, *places].contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.parametrize(("name", "architecture"), [("Ampere", 80), ("Hopper", 90)])
def test_tensor_cores_give_mma_sims_bits(load, mma_sim, name, architecture, kind):
    number, dtype = DTYPES[kind]
    generator = np.random.default_rng(architecture)
    a, b = extreme(generator, dtype, 16, 16), extreme(generator, dtype, 16, 8)
    c = extreme(generator, torch.float32, 16, 8)
    c[::2] = 0
    instruction = mma_sim(name, f"m16n8k16.f32.{kind}.{kind}.f32")
    expected = fragments(torch.stack(list(map(instruction, a, b, c))), C)

    driver = load(architecture)
    operands = [driver.upload(fragments(*each)) for each in [(a, A), (b, B), (c, C)]]
    arguments = struct.pack("4Q", *(operand.value for operand in operands), number)
    driver.launch("probe_mma", WARPS, 32, arguments)
    actual = driver.download(operands[2], len(expected))
    np.testing.assert_array_equal(np.frombuffer(actual, "u4"), np.frombuffer(expected, "u4"))


def test_work_is_done_only_as_far_as_the_host_waits(load):
    driver = load()
    address = driver.upload(b"data")
    first, event = driver.start_download(address, 4), driver.make("cuEventCreate", 0)
    driver.call("cuEventRecord", event, driver.stream)
    second = driver.start_download(address, 4)
    assert first.raw == bytes(4)
    driver.call("cuEventSynchronize", event)
    assert (first.raw, second.raw) == (b"data", bytes(4))


def test_pageable_memory_is_read_at_once_and_pinned_memory_in_its_turn(load):
    driver, size = load(), ctypes.c_size_t(4)
    sources = [ctypes.create_string_buffer(4), driver.make("cuMemAllocHost_v2", size)]
    arrived = []
    for source in sources:
        address = driver.make("cuMemAlloc_v2", size)
        ctypes.memmove(source, b"then", 4)
        driver.call("cuMemcpyHtoDAsync_v2", address, source, size, driver.stream)
        ctypes.memmove(source, b"late", 4)
        arrived.append(driver.download(address, 4))
    assert arrived == [b"then", b"late"]


def test_a_context_is_current_on_one_thread(load):
    driver = load()
    with ThreadPoolExecutor(1) as pool, pytest.raises(DriverError, match=str(INVALID_CONTEXT)):
        pool.submit(driver.upload, b"data").result()


def test_memory_freed_too_early_is_a_fault_that_lasts(load):
    driver = load()
    driver.call("cuMemFree_v2", driver.upload(b"data"))
    with pytest.raises(DriverError, match=str(ILLEGAL_ADDRESS)):
        driver.call("cuStreamSynchronize", driver.stream)
    with pytest.raises(DriverError, match=str(ILLEGAL_ADDRESS)):
        driver.upload(b"data")

"""The PJRT plug-in under test, and what Neuron's documentation allows in a program."""

import os
import platform
import re
from pathlib import Path

import pytest

from harness.program import BUILD

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isoline"
_GIVEN = os.environ.get("ISOLINE_TEST_PLUGIN")
PLUGIN = Path(_GIVEN or CACHE / "pjrt-0.0.1/xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so")
FAULTY_PLUGIN = BUILD / "libfaulty_plugin.so"

needs_plugin = pytest.mark.skipif(
    not _GIVEN and platform.machine() != "x86_64",
    reason="OpenXLA publishes its CPU plug-in only for x86-64",
)

# Few buckets, for tests that are about something else.
ONE_OF_EACH = ("--no-enable-bucketing", "--max-model-len", 128, "--max-num-batched-tokens", 32)
ONE_OF_EACH += ("--max-num-seqs", 2)

_OPS = """
    abs add all_gather and bitcast_convert broadcast_in_dim compare concatenate constant convert
    divide dot_general dynamic_slice dynamic_update_slice exponential gather iota log_plus_one
    maximum minimum multiply negate or reduce reshape return scatter select shift_left
    shift_right_logical slice sqrt subtract transpose while
"""
_TYPES = {"i1", "ui8", "ui16", "ui32", "i32", "f16", "bf16", "f32"}
_COUNTED_LOOP = re.compile(
    r'"stablehlo.while"\(.*\) \(\{\n  \^bb0\(.*, (%\w+): tensor<i32>\):\n'
    r'  (%\w+) = "stablehlo.constant".*\n  %\w+ = "stablehlo.compare"\(\1, \2\).*LT'
)


def on_device(cache, plugin=PLUGIN):
    assert PLUGIN.exists(), "scripts/test installs the plug-in"
    return ("--device", "pjrt", "--pjrt-plugin", plugin, "--program-cache", cache)


def counts(log):
    """How many programs were compiled, and how many found."""
    return tuple(map(int, re.search(r"programs: (\d+) compiled and (\d+) found", log).groups()))


def breaches(program):
    """Neuron has no sort, callback, dynamic shape or data-dependent control flow, rounds where
    others truncate to an integer, and lacks 64-bit types and the usual FP8."""
    found = [op for op in re.findall(r'"(\w+\.\w+)"\(', program) if op[10:] not in _OPS.split()]
    values = re.sub(r"replica_groups = .*?xi64>", "", program)
    found += [t for t in re.findall(r"tensor<(?:\d+x)*([^>]*)>", values) if t not in _TYPES]
    found += re.findall(r'"stablehlo.convert".*\(tensor<\S*f\d+>\) -> \(tensor<\S*i\d+>', program)
    if program.count("stablehlo.while") != len(_COUNTED_LOOP.findall(program)):
        found.append("a loop without a fixed count")
    return found


def assert_neuron_could_take(cache):
    programs = list(cache.glob("*.mlir"))
    assert programs
    assert {path.name: b for path in programs if (b := breaches(path.read_text()))} == {}

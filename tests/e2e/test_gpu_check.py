"""scripts/gpu-check under the emulator, so that its time on a GPU is not lost to a script error."""

import json
import subprocess

import pytest

from harness.accelerator import PLUGIN, needs_plugin
from harness.gpu import emulated
from harness.program import ROOT, environment

ARCHIVE = ROOT / "build/gpu-check.tar.gz"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Away from the checkout."""
    subprocess.run([ROOT / "scripts/gpu-check", "--bundle"], check=True)
    folder = tmp_path_factory.mktemp("gpu")
    subprocess.run(["tar", "-xf", ARCHIVE, "-C", folder], check=True)
    return folder / "gpu-check"


def check(bundle, folder, *options, env=None):
    """The exit status, each stage's status, and the report."""
    command = [bundle / "run", "--small", "--patience", "10", *options]
    status = subprocess.run(command, cwd=folder, env=environment(emulated() | (env or {})))
    report = json.loads((folder / "gpu-check.json").read_text())
    return status.returncode, {name: stage["status"] for name, stage in report.items()}, report


def test_the_bundle_is_small(bundle):
    assert ARCHIVE.stat().st_size < 50e6


@needs_plugin
def test_every_stage_runs(bundle, tmp_path):
    status, stages, report = check(bundle, tmp_path, env={"ISOLINE_TEST_PLUGIN": PLUGIN})
    assert stages.pop("sanitizer") == "skipped"
    assert (status, set(stages.values())) == (0, {"passed"})
    assert report["predictions"]["device"].startswith("emulated GPU")
    assert report["speed"]["int4"]["results"][0]["profile"]
    assert report["speed"]["attention_share_of_pytorch"] > 0


def test_a_failure_is_reported_and_the_later_stages_still_run(bundle, tmp_path):
    options = ["--stages", "primitives", "pjrt", "cpu"]
    env = {"ISOLINE_EMULATED_FRACTION_BITS": 23, "ISOLINE_TEST_PLUGIN": None}
    expected = {"primitives": "failed", "pjrt": "skipped", "cpu": "passed"}
    assert check(bundle, tmp_path, *options, env=env)[:2] == (1, expected)


def test_a_stage_that_takes_too_long_is_ended(bundle, tmp_path):
    options = ["--stages", "sameness", "--patience", "0.001"]
    assert check(bundle, tmp_path, *options)[:2] == (1, {"sameness": "timed out"})

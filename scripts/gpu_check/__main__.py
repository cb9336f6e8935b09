"""Checks and times isoline on this machine's GPU. Each stage is a process with a time limit."""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_check import correctness, peers, speed
from gpu_check.stage import Skipped, Stage

# With the seconds that each may take, which come to less than nine minutes.
STAGES: dict[str, tuple[Callable[[Stage], None], int]] = {
    "primitives": (correctness.primitives, 10),
    "kernels": (correctness.kernels, 30),
    "predictions": (correctness.predictions, 30),
    "speed": (speed.goals, 85),
    "sameness": (correctness.sameness, 55),
    "features": (speed.features, 60),
    "transformers": (peers.transformers, 75),
    "tiles": (speed.tiles, 55),
    "sanitizer": (correctness.sanitizer, 50),
    "pjrt": (peers.pjrt, 60),
    "cpu": (speed.cpu_scaling, 25),
}


def perform(work: Callable[[Stage], None], stage: Stage) -> None:
    os.setsid()  # So that its servers can be ended with it.
    try:
        work(stage)
        stage.record(status="passed")
    except Skipped as reason:
        stage.record(status="skipped", reason=str(reason))
    except Exception:
        stage.record(status="failed", reason=traceback.format_exc())


def run_stage(name: str, is_small: bool, patience: float) -> dict[str, Any]:
    work, seconds = STAGES[name]
    with tempfile.TemporaryDirectory() as folder:
        stage, start = Stage(Path(folder), is_small), time.monotonic()
        process = multiprocessing.Process(target=perform, args=(work, stage))
        process.start()
        try:
            process.join(seconds * patience)
            ending = "timed out" if process.is_alive() else "crashed"
        finally:
            assert process.pid is not None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return {"status": ending, "seconds": round(time.monotonic() - start, 1)} | stage.findings()


def main() -> int:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="the JSON file")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--small", action="store_true", help="tiny models, as the emulator needs")
    parser.add_argument("--predict", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.predict:
        correctness.predict()
        return 0

    report: dict[str, Any] = {}
    for name in arguments.stages:
        result = report[name] = run_stage(name, arguments.small, arguments.patience)
        arguments.report.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{name}: {result['status']} in {result['seconds']} s", flush=True)
        if "reason" in result:
            print("  " + result["reason"][-1500:].strip().replace("\n", "\n  "), flush=True)
    return int(any(each["status"] not in ("passed", "skipped") for each in report.values()))


if __name__ == "__main__":
    sys.exit(main())

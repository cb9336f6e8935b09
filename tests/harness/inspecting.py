"""Drives `isoline inspect`."""

import json

from harness.program import run


def inspect(model, *flags, env=None):
    result = run("inspect", model, *flags, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report_of(model, *flags, env=None):
    return json.loads(inspect(model, "--json", *flags, env=env))


def formats_of(model, *flags):
    return [(group["group"], group["format"]) for group in report_of(model, *flags)["formats"]]

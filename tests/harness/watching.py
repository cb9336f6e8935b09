"""Watches a server through /metrics, as Prometheus would."""

import collections
import contextlib

from prometheus_client.parser import text_string_to_metric_families

from harness import wire
from harness.program import wait_until

# On the endless model, this would take hours.
ENDLESS = {"prompt": [5], "max_tokens": None, "ignore_eos": True}


def families(server):
    response = server.get("/metrics")
    assert response.status_code == 200, response.text
    return list(text_string_to_metric_families(response.text))


def samples(server):
    return [sample for family in families(server) for sample in family.samples]


def metric(server, name, **labels):
    """The sum of the samples with this name, less its prefix, and these labels."""
    values = [
        sample.value
        for sample in samples(server)
        if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, name
    return sum(values)


def wait_for_load(server, running, waiting=0):
    def load():
        values = collections.Counter()
        for sample in samples(server):
            values[sample.name] += sample.value
        return values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]

    wait_until(lambda: load() == (running, waiting))


@contextlib.contextmanager
def occupied(server, **fields):
    """Keeps one sequence running on an idle server of the endless model."""
    with wire.Connection(server, wire.request("/v1/completions", ENDLESS | fields)) as connection:
        wait_for_load(server, 1)
        yield connection

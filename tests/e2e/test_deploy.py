"""The Kubernetes manifest fits Kubernetes' schemas, and isoline takes its flags and probes."""

import kubernetes_validate
import yaml

from harness.fleet import free_port
from harness.program import ROOT, Server

MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes/isoline.yaml").read_text()))


def test_the_manifests_fit_their_schemas():
    kinds = [
        kubernetes_validate.validate(each, "1.34", strict=True) and each["kind"]
        for each in MANIFESTS
    ]
    assert kinds == ["Deployment", "PersistentVolumeClaim", "PodDisruptionBudget"]


def test_the_containers_flags_start_a_server_that_passes_its_probes(tiny_checkpoint, tmp_path):
    (container,) = MANIFESTS[0]["spec"]["template"]["spec"]["containers"]
    flags = [
        flag.replace("=/kv-cache", f"={tmp_path}").replace(
            "isoline-epp:5557", f"127.0.0.1:{free_port()}"
        )
        for flag in container["args"][1:]
    ]
    with Server(tiny_checkpoint, *flags) as server:
        assert "no effect" not in server.log
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.get(container[probe]["httpGet"]["path"]).status_code == 200
        server.complete([5] * 100)  # Nothing listens for its events.

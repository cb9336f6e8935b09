"""What an operator sees: /metrics under vLLM's names, and the log."""

import json
import re

import pytest

from harness import wire
from harness.program import ROOT, Server, wait_until
from harness.steering import EOS, save_endless_model, spell
from harness.watching import ENDLESS, families, metric, occupied, samples, wait_for_load

pytestmark = pytest.mark.sanitize

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
NAME = 'a "quoted" \\ name'
VLLM_METRICS = {
    "gauge": """
        num_requests_waiting num_requests_running kv_cache_usage_perc gpu_cache_usage_perc
        cache_config_info engine_sleep_state
    """,
    "counter": """
        prompt_tokens generation_tokens request_success prefix_cache_queries prefix_cache_hits
        num_preemptions prompt_tokens_by_source external_prefix_cache_queries mm_cache_queries
        external_prefix_cache_hits mm_cache_hits corrupted_requests
        spec_decode_num_accepted_tokens_per_pos
    """,
    "histogram": """
        time_to_first_token_seconds inter_token_latency_seconds time_per_output_token_seconds
        request_time_per_output_token_seconds e2e_request_latency_seconds
        request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
        request_inference_time_seconds request_prompt_tokens request_generation_tokens
        request_max_num_generation_tokens iteration_tokens_total request_num_preemptions
        request_prefill_kv_computed_tokens
    """,
}


@pytest.fixture(scope="module")
def used(tiny_checkpoint):
    """A server that has answered three requests and refused one."""
    with Server(tiny_checkpoint, "--served-model-name", NAME, "other") as server:
        server.complete([0] * 40, **spell("A", "B", "C"))
        server.complete([0] * 40, **spell("A", EOS, "C"))
        wire.stream(server, PATH, prompt=[5] * 3, n=2, max_tokens=7, ignore_eos=True)
        assert server.post(PATH, {"prompt": []}).status_code == 400
        yield server


def test_the_names_types_and_labels_are_vllms(used):
    actual = {(family.type, family.name) for family in families(used)}
    for kind, names in VLLM_METRICS.items():
        assert {(kind, f"vllm:{name}") for name in names.split()} <= actual
    own = [sample.labels for sample in samples(used) if sample.name.startswith("vllm:")]
    assert {(labels["model_name"], labels["engine"]) for labels in own} == {(NAME, "0")}


def test_the_dashboard_asks_only_for_metrics_that_exist(used):
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    wanted = set(re.findall(r"(?:vllm:|http_|process_)\w+", queries))
    assert len(wanted) > 15
    assert wanted <= {sample.name for sample in samples(used)}


def test_refused_requests_are_counted_and_logged(tiny_checkpoint):
    with Server(
        tiny_checkpoint,
        "--api-key",
        "swordfish",
        "--disable-access-log-for-endpoints",
        "/v1/models,/x",
    ) as server:
        key = {"headers": {"x-api-key": "swordfish", "X-Request-Id": "mine"}}
        server.post(PATH, {"prompt": "a"}, **key)
        server.post(PATH + "?key=swordfish", {"prompt": "a"})
        server.request("BREW", "/tea%0A")
        for path in ("/v1/responses/resp_swordfish", "/v1/models", "/health"):
            server.get(path, **key)
        with wire.Connection(server, wire.request(PATH, {"prompt": "a"})[:-3]):
            pass
        server.wait_for_log(" 499 ")
        assert re.findall(r"127.0.0.1 (\S+ \S+ \d+) in", server.log) == [
            f"POST {PATH} 200",
            f"POST {PATH} 401",
            "OTHER /tea%0A 404",
            "GET /v1/responses/{id} 404",
            f"POST {PATH} 499",
        ]
        assert (", id mine" in server.log, "swordfish" in server.log) == (True, False)
        values = {(each.name, *each.labels.values()): each.value for each in samples(server)}
        counts = {
            key[1:]: value for key, value in values.items() if key[0] == "http_requests_total"
        }
        assert counts == {
            (PATH, "POST", "2xx"): 1,
            (PATH, "POST", "4xx"): 2,
            ("none", "OTHER", "4xx"): 1,
            ("/v1/responses/{id}", "GET", "4xx"): 1,
            ("/v1/models", "GET", "2xx"): 1,
        }
        assert values["http_request_duration_highr_seconds_bucket", "60.0"] == 6
        assert values["http_request_size_bytes_sum", PATH] == 2 * len('{"prompt": "a"}')
        assert (
            min(
                values[(f"process_{name}",)]
                for name in ("cpu_seconds_total", "resident_memory_bytes", "open_fds")
            )
            > 0
        )


def test_every_line_of_a_json_log_is_an_object(tiny_checkpoint):
    flags = (
        "--logging-config",
        '{"formatter": "json"}',
        "--enable-log-requests",
        "--enforce-eager",
    )
    with Server(tiny_checkpoint, *flags) as server:
        server.post(PATH, {"prompt": '"}\n\\'}, headers={"X-Request-Id": 'a "b"'})
        *others, access = map(json.loads, server.log.splitlines())
    assert all(
        {"asctime", "levelname", "name", "process", "message"} == set(each) for each in others
    )
    assert others[-1]["message"].endswith('"}\\x0a\\')
    assert {
        "method": "POST",
        "path": PATH,
        "status": 200,
        "request_id": 'a "b"',
    }.items() <= access.items()


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("prompt_tokens_total", {}, 86),
        ("generation_tokens_total", {}, 19),
        ("prefix_cache_queries_total", {}, 86),
        ("prefix_cache_hits_total", {}, 32),
        ("prompt_tokens_by_source_total", {"source": "local_compute"}, 86 - 32),
        ("request_prefill_kv_computed_tokens_sum", {}, 86 - 32),
        ("request_success_total", {"finished_reason": "stop"}, 1),
        ("request_success_total", {"finished_reason": "length"}, 3),
        ("request_success_total", {}, 4),
        ("time_to_first_token_seconds_count", {}, 4),
        ("inter_token_latency_seconds_count", {}, 19 - 4),
        ("request_prompt_tokens_sum", {}, 86),
        ("request_generation_tokens_sum", {}, 19),
        ("request_max_num_generation_tokens_sum", {}, 3 + 2 + 7),
        # vLLM's client writes bounds as floats, and a dashboard matches them as text.
        ("request_prompt_tokens_bucket", {"le": "5.0"}, 2),
        ("e2e_request_latency_seconds_bucket", {"le": "+Inf"}, 4),
    ],
    ids=str,
)
def test_the_counts_are_those_of_the_requests(used, name, labels, value):
    assert metric(used, name, **labels) == value


def test_the_phases_add_up_to_the_whole_time(used):
    parts = [metric(used, f"request_{n}_time_seconds_sum") for n in ("queue", "prefill", "decode")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(metric(used, "e2e_request_latency_seconds_sum"))


def test_the_gauges_follow_the_load_and_a_client_that_leaves_is_counted(tmp_path):
    flags = ["--load-format", "dummy", "--max-num-seqs", 1, "--threads", 1]
    with Server(save_endless_model(tmp_path), *flags) as server:
        with occupied(server), wire.Connection(server, wire.request(PATH, ENDLESS | {"n": 2})):
            wait_for_load(server, running=1, waiting=2)
            assert 0 < metric(server, "kv_cache_usage_perc") < 1
        wait_until(lambda: metric(server, "request_success_total", finished_reason="abort") == 3)
        wait_for_load(server, running=0)
        assert metric(server, "kv_cache_usage_perc") == 0


def log_after_talking(model, *flags):
    secret = "my password\nis swordfish"
    with Server(model, *flags) as server:
        server.complete(secret, request_id="one", **spell("X", "Y", "Z"))
        wire.stream(server, CHAT, messages=[{"role": "user", "content": secret}], max_tokens=1)
        # Refused while it is read, and while it runs.
        unmeetable = {"structured_outputs": {"choice": ["swordfish"]}, "allowed_token_ids": [5]}
        for fields in ({"temperature": secret}, unmeetable):
            assert server.post(PATH, {"prompt": secret, **fields}).status_code == 400
        return server.log


def test_the_log_holds_no_prompt_or_reply(tiny_checkpoint):
    log = log_after_talking(tiny_checkpoint)
    assert [word for word in ("password", "swordfish", "XYZ") if word in log] == []


def test_they_are_logged_on_request_each_on_one_line(tiny_checkpoint):
    flags = ["--enable-log-requests", "--enable-log-outputs", "--max-log-len", 14]
    lines = log_after_talking(tiny_checkpoint, *flags).splitlines()
    request, reply = (line for line in lines if " one: " in line)
    assert request.endswith(r"my password\x0ais")
    assert reply.endswith("XYZ")

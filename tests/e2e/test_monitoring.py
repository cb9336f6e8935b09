"""What an operator sees: /metrics under vLLM's names, and the log."""

import pytest

from harness import wire
from harness.program import Server, wait_until
from harness.steering import EOS, save_endless_model, spell
from harness.watching import ENDLESS, families, metric, occupied, samples, wait_for_load

pytestmark = pytest.mark.sanitize

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
NAME = 'a "quoted" \\ name'
VLLM_METRICS = {
    "gauge": """
        num_requests_waiting num_requests_running kv_cache_usage_perc gpu_cache_usage_perc
        cache_config_info
    """,
    "counter": """
        prompt_tokens generation_tokens request_success prefix_cache_queries prefix_cache_hits
        num_preemptions
    """,
    "histogram": """
        time_to_first_token_seconds inter_token_latency_seconds time_per_output_token_seconds
        request_time_per_output_token_seconds e2e_request_latency_seconds
        request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
        request_inference_time_seconds request_prompt_tokens request_generation_tokens
        request_max_num_generation_tokens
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
    assert {(s.labels["model_name"], s.labels["engine"]) for s in samples(used)} == {(NAME, "0")}


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("prompt_tokens_total", {}, 86),
        ("generation_tokens_total", {}, 19),
        ("prefix_cache_queries_total", {}, 86),
        ("prefix_cache_hits_total", {}, 32),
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

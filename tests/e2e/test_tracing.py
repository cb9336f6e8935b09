"""Spans reach a collector that is made of gRPC and OpenTelemetry's own definitions."""

import contextlib
import http.server
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from harness.prefixes import PATH
from harness.program import PATIENCE, Server, refusal

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
BODY = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "temperature": 0.5}


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            exports.put((request, dict(context.invocation_metadata())["x-token"]))
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (
                "/v1/traces",
                "application/x-protobuf",
            )
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.put(
                (messages.ExportTraceServiceRequest.FromString(body), self.headers["x-token"])
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def attributes(owner):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes
    }


@pytest.mark.parametrize(
    ("protocol", "collector"), [(None, grpc_collector), ("http/protobuf", http_collector)]
)
def test_each_sequence_has_a_span_in_its_callers_trace(tiny_checkpoint, protocol, collector):
    exports = queue.Queue()
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": "chat",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=a%20b",
    }
    with (
        collector(exports) as url,
        Server(tiny_checkpoint, "--otlp-traces-endpoint", url, env=env) as server,
    ):

        def send(name, traceparent, **fields):
            headers = {"X-Request-Id": name, "traceparent": traceparent, "tracestate": "a=1"}
            server.post(PATH, BODY | fields, headers=headers)

        send("child", f"00-{TRACE}-{PARENT}-01")
        export, token = exports.get(timeout=PATIENCE)
        send("unsampled", f"00-{TRACE}-{PARENT}-00")
        send("root", f"00-{'0' * 32}-{PARENT}-01", n=2)
        send("failed", "nonsense", allowed_token_ids=[5], guided_choice=["b"])
        assert "dropped" not in server.log

    (resource,) = export.resource_spans
    (span,) = resource.scope_spans[0].spans
    assert (token, attributes(resource.resource)) == ("a b", {"service.name": "chat"})
    assert (span.name, span.kind, span.trace_state) == ("llm_request", span.SPAN_KIND_SERVER, "a=1")
    assert (span.trace_id.hex(), span.parent_span_id.hex(), len(span.span_id)) == (TRACE, PARENT, 8)
    found = {key.removeprefix("gen_ai."): value for key, value in attributes(span).items()}
    expected = {
        "request.id": "child",
        "request.max_tokens": 4,
        "request.temperature": 0.5,
        "usage.prompt_tokens": 3,
        "usage.completion_tokens": 4,
    }
    assert expected.items() <= found.items()
    assert found["latency.time_in_queue"] + found[
        "latency.time_in_model_inference"
    ] == pytest.approx(found["latency.e2e"])

    # The rest are sent as the server stops, if not before.
    rest = [
        span
        for export, _ in exports.queue
        for span in export.resource_spans[0].scope_spans[0].spans
    ]
    assert [
        (attributes(span)["gen_ai.request.id"], span.parent_span_id, span.status.code)
        for span in rest
    ] == [("root", b"", 0), ("root", b"", 0), ("failed", b"", 2)]
    assert rest[0].trace_id == rest[1].trace_id != rest[2].trace_id


@pytest.mark.sanitize
def test_a_collector_that_never_answers_holds_nothing_up(tiny_checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"127.0.0.1:{silent.getsockname()[1]}"
        with Server(tiny_checkpoint, "--otlp-traces-endpoint", url) as server:
            for _ in range(5):  # More spans than are kept.
                server.call(PATH, prompt=[5], max_tokens=1, n=1024)
            server.wait_for_log("spans are dropped")
            server.call(PATH, **BODY)
            assert server.log.count("spans are dropped") == 1


def test_an_unknown_protocol_is_refused():
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    assert "grpc, http/protobuf" in refusal("./absent", "--otlp-traces-endpoint", "a", env=env)

"""Traces over OTLP, and the log in JSON."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gateways import HELLO, Gateway
from harness import Server, ensemble, free_port, one_line, python_model, tensor, wait_for, write
from showcase import CHAT

PARENT = "00f067aa0ba902b7"
BODY = {"inputs": [tensor("X", "INT32", [1])]}
SLOW = "def one(self, request): time.sleep(0.02); return reply(Y=get(request))"
CALLS = """
def one(self, request):
    pb.Logger.log_warn("two\\nlines")
    call = {"model_name": "slow", "requested_output_names": ["Y"], "inputs": request.inputs()}
    return pb.InferenceRequest(**call).exec()
"""


class Collector(ThreadingHTTPServer):
    """An OTLP collector over HTTP, which reads with OpenTelemetry's own messages."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == (
                "/v1/traces",
                "application/x-protobuf",
            )
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.services.add(attributes(group.resource)["service.name"])
                self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url, self.spans, self.services = f"http://127.0.0.1:{self.server_port}", [], set()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def of(self, number):
        return [span for span in self.spans if int.from_bytes(span.trace_id) == number]

    def tree(self, number, parent=PARENT):
        below = [span for span in self.of(number) if span.parent_span_id.hex() == parent]
        below.sort(key=lambda span: span.start_time_unix_nano)
        return [(span.name, self.tree(number, span.span_id.hex())) for span in below]

    def has(self, number, expected):
        try:
            wait_for(lambda: self.tree(number) == expected, 20)
        finally:
            assert self.tree(number) == expected


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


def context(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{PARENT}-{flags}"}


def spans_of(name, *calls):
    return f"infer {name}", [("queue", []), ("batch", [("model", [])]), *calls]


def records(server):
    lines = [line for line in server.log.splitlines() if line.startswith("{")]
    return list(map(json.loads, lines))


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def server(folder, collector):
    python_model(folder / "m", "slow", SLOW)
    python_model(folder / "m", "caller", CALLS)
    python_model(folder / "m", "fails", "def one(self, request): raise KeyError('secret')")
    ensemble(folder / "m", "chain", "slow X=X > Y=half", "caller X=half > Y=Y")
    flags = ("--log-format=json", "--log-requests", "--http-workers=2")
    with Server(
        folder / "m", write(folder / "chat.py", CHAT), *flags, env=collector.env
    ) as running:
        yield running


def test_a_request_has_its_queue_batch_and_model_on_every_dialect(server, collector):
    for number in (1, 2):  # a front end reads the second itself
        server.web.post("/v2/models/slow/infer", json=BODY, headers=context(number))
    server.web.post("/predictions/slow", json=[1], headers=context(3))
    server.call("slow", headers=context(4) | {"tracestate": "a=b"})
    for number in range(1, 5):
        collector.has(number, [spans_of("slow")])
    spans = {span.name: span for span in collector.of(4)}
    times = [
        *(spans[name].start_time_unix_nano for name in ("infer slow", "batch", "model")),
        *(spans[name].end_time_unix_nano for name in ("model", "batch", "infer slow")),
    ]
    assert times == sorted(times)
    assert times[3] - times[2] >= 20e6
    assert (attributes(spans["batch"])["modelport.batch.requests"], spans["batch"].trace_state) == (
        1,
        "a=b",
    )


def test_steps_and_calls_are_inside_their_request(server, collector):
    server.web.post("/v2/models/chain/infer", json=BODY, headers=context(5))
    collector.has(5, [("infer chain", [spans_of("slow"), spans_of("caller", spans_of("slow"))])])


def test_the_clients_sampling_flag_holds_and_a_bad_header_is_ignored(server, collector):
    server.web.post("/v2/models/chain/infer", json=BODY, headers=context(6, "00"))
    bad = {"traceparent": "nonsense", "x-request-id": "own"}
    assert server.web.post("/v2/models/fails/infer", json=BODY, headers=bad).status_code == 500
    (span,) = wait_for(lambda: [s for s in collector.spans if "own" in attributes(s).values()])
    assert (span.parent_span_id, attributes(span)["error.type"]) == (b"", "INTERNAL")
    assert b"secret" not in span.SerializeToString()
    assert not collector.of(6)


def test_a_trace_goes_through_the_gateway(server, collector, upstream, tmp_path):
    upstream.play("dead", (500, {}))
    routes = upstream.route("chat", "dead"), upstream.route("spare")
    routes[1]["litellm_params"] = {"model": "openai/chat", "api_base": f"{server.url}/v1"}
    options = {
        "flags": ["--log-format=json"],
        "router_settings": {"fallbacks": [{"chat": ["spare"]}]},
    }
    with Gateway(tmp_path, upstream, *routes, env=collector.env, **options) as gateway:
        body = {"model": "chat", "messages": HELLO}
        response = gateway.web.post("/v1/chat/completions", json=body, headers=context(7))
        collector.has(7, [("gateway chat", [("upstream", []), ("upstream", [spans_of("chat")])])])
        warning, line = wait_for(lambda: len(records(gateway)) == 2 and records(gateway))
    assert warning["request_id"] == line["request_id"] == response.headers["x-request-id"]
    assert (line["status"], line["tries"], line["trace_id"]) == (200, 2, f"{7:032x}")
    assert collector.services == {"modelport", "modelport-gateway"}


def test_the_log_has_each_requests_id(server):
    hostile = 'a" }{ \\n'
    server.web.post("/v2/models/caller/infer", json=BODY, headers={"x-request-id": hostile})
    server.post("slow", id="by the body")
    chat = server.web.post("/v1/chat/completions", json={"model": "chat", "messages": HELLO})
    lines = {(r.get("request_id"), r.get("model")): r for r in records(server)}
    assert lines[hostile, "caller"]["outcome"] == lines[hostile, "slow"]["outcome"] == "OK"
    assert lines["by the body", "slow"]["outcome"] == "INVALID_ARG"
    assert (chat.headers["x-request-id"], "chat") in lines
    (record,) = [r for r in records(server) if r.get("request_ids") == [hostile]]
    assert (record["level"], record["message"]) == ("warning", "Model `caller`: two\nlines")


def test_tritons_flags_and_the_last_spans_at_exit(tmp_path, collector):
    settings = (
        *("mode=opentelemetry", f"opentelemetry,url={collector.url}/v1/traces", "rate=1"),
        *("level=TIMESTAMPS", "opentelemetry,resource=service.name=mine"),
    )
    with Server(python_model(tmp_path, "m"), *(f"--trace-config={s}" for s in settings)) as server:
        server.call("m", headers=context(8))
    assert collector.tree(8) == [spans_of("m")]
    assert "mine" in collector.services


def test_a_collector_that_is_down_or_an_sdk_that_is_missing(tmp_path):
    model = python_model(tmp_path, "m")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    with Server(model, env=env) as server:
        assert server.y("m") == [1]
    assert server.process.returncode == 0
    write(tmp_path / "path/sitecustomize.py", "import sys; sys.modules['opentelemetry'] = None")
    env["PYTHONPATH"] = str(tmp_path / "path")
    with Server(model, env=env) as server:
        assert "modelport[otel]" in server.log
    assert "modelport[otel]" in one_line(model, "--trace-config=mode=opentelemetry", env=env)

"""TorchServe's metrics, and those of handlers."""

import re

from harness import Server, wait_for, write
from torchserves import OPEN, TorchServe, mar

HANDLER = """
from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes

def handle(data, context):
    metrics = context.metrics
    if data is None:
        return metrics.add_counter("Starts", 1)
    metrics.add_counter("Faces", 2, dimensions=[Dimension("Camera", data[0]["body"].decode())])
    metrics.add_counter("Faces", -1, dimensions=[Dimension("Camera", "never")])
    metrics.add_size("Size", 3, unit="kB")
    metrics.add_time("Wait", 0.3, unit="s", metric_type=MetricTypes.HISTOGRAM)
    metrics.add_error("Oops", 1)
    metrics.add_counter("no name", 1)
    if "counter:Calls" in metrics.cache_keys():
        metrics.get_metric("Calls").add_or_update(1, ["own"])
    return ["done"]
"""
DECLARED = """
dimensions: [&level Level]
ts_metrics:
  counter: [{name: Requests2XX, unit: Count, dimensions: [Where, Hostname]}]
model_metrics:
  counter: [{name: Calls, unit: count, dimensions: [Kind]}]
  gauge: [{name: Size, unit: kB, dimensions: [*level, ModelName]}]
"""
OF_MODEL = {"ModelName": "m", "Level": "Model"}


def started(home, **values):
    mar(home / "store", "m", HANDLER)
    return TorchServe(home, *OPEN, "--models", "m.mar", default_workers_per_model=1, **values)


def test_prometheus_with_auto_detection(tmp_path):
    with started(tmp_path, metrics_mode="prometheus", model_metrics_auto_detect="true") as server:
        for model in ("m", "m", "m/1.0", "absent"):
            server.ask(model, 'a"\n')
        server.predictions("m", body=b"b")
        assert server.samples("ts_inference_requests_total") == [
            ({"model_name": "m", "model_version": "default"}, 3),
            ({"model_name": "m", "model_version": "1.0"}, 1),
        ]
        assert server.samples("Requests4XX") == [({"Level": "Host"}, 1)]
        faces = [({"Camera": 'a"\n', **OF_MODEL}, 6), ({"Camera": "b", **OF_MODEL}, 2)]
        assert server.samples("Faces") == faces
        assert server.samples("Starts") == [(OF_MODEL, 1)]
        assert server.samples("Size") == [(OF_MODEL, 3)]
        assert server.samples("Oops") == [({"Level": "Error"}, 4)]
        assert server.metric("Wait_bucket", le="0.25") == 0
        assert server.metric("Wait_bucket", le="0.5") == 4
        for name in [
            "ts_inference_latency_microseconds",
            "ts_queue_latency_microseconds",
            "QueueTime",
            "PredictionTime",
            "WorkerLoadTime",
            "WorkerThreadTime",
            "CPUUtilization",
            "MemoryUsed",
            "DiskUsage",
        ]:
            assert wait_for(lambda name=name: server.samples(name))[0][1] >= 0
        assert re.findall(r"# TYPE (\w+)", server.metrics_text("?name[]=Size")) == ["Size"]
        assert server.log.count("`no name` is dropped") == 1


def test_only_what_metrics_yaml_declares(tmp_path):
    path = write(tmp_path / "metrics.yaml", DECLARED)
    with started(tmp_path, metrics_mode="prometheus", metrics_config=path) as server:
        server.text("m")
        assert server.samples("Requests2XX") == [({"Where": "Host"}, 1)]
        assert server.samples("Calls") == [({"Kind": "own"}, 1)]
        assert server.samples("Size") == [(OF_MODEL, 3)]
        assert server.samples("Faces") == server.samples("ts_inference_requests_total") == []
        assert "`Faces` is dropped: it is not in metrics_config" in server.log


def test_the_default_mode_writes_lines(tmp_path):
    with started(tmp_path, model_metrics_auto_detect="true") as server:
        id = server.ask("m", "a\nb").headers["x-request-id"]
        assert server.metrics_text() == ""
    start = r"(?m)^[0-9T:,-]{23} - "
    line = rf"Faces\.Count:2\.0\|#Camera:a b,ModelName:m,Level:Model\|#hostname:.+,requestID:{id},"
    assert re.search(start + line, (tmp_path / "logs/model_metrics.log").read_text())
    line = r"ts_inference_requests_total\.Count:1\.0\|#model_name:m,model_version:default\|#host"
    assert re.search(start + line, (tmp_path / "logs/ts_metrics.log").read_text())


def test_modelport_serve_shows_a_handlers_metrics(tmp_path):
    with Server(mar(tmp_path, "m", HANDLER)) as server:
        server.web.post("/predictions/m", content="a").raise_for_status()
        assert server.metric("Faces", Camera="a", ModelName="m") == 2

"""metrics.yaml: which metrics there are, and their dimensions."""

from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from modelport.formats import documents

Table = dict[str, tuple[str, str, tuple[str, ...]]]  # by name: the type, unit and dimensions

_HOST, _GPU = ("Level", "Hostname"), ("Level", "DeviceId", "Hostname")
_MODEL = ("model_name", "model_version", "hostname")
_SERVER: Table = {
    **{f"Requests{digit}XX": ("counter", "Count", _HOST) for digit in "245"},
    "ts_inference_requests_total": ("counter", "Count", _MODEL),
    "ts_inference_latency_microseconds": ("counter", "Microseconds", _MODEL),
    "ts_queue_latency_microseconds": ("counter", "Microseconds", _MODEL),
    "WorkerLoadTime": ("gauge", "Milliseconds", ("WorkerName", *_HOST)),
    **dict.fromkeys(("QueueTime", "WorkerThreadTime"), ("gauge", "Milliseconds", _HOST)),
    **{f"{of}Utilization": ("gauge", "Percent", _HOST) for of in ("CPU", "Memory", "Disk")},
    **dict.fromkeys(("MemoryUsed", "MemoryAvailable"), ("gauge", "Megabytes", _HOST)),
    **dict.fromkeys(("DiskUsage", "DiskAvailable"), ("gauge", "Gigabytes", _HOST)),
    **dict.fromkeys(("GPUUtilization", "GPUMemoryUtilization"), ("gauge", "Percent", _GPU)),
    "GPUMemoryUsed": ("gauge", "Megabytes", _GPU),
}
_HANDLERS: Table = dict.fromkeys(
    ("HandlerTime", "PredictionTime"), ("gauge", "ms", ("ModelName", "Level"))
)


class MetricsConfig(NamedTuple):
    """The declared metrics of the server and of handlers. The defaults are TorchServe's."""

    server: Table = _SERVER
    handlers: Table = _HANDLERS


class _Metric(msgspec.Struct):
    name: str
    unit: str | None = None
    dimensions: tuple[str, ...] | None = None


_Section = dict[Literal["counter", "gauge", "histogram"], list[_Metric] | None] | None


class _File(msgspec.Struct):
    ts_metrics: _Section = None
    model_metrics: _Section = None


def read(path: Path) -> MetricsConfig:
    file = documents.convert(documents.parse_yaml(documents.text_of(path), path), _File, path)
    return MetricsConfig(_table(file.ts_metrics), _table(file.model_metrics))


def _table(section: _Section) -> Table:
    return {
        metric.name: (metric_type, metric.unit or "", metric.dimensions or ())
        for metric_type, metrics in (section or {}).items()
        for metric in metrics or ()
    }

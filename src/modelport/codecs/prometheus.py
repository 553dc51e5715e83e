"""Prometheus's text format.

It is written here because prometheus-client adds `_total` to every counter's name, and dashboards
for Triton expect `nv_inference_count` as it is.
"""

import itertools
from collections.abc import Iterator

from modelport.core.histogram import Histogram

CONTENT_TYPE = b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"

Labels = tuple[tuple[str, str], ...]


def heading(name: str, metric_type: str, description: str) -> str:
    return f"# HELP {name} {_escape(description)}\n# TYPE {name} {metric_type}"


def histogram(name: str, labels: Labels, counted: Histogram, unit: float) -> Iterator[str]:
    bounds = [*(f"{bound / unit:.12g}" for bound in counted.bounds), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(counted.counts), strict=True):
        yield sample(f"{name}_bucket", (*labels, ("le", bound)), count)
    yield sample(f"{name}_sum", labels, counted.total / unit)
    yield sample(f"{name}_count", labels, counted.count)


def sample(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join('{}="{}"'.format(k, _escape(v).replace('"', r"\"")) for k, v in labels)
    return f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")

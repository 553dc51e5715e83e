"""The kinds of metric."""

from enum import Enum


class MetricTypes(Enum):
    """A metric's type, as Prometheus has them."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"

"""The metrics that models define for themselves."""

import re
from dataclasses import dataclass, field

from modelport.core.errors import ServingError
from modelport.core.histogram import Histogram

Labels = tuple[tuple[str, str], ...]

METRIC_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
LABEL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
_RESERVED_PREFIXES = ("nv_inference_", "nv_cache_", "modelport_")


@dataclass
class MetricFamily:
    """One metric, with a value for each set of labels."""

    description: str
    type: str  # counter, gauge or histogram
    values: dict[Labels, float] = field(default_factory=dict)
    histograms: dict[Labels, Histogram] = field(default_factory=dict)


class ModelMetrics:
    """All models' metrics. Declaring one again finds it, so values outlive a worker."""

    def __init__(self) -> None:
        self.families: dict[str, MetricFamily] = {}

    def declare_family(self, name: str, description: str, kind: str) -> None:
        if not METRIC_NAME.fullmatch(name) or name.startswith(_RESERVED_PREFIXES):
            raise ServingError(f"`{name}` cannot be the name of a model's metric")
        existing = self.families.setdefault(name, MetricFamily(description, kind))
        if existing.type != kind:
            raise ServingError(f"metric `{name}` is already a {existing.type}")

    def declare(self, name: str, labels: Labels, buckets: list[float] | None) -> None:
        family = self.families[name]
        for label, _ in labels:
            if not LABEL_NAME.fullmatch(label):
                raise ServingError(f"`{label}` cannot be the name of a label")
        if (family.type == "histogram") != (buckets is not None):
            raise ServingError(
                f"metric `{name}`: histograms need buckets, and other kinds take none"
            )
        if buckets is None:
            family.values.setdefault(labels, 0.0)
        else:
            bounds = sorted({bound for bound in buckets if bound < float("inf")})
            family.histograms.setdefault(labels, Histogram(bounds))

    def update(self, name: str, labels: Labels, how: str, value: float) -> None:
        family = self.families[name]
        if how == "observe":
            family.histograms[labels].observe(value)
        else:
            family.values[labels] = value + (family.values[labels] if how == "increment" else 0)

    def value(self, name: str, labels: Labels) -> float:
        if labels not in self.families[name].values:
            raise ServingError(f"metric `{name}` is a histogram, and has no single value")
        return self.families[name].values[labels]

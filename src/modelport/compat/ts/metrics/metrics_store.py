"""`context.metrics`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modelport.compat.ts.metrics import metric_cache_errors as errors
from modelport.compat.ts.metrics.caching_metric import CachingMetric
from modelport.compat.ts.metrics.dimension import Dimension
from modelport.compat.ts.metrics.metric_type_enum import MetricTypes
from modelport.core.runtime import Host

_COUNTER, _GAUGE = MetricTypes.COUNTER, MetricTypes.GAUGE
Dimensions = Sequence[Dimension]


class MetricsStore:
    """A handler's metrics. A sample gets the dimensions `ModelName` and `Level` by default."""

    def __init__(
        self, host: Host, model_name: str, declared: Mapping[str, tuple[str, str, Sequence[str]]]
    ) -> None:
        self.model_name = model_name
        self.request_ids: dict[int, str] = {}
        self.running = False  # while a batch is, samples travel with its responses
        self._host = host
        self._metrics: dict[tuple[str, MetricTypes], CachingMetric] = {}
        for name, (metric_type, unit, dimensions) in declared.items():
            self.add_metric_to_cache(name, unit, dimensions, MetricTypes(metric_type))

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] | None = (),
        metric_type: MetricTypes = _COUNTER,
    ) -> CachingMetric:
        if not isinstance(metric_type, MetricTypes):
            raise errors.MetricsCacheTypeError("`metric_type` must be one of MetricTypes")
        made = CachingMetric(metric_name, unit, dimension_names or (), metric_type, self._report)
        self._metrics[metric_name, metric_type] = made
        return made

    def get_metric(self, metric_name: str, metric_type: MetricTypes = _COUNTER) -> CachingMetric:
        if (metric_name, metric_type) not in self._metrics:
            raise errors.MetricsCacheKeyError(f"there is no {metric_type} `{metric_name}`")
        return self._metrics[metric_name, metric_type]

    def cache_keys(self) -> list[str]:
        return [f"{metric_type.value}:{name}" for name, metric_type in self._metrics]

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str = "",
        idx: Any = None,
        dimensions: Dimensions | None = (),
        metric_type: MetricTypes = _COUNTER,
    ) -> None:
        labels = {dimension.name: dimension.value for dimension in dimensions or ()}
        labels.setdefault("ModelName", self.model_name)
        labels.setdefault("Level", "Model")
        ids = self.request_ids
        self._add(name, value, unit, labels, metric_type, ids.get(idx) or ",".join(ids.values()))

    def add_counter(
        self, name: str, value: float, idx: Any = None, dimensions: Dimensions | None = ()
    ) -> None:
        self.add_metric(name, value, "count", idx, dimensions)

    def add_time(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "ms",
        dimensions: Dimensions | None = (),
        metric_type: MetricTypes = _GAUGE,
    ) -> None:
        self.add_metric(name, value, _one_of(unit, "ms", "s"), idx, dimensions, metric_type)

    def add_size(
        self,
        name: str,
        value: float,
        idx: Any = None,
        unit: str = "MB",
        dimensions: Dimensions | None = (),
        metric_type: MetricTypes = _GAUGE,
    ) -> None:
        unit = _one_of(unit, "B", "kB", "MB", "GB")
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    def add_percent(
        self,
        name: str,
        value: float,
        idx: Any = None,
        dimensions: Dimensions | None = (),
        metric_type: MetricTypes = _GAUGE,
    ) -> None:
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)

    def add_error(self, name: str, value: float, dimensions: Dimensions | None = ()) -> None:
        labels = {dimension.name: dimension.value for dimension in dimensions or ()}
        labels.setdefault("Level", "Error")
        self._add(name, value, "", labels, _COUNTER, "")

    def _add(
        self,
        name: str,
        value: float,
        unit: str,
        labels: dict[str, Any],
        metric_type: MetricTypes,
        requests: str,
    ) -> None:
        metric = self._metrics.get((name, metric_type))
        metric = metric or self.add_metric_to_cache(name, unit, list(labels), metric_type)
        names = metric.dimension_names
        # TorchServe goes by their order alone.
        values = [labels[n] for n in names] if labels.keys() == {*names} else [*labels.values()]
        metric.add_or_update(value, values, requests)

    def _report(self, sample: tuple[Any, ...]) -> None:
        self._host.notify_engine("metric_sample", *sample, soon=self.running)


def _one_of(unit: str, *units: str) -> str:
    if unit not in units:
        raise errors.MetricsCacheValueError(f"the unit is `{unit}`; expected one of {units}")
    return unit

"""One metric, as `context.metrics.get_metric` gives it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, Callable

from modelport.compat.ts.metrics.dimension import Dimension
from modelport.compat.ts.metrics.metric_type_enum import MetricTypes
from modelport.compat.ts.metrics.unit import NAMES

logger = logging.getLogger(__name__)


class CachingMetric:
    """A metric that gives `report` each sample, as `torchserve.metrics.samples` takes it."""

    def __init__(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str],
        metric_type: MetricTypes,
        report: Callable[[tuple[Any, ...]], None],
    ) -> None:
        self.metric_name = str(metric_name)
        self.unit = NAMES.get(unit, str(unit))
        self.dimension_names = [str(name) for name in dimension_names]
        self.metric_type = metric_type
        self._type = metric_type.value
        self._report = report

    def add_or_update(
        self, value: float, dimension_values: Sequence[object] = (), request_id: str | None = ""
    ) -> None:
        """As in TorchServe, a sample that is wrong is logged, and fails no request."""
        try:
            number = float(value)
            if len(dimension_values) != len(self.dimension_names):
                raise ValueError(f"expected a value for each of {self.dimension_names}")
            if self._type == "counter" and not number >= 0:
                raise ValueError(f"a counter cannot grow by {number}")
        except (TypeError, ValueError) as error:
            logger.error("The metric `%s` was not updated: %s", self.metric_name, error)
            return
        declared = self._type, self.unit, tuple(self.dimension_names)
        values = tuple(map(str, dimension_values))
        self._report((self.metric_name, declared, values, number, str(request_id or "")))

    def update(
        self, value: float, request_id: str = "", dimensions: Sequence[Dimension] = ()
    ) -> None:
        self.dimension_names = [str(dimension.name) for dimension in dimensions]
        self.add_or_update(value, [dimension.value for dimension in dimensions], request_id)

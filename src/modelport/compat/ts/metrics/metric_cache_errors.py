"""What `context.metrics` raises."""

from __future__ import annotations


class MetricsCacheKeyError(KeyError):
    pass


class MetricsCacheTypeError(TypeError):
    pass


class MetricsCacheValueError(ValueError):
    pass

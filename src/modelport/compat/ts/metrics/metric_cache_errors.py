"""What `context.metrics` raises."""


class MetricsCacheKeyError(KeyError):
    """A metric that was not defined."""


class MetricsCacheTypeError(TypeError):
    """A metric type that is not one of MetricTypes."""


class MetricsCacheValueError(ValueError):
    """A unit that does not suit the metric."""

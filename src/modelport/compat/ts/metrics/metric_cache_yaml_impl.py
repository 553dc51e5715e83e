"""The class of `context.metrics`, under its later name."""

from modelport.compat.ts.metrics.metrics_store import MetricsStore

MetricsCacheYamlImpl = MetricsStore

"""The class of `context.metrics`, under its later name."""

from __future__ import annotations

from modelport.compat.ts.metrics.metrics_store import MetricsStore

MetricsCacheYamlImpl = MetricsStore

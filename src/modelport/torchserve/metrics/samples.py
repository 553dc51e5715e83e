"""Metrics as TorchServe has them: each comes as a sample, with its dimensions."""

import logging
import socket
from collections.abc import Callable, Mapping

from modelport.core.errors import ServingError, clip
from modelport.telemetry.model_metrics import Labels, ModelMetrics

log = logging.getLogger(__name__)

Declared = tuple[str, str, tuple[str, ...]]  # a metric's type, unit and dimensions
# Its last argument has the ids of a handler's requests, and is None for the server's own.
Sink = Callable[[str, Declared, Labels, float, str | None], None]

HOSTNAME = socket.gethostname()
# The defaults of Prometheus's Java client.
_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10]
_UPDATES = {"counter": "increment", "gauge": "set", "histogram": "observe"}


class MetricSamples:
    """The receiver of handlers' samples. Until `configure` is called, it accepts any metric."""

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self._declared: Mapping[str, Declared] = {}
        self._detect = True
        self._sink: Sink = self.expose
        self._warned: set[str] = set()

    def configure(self, declared: Mapping[str, Declared], detect: bool, sink: Sink) -> None:
        """Unless it is to `detect` them, metrics that are not `declared` are dropped."""
        self._declared, self._detect, self._sink = declared, detect, sink

    def take(
        self, name: str, reported: Declared, values: tuple[str, ...], number: float, requests: str
    ) -> None:
        """Accept a sample. `reported` is the handler's declaration; `requests` has their ids."""
        declared = self._declared.get(name, reported if self._detect else None)
        if declared is None:
            self._warn(name, "it is not in metrics_config, and auto-detection is off")
        elif len(declared[2]) != len(values):
            self._warn(name, f"it has the dimensions {reported[2]}; expected {declared[2]}")
        else:
            same_names = reported[2] == declared[2] or {*reported[2]} == {*declared[2]}
            names = reported[2] if same_names else declared[2]
            labels = (*zip(names, values, strict=True), ("Hostname", HOSTNAME))
            self._sink(name, declared, labels, number, requests)

    def expose(
        self, name: str, declared: Declared, labels: Labels, number: float, _: object
    ) -> None:
        """Update the metric that Prometheus reads. This is a `Sink`."""
        metrics, metric_type = self._metrics, declared[0]
        family = metrics.families.get(name)
        try:
            if family is None or family.type != metric_type or labels not in family.values:
                self.announce(name, declared)
                metrics.declare(name, labels, _BUCKETS if metric_type == "histogram" else None)
            metrics.update(name, labels, _UPDATES[metric_type], number)
        except ServingError as error:
            self._warn(name, error.message)

    def announce(self, name: str, declared: Declared) -> None:
        self._metrics.declare_family(name, f"Unit: {declared[1]}", declared[0])

    def _warn(self, name: str, reason: str) -> None:
        if name not in self._warned and len(self._warned) < 1000:
            self._warned.add(name)
            log.warning("The metric `%s` is dropped: %s", clip(name), reason)

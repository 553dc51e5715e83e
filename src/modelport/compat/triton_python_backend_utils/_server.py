"""What a model may ask of the server: logs, metrics, and the state of other models."""

from __future__ import annotations

import logging
import os
from enum import Enum, IntEnum
from typing import Any

from modelport.compat.triton_python_backend_utils import _worker
from modelport.compat.triton_python_backend_utils._errors import TritonModelException, as_text
from modelport.core.errors import ServingError


class Logger:
    """The server's log."""

    class LogLevel(IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: object, level: LogLevel = LogLevel.INFO) -> None:
        _worker.host.log(int(level), as_text(message))

    @staticmethod
    def log_verbose(message: object) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: object) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: object) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: object) -> None:
        Logger.log(message, Logger.ERROR)


class MetricKind(Enum):
    """The types of metric that a model may define."""

    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One labelled metric. Its value is in the server, so instances with equal labels share it."""

    def __init__(
        self, family: str, kind: MetricKind, labels: dict[str, str], buckets: list[float] | None
    ) -> None:
        self._kind = kind
        self._key = (family, tuple(sorted((as_text(k), as_text(v)) for k, v in labels.items())))
        _ask("metric", *self._key, buckets and [float(bound) for bound in buckets])

    def increment(self, value: float) -> None:
        if value < 0 and self._kind is MetricKind.COUNTER:
            raise TritonModelException("a counter cannot go down")
        self._update("increment", value, MetricKind.COUNTER, MetricKind.GAUGE)

    def set(self, value: float) -> None:
        self._update("set", value, MetricKind.GAUGE)

    def observe(self, value: float) -> None:
        self._update("observe", value, MetricKind.HISTOGRAM)

    def value(self) -> float:
        return float(_ask("metric_value", *self._key))

    def _update(self, how: str, value: float, *allowed: MetricKind) -> None:
        if self._kind not in allowed:
            raise TritonModelException(f"a {self._kind.value} has no {how}()")
        _worker.host.notify_engine("metric_update", *self._key, how, float(value))


class MetricFamily:
    """A model's own metric, which has a `Metric` for each set of labels."""

    COUNTER, GAUGE, HISTOGRAM = MetricKind

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._name, self._kind = as_text(name), kind
        _ask("metric_family", self._name, as_text(description), kind.value)

    def Metric(  # noqa: N802
        self, labels: dict[str, str] | None = None, buckets: list[float] | None = None
    ) -> Metric:
        return Metric(self._name, self._kind, labels or {}, buckets)


def get_model_dir() -> str:
    return os.path.dirname(_worker.launch.path)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = int(model_version) if model_version else -1
    return bool(_ask("model_ready", as_text(model_name), None if version == -1 else version))


def load_model(model_name: str, config: str = "", files: dict[str, bytes] | None = None) -> None:
    """Load a model. `config` is JSON, and each key of `files` is `file:` and a relative path."""
    contents = {
        as_text(key): data.encode() if isinstance(data, str) else bytes(data)
        for key, data in (files or {}).items()
    }
    _ask("load_model", as_text(model_name), as_text(config or ""), contents)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _ask("unload_model", as_text(model_name), bool(unload_dependents))


def _ask(question: str, *arguments: object) -> Any:
    try:
        return _worker.host.call_engine(question, *arguments)
    except ServingError as error:
        raise TritonModelException(error.message) from None

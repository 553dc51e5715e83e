"""Health, metadata, config and statistics."""

from collections.abc import Callable
from typing import Any

import modelport
from modelport.core.errors import ServingError
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.engine.engine import Engine
from modelport.engine.stats import Compute, Stats
from modelport.transport.exchange import Exchange, respond_json

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "model_configuration",
    "parameters",
    "statistics",
]


class Metadata:
    """As in Triton, "not ready" is status 400."""

    def __init__(self, engine: Engine, is_ready: Callable[[], bool]) -> None:
        self._engine = engine
        self._is_ready = is_ready

    def live(self, exchange: Exchange) -> None:
        exchange.respond(200)

    def ready(self, exchange: Exchange) -> None:
        exchange.respond(200 if self._is_ready() else 400)

    def server(self, exchange: Exchange) -> None:
        respond_json(
            exchange,
            {"name": "modelport", "version": modelport.__version__, "extensions": _EXTENSIONS},
        )

    def model_ready(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        try:
            self._engine.model(name, version)
        except ServingError as error:
            raise ServingError(error.message) from None
        exchange.respond(200)

    def model(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        spec = self._engine.model(name, version).spec
        versions = self._engine.versions(name) if version is None else [version]
        description = {
            "name": name,
            "versions": [str(number) for number in versions],
            "platform": spec.platform,
            "inputs": [_tensor(tensor, spec) for tensor in (spec.inputs or {}).values()],
            "outputs": [_tensor(tensor, spec) for tensor in (spec.outputs or {}).values()],
        }
        respond_json(exchange, description)

    def config(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        respond_json(exchange, self._engine.model(name, version).spec.config)

    def statistics(self, exchange: Exchange, name: str, version: int | None = None) -> None:
        rows = [
            _statistics(spec, stats)
            for spec, stats in self._engine.statistics()
            if spec.name == name and version in (None, spec.version)
        ]
        if not rows:
            self.model_ready(exchange, name, version)  # which raises, with the reason
        respond_json(exchange, {"model_stats": rows})

    def all_statistics(self, exchange: Exchange) -> None:
        respond_json(
            exchange, {"model_stats": [_statistics(*row) for row in self._engine.statistics()]}
        )


def _tensor(tensor: TensorSpec, spec: ModelSpec) -> dict[str, Any]:
    """The protocol has no word for an open type or rank, so those read `ANY` and `[-1]`."""
    shape = spec.shape_of(tensor)
    return {
        "name": tensor.name,
        "datatype": tensor.datatype or "ANY",
        "shape": [-1] if shape is None else shape,
    }


def _statistics(spec: ModelSpec, stats: Stats) -> dict[str, Any]:
    return {
        "name": spec.name,
        "version": str(spec.version),
        "last_inference": int(stats.last_inference * 1000),
        "inference_count": stats.rows,
        "execution_count": stats.execution.count,
        "inference_stats": {
            "success": {"count": stats.request.count, "ns": stats.request.total},
            "fail": {"count": sum(stats.failures.values()), "ns": stats.failure_ns},
            "queue": {"count": stats.queue.count, "ns": stats.queue.total},
            **_phases(stats.compute),
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": n, **_phases(times)} for n, times in sorted(stats.by_batch_size.items())
        ],
        "memory_usage": [],
    }


def _phases(times: Compute) -> dict[str, dict[str, int]]:
    return {
        "compute_input": {"count": times.count, "ns": times.input_ns},
        "compute_infer": {"count": times.count, "ns": times.infer_ns},
        "compute_output": {"count": times.count, "ns": times.output_ns},
    }

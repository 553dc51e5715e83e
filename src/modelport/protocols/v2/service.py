"""The calls of the v2 protocol other than inference, in plain values.

HTTP, gRPC and the Python API only translate these. Each raises ServingError.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import modelport
from modelport.codecs.v2 import mlserver
from modelport.core import mlserver_terms, payload
from modelport.core.errors import Code, ServingError, clip
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.core.versions import Version
from modelport.engine.engine import Engine
from modelport.engine.repository.registry import IndexRow, VersionState
from modelport.formats.triton import overrides
from modelport.protocols.common.context import ServerContext
from modelport.protocols.v2.shared_memory import SharedMemoryRegions
from modelport.telemetry.logs import LogSettings
from modelport.telemetry.statistics import Compute, Stats

Json = dict[str, Any]

_EXTENSIONS = """
    binary_tensor_data classification generate logging model_configuration model_repository
    model_repository(unload_dependents) parameters schedule_policy sequence statistics trace
"""


class V2Service:
    """Metadata, statistics, model control and settings, as the v2 protocol has them."""

    def __init__(
        self, context: ServerContext, regions: SharedMemoryRegions, logs: LogSettings
    ) -> None:
        self.context = context
        self.is_ready = context.is_ready
        self.regions = regions
        self._logs = logs

    @property
    def engine(self) -> Engine:
        return self.context.engine

    def server(self) -> Json:
        extensions = _EXTENSIONS.split()
        if self.regions.allowed:
            extensions.append("system_shared_memory")
        return {"name": "modelport", "version": modelport.__version__, "extensions": extensions}

    def check_ready(self, name: str, version: Version | None) -> None:
        """Raise unless the model is ready. As in Triton, any reason is a bad argument."""
        try:
            self.engine.check_ready(name, version)
        except ServingError as error:
            raise ServingError(error.message) from None

    def metadata(self, name: str, version: Version | None = None) -> Json:
        spec = self.engine.model(name, version).spec
        versions = self.engine.versions(name) if version is None else [version]
        inputs = [payload.BODY_SPEC] if spec.payload else (spec.inputs or {}).values()
        metadata: Json = {
            "name": name,
            "versions": [str(number) for number in versions],
            "platform": spec.platform,
            "inputs": [_tensor(tensor, spec) for tensor in inputs],
            "outputs": [_tensor(tensor, spec) for tensor in (spec.outputs or {}).values()],
        }
        if spec.traits.mlserver:
            metadata |= mlserver.metadata(spec)
        if table := spec.traits.table:
            metadata["features"] = table["features"]
            if table["classes"]:
                metadata["classes"] = table["classes"]
        return metadata

    def config(self, name: str, version: Version | None = None) -> Json:
        return self.engine.model(name, version).spec.config

    def statistics(self, name: str, version: Version | None) -> list[Json]:
        """Return a model's statistics, or every model's if `name` is empty."""
        asked = self.engine.serving(name, version)
        rows = [
            _statistics(spec, stats)
            for spec, stats in self.engine.statistics()
            if not name or (spec.name == name and (version is None or spec is asked))
        ]
        if name and not rows:
            self.check_ready(name, version)  # which raises, with the reason
        return rows

    async def index(self, ready_only: bool) -> list[Json]:
        rows = await self.engine.index()
        return [self._index_row(r) for r in rows if r.state is VersionState.READY or not ready_only]

    def _index_row(self, row: IndexRow) -> Json:
        fields = row._asdict()
        if row.version is not None:
            fields["version"] = self.engine.version_name(row.name, row.version)
        shown = {field: str(value) for field, value in fields.items() if value not in (None, "")}
        spec = self.engine.serving(row.name, None)
        if spec is not None and spec.traits.mlserver:
            shown.setdefault("reason", "")  # which MLServer's clients require
        return shown

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        await self.engine.load(name, overrides.parse(name, parameters))

    def unload(self, name: str, parameters: Mapping[str, object]) -> None:
        with_steps = parameters.get("unload_dependents", False)
        if not isinstance(with_steps, bool):
            shown = clip(repr(with_steps))
            raise ServingError(f"`unload_dependents` is {shown}; expected true or false")
        self.engine.unload(name, with_steps)

    def log_settings(self, changes: Mapping[str, object]) -> Json:
        self._logs.update(changes)
        return asdict(self._logs)

    def trace_settings(self, name: str, changes: Mapping[str, object]) -> Json:
        """Change and return a model's trace settings, or the server's if `name` is empty."""
        if name:
            self.check_ready(name, None)
        if changes:
            self.engine.tracer.update(name or None, changes)
        return self.engine.tracer.settings(name or None)

    @staticmethod
    def cuda_regions(name: str) -> list[Json]:
        """Return none. Clients list and clear them before they use any shared memory."""
        if name:
            raise ServingError(f"there is no CUDA region `{clip(name)}`", Code.NOT_FOUND)
        return []

    @staticmethod
    def register_cuda_region() -> None:
        message = "CUDA shared memory is not supported; use system shared memory"
        raise ServingError(message, Code.UNSUPPORTED)


def _tensor(tensor: TensorSpec, spec: ModelSpec) -> dict[str, Any]:
    """Describe a tensor. The protocol has no open type or rank, so those read `ANY` and `[-1]`."""
    shape = spec.shape_of(tensor)
    return {
        "name": tensor.name,
        "datatype": tensor.datatype or "ANY",
        "shape": [-1] if shape is None else list(shape),
    }


def _statistics(spec: ModelSpec, stats: Stats) -> dict[str, Any]:
    return {
        "name": spec.name,
        "version": mlserver_terms.version_name(spec),
        "last_inference": int(stats.last_inference * 1000),
        "inference_count": stats.rows,
        "execution_count": stats.execution.count,
        "inference_stats": {
            "success": {"count": stats.request.count, "ns": stats.request.total},
            "fail": {"count": sum(stats.failures.values()), "ns": stats.failure_ns},
            "queue": {"count": stats.queue.count, "ns": stats.queue.total},
            **_phases(stats.compute),
            "cache_hit": asdict(stats.cache_hits),
            "cache_miss": asdict(stats.cache_misses),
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

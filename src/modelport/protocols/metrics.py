"""GET /metrics of a server that runs models."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator

from modelport.codecs import prometheus
from modelport.core.histogram import Histogram
from modelport.core.mlserver_terms import version_name
from modelport.core.spec import ModelSpec
from modelport.engine.engine import Engine
from modelport.protocols.common.context import ServerContext
from modelport.system import machine
from modelport.system.tasks import in_thread
from modelport.telemetry.model_metrics import LABEL_NAME, Labels
from modelport.telemetry.statistics import Stats
from modelport.transport.auth.policy import Area
from modelport.transport.exchange import Exchange
from modelport.transport.http.router import Router

_SINGLE: list[tuple[str, str, str, Callable[[Stats], float]]] = [
    ("nv_inference_request_success", "counter", "Requests answered", lambda s: s.request.count),
    ("nv_inference_count", "counter", "Rows inferred", lambda s: s.rows),
    ("nv_inference_exec_count", "counter", "Batches run", lambda s: s.execution.count),
    (
        "nv_inference_request_duration_us",
        "counter",
        "Time from queue to answer",
        lambda s: s.request.total // 1000,
    ),
    (
        "nv_inference_queue_duration_us",
        "counter",
        "Time in the queue",
        lambda s: s.queue.total // 1000,
    ),
    (
        "nv_inference_compute_input_duration_us",
        "counter",
        "Time preparing inputs",
        lambda s: s.compute.input_ns // 1000,
    ),
    (
        "nv_inference_compute_infer_duration_us",
        "counter",
        "Time in the model",
        lambda s: s.compute.infer_ns // 1000,
    ),
    (
        "nv_inference_compute_output_duration_us",
        "counter",
        "Time packing outputs",
        lambda s: s.compute.output_ns // 1000,
    ),
    ("nv_inference_pending_request_count", "gauge", "Requests in the queue", lambda s: s.pending),
    (
        "nv_cache_num_hits_per_model",
        "counter",
        "Answers from the cache",
        lambda s: s.cache_hits.count,
    ),
    (
        "nv_cache_num_misses_per_model",
        "counter",
        "Answers put into the cache",
        lambda s: s.cache_misses.count,
    ),
    (
        "nv_cache_hit_duration_per_model",
        "counter",
        "Microseconds finding hits",
        lambda s: s.cache_hits.ns // 1000,
    ),
    (
        "nv_cache_miss_duration_per_model",
        "counter",
        "Microseconds finding misses",
        lambda s: s.cache_misses.ns // 1000,
    ),
    ("modelport_queue_bytes", "gauge", "Bytes of input in the queue", lambda s: s.pending_bytes),
    ("modelport_worker_restarts_total", "counter", "Workers that died", lambda s: s.restarts),
    ("modelport_worker_renewals_total", "counter", "Unfit workers replaced", lambda s: s.recycles),
    ("modelport_reruns_total", "counter", "Requests run again", lambda s: s.retries),
    ("modelport_deadline_refusals_total", "counter", "Refused as too late", lambda s: s.shed),
    ("modelport_deadline_misses_total", "counter", "Accepted, and too late", lambda s: s.late),
]
_LATENCIES: list[tuple[str, str, Callable[[Stats], Histogram]]] = [
    ("modelport_request_duration_seconds", "Time from queue to answer", lambda s: s.request),
    ("modelport_queue_duration_seconds", "Time in the queue", lambda s: s.queue),
    (
        "modelport_batch_duration_seconds",
        "Time that a worker took for a batch",
        lambda s: s.execution,
    ),
]
# By nvidia-smi's field: the name, what it is, and the size of nvidia-smi's unit.
_GAUGES = {
    "utilization.gpu": ("nv_gpu_utilization", "The share of time that it was busy", 0.01),
    "memory.total": ("nv_gpu_memory_total_bytes", "Its memory", 2**20),
    "memory.used": ("nv_gpu_memory_used_bytes", "What all processes hold of that", 2**20),
    "power.draw": ("nv_gpu_power_usage", "Watts", 1),
    "power.limit": ("nv_gpu_power_limit", "The most watts", 1),
}


def add_routes(routes: Router, context: ServerContext) -> None:
    reading: asyncio.Task[str] | None = None  # callers that come meanwhile share it

    async def metrics(exchange: Exchange) -> None:
        nonlocal reading
        engine, gpus = context.engine, ""
        if await engine.gpus():
            if reading is None or reading.done():
                reading = asyncio.create_task(in_thread(_gpu_text))
            gpus = await asyncio.shield(reading)
        respond(exchange, text(engine) + gpus)

    routes.add("GET", "/metrics", metrics, Area.STATISTICS)
    routes.add("GET", "/metrics/", metrics, Area.STATISTICS)


def respond(exchange: Exchange, page: str) -> None:
    exchange.respond(200, page.encode(errors="replace"), prometheus.CONTENT_TYPE)


def text(engine: Engine, names: Collection[str] = ()) -> str:
    """With `names`, only those metrics."""
    lines, shown = [], True
    for line in _lines(engine):
        if names and line.startswith("# HELP"):
            shown = line.split()[2] in names
        if shown:
            lines.append(f"{line}\n")
    return "".join(lines)


def _lines(engine: Engine) -> Iterator[str]:
    models = [(_model_labels(spec), stats) for spec, stats in engine.statistics()]
    for name, kind, description, read in _SINGLE:
        yield prometheus.heading(name, kind, description)
        yield from (prometheus.sample(name, labels, read(stats)) for labels, stats in models)
    yield prometheus.heading("nv_inference_request_failure", "counter", "Requests that failed")
    for labels, stats in models:
        for reason, count in stats.failures.items():
            yield prometheus.sample(
                "nv_inference_request_failure",
                (*labels[:-1], ("reason", reason), labels[-1]),
                count,
            )
    for name, description, pick in _LATENCIES:
        yield prometheus.heading(name, "histogram", description)
        for labels, stats in models:
            yield from prometheus.histogram(name, labels, pick(stats), 1e9)
    if engine.on_demand is not None:
        evictor = engine.on_demand.evictor
        for name, kind, description, value in (
            (
                "demand_loads_total",
                "counter",
                "Loads that a request caused",
                engine.on_demand.loads,
            ),
            (
                "evictions_total",
                "counter",
                "Models unloaded as idle or for room",
                evictor.evictions,
            ),
            ("memory_bytes", "gauge", "What counts against the budget", evictor.memory.total()),
        ):
            yield prometheus.heading(f"modelport_{name}", kind, description)
            yield prometheus.sample(f"modelport_{name}", (), value)
    for name, family in engine.metrics.families.items():
        yield prometheus.heading(name, family.type, family.description)
        yield from (
            prometheus.sample(name, labels, value) for labels, value in family.values.items()
        )
        for labels, histogram in family.histograms.items():
            yield from prometheus.histogram(name, labels, histogram, 1)


def _model_labels(spec: ModelSpec) -> Labels:
    """As in Triton, a config's `metric_tags` become labels, with `_` in front."""
    tags = [(f"_{key}", value) for key, value in spec.config["metric_tags"].items()]
    own = sorted(tag for tag in tags if LABEL_NAME.fullmatch(tag[0]))
    return (*own, ("model", spec.name), ("version", version_name(spec)))


def _gpu_text() -> str:
    """Blocks."""
    return "".join(f"{line}\n" for line in _gpu_lines(machine.read_gpus("uuid", *_GAUGES)))


def _gpu_lines(rows: list[list[str]]) -> Iterator[str]:
    for place, (name, description, unit) in enumerate(_GAUGES.values() if rows else (), 1):
        yield prometheus.heading(name, "gauge", description)
        for row in rows:
            with contextlib.suppress(ValueError):  # some GPUs say `[N/A]`
                value = round(float(row[place]) * unit, 6)
                yield prometheus.sample(name, (("gpu_uuid", row[0]),), value)

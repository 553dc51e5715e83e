"""The server's own metrics under TorchServe's names, and the page that shows all."""

import asyncio
import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import parse_qs

from modelport.protocols import metrics
from modelport.protocols.torchserve.middleware import STATUSES
from modelport.system import machine
from modelport.system.tasks import in_thread
from modelport.torchserve.management import description
from modelport.torchserve.metrics.metrics_config import MetricsConfig
from modelport.torchserve.metrics.samples import HOSTNAME, Sink
from modelport.torchserve.registry import TorchServeRegistry
from modelport.torchserve.version import RegisteredVersion
from modelport.transport.auth.policy import Area
from modelport.transport.exchange import Exchange
from modelport.transport.http.router import Router

Reading = tuple[str, tuple[str, ...], float]  # a name, its dimensions but the host's, a number


class TorchServeMetrics:
    """Requests only add to counts. `collect` turns those into samples."""

    def __init__(
        self, registry: TorchServeRegistry, declared: MetricsConfig, log: Sink | None
    ) -> None:
        """With a `log`, samples go there and the page stays empty, as in TorchServe."""
        self.statuses = [0] * STATUSES
        self._registry = registry
        self._declared = declared.server
        self._exposed = log is None
        self._reported: set[int] = set()  # the workers whose load time has been
        registry.before_leaving = lambda gone: self._report(_requests(gone))
        samples = registry.engine.samples
        self._sink = log or samples.expose
        samples.configure(declared.handlers, registry.config.model_metrics_auto_detect, self._sink)
        for name, each in (declared.server | declared.handlers).items() if self._exposed else ():
            samples.announce(name, each)

    def add_routes(self, routes: Router) -> None:
        routes.add("GET", "/metrics/?", self._page, Area.STATISTICS)

    def collect(self) -> None:
        self._report(self._readings())

    async def watch_host(self, interval: float) -> None:
        host = HostMetrics()
        while True:
            self._report(await in_thread(host.read, self._registry.gpus))
            await asyncio.sleep(interval)

    def _page(self, exchange: Exchange) -> None:
        text = ""
        if self._exposed:
            self.collect()
            query = exchange.head.target.partition(b"?")[2].decode(errors="replace")
            text = metrics.text(self._registry.engine, parse_qs(query).get("name[]", ()))
        metrics.respond(exchange, text)

    def _report(self, readings: Iterable[Reading]) -> None:
        for name, values, number in readings:
            declared = self._declared.get(name)
            if declared is not None and len(declared[2]) == len(values) + 1:
                labels = tuple(zip(declared[2], (*values, HOSTNAME), strict=True))
                self._sink(name, declared, labels, number, None)

    def _readings(self) -> Iterator[Reading]:
        """Counters give what they have grown by."""
        for status, count in enumerate(self.statuses):
            if count:
                self.statuses[status] = 0
                yield (
                    f"Requests{status // 100 if status // 100 in (2, 4) else 5}XX",
                    ("Host",),
                    count,
                )
        requests = [reading for each in self._registry for reading in _requests(each)]
        yield from requests
        if requests:
            yield "WorkerThreadTime", ("Host",), self._overhead() / 1e6
        workers = [(r, i) for r in self._registry if r.scheduler for i in r.scheduler.workers]
        for each, instance in workers:
            if instance.number not in self._reported:
                name = f"W-{description.worker_id(instance)}-{each.name}_{each.version}"
                yield "WorkerLoadTime", (name, "Host"), round(instance.load_seconds * 1e3)
        self._reported = {instance.number for _, instance in workers}

    def _overhead(self) -> float:
        """The mean time of a request that was neither in its queue nor in its worker."""
        total: float = 0
        count = 0
        for stats in (each.scheduler.counts for each in self._registry if each.scheduler):
            spent = stats.compute.input_ns + stats.compute.infer_ns + stats.compute.output_ns
            total += stats.request.total - stats.queue.total - spent
            count += stats.request.count
        return max(0, total) / max(1, count)


def _requests(each: RegisteredVersion) -> Iterator[Reading]:
    for version, tally in zip(("default", each.version), each.meter.read(), strict=True):
        labels = each.name, version
        if tally.requests:
            yield "ts_inference_requests_total", labels, tally.requests
        if tally.answered:
            yield "ts_inference_latency_microseconds", labels, tally.latency / 1e3
            yield "ts_queue_latency_microseconds", labels, tally.queued / 1e3
            yield "QueueTime", ("Host",), tally.queued / tally.answered / 1e6


class HostMetrics:
    def __init__(self) -> None:
        self._idle = self._all = 0  # ticks of the processors, at the last reading

    def read(self, gpus: int) -> list[Reading]:
        """Blocks. What this machine cannot tell is left out."""
        readings: list[Reading] = []
        for source in (self._processors(), _memory(), _disk()):
            with contextlib.suppress(OSError, KeyError, ZeroDivisionError):
                readings += [(name, ("Host",), round(value, 1)) for name, value in source]
        readings += _gpus() if gpus else ()
        return readings

    def _processors(self) -> Iterator[tuple[str, float]]:
        ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
        idle, every = ticks[3] + ticks[4] - self._idle, sum(ticks) - self._all
        self._idle, self._all = self._idle + idle, self._all + every
        yield "CPUUtilization", 100 - 100 * idle / max(1, every)


def _memory() -> Iterator[tuple[str, float]]:
    sizes = dict(re.findall(r"(\w+): +([0-9]+) kB", Path("/proc/meminfo").read_text()))
    total, free = int(sizes["MemTotal"]) / 1024, int(sizes["MemAvailable"]) / 1024
    yield "MemoryUsed", total - free
    yield "MemoryAvailable", free
    yield "MemoryUtilization", 100 - 100 * free / total


def _disk() -> Iterator[tuple[str, float]]:
    usage = shutil.disk_usage("/")
    yield "DiskUsage", usage.used / 2**30
    yield "DiskAvailable", usage.free / 2**30
    yield "DiskUtilization", 100 * usage.used / (usage.used + usage.free)


def _gpus() -> Iterator[Reading]:
    for row in machine.read_gpus("index", "utilization.gpu", "memory.used", "memory.total"):
        with contextlib.suppress(ValueError, ZeroDivisionError):  # some GPUs say `[N/A]`
            number, busy, used, total = map(int, row)
            labels = "Host", str(number)
            yield "GPUUtilization", labels, busy
            yield "GPUMemoryUsed", labels, used
            yield "GPUMemoryUtilization", labels, round(100 * used / total, 1)

"""The machine's processors, memory, disk and GPUs, as TorchServe reports them."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from modelport.system import machine

Reading = tuple[str, tuple[str, ...], float]  # a name, its dimensions but the host's, a number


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

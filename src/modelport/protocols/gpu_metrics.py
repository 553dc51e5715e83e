"""The GPUs' load, memory and power, under Triton's names."""

import contextlib
from collections.abc import Iterator

from modelport.codecs import prometheus
from modelport.system import machine

# By nvidia-smi's field: the name, what it is, and the size of nvidia-smi's unit.
_GAUGES = {
    "utilization.gpu": ("nv_gpu_utilization", "The share of time that it was busy", 0.01),
    "memory.total": ("nv_gpu_memory_total_bytes", "Its memory", 2**20),
    "memory.used": ("nv_gpu_memory_used_bytes", "What all processes hold of that", 2**20),
    "power.draw": ("nv_gpu_power_usage", "Watts", 1),
    "power.limit": ("nv_gpu_power_limit", "The most watts", 1),
}


def text() -> str:
    """Blocks."""
    return "".join(f"{line}\n" for line in _lines(machine.read_gpus("uuid", *_GAUGES)))


def _lines(rows: list[list[str]]) -> Iterator[str]:
    for place, (name, description, unit) in enumerate(_GAUGES.values() if rows else (), 1):
        yield prometheus.heading(name, "gauge", description)
        for row in rows:
            with contextlib.suppress(ValueError):  # some GPUs say `[N/A]`
                value = round(float(row[place]) * unit, 6)
                yield prometheus.sample(name, (("gpu_uuid", row[0]),), value)

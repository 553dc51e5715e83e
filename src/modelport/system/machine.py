"""Count this machine's cores and GPUs."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# In a process of its own, so that the server never loads the CUDA driver.
_COUNT_GPUS = """
import ctypes
try:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    print(0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value)
except OSError:
    print(0)
"""


def cores(root: Path = Path("/")) -> int:
    """The usable cores, by affinity and a container's quota, beyond which threads are throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *(round(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroup and of each above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        top, cgroup = (
            root / "sys/fs/cgroup" / ("cpu" if controllers else ""),
            Path(path.lstrip("/")),
        )
        for group in (cgroup, *cgroup.parents):
            words = " ".join(_text(top / group / name) for name in files).split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_gpus(*fields: str) -> list[list[str]]:
    """A row for each GPU, by nvidia-smi's names for the `fields`; none if that fails. Blocks."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = ([cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def count_gpus() -> int:
    """The driver's own count, which respects CUDA_VISIBLE_DEVICES."""
    command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return int(output) if output.strip().isdigit() else 0

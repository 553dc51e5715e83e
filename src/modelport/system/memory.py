"""Measure what a server's processes hold, and what the machine has left. Linux only.

This reads /proc itself. psutil knows no cgroup limits, adds 2 MB to an idle server, and scans every
process to find one's children: 2.7 ms against 0.3 ms for each worker on a quiet machine.
"""

import contextlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_FIELD = re.compile(rb"^(Pss|Private_Clean|Private_Dirty): +([0-9]+) kB", re.MULTILINE)
# A container's limit, its use, its statistics and their prefix, in cgroups 2 and 1.
_NEW, _OLD = "/sys/fs/cgroup/memory.", "/sys/fs/cgroup/memory/memory."
_GROUPS = (
    (f"{_NEW}max", f"{_NEW}current", f"{_NEW}stat", ""),
    (f"{_OLD}limit_in_bytes", f"{_OLD}usage_in_bytes", f"{_OLD}stat", "total_"),
)
_PAGE_CACHE = ("active_file", "inactive_file")


class MemoryUsage(NamedTuple):
    """The memory of some processes, in bytes."""

    share: int  # the proportional set size, in which a page that is shared counts once over all
    private: int  # what ending the processes would free


def is_measurable() -> bool:
    return Path("/proc/self/smaps").exists()


def measure(pids: Iterable[int]) -> MemoryUsage:
    """Sum the processes' memory, blocking for a few milliseconds each. One that is gone has 0."""
    share = private = 0
    for pid in pids:
        for name, size in _FIELD.findall(_maps(pid)):
            if name == b"Pss":
                share += int(size) << 10
            else:
                private += int(size) << 10
    return MemoryUsage(share, private)


def with_descendants(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        yield pid
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                children = Path(f"/proc/{pid}/task/{thread}/children").read_text().split()
                yield from with_descendants(map(int, children))


def _maps(pid: int) -> bytes:
    for name in ("smaps_rollup", "smaps"):  # some sandboxes lack the first
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def unshared(pid: int) -> int:
    """What a process holds, less the files that it has mapped. Quick, and 0 if it is not known."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * mmap.PAGESIZE


@cache
def total() -> int:
    """The machine's memory, or the container's if that is less. 0 if it is not known."""
    machine = _field("/proc/meminfo", "MemTotal:") << 10
    return min([machine, *filter(None, (_field(files[0]) for files in _GROUPS))])


def available() -> int:
    """What can yet be taken before the kernel ends a process."""
    amounts = [_field("/proc/meminfo", "MemAvailable:") << 10]
    amounts[0] += _field("/proc/meminfo", "SwapFree:") << 10
    for maximum, used, statistics, prefix in _GROUPS:
        if limit := _field(maximum):
            files = sum(_field(statistics, prefix + name) for name in _PAGE_CACHE)
            amounts.append(limit - _field(used) + files)
    return min(amounts)


def set_oom_score(pid: int, first: bool) -> None:
    """Set whether the kernel should end this process `first`, if memory runs out."""
    with contextlib.suppress(OSError):
        inherited = Path("/proc/self/oom_score_adj").read_text()
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000" if first else inherited)


def _field(path: str, name: str = "") -> int:
    """The number that follows `name` at the start of a line, or 0."""
    try:
        match = re.search(rf"^{name}\s*\b([0-9]+)", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(match[1]) if match else 0

"""Measure what a server's processes hold. Linux only."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_FIELD = re.compile(rb"^(Pss|Private_Clean|Private_Dirty): +([0-9]+) kB", re.MULTILINE)


class Usage(NamedTuple):
    """In bytes."""

    share: int  # the proportional set size, in which a page that is shared counts once over all
    private: int  # what ending the processes would free


def is_measurable() -> bool:
    return Path("/proc/self/smaps").exists()


def measure(pids: Iterable[int]) -> Usage:
    """Blocks for a few milliseconds for each process. One that is gone holds nothing."""
    share = private = 0
    for pid in pids:
        for name, size in _FIELD.findall(_maps(pid)):
            if name == b"Pss":
                share += int(size) << 10
            else:
                private += int(size) << 10
    return Usage(share, private)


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

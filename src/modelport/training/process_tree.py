"""The processes of a job: which of them a signal should go to.

It reads /proc itself. Every job scans the processes at its end, which took 1.5 ms for 83 of them;
psutil took 5.2 ms, after 8 ms to import it. The first scan may also run in a signal handler.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_RANK = re.compile(rb"(^|\0)(TORCHELASTIC_RUN_ID|OMPI_COMM_WORLD_RANK)=")
_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Keep a process that a script leaves behind as our descendant. Linux only."""
    _prctl(_SET_SUBREAPER, 1)


def end_with_parent() -> None:
    _prctl(_SET_DEATH_SIGNAL, int(signal.SIGTERM))


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


class ProcessTree:
    """A snapshot of our living descendants, and of processes with `mark` in their environment."""

    def __init__(self, mark: bytes = b"") -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        for pid, parent in _by_proc() if sys.platform == "linux" else _by_ps():
            self._children[parent].append(pid)
        self.all = set(self._below(os.getpid()))
        if mark:  # those that a login began, under an sshd that is not ours
            everyone = [pid for pids in self._children.values() for pid in pids]
            self.all |= {pid for pid in everyone if mark in _environment(pid)}

    def ranks(self) -> list[int]:
        ranks = {pid for pid in self.all if _RANK.search(_environment(pid))}
        inner = {child for pid in ranks for child in self._below(pid)}
        return sorted(ranks - inner)

    def to_stop(self, pid: int) -> Iterator[int]:
        """Yield the processes that have work to save, and not helpers such as data loaders.

        A shell passes no signal on, and torchrun and mpirun give their ranks only seconds.
        """
        below = set(self._below(pid))
        is_rank = _RANK.search(_environment(pid))
        if _is_shell(pid):
            yield pid
            inner = self._children[pid]
        elif is_rank or not (inner := [rank for rank in self.ranks() if rank in below]):
            yield pid
            return
        for each in inner:
            yield from self.to_stop(each)

    def _below(self, pid: int) -> Iterator[int]:
        for child in self._children.get(pid, ()):
            yield child
            yield from self._below(child)


def _by_proc() -> Iterator[tuple[int, int]]:
    """Each living process, and its parent."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z" or len(os.listdir(f"/proc/{name}/task")) > 1:
                yield int(name), int(parent)


def _by_ps() -> Iterator[tuple[int, int]]:
    with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat="], stdout=subprocess.PIPE) as ps:
        rows = [line.split() for line in ps.communicate()[0].splitlines()]
    for pid, parent, state in rows:
        if int(pid) != ps.pid and not state.startswith(b"Z"):
            yield int(pid), int(parent)


def _environment(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return b""


def _is_shell(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")) in _SHELLS
    except OSError:
        return False

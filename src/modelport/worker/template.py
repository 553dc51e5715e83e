"""A process that imports a framework once, and forks a worker whenever the server asks.

It is the workers' parent, so it reports how each ended, and kills them all if the server dies.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys

from modelport.core.forking import EXITED, FORK, KILL, MESSAGE
from modelport.worker import loop

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(control_fd: int, modules: list[str]) -> None:
    # Service managers signal every process at once. The server drains, then stops us.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    for module in modules:
        with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
            importlib.import_module(module)
    if modules and not _safe_to_fork():
        os.execv(sys.executable, [sys.executable, "-u", sys.argv[0], str(control_fd)])
    gc.freeze()  # so that collections in a worker leave the shared pages shared

    fds = _fork_on_request(socket.socket(fileno=control_fd))
    if fds is None:
        os._exit(0)
    del sys.argv[1:]
    os.register_at_fork(after_in_child=_restore_signals)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    loop.main(*fds)


def _safe_to_fork() -> bool:
    """A fork loses every other thread. OpenBLAS stops its own before a fork, hence the trial."""
    if not os.path.isdir("/proc/self/task"):
        return False
    pid = os.fork()
    if pid == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) == 1


def _restore_signals() -> None:
    """Processes that a model forks must still end when it terminates them."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _fork_on_request(control: socket.socket) -> list[int] | None:
    """Return a worker's descriptors in that worker, and None in the template when it is over."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: dict[int, int] = {}  # the server's number for a worker: its pid
    with control, woken, waker, contextlib.suppress(ConnectionError):
        while True:
            readable, _, _ = select.select([control, woken], [], [])
            if woken in readable:
                woken.recv(4096)
                _reap(workers, control)
            if control not in readable:
                continue
            data, fds, _, _ = socket.recv_fds(control, MESSAGE.size, 2)
            if not data:
                break
            kind, worker, _ = MESSAGE.unpack(data)
            if kind == KILL and worker in workers:
                _kill(workers[worker])
            elif kind == FORK:
                pid = os.fork()
                if pid == 0:
                    signal.set_wakeup_fd(-1)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    os.setpgid(0, 0)
                    return fds
                workers[worker] = pid
                for fd in fds:
                    os.close(fd)
    for pid in workers.values():
        _kill(pid)
        os.waitpid(pid, 0)
    return None


def _reap(workers: dict[int, int], control: socket.socket) -> None:
    for worker, pid in list(workers.items()):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            del workers[worker]
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # whatever the model started
            control.sendall(MESSAGE.pack(EXITED, worker, os.waitstatus_to_exitcode(status)))


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # a worker that was just forked leads no group yet
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)

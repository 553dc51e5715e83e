"""Start and end worker processes, by way of templates that have imported their framework."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence

from modelport.core.runtime_table import RUNTIMES
from modelport.engine.workers import prestart
from modelport.formats.environments import Environment
from modelport.ipc.fork_protocol import FORK, FORKED, KILL, MESSAGE


def _ending(code: int) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


ORPHANED = "lost its parent process"
KILLED = _ending(-signal.SIGKILL)  # which is how the kernel reclaims memory


class WorkerProcess:
    """A worker. `exited` gets a phrase that says how it ended."""

    def __init__(self, kill: Callable[[], None]) -> None:
        self.kill = kill
        self.pid: int | None = None  # from when it has been forked
        self.exited: asyncio.Future[str] = asyncio.get_running_loop().create_future()


class ForkServer:
    def __init__(
        self, python: Sequence[str], modules: tuple[str, ...], environment: dict[str, str]
    ) -> None:
        self._process, self._control = prestart.spawn(python, modules, environment)
        self.pid = self._process.pid
        self._workers: dict[int, WorkerProcess] = {}
        self._numbers = itertools.count(1)
        self.alive = True
        asyncio.get_running_loop().add_reader(self._control.fileno(), self._read)

    def fork(self, fds: list[int]) -> WorkerProcess:
        number = next(self._numbers)
        process = self._workers[number] = WorkerProcess(lambda: self._send(KILL, number, []))
        self._send(FORK, number, fds)
        return process

    async def close(self) -> None:
        """The template kills its workers as it leaves."""
        self._disconnect()
        for _ in range(200):
            if self._process.poll() is not None:
                return
            await asyncio.sleep(0.005)
        self._process.kill()  # it is still importing, and so has no workers
        self._process.wait()

    def _send(self, kind: int, number: int, fds: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # `_read` finds it gone
            if self.alive:
                socket.send_fds(self._control, [MESSAGE.pack(kind, number, 0)], fds)

    def _read(self) -> None:
        try:
            data = self._control.recv(MESSAGE.size, socket.MSG_WAITALL)
        except ConnectionError:
            data = b""
        if len(data) < MESSAGE.size:
            self._disconnect()
            return
        kind, number, code = MESSAGE.unpack(data)
        if kind == FORKED and code > 0:
            self._workers[number].pid = code
            return
        if kind == FORKED:
            self._workers.pop(number).exited.set_result(f"could not begin ({os.strerror(-code)})")
            return
        self._workers.pop(number).exited.set_result(_ending(code))

    def _disconnect(self) -> None:
        if self.alive:
            self.alive = False
            asyncio.get_running_loop().remove_reader(self._control.fileno())
            with contextlib.suppress(OSError):  # a fork of our program may hold the socket too
                self._control.shutdown(socket.SHUT_RDWR)
            self._control.close()
            for process in self._workers.values():
                process.exited.set_result(ORPHANED)
            self._workers.clear()


class ForkServers:
    """One template for each framework and thread count."""

    def __init__(self, own: Environment | None = None, many_models: bool = False) -> None:
        """Workers run in the server's Python environment, or in a model's `own`."""
        self._many_models = many_models
        self._python = own.python if own else (sys.executable,)
        self._variables = own.variables if own else os.environ
        self._fork_servers: dict[tuple[object, ...], ForkServer] = {}

    async def fork(self, runtime: str, threads: int, forced: bool, fds: list[int]) -> WorkerProcess:
        modules = RUNTIMES[runtime].preload
        if self._many_models and "sklearn.base" in modules:
            modules += ("modelport.runtimes.tabular.preload",)
        key = (modules, threads, forced)
        old = fork_server = self._fork_servers.get(key)
        if fork_server is None or not fork_server.alive:
            environment = prestart.environment(self._variables, threads, forced)
            fork_server = self._fork_servers[key] = ForkServer(self._python, modules, environment)
        if old is not None and old is not fork_server:
            await old.close()
        return fork_server.fork(fds)

    def pids(self) -> list[int]:
        return [fork_server.pid for fork_server in self._fork_servers.values()]

    async def close(self) -> None:
        await asyncio.gather(*(fork_server.close() for fork_server in self._fork_servers.values()))
        self._fork_servers.clear()

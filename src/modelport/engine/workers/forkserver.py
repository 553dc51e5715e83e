"""Start and end worker processes, by way of fork servers that have imported their framework."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Sequence

from modelport.core.errors import SetupError
from modelport.core.runtime_table import RUNTIMES
from modelport.engine.workers import prestart
from modelport.formats.environments import Environment
from modelport.ipc.fork_protocol import FORK, FORKED, KILL, MESSAGE
from modelport.system.children import ExitStatus
from modelport.system.tasks import until


class WorkerExitedError(SetupError):
    """A worker's process ended before it had loaded its model."""


class WorkerProcess:
    """A process that a fork server forks."""

    def __init__(self, kill: Callable[[], None]) -> None:
        self.kill = kill
        self.pid: int | None = None  # from when it has been forked
        self.exited: asyncio.Future[ExitStatus] = asyncio.get_running_loop().create_future()


class ForkServer:
    """A process that has imported a framework, and forks a worker in milliseconds."""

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
        """End the fork server, which kills its workers as it exits."""
        self._disconnect()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await until(lambda: self._process.poll() is not None)
                return
        self._process.kill()  # it is still importing, and so has no workers
        self._process.wait()

    def _send(self, message_type: int, number: int, fds: list[int]) -> None:
        with contextlib.suppress(ConnectionError):  # `_read` finds it gone
            if self.alive:
                socket.send_fds(self._control, [MESSAGE.pack(message_type, number, 0)], fds)

    def _read(self) -> None:
        try:
            data = self._control.recv(MESSAGE.size, socket.MSG_WAITALL)
        except ConnectionError:
            data = b""
        if len(data) < MESSAGE.size:
            self._disconnect()
            return
        message_type, number, code = MESSAGE.unpack(data)
        if message_type == FORKED and code > 0:
            self._workers[number].pid = code
            return
        if message_type == FORKED:
            self._workers.pop(number).exited.set_result(ExitStatus(None, -code))
            return
        self._workers.pop(number).exited.set_result(ExitStatus(code))

    def _disconnect(self) -> None:
        if self.alive:
            self.alive = False
            asyncio.get_running_loop().remove_reader(self._control.fileno())
            with contextlib.suppress(OSError):  # a fork of our program may hold the socket too
                self._control.shutdown(socket.SHUT_RDWR)
            self._control.close()
            for process in self._workers.values():
                process.exited.set_result(ExitStatus(None))
            self._workers.clear()


class ForkServers:
    """One fork server for each framework and thread count."""

    def __init__(self, environment: Environment | None = None, many_models: bool = False) -> None:
        """Workers run in the server's Python environment, or in a model's `environment`."""
        self._many_models = many_models
        self._python = environment.python if environment else (sys.executable,)
        self._variables = environment.variables if environment else os.environ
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

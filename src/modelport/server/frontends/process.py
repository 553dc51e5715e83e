"""A front-end process: serve the connections that it is handed, until it is stopped."""

import asyncio
import contextlib
import logging
import pickle
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from modelport.server import run
from modelport.system.children import Channel
from modelport.system.tasks import BackgroundTasks
from modelport.transport.body_budget import DEFAULT_SIZE, BodyBudget
from modelport.transport.connections import ConnectionManager
from modelport.transport.limits import ConnectionLimits
from modelport.transport.listener import Connect

if TYPE_CHECKING:
    from ssl import SSLContext


class Frontend(NamedTuple):
    """What a front-end process serves: by port, how to make a connection, and its TLS."""

    ports: Mapping[str, tuple[Connect, "SSLContext | None"]]
    start: Callable[[], Awaitable[None]] | None
    close: Callable[[], Awaitable[None]]


Setup = Callable[[Channel], Frontend]


async def child_main(channel: Channel, handoff_socket: int) -> None:
    await _Process(socket.socket(fileno=handoff_socket)).run(channel)


def queued_connections(handoff_socket: socket.socket) -> Iterator[tuple[str, socket.socket]]:
    """Take the connections that wait in a non-blocking socket, each with the name of its port."""
    with contextlib.suppress(OSError):  # the socket is empty
        while (message := socket.recv_fds(handoff_socket, 64, 1))[0]:
            for descriptor in message[1]:
                yield message[0].decode(), socket.socket(fileno=descriptor)


class _LogForwarder(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.INFO)
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = "log", record.levelno, self.format(record)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._channel.send, *message)


class _Process:
    def __init__(self, handoff_socket: socket.socket) -> None:
        handoff_socket.setblocking(False)
        self._handoff_socket = handoff_socket
        self._managers: dict[str, ConnectionManager] = {}
        self._adopting = BackgroundTasks()
        self._started = asyncio.Event()

    async def run(self, channel: Channel) -> None:
        handler = _LogForwarder(channel)
        logging.basicConfig(handlers=[handler], level=logging.INFO, format="%(message)s")
        built, stopping = asyncio.Event(), asyncio.Event()

        def build(pickled: bytes) -> None:
            setup: Setup
            limits: ConnectionLimits
            setup, limits = pickle.loads(pickled)
            self._frontend = setup(channel)  # at once, since it adds the handlers of what follows
            bodies = BodyBudget(limits.max_body_memory or DEFAULT_SIZE)
            self._managers = {
                name: ConnectionManager(limits, bodies) for name in self._frontend.ports
            }
            built.set()

        channel.on("open", build)
        channel.on("drain", self._drain)
        channel.on("stop", stopping.set)
        channel.on_close(built.set)
        channel.on_close(stopping.set)
        await channel.open()
        await built.wait()
        if not self._managers:
            return
        if self._frontend.start is not None:
            await self._frontend.start()
        for manager in self._managers.values():
            manager.check_timeouts()
        run.schedule_gc()
        asyncio.get_running_loop().add_reader(self._handoff_socket, self._receive)
        self._started.set()
        channel.send("ready")

        await stopping.wait()
        await self._frontend.close()
        for manager in self._managers.values():
            manager.close()
        await asyncio.sleep(0)  # for the last lines of the log
        channel.close()
        await channel.closed

    async def _drain(self) -> None:
        await self._started.wait()
        self._receive()
        await asyncio.gather(*(manager.drain() for manager in self._managers.values()))

    def _receive(self) -> None:
        for port, connection in queued_connections(self._handoff_socket):
            self._adopting.start(self._adopt(port, connection))

    async def _adopt(self, port: str, connection: socket.socket) -> None:
        (connect, tls), manager = self._frontend.ports[port], self._managers[port]
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connect(manager),
                connection,
                ssl=tls,
                ssl_handshake_timeout=manager.limits.stall_timeout if tls else None,
            )
        except OSError:  # a handshake that failed
            connection.close()

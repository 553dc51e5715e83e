"""A front's life: take the connections that it is dealt, until the main process says stop."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import uvloop

from modelport.core.allocator import keep_freed_memory
from modelport.server import run
from modelport.server.frontends.channel import Channel
from modelport.transport.body_budget import DEFAULT_SIZE, BodyBudget
from modelport.transport.connections import ConnectionManager
from modelport.transport.limits import ConnectionLimits
from modelport.transport.listener import Connect

if TYPE_CHECKING:
    from ssl import SSLContext


class Opened(NamedTuple):
    doors: Mapping[str, tuple[Connect, "SSLContext | None"]]
    start: Callable[[], Awaitable[None]] | None
    close: Callable[[], Awaitable[None]]


Opener = Callable[[Channel], Opened]


def main(link: int, handoff_socket: int, memory: int) -> None:
    keep_freed_memory()
    uvloop.run(_Front(socket.socket(fileno=handoff_socket)).run(socket.socket(fileno=link), memory))


class _Log(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.INFO)
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = "log", record.levelno, self.format(record)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._channel.send, *message)


class _Front:
    def __init__(self, handoff_socket: socket.socket) -> None:
        handoff_socket.setblocking(False)
        self._handoff_socket = handoff_socket
        self._lobbies: dict[str, ConnectionManager] = {}
        self._adopting: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()

    async def run(self, link: socket.socket, memory: int) -> None:
        loop, channel = asyncio.get_running_loop(), Channel(memory, main=False)
        os.close(memory)
        logging.basicConfig(handlers=[_Log(channel)], level=logging.INFO, format="%(message)s")
        built, stopping = asyncio.Event(), asyncio.Event()

        def build(setup: bytes) -> None:
            opener: Opener
            limits: ConnectionLimits
            opener, limits = pickle.loads(setup)
            self._opened = opener(channel)  # at once, since it adds the handlers of what follows
            bodies = BodyBudget(limits.max_body_memory or DEFAULT_SIZE)
            self._lobbies = {name: ConnectionManager(limits, bodies) for name in self._opened.doors}
            built.set()

        channel.on("open", build)
        channel.on("drain", self._drain)
        channel.on("stop", stopping.set)
        channel.on_close(built.set)
        channel.on_close(stopping.set)
        await channel.open(link)
        await built.wait()
        if not self._lobbies:
            return
        if self._opened.start is not None:
            await self._opened.start()
        for manager in self._lobbies.values():
            manager.sweep()
        run.pace()
        loop.add_reader(self._handoff_socket, self._receive)
        self._started.set()
        channel.send("ready")

        await stopping.wait()
        await self._opened.close()
        for manager in self._lobbies.values():
            manager.close()
        await asyncio.sleep(0)  # for the last lines of the log
        channel.close()
        await channel.closed

    async def _drain(self) -> None:
        await self._started.wait()
        self._receive()
        await asyncio.gather(*(manager.drain() for manager in self._lobbies.values()))

    def _receive(self) -> None:
        with contextlib.suppress(OSError):  # at last, that nothing is left
            while (dealt := socket.recv_fds(self._handoff_socket, 64, 1))[0]:
                for number in dealt[1]:
                    adopting = self._adopt(dealt[0].decode(), socket.socket(fileno=number))
                    self._adopting.add(task := asyncio.create_task(adopting))
                    task.add_done_callback(self._adopting.discard)

    async def _adopt(self, port_name: str, connection: socket.socket) -> None:
        (connect, tls), manager = self._opened.doors[port_name], self._lobbies[port_name]
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connect(manager),
                connection,
                ssl=tls,
                ssl_handshake_timeout=manager.limits.stall_timeout if tls else None,
            )
        except OSError:  # a handshake that failed
            connection.close()

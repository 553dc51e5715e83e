"""The connections to each server. There are as many as requests need, so none ever queues."""

import asyncio
import os
import ssl
from functools import partial

from modelport.system import clock
from modelport.system.tasks import BackgroundTasks
from modelport.transport.client.connect import Origin, connect
from modelport.transport.client.connection import ClientConnection
from modelport.transport.client.request import ClientRequest
from modelport.transport.io_batching import IOBatcher

_TICK = 0.25  # one timer serves every connection (benchmark `w6`)


class ConnectionPool:
    """The connections to one origin."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._connecting = BackgroundTasks()
        self.io = IOBatcher()
        self.all: set[ClientConnection] = set()
        self.idle: dict[ClientConnection, None] = {}  # last in, first out, so spare ones expire

    def send(self, request: ClientRequest) -> None:
        """Send on an idle connection, or a new one. No callback runs before this returns."""
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.transport.is_closing():
                connection.send(request)
                return
        self.connect(request)

    def connect(self, request: ClientRequest) -> None:
        request.connecting = self._connecting.start(self._connect(request))

    def forget(self, connection: ClientConnection) -> None:
        self.all.discard(connection)
        self.idle.pop(connection, None)

    async def _connect(self, request: ClientRequest) -> None:
        try:
            async with asyncio.timeout(request.timeout):
                factory = partial(ClientConnection, self)
                connection = await connect(self._origin, factory, request.timeout)
            if connection.transport.is_closing():
                raise ConnectionError("it closed the connection")
        except (OSError, UnicodeError) as error:
            request.connecting = None
            timed_out = isinstance(error, TimeoutError)
            request.fail_to_connect(f"could not be reached: {reason(error)}", timed_out)
        else:
            request.connecting = None
            self.all.add(connection)
            connection.send(request)


class ConnectionPools:
    """A pool for each origin, and one timer for all timeouts. It runs from `start` to `close`."""

    def __init__(self) -> None:
        self._pools: dict[Origin, ConnectionPool] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused = 0  # what the pause meter showed at the last tick

    def to(self, origin: Origin) -> ConnectionPool:
        return self._pools.setdefault(origin, ConnectionPool(origin))

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer, now = loop.call_later(_TICK, self.start), loop.time()
        paused = clock.pause_meter().paused_ns()
        pause, self._paused = (paused - self._paused) / 1e9, paused
        for connection in self._connections():
            if connection.request is not None:  # whose response may be waiting unread
                connection.deadline += pause
            if connection.deadline < now:
                connection.expire()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for connection in self._connections():
            connection.drop()

    def _connections(self) -> list[ClientConnection]:
        return [connection for pool in self._pools.values() for connection in pool.all]


def reason(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.partition(',')[0]})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, TimeoutError):
        return "connecting timed out"
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else getattr(error, "strerror", None) or str(error)

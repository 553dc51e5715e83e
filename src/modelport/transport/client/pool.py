"""The connections to each server. There are as many as requests need, so none ever queues."""

import asyncio
import os
import ssl
from abc import ABC, abstractmethod
from functools import partial

from modelport.system import clock
from modelport.transport.client import connect
from modelport.transport.client.connect import Origin
from modelport.transport.client.connection import ClientConnection

_TICK = 0.25  # one timer serves every connection (benchmark `w6`)


class ClientRequest(ABC):
    """One request and its answer. It ends once: with `finish`, with `fail`, or by `cancel`."""

    __slots__ = ("connection", "dialing", "message", "timeout")

    def __init__(self, message: bytes, timeout: float) -> None:
        """`message` is the whole request. `timeout` is for connecting, and for each read."""
        self.message = message
        self.timeout = timeout
        self.connection: ClientConnection | None = None
        self.dialing: asyncio.Task[None] | None = None

    def cancel(self) -> None:
        if self.connection is not None:
            self.connection.drop()
        elif self.dialing is not None:
            self.dialing.cancel()

    @abstractmethod
    def receive_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...

    @abstractmethod
    def receive(self, data: bytes) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def fail(self, what: str, late: bool) -> None:
        """`what` is what the server did, with no address in it."""

    def fail_to_connect(self, what: str, late: bool) -> None:
        """As `fail`, for a request that was never sent."""
        self.fail(what, late)


class ConnectionPool:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._dialing: set[asyncio.Task[None]] = set()
        self.all: set[ClientConnection] = set()
        self.idle: dict[
            ClientConnection, None
        ] = {}  # the last is used first, so that spare ones expire

    def send(self, trip: ClientRequest) -> None:
        """None of the trip's methods is called before this returns."""
        while self.idle:
            connection = self.idle.popitem()[0]
            if not connection.transport.is_closing():
                connection.carry(trip)
                return
        self.dial(trip)

    def dial(self, trip: ClientRequest) -> None:
        trip.dialing = task = asyncio.create_task(self._dial(trip))
        self._dialing.add(task)
        task.add_done_callback(self._dialing.discard)

    def forget(self, connection: ClientConnection) -> None:
        self.all.discard(connection)
        self.idle.pop(connection, None)

    async def _dial(self, trip: ClientRequest) -> None:
        try:
            async with asyncio.timeout(trip.timeout):
                connection = await connect.connect(
                    self._origin, partial(ClientConnection, self), trip.timeout
                )
            if connection.transport.is_closing():
                raise ConnectionError("it closed the connection")
        except (OSError, UnicodeError) as error:
            trip.dialing = None
            trip.fail_to_connect(
                f"could not be reached: {reason(error)}", isinstance(error, TimeoutError)
            )
        else:
            trip.dialing = None
            self.all.add(connection)
            connection.carry(trip)


class ConnectionPools:
    """They are used between `start` and `close`."""

    def __init__(self) -> None:
        self._pools: dict[Origin, ConnectionPool] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused = 0  # what the pause meter showed at the last look

    def to(self, origin: Origin) -> ConnectionPool:
        return self._pools.setdefault(origin, ConnectionPool(origin))

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer, now = loop.call_later(_TICK, self.start), loop.time()
        paused = clock.pause_meter().paused_ns()
        pause, self._paused = (paused - self._paused) / 1e9, paused
        for connection in self._connections():
            if connection.trip is not None:  # whose response may be waiting unread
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

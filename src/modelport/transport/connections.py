"""The open connections of a port: close those that idle or stall, and drain."""

import asyncio
import logging
import resource
from typing import Final, Protocol

from modelport.system import clock
from modelport.system.tasks import until
from modelport.system.timeouts import Timeouts
from modelport.transport.body_budget import BodyBudget
from modelport.transport.io_batching import IOBatcher
from modelport.transport.limits import ConnectionLimits

log = logging.getLogger(__name__)

_MAX_OVER_LIMIT, _OVER_LIMIT_SECONDS = 128, 2.0
_IDLE_WHEN_FULL = 5.0  # seconds for which a connection may idle while others are rejected
_WARNING_INTERVAL = 60.0
_DRAIN_GRACE = 0.05  # seconds for requests that were on their way when draining began
MIN_RATE = 512  # bytes a second, of a request that has begun
COMPLETED: Final = 1 << 40  # the progress, in bytes, that a completed request counts as
_SCRATCH = 16 << 10
_LINGER = 2.0  # seconds for the client to stop sending and read why


def linger(transport: asyncio.Transport) -> None:
    """Close after a delay, since closing with unread data would reset and lose the response."""
    if transport.can_write_eof() and not transport.is_closing():
        transport.write_eof()
    asyncio.get_running_loop().call_later(_LINGER, transport.close)


class StallDetector:
    """A detector of a stalled transfer, by its count of bytes."""

    __slots__ = ("_mark", "_since")

    def __init__(self) -> None:
        self._since: float | None = None
        self._mark = 0

    def has_stalled(self, count: int | None, min_change: float, now: float, timeout: float) -> bool:
        """Whether `count` has moved less than `min_change` in `timeout`. None means idle."""
        if count is None:
            self._since = None
            return False
        if self._since is None or abs(count - self._mark) >= min_change:
            self._since, self._mark = now, count
        return now - self._since >= timeout


def too_slow(timeout: float) -> str:
    rate = f"{MIN_RATE} bytes a second"
    return f"the request came at under {rate} for {timeout:g} s (--stall-timeout)"


NOT_READ = "A client has stopped reading its response, and is disconnected (--stall-timeout)"


class ManagedConnection(Protocol):
    """A connection that calls `register` when it opens, and leaves `connections` when it closes."""

    silent_ticks: int

    @property
    def busy(self) -> bool:
        """Whether closing now would lose a request or a part of a response."""

    def check_stalled(self, now: float) -> None:
        """End the connection, or those of its streams, that have stalled."""

    def begin_drain(self) -> None: ...

    def close(self) -> None: ...


class ConnectionManager:
    """The open connections of one port, with their limits and their timeouts."""

    def __init__(self, limits: ConnectionLimits, bodies: BodyBudget) -> None:
        """`bodies` is shared by all ports of the process."""
        self.bodies = bodies
        self.connections: set[ManagedConnection] = set()
        self.draining = False  # if so, each connection's next response is its last
        self.io = IOBatcher()
        self.limits = limits
        self.scratch = memoryview(bytearray(_SCRATCH))  # see `DirectReads`
        self.timeouts = Timeouts()  # for the deadlines of gRPC calls
        # A quarter of the descriptors is kept for workers, files and the other ports.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = min(limits.max_connections, files * 3 // 4 if files > 0 else 1 << 30)
        self._tick = min(limits.keep_alive / 24, limits.stall_timeout / 4)
        self._warned: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def register(self, connection: ManagedConnection) -> str:
        """Add a connection. Returns "", or why it is over the limit and gets only health checks."""
        self.connections.add(connection)
        if len(self.connections) <= self._capacity:
            return ""
        by_flag = self._capacity == self.limits.max_connections
        setting = "--max-connections" if by_flag else "ulimit -n"
        reason = f"the port has its {self._capacity} connections ({setting}); try again later"
        self.warn(f"A client is rejected, as {reason}")
        excess = len(self.connections) - self._capacity
        timeout = _OVER_LIMIT_SECONDS if excess <= _MAX_OVER_LIMIT else 0
        asyncio.get_running_loop().call_later(timeout, connection.close)
        return reason

    def warn(self, text: str) -> None:
        """Log a rejection that its client may never read, at most once a minute."""
        now = asyncio.get_running_loop().time()
        if now >= self._warned.get(text, 0):
            self._warned[text] = now + _WARNING_INTERVAL
            log.warning("%s", text)

    async def drain(self) -> None:
        """Return when every request that has begun has its response."""
        self.draining = True
        for connection in list(self.connections):
            connection.begin_drain()
        await asyncio.sleep(_DRAIN_GRACE)
        await until(lambda: not any(connection.busy for connection in self.connections))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.io.run_pass()
        for connection in list(self.connections):
            connection.close()

    def check_timeouts(self) -> None:
        """Close the idle and the stalled connections, and schedule the next check."""
        loop, idle = asyncio.get_running_loop(), self.limits.keep_alive
        if len(self.connections) >= self._capacity:
            idle = min(idle, _IDLE_WHEN_FULL)
        self._timer = loop.call_later(self._tick, self.check_timeouts)
        now = clock.pause_meter().running_time()
        for connection in list(self.connections):
            connection.check_stalled(now)
            connection.silent_ticks = 0 if connection.busy else connection.silent_ticks + 1
            if (connection.silent_ticks - 1) * self._tick >= idle:
                connection.close()

"""Keep the system calls of many connections apart from their Python work."""

import asyncio
from typing import Any, Final, Protocol

_LARGE: Final = 16 << 10  # handled at once, while these bytes are still in the cache
# And so are these: with 1,000 connections a pass reads more than the cache holds.
_MANY: Final = 64


class BatchedConnection(Protocol):
    """A connection whose reads and writes go through an `IOBatcher`."""

    def handle(self, data: bytes) -> None: ...

    def flush(self) -> None: ...


class IOBatcher:
    """The reads of one pass of the event loop, which are handled together, and their writes.

    Nothing waits for a timer. But the interpreter's caches stay warm, and a busy client is woken
    once for many responses: benchmark `w1` gains about a half.
    """

    def __init__(self) -> None:
        self._reads: list[tuple[BatchedConnection, bytes]] = []
        self._writes: list[BatchedConnection] = []
        self._scheduled = False
        self._call_soon: Any = None  # the loop's, once one runs

    def read(self, connection: BatchedConnection, data: bytes) -> None:
        self._reads.append((connection, data))
        if len(data) >= _LARGE or len(self._reads) >= _MANY:
            self.run_pass()
        elif not self._scheduled:
            self._schedule()

    def write(self, connection: BatchedConnection) -> None:
        """Have the connection send what it has ready."""
        self._writes.append(connection)
        if not self._scheduled:
            self._schedule()

    def run_pass(self) -> None:
        """Responses go out first, so that they never wait for a large request to be parsed."""
        self._scheduled = False
        self._flush()
        reads, self._reads = self._reads, []
        for connection, data in reads:
            connection.handle(data)
        self._flush()

    def _schedule(self) -> None:
        self._call_soon = self._call_soon or asyncio.get_running_loop().call_soon
        self._scheduled = True
        self._call_soon(self.run_pass)

    def _flush(self) -> None:
        while self._writes:
            writes, self._writes = self._writes, []
            for connection in writes:
                connection.flush()

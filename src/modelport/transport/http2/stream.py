"""One HTTP/2 stream: what it has yet to send, and its two windows."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Final

from modelport.core.tensor import Buffer
from modelport.system.timeouts import Timeouts
from modelport.transport.body_budget import BodyBudget
from modelport.transport.http2 import frames
from modelport.transport.http2.frames import HEAD, WORD, frame
from modelport.transport.http2.headers import Headers

WINDOW: Final = 4 << 20  # what a client may send on a stream that we have stopped reading
_TURN: Final = 256 << 10  # what one stream sends before the next has its turn
_LAST: Final = frames.END_HEADERS | frames.END_STREAM


class StreamOwner(asyncio.Protocol):
    """The part of a connection that its streams use."""

    def __init__(self, bodies: BodyBudget, timeouts: Timeouts) -> None:
        self.bodies = bodies
        self.timeouts = timeouts
        self.streams: dict[int, Http2Stream] = {}
        self.window = self.stream_window = 65535  # what the client allows; at first by RFC 9113
        self.max_frame = frames.MAX_FRAME
        self.primed = False  # a header block has been sent
        self.resets = 0  # of streams, lately; see `AbuseGuard`
        self.over_limit = ""  # why only health checks are taken

    def write(self, data: Buffer) -> None:
        raise NotImplementedError

    def write_headers(self, id: int, block: bytes, flags: int) -> None:
        raise NotImplementedError

    def schedule(self, stream: "Http2Stream") -> None:
        raise NotImplementedError


class Http2Stream(ABC):
    """A stream. Once it has `ended` it drops what is sent, and stays open to write the rest."""

    def __init__(self, connection: StreamOwner, id: int, headers: Headers) -> None:
        self.connection = connection
        self.id = id
        self.headers = headers
        self.window = connection.stream_window  # what the client will take
        self.half_closed = False  # the client sends no more
        self.ended = False
        self.paused = False
        self.backlog = 0  # bytes that wait to be written
        self.sent = self.messages_received = 0  # bytes that were written, and messages that came
        self._unread = 0  # bytes that came, for which the client has had no new window
        self._queue: deque[memoryview | Callable[[], None]] | None = None
        self._trailers: bytes | None = None

    @abstractmethod
    def on_open(self) -> None: ...

    @abstractmethod
    def on_data(self, pieces: list[Buffer]) -> None:
        """Also called, with no pieces, when `half_closed` becomes true."""

    @abstractmethod
    def on_reset(self) -> None:
        """The stream was reset, or the connection lost. It is `ended` already."""

    @property
    @abstractmethod
    def awaited(self) -> bool:
        """Whether the rest of a message has yet to arrive."""

    @abstractmethod
    def on_stall(self, reason: str) -> None:
        """The rest of an `awaited` message has not arrived in time."""

    @abstractmethod
    def begin_drain(self) -> None:
        """The server is stopping."""

    def count(self, size: int) -> None:
        """Count bytes against the client's window, and give them back unless we are paused."""
        self._unread += size
        if self._unread > WINDOW:
            self.reset(frames.FLOW_CONTROL_ERROR)
        elif self._unread >= WINDOW // 4 and not self.paused and not self.half_closed:
            self.connection.write(frame(frames.WINDOW_UPDATE, 0, self.id, WORD.pack(self._unread)))
            self._unread = 0

    def send_head(self, block: bytes) -> None:
        self.connection.write_headers(self.id, block, frames.END_HEADERS)

    def send_data(self, data: bytes, taken: Callable[[], None] | None = None) -> None:
        """Queue data. `taken` is called once it is written and the client is ready for more."""
        if self._queue is None:
            self._queue = deque()
        if data:
            self._queue.append(memoryview(data))
            self.backlog += len(data)
        if taken is not None:
            self._queue.append(taken)
        self.connection.schedule(self)

    def send_trailers(self, block: bytes) -> None:
        self.ended, self._trailers = True, block
        if not self._queue:
            self.pump()

    def send_complete(self, head: bytes, data: bytes, trailers: bytes) -> None:
        """Send a complete response. A small one takes one write, and no queue (benchmark `w2`)."""
        connection, size = self.connection, len(data)
        fits = size <= frames.MAX_FRAME and size <= self.window and size <= connection.window
        if not (fits and self.half_closed and connection.primed):
            self.send_head(head)
            self.send_data(data)
            self.send_trailers(trailers)
            return
        connection.window -= size
        self.ended = True
        del connection.streams[self.id]
        pack, id = HEAD.pack, self.id
        parts = (
            pack(len(head) << 8 | frames.HEADERS, frames.END_HEADERS, id), head,
            pack(size << 8, 0, id), data,
            pack(len(trailers) << 8 | frames.HEADERS, _LAST, id), trailers,
        )  # fmt: skip
        connection.write(b"".join(parts))

    def pump(self) -> bool:
        """Write what the windows allow, for one turn. Returns whether it wants another."""
        connection, queue, turn = self.connection, self._queue, _TURN
        while queue:
            item = queue[0]
            if not isinstance(item, memoryview):
                queue.popleft()
                item()
                continue
            size = min(len(item), self.window, connection.window, connection.max_frame, turn)
            if size <= 0:
                return self.window > 0  # or else a new window schedules it
            connection.write(HEAD.pack(size << 8, 0, self.id))
            connection.write(item[:size])
            self.window -= size
            self.backlog -= size
            self.sent += size
            connection.window -= size
            turn -= size
            if size < len(item):
                queue[0] = item[size:]
            else:
                queue.popleft()
        if self._trailers is not None and self.id in connection.streams:
            del connection.streams[self.id]
            connection.write_headers(self.id, self._trailers, _LAST)
            if not self.half_closed:
                connection.write(frame(frames.RST_STREAM, 0, self.id, WORD.pack(frames.NO_ERROR)))
        return False

    def reset(self, code: int | None) -> None:
        """End the stream at once. With no `code`, no RST_STREAM is sent."""
        if self.connection.streams.pop(self.id, None) is None:
            return
        self.connection.resets += 1
        if code is not None:
            self.connection.write(frame(frames.RST_STREAM, 0, self.id, WORD.pack(code)))
        if self._queue:
            self._queue.clear()
        self.ended = True
        self.on_reset()

"""One HTTP/1.1 connection: hand its requests to the application, one at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from typing import Final, cast

from modelport.core.errors import ServingError
from modelport.core.tensor import Buffer
from modelport.system.socket_writer import SocketWriter
from modelport.transport import connections
from modelport.transport.connections import ConnectionManager, StallDetector, linger
from modelport.transport.exchange import JSON, UNBUFFERED, Application, Exchange, error_body
from modelport.transport.http.head_check import HeadCheck
from modelport.transport.http1.direct_reads import DirectReads
from modelport.transport.http1.parser import BadRequestError, BodyLimit, RequestParser
from modelport.transport.request_head import BodyUse, RequestHead, deadline_of

_NOTHING: Final = b"", True
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
STATUS_LINES: Final = {
    n: f"HTTP/1.1 {n} {_PHRASES.get(n, '')}\r\n".encode() for n in range(100, 600)
}
_CLOSE: Final = b"Connection: close\r\n"
_KEEP_ALIVE: Final = b"Connection: keep-alive\r\n"
_COPIED: Final = 16 << 10  # a larger body is sent beside the head, and not joined to it


class Http1Connection(asyncio.Protocol):
    """One HTTP/1.1 connection. While a request waits behind the current one, it reads no more."""

    transport: asyncio.Transport
    _writer: SocketWriter

    def __init__(
        self,
        application: Application,
        limit: BodyLimit,
        manager: ConnectionManager,
        explain: Callable[[int, str], bytes] = lambda _, message: error_body(message),
        routes: Application | None = None,
    ) -> None:
        """`explain` makes the body for a request that cannot be read, from a status and why.

        A `HeadCheck` goes to `routes`, if the application itself leads to none.
        """
        self._routes = routes or application
        self.bodies = self._arriving_in = manager.bodies
        self._arriving = 0  # the bytes of the body that has begun, as they are counted there
        self._explain = explain
        self.manager = manager
        self._application = application
        self.io = manager.io
        self._parser: RequestParser | None = RequestParser(
            limit, manager.limits.max_header_size, self._accept, self._expect_body
        )
        self._over_limit = ""
        self._may_read_directly = True  # until it does, or is found to have TLS
        self._read_stall, self._write_stall = StallDetector(), StallDetector()
        self._resumed = 0
        self.current: Http1Exchange | None = None
        self.waiting: deque[Http1Exchange] = deque()
        self.silent_ticks = 0
        self.rest = _NOTHING  # of the current response, and whether the connection stays open
        self._rejection: BadRequestError | None = None
        self._blocked: list[Callable[[], None]] | None = None  # while the client reads too slowly

    @property
    def busy(self) -> bool:
        reading = self._parser is not None and self._parser.reading
        serving = reading or self.current or self.waiting
        return bool(serving or self.transport.get_write_buffer_size())

    def check_stalled(self, now: float) -> None:
        timeout, reader = self.manager.limits.stall_timeout, self._parser
        unsent = self.transport.get_write_buffer_size()
        sent = reader.progress if reader and reader.reading and not self.waiting else None
        taken = unsent + self._resumed if unsent else None
        if self._write_stall.has_stalled(taken, 1, now, timeout):
            self.manager.warn(connections.NOT_READ)
            self.transport.abort()
        elif self._read_stall.has_stalled(sent, connections.MIN_RATE * timeout, now, timeout):
            self._reject(BadRequestError(408, connections.too_slow(timeout)))

    def begin_drain(self) -> None:
        """Its next response will say that it is the last."""

    def close(self) -> None:
        self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._writer = SocketWriter(self.transport)
        self._over_limit = self.manager.register(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.manager.connections.discard(self)
        self._stop_reading()
        exchange, self.current = self.current, None
        self._drop_waiting()
        if exchange is not None:
            self.bodies.remove(exchange.held)
            on_disconnect, exchange.on_disconnect = exchange.on_disconnect, None
            if on_disconnect is not None:
                on_disconnect()

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        self.io.read(self, data)

    def eof_received(self) -> None:
        """Handle what was read, so that a client that has closed its side gets a quick response."""
        self.io.run_pass()

    def handle(self, data: bytes) -> None:
        self._parse(data, 0)

    def space(self) -> memoryview | None:
        return None if self._parser is None else self._parser.space()

    def filled(self, size: int) -> None:
        self.silent_ticks = 0
        self._parse(b"", size)

    def flush(self) -> None:
        """Send the rest of the current response, and go on to the next request."""
        rest, keep_alive = self.rest
        if self.current is not None:
            self.bodies.remove(self.current.held)
        self.current, self.rest = None, _NOTHING
        if not self._writer.write(rest):
            return
        if not keep_alive:
            self._drop_waiting()
            self.transport.close()
        elif self.waiting or self._rejection is not None:
            asyncio.get_running_loop().call_soon(self._next)

    def when_writable(self, callback: Callable[[], None]) -> None:
        if self._blocked is None:
            callback()
        else:
            self._blocked.append(callback)

    def pause_writing(self) -> None:
        self._blocked = []

    def resume_writing(self) -> None:
        self._resumed += connections.COMPLETED
        callbacks, self._blocked = self._blocked or [], None
        for callback in callbacks:
            callback()
        self._next()

    def _parse(self, data: bytes, filled: int) -> None:
        """Parse `data`, or else the bytes that were `filled` into the parser's own space."""
        reader = self._parser
        if reader is None or self.transport.is_closing():
            return
        try:
            if filled:
                reader.filled(filled)
            else:
                reader.feed(data)
            if reader.buffered:
                self._arriving_in.add(reader.buffered - self._arriving, reader.buffered)
                self._arriving = reader.buffered
                if self._may_read_directly and not self.waiting and reader.space() is not None:
                    self._read_directly()
        except BadRequestError as rejection:
            self._reject(rejection)
        except ServingError as error:
            self._reject(BadRequestError(503, error.message))

    def _read_directly(self) -> None:
        self._may_read_directly = False
        if self.transport.get_extra_info("sslcontext") is None:
            DirectReads(self, self.manager.scratch).take_over(self.transport)

    def _accept(self, head: RequestHead, body: Buffer) -> None:
        if self._over_limit:
            if head.method not in (b"GET", b"HEAD"):
                raise BadRequestError(503, self._over_limit)
            head.keep_alive = False
        if len(self.waiting) >= (limit := self.manager.limits.max_pipelined_requests):
            message = f"{limit} requests wait on this connection (--max-pipelined-requests)"
            raise BadRequestError(429, message)
        if self._arriving:
            self._forget_arriving()
        try:
            self.bodies.add(len(body), len(body))
        except ServingError as error:
            raise BadRequestError(503, error.message) from None
        exchange = Http1Exchange(self, head, body)
        if self.current is None and not self.waiting and self._blocked is None:
            self.current = exchange
            self._application(exchange)
        else:
            self.waiting.append(exchange)
            self.transport.pause_reading()

    def _expect_body(self, head: RequestHead) -> bool:
        """Returns whether to keep the body that is to come. Raises if the client may send none."""
        check = HeadCheck(self._routes, head)
        if check.rejection is not None:
            status, body, headers = check.rejection
            raise BadRequestError(status, "", body, headers)
        is_unverified = check.body_use is BodyUse.UNVERIFIED
        self._arriving_in = self.bodies.unverified if is_unverified else self.bodies
        if b"expect" in head.headers and self.current is None and not self.waiting:
            self.transport.write(STATUS_LINES[100] + b"\r\n")
        return check.body_use is not BodyUse.DISCARD

    def _forget_arriving(self) -> None:
        self._arriving_in.remove(self._arriving)
        self._arriving = 0

    def _drop_waiting(self) -> None:
        while self.waiting:
            self.bodies.remove(self.waiting.pop().held)

    def _reject(self, rejection: BadRequestError) -> None:
        """Stop reading. The complete requests before this one still get responses, in order."""
        self._rejection = rejection
        self._stop_reading()
        self._next()

    def _stop_reading(self) -> None:
        if self._parser is not None:
            self._parser.close()
            self._parser = None
            self._forget_arriving()

    def _next(self) -> None:
        if self.current is not None or self.transport.is_closing():
            return
        if not self.waiting:
            if self._rejection is not None:
                self._send_rejection(self._rejection)
        elif self._blocked is None:
            self.current = exchange = self.waiting.popleft()
            if not self.waiting:
                self.transport.resume_reading()
            self._application(exchange)

    def _send_rejection(self, rejection: BadRequestError) -> None:
        self._rejection = None
        body = rejection.body or self._explain(rejection.status, rejection.message)
        lines = rejection.headers or JSON
        head = b"%bConnection: close\r\nContent-Length: %d\r\n\r\n" % (lines, len(body))
        if rejection.status in (429, 503):
            head = b"Retry-After: 1\r\n" + head
        self.transport.write(STATUS_LINES[rejection.status] + head + body)
        linger(self.transport)


class Http1Exchange(Exchange):
    """A request on an `Http1Connection`, and the writer of its response."""

    __slots__ = (
        "_body", "_connection", "_ended", "_keep_alive", "deadline", "head", "held",
        "on_disconnect",
    )  # fmt: skip

    head: RequestHead

    def __init__(self, connection: Http1Connection, head: RequestHead, body: Buffer) -> None:
        self._connection = connection
        self.head = head
        self._body = body
        self.held = len(body)  # what it counts for in the connection's `BodyBudget`
        self.deadline = head.timeout and deadline_of(head)
        self.on_disconnect: Callable[[], None] | None = None
        self._keep_alive = head.keep_alive
        self._ended = False

    @property
    def body(self) -> bytes:
        if not isinstance(self._body, bytes):
            self._body = bytes(self._body)
        return self._body

    @body.setter
    def body(self, body: bytes) -> None:
        self._body = body

    def buffer(self) -> Buffer:
        return self._body

    def hold(self, size: int) -> None:
        if size > self.held and self._connection.current is self:
            self._connection.bodies.add(size - self.held, size)
            self.held = size

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        if self._ended:
            return
        connection = self._connection
        if not self._keep_alive or self.head.is_http10 or connection.manager.draining:
            headers += self._connection_header()
        start = b"%b%bContent-Length: %d\r\n\r\n" % (STATUS_LINES[status], headers, len(body))
        if self.head.method == b"HEAD":
            body = b""
        if len(body) < _COPIED:
            body = start + body
        else:
            self._send(start)
        # `on_disconnect` leads back here; without that cycle, no collection is needed.
        self._ended, self.on_disconnect = True, None
        connection.rest = body, self._keep_alive
        connection.io.write(connection)

    def begin(self, status: int, headers: bytes) -> None:
        if self.head.is_http10:
            self._keep_alive = False
        else:
            headers += b"Transfer-Encoding: chunked\r\n"
        headers += UNBUFFERED + self._connection_header()
        self._send(STATUS_LINES[status] + headers + b"\r\n")

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        if self._send(chunk if self.head.is_http10 else b"%x\r\n%b\r\n" % (len(chunk), chunk)):
            self._connection.when_writable(taken)

    def end(self) -> None:
        if not self._ended:
            self._ended, self.on_disconnect = True, None
            self._connection.rest = b"" if self.head.is_http10 else b"0\r\n\r\n", self._keep_alive
            self._connection.io.write(self._connection)

    def abort(self, error: ServingError) -> None:
        if not self._ended:
            self._ended, self.on_disconnect = True, None
            self._connection.rest = b"", False
            self._connection.io.write(self._connection)

    def _send(self, data: bytes) -> bool:
        if self._ended or self._connection.transport.is_closing():
            return False
        self._connection.transport.write(data)
        return True

    def _connection_header(self) -> bytes:
        if self._connection.manager.draining and not self._connection.waiting:
            self._keep_alive = False
        return _CLOSE if not self._keep_alive else _KEEP_ALIVE if self.head.is_http10 else b""

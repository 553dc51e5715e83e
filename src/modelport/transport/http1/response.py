"""Write one HTTP/1.1 response."""

from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING

from modelport.core.errors import ServingError
from modelport.transport.exchange import UNBUFFERED, Exchange, RequestHead, deadline_of

if TYPE_CHECKING:
    from modelport.transport.http1.connection import Http1Connection

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
STATUS_LINES = {n: f"HTTP/1.1 {n} {_PHRASES.get(n, '')}\r\n".encode() for n in range(100, 600)}
_CLOSE = b"Connection: close\r\n"
_KEEP_ALIVE = b"Connection: keep-alive\r\n"
_COPIED = 16 << 10  # a larger body is sent beside the head, and not joined to it


class Http1Exchange(Exchange):
    __slots__ = (
        "_connection", "_keep_alive", "_over", "body", "deadline", "head", "held", "on_disconnect",
    )  # fmt: skip

    def __init__(self, connection: "Http1Connection", head: RequestHead, body: bytes) -> None:
        self._connection = connection
        self.head = head
        self.body = body
        self.held = len(body)  # what it counts for in the connection's `BodyBudget`
        self.deadline = head.timeout and deadline_of(head)
        self.on_disconnect: Callable[[], None] | None = None
        self._keep_alive = head.keep_alive
        self._over = False

    def hold(self, size: int) -> None:
        if size > self.held and self._connection.current is self:
            self._connection.bodies.add(size - self.held, size)
            self.held = size

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        if self._over:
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
        self._over, self.on_disconnect = True, None
        connection.rest = body, self._keep_alive
        connection.io.write(connection)

    def begin(self, status: int, headers: bytes) -> None:
        if self.head.is_http10:
            self._keep_alive = False
        else:
            headers += b"Transfer-Encoding: chunked\r\n"
        self._send(
            STATUS_LINES[status] + headers + UNBUFFERED + self._connection_header() + b"\r\n"
        )

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        if self._send(chunk if self.head.is_http10 else b"%x\r\n%b\r\n" % (len(chunk), chunk)):
            self._connection.when_writable(taken)

    def end(self) -> None:
        if not self._over:
            self._over, self.on_disconnect = True, None
            self._connection.rest = b"" if self.head.is_http10 else b"0\r\n\r\n", self._keep_alive
            self._connection.io.write(self._connection)

    def abort(self, error: ServingError) -> None:
        if not self._over:
            self._over, self.on_disconnect = True, None
            self._connection.rest = b"", False
            self._connection.io.write(self._connection)

    def _send(self, data: bytes) -> bool:
        if self._over or self._connection.transport.is_closing():
            return False
        self._connection.transport.write(data)
        return True

    def _connection_header(self) -> bytes:
        if self._connection.manager.draining and not self._connection.waiting:
            self._keep_alive = False
        return _CLOSE if not self._keep_alive else _KEEP_ALIVE if self.head.is_http10 else b""

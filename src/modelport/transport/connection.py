"""One HTTP/1.1 connection: read whole requests, and hand them to the application in turn."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import httptools

from modelport.transport.exchange import JSON, error_body
from modelport.transport.reply import STATUS_LINES, HttpExchange

if TYPE_CHECKING:
    from modelport.transport.listener import Listener

_MAX_HEAD = 64 << 10
_LINGER = 2.0  # seconds for a refused caller to stop sending and read why


class _RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


def _head_too_large() -> _RefusalError:
    return _RefusalError(431, f"the request's line and headers are longer than {_MAX_HEAD} bytes")


class Connection(asyncio.Protocol):
    """Parsing is llhttp's job, through the `on_*` callbacks.

    One request is answered at a time. While another waits behind it, nothing more is read.
    """

    transport: asyncio.Transport

    def __init__(self, listener: "Listener") -> None:
        self._listener = listener
        self._application = listener.application
        self._max_body = listener.max_body
        self._parser = httptools.HttpRequestParser(self)
        self.current: HttpExchange | None = None
        self.waiting: deque[HttpExchange] = deque()
        self.closing = listener.draining  # the next response is the last
        self.silent_ticks = 0
        self._refusal: _RefusalError | None = None
        self._blocked: list[Callable[[], None]] | None = None  # while the caller reads too slowly
        # The request that is being read.
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self._head_size = 0
        self._body_size = 0
        self._unreported = 0

    @property
    def busy(self) -> bool:
        """Whether closing now would lose a request or a part of a response."""
        reading = self._target and self._refusal is None
        return bool(
            self.current or self.waiting or reading or self.transport.get_write_buffer_size()
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._listener.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        exchange, self.current = self.current, None
        self.waiting.clear()
        self._chunks = []
        if exchange is not None and exchange.on_leave is not None:
            exchange.on_leave()

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        self.silent_ticks = 0
        self._unreported += len(data)
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
            if self._unreported > _MAX_HEAD:  # the parser holds a header back until it ends
                raise _head_too_large()
        except _RefusalError as refusal:
            self._refuse(refusal)
        except httptools.HttpParserError as error:
            cause = error.__context__
            if not isinstance(cause, _RefusalError):
                cause = _RefusalError(400, f"the request is not valid HTTP/1.1: {error}")
            self._refuse(cause)

    def on_url(self, part: bytes) -> None:
        self._target += part
        if len(self._target) > _MAX_HEAD:
            raise _head_too_large()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value) + 4
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._unreported = 0
        headers = self._headers
        if self._head_size > _MAX_HEAD:
            raise _head_too_large()
        if int(headers.get(b"content-length", 0)) > self._max_body:
            raise self._body_too_large(headers[b"content-length"].decode().strip())
        if b"expect" in headers and self.current is None and not self._parser.should_upgrade():
            self.transport.write(STATUS_LINES[100] + b"\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._unreported = 0
        self._chunks.append(chunk)
        self._body_size += len(chunk)
        if self._body_size > self._max_body:
            raise self._body_too_large(f"over {self._max_body}")

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        exchange = HttpExchange(
            self,
            parser.get_method(),
            self._target,
            self._headers,
            b"".join(self._chunks),
            parser.should_keep_alive(),
            parser.get_http_version() != "1.1",
        )
        self._target, self._headers, self._chunks = b"", {}, []
        self._head_size = self._body_size = self._unreported = 0
        if self.current is None and not self.waiting and self._blocked is None:
            self.current = exchange
            self._application(exchange)
        else:
            self.waiting.append(exchange)
            self.transport.pause_reading()

    def finish(self, keep_alive: bool) -> None:
        """The current request has had its whole response."""
        self.current = None
        self.silent_ticks = 0
        if not keep_alive:
            self.waiting.clear()
            self.transport.close()
        elif self.waiting or self._refusal is not None:
            asyncio.get_running_loop().call_soon(self._next)

    def when_writable(self, callback: Callable[[], None]) -> None:
        if self._blocked is None:
            callback()
        else:
            self._blocked.append(callback)

    def pause_writing(self) -> None:
        self._blocked = []

    def resume_writing(self) -> None:
        callbacks, self._blocked = self._blocked or [], None
        self.silent_ticks = 0
        for callback in callbacks:
            callback()
        if self.waiting:
            self._next()

    def _next(self) -> None:
        if self.current is not None or self.transport.is_closing():
            return
        if not self.waiting:
            if self._refusal is not None:
                self._send_refusal(self._refusal)
        elif self._blocked is None:
            self.current = exchange = self.waiting.popleft()
            if not self.waiting:
                self.transport.resume_reading()
            self._application(exchange)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer h2c, and the parser then stops short of the body.

        So the request is read again, without the offer.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            raise _RefusalError(405, "Method Not Allowed: this server is not a proxy")
        lines = [b"%b: %b\r\n" % item for item in self._headers.items() if item[0] != b"upgrade"]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, b"".join(lines))
        self._target, self._headers, self._head_size = b"", {}, 0
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _body_too_large(self, size: str) -> _RefusalError:
        return _RefusalError(
            413, f"the body has {size} bytes; the limit is {self._max_body} (--http-max-input-size)"
        )

    def _refuse(self, refusal: _RefusalError) -> None:
        """Requests that came whole before the bad one are still answered, in order."""
        self._refusal = refusal
        self._chunks = []
        if not self.waiting:
            self._next()

    def _send_refusal(self, refusal: _RefusalError) -> None:
        body = error_body(refusal.message)
        head = b"%bConnection: close\r\nContent-Length: %d\r\n\r\n" % (JSON, len(body))
        self.transport.write(STATUS_LINES[refusal.status] + head + body)
        # Closing with unread data would reset the connection, and the caller would lose the reason.
        self.transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER, self.transport.close)

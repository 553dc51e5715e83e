"""One connection to another server, carrying one request at a time. Parsing is llhttp's job."""

import asyncio
import math
from typing import Any, Final, Protocol, cast

import httptools

from modelport.system.socket_writer import SocketWriter
from modelport.transport.client.request import ClientRequest
from modelport.transport.failures import public
from modelport.transport.io_batching import IOBatcher
from modelport.transport.request_head import add_field

_IDLE_SECONDS: Final = 50.0  # less than load balancers and NAT keep one
_STALE_SECONDS = 2.0  # within which a close may have crossed our request on the wire
_MAX_HEAD: Final = 256 << 10


class _Pool(Protocol):
    idle: dict["ClientConnection", None]
    io: IOBatcher

    def connect(self, request: ClientRequest) -> None: ...

    def forget(self, connection: "ClientConnection") -> None: ...


class ClientConnection(asyncio.Protocol):
    """One HTTP/1.1 connection, which returns to its pool after each complete response."""

    transport: asyncio.Transport

    def __init__(self, pool: _Pool) -> None:
        self._pool = pool
        self._io = pool.io
        self._unsent = b""
        self._now = asyncio.get_running_loop().time
        self._parser: Any = httptools.HttpResponseParser(self)
        self.request: ClientRequest | None = None
        self.deadline = math.inf  # for the next byte, or for the next request
        self._used = False  # it has carried a complete response before
        self._sent = 0.0
        self._received = 0
        self._status = 0
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self._complete = self._reusable = False

    def send(self, request: ClientRequest) -> None:
        self.request, request.connection = request, self
        self._received = self._status = 0
        self._complete = False
        self._sent = now = self._now()
        self.deadline = now + request.timeout
        self._unsent = request.message
        self._io.write(self)

    def flush(self) -> None:
        message, self._unsent = self._unsent, b""
        self._writer.write(message)

    def pause(self) -> None:
        self.deadline = math.inf
        self.transport.pause_reading()

    def resume(self) -> None:
        """Resume reading, and restart the request's timeout."""
        if self.deadline == math.inf:
            self.transport.resume_reading()
        self.deadline = self._now() + (self.request.timeout if self.request else _IDLE_SECONDS)

    def drop(self) -> ClientRequest | None:
        """Close it, which tells the other side to stop. Returns the request that it carried."""
        request = self._release()
        self._pool.forget(self)
        self.transport.abort()
        return request

    def expire(self) -> None:
        if request := self.drop():
            request.fail(f"sent nothing for {request.timeout:g} s", timed_out=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._writer = SocketWriter(self.transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._io.run_pass()  # for what came before the end
        self._pool.forget(self)
        request = self._release()
        if request is None:
            return
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._used and not self._received and self._now() - self._sent < _STALE_SECONDS:
            self._pool.connect(request)
        elif self._status and not framed and exc is None:
            request.finish()
        else:
            request.fail("closed the connection", timed_out=False)

    def data_received(self, data: bytes) -> None:
        if self.request is None or self._unsent:  # so it is no response
            self.transport.abort()
        else:
            self._io.read(self, data)

    def handle(self, data: bytes) -> None:
        request = self.request
        if request is None or self._unsent:
            self.transport.abort()
            return
        self._received += len(data)
        begun, broken = self._status, False
        if self.deadline != math.inf:
            self.deadline = self._now() + request.timeout
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken, self._reusable = not self._complete, False
        try:
            self._deliver(request, not begun, broken)
        except Exception as error:  # or else the request would never end
            if self.request is request:
                self.drop()
            request.fail(f"could not be read: {public(error)}", timed_out=False)

    def _deliver(self, request: ClientRequest, first: bool, broken: bool) -> None:
        """Pass on what was parsed. Any of the request's methods may cancel it."""
        if first and self._status:
            request.receive_head(self._status, self._headers)
        if self._chunks and self.request is request:
            chunks, self._chunks = self._chunks, []
            request.receive(b"".join(chunks))
        if self.request is not request:
            return
        if self._complete:
            if self._reusable and not self.transport.get_write_buffer_size():
                self._release()
                self.resume()
                self._used = True
                self._pool.idle[self] = None
            else:
                self.drop()
            request.finish()
        elif broken or (not self._status and self._received > _MAX_HEAD):
            self.drop()
            request.fail("did not respond in HTTP/1.1", timed_out=False)

    def _release(self) -> ClientRequest | None:
        request, self.request = self.request, None
        if request is not None:
            request.connection = None
        return request

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response to one request")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # or else it is a trailer
            add_field(self._headers, name.lower(), value)

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._status = status if status >= 200 else 0

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete, self._reusable = bool(self._status), self._parser.should_keep_alive()

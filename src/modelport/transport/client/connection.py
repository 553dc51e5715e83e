"""One connection to another server, carrying one request at a time. Parsing is llhttp's job."""

import asyncio
import math
from typing import TYPE_CHECKING, cast

import httptools

from modelport.transport.exchange import add_field
from modelport.transport.failures import public

if TYPE_CHECKING:
    from modelport.transport.client.pool import ClientRequest, ConnectionPool

_IDLE_SECONDS = 50.0  # less than load balancers and NAT keep one
_STALE_SECONDS = 2.0  # within which a close may have crossed our request on the wire
_MOST_HEAD = 256 << 10


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: "ConnectionPool") -> None:
        self._pool = pool
        self._now = asyncio.get_running_loop().time
        self._parser = httptools.HttpResponseParser(self)
        self.trip: ClientRequest | None = None
        self.deadline = math.inf  # for the next byte, or for the next request
        self._used = False  # it has carried a whole answer before
        self._sent = 0.0
        self._received = 0
        self._status = 0
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self._whole = self._reusable = False

    def carry(self, trip: "ClientRequest") -> None:
        self.trip, trip.connection = trip, self
        self._received = self._status = 0
        self._whole = False
        self._sent = now = self._now()
        self.deadline = now + trip.timeout
        self.transport.write(trip.message)

    def pause(self) -> None:
        self.deadline = math.inf
        self.transport.pause_reading()

    def resume(self) -> None:
        """It also starts the trip's timeout afresh."""
        if self.deadline == math.inf:
            self.transport.resume_reading()
        self.deadline = self._now() + (self.trip.timeout if self.trip else _IDLE_SECONDS)

    def drop(self) -> "ClientRequest | None":
        """Close it, which tells the other side to stop. Returns the trip that it carried."""
        trip = self._release()
        self._pool.forget(self)
        self.transport.abort()
        return trip

    def expire(self) -> None:
        if trip := self.drop():
            trip.fail(f"sent nothing for {trip.timeout:g} s", late=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.forget(self)
        trip = self._release()
        if trip is None:
            return
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self._used and not self._received and self._now() - self._sent < _STALE_SECONDS:
            self._pool.dial(trip)
        elif self._status and not framed and exc is None:
            trip.finish()
        else:
            trip.fail("closed the connection", late=False)

    def data_received(self, data: bytes) -> None:
        trip = self.trip
        if trip is None:
            self.drop()
            return
        self._received += len(data)
        begun, broken = self._status, False
        if self.deadline != math.inf:
            self.deadline = self._now() + trip.timeout
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken, self._reusable = not self._whole, False
        try:
            self._deliver(trip, not begun, broken)
        except Exception as error:  # or else its caller would wait for good
            if self.trip is trip:
                self.drop()
            trip.fail(f"could not be read: {public(error)}", late=False)

    def _deliver(self, trip: "ClientRequest", first: bool, broken: bool) -> None:
        """Any of the trip's methods may cancel it."""
        if first and self._status:
            trip.receive_head(self._status, self._headers)
        if self._chunks and self.trip is trip:
            chunks, self._chunks = self._chunks, []
            trip.receive(b"".join(chunks))
        if self.trip is not trip:
            return
        if self._whole:
            if self._reusable and not self.transport.get_write_buffer_size():
                self._release()
                self.resume()
                self._used = True
                self._pool.idle[self] = None
            else:
                self.drop()
            trip.finish()
        elif broken or (not self._status and self._received > _MOST_HEAD):
            self.drop()
            trip.fail("did not answer in HTTP/1.1", late=False)

    def _release(self) -> "ClientRequest | None":
        trip, self.trip = self.trip, None
        if trip is not None:
            trip.connection = None
        return trip

    def on_message_begin(self) -> None:
        if self._whole:
            raise ValueError("a second answer to one request")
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
        self._whole, self._reusable = bool(self._status), self._parser.should_keep_alive()

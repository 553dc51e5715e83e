"""A connection to a gRPC server that carries one call at a time, each of one message.

It is ours because `grpc.aio` takes over twice its time for a call, so `bench` would be the limit.
"""

import asyncio
import struct
from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import unquote

from modelport.core.errors import ServingError
from modelport.core.tensor import Buffer
from modelport.transport.grpc.messages import PREFIX, MessageReader
from modelport.transport.http2 import frames, headers
from modelport.transport.http2.frames import MAX_31_BITS, WORD, FrameReader, ProtocolError, frame

Metadata = tuple[tuple[bytes, bytes], ...]

_SETTING = struct.Struct(">HI")
_ENABLE_PUSH, _INITIAL_WINDOW_SIZE = 2, 4
_FIRST_WINDOW = 65535
_UNKNOWN = 2


class GrpcResult(NamedTuple):
    """How a call ended, with the messages that came."""

    status: int  # gRPC's
    reason: str
    messages: list[bytes]


class GrpcConnection(asyncio.Protocol):
    """The client's side of an HTTP/2 connection, as far as such calls need it."""

    def __init__(self) -> None:
        self._reader = FrameReader(preface=b"")
        self._headers = headers.HeaderReader(1 << 20)
        self._window = self._first_stream_window = self._stream_window = _FIRST_WINDOW
        self._id, self._unread = -1, 0
        self._unsent = memoryview(b"")
        self._block = b""
        self._ending = False  # the header block that has begun is the call's last
        self._fields: dict[bytes, bytes] = {}
        self._pieces: list[Buffer] = []
        self._result: asyncio.Future[GrpcResult] | None = None
        self.usable = True

    def call(self, head: Metadata, message: bytes) -> asyncio.Future[GrpcResult]:
        """Start a call, whose future may raise ConnectionError. After a cancellation, `close`."""
        self._id += 2
        self.usable &= self._id < MAX_31_BITS
        self._fields, self._pieces = {}, []
        self._stream_window = self._first_stream_window
        self._unsent = memoryview(PREFIX.pack(0, len(message)) + message)
        self._result = asyncio.get_running_loop().create_future()
        self._send([frame(frames.HEADERS, frames.END_HEADERS, self._id, _encode(head))])
        return self._result

    def close(self) -> None:
        self.usable = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        ours = _SETTING.pack(_ENABLE_PUSH, 0) + _SETTING.pack(_INITIAL_WINDOW_SIZE, MAX_31_BITS)
        more = frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(MAX_31_BITS - _FIRST_WINDOW))
        self._transport.write(frames.PREFACE + frame(frames.SETTINGS, 0, 0, ours) + more)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("closed the connection")

    def data_received(self, data: bytes) -> None:
        try:
            for frame_type, flags, id, payload in self._reader.feed(data):
                if frame_type in (frames.DATA, frames.RUN):
                    self._data(frame_type, flags, id, payload)
                elif frame_type in (frames.HEADERS, frames.CONTINUATION):
                    self._fragment(frame_type, flags, id, payload)
                else:
                    self._control(frame_type, flags, id, payload)
        except (ProtocolError, ServingError, struct.error):
            self._fail("did not respond in gRPC")

    def _send(self, out: list[Buffer]) -> None:
        unsent = self._unsent
        while (size := min(len(unsent), self._window, self._stream_window, frames.MAX_FRAME)) > 0:
            last = frames.END_STREAM if size == len(unsent) else 0
            out += frames.HEAD.pack(size << 8, last, self._id), unsent[:size]
            unsent = unsent[size:]
            self._window -= size
            self._stream_window -= size
        self._unsent = unsent
        if out and not self._transport.is_closing():
            self._transport.write(b"".join(out))

    def _data(self, frame_type: int, flags: int, id: int, payload: bytes) -> None:
        pieces = cast(list[Buffer], payload) if frame_type == frames.RUN else [payload]
        self._unread += sum(map(len, pieces))
        if self._unread > MAX_31_BITS // 2:
            self._send([frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(self._unread))])
            self._unread = 0
        if id == self._id:
            self._pieces += [frames.unpadded(payload)] if flags & frames.PADDED else pieces
            if flags & frames.END_STREAM:
                self._finish()

    def _fragment(self, frame_type: int, flags: int, id: int, payload: bytes) -> None:
        if frame_type == frames.HEADERS:
            payload = frames.unpadded(payload) if flags & frames.PADDED else payload
            payload = payload[5:] if flags & frames.PRIORITIZED else payload
            self._ending = bool(flags & frames.END_STREAM)
        self._block += payload
        if flags & frames.END_HEADERS:
            fields, self._block = self._headers.read(self._block), b""
            if id == self._id:
                self._fields |= fields
                if self._ending:
                    self._finish()

    def _control(self, frame_type: int, flags: int, id: int, payload: bytes) -> None:
        out: list[Buffer] = []
        if frame_type == frames.WINDOW_UPDATE:
            more = WORD.unpack(payload)[0] & MAX_31_BITS
            self._window += more if id == 0 else 0
            self._stream_window += more if id == self._id else 0
        elif frame_type == frames.SETTINGS and not flags & frames.ACK:
            settings = dict(_SETTING.iter_unpack(payload))
            window = settings.get(_INITIAL_WINDOW_SIZE, self._first_stream_window)
            self._stream_window += window - self._first_stream_window
            self._first_stream_window = window
            out.append(frame(frames.SETTINGS, frames.ACK, 0))
        elif frame_type == frames.PING and not flags & frames.ACK:
            out.append(frame(frames.PING, frames.ACK, 0, payload))
        elif frame_type == frames.GOAWAY:
            self.usable = False
        elif frame_type == frames.RST_STREAM and id == self._id:
            self._fail("reset the call")
        self._send(out)

    def _finish(self) -> None:
        reader, messages = MessageReader(b"identity", MAX_31_BITS), []
        status = self._fields.get(b"grpc-status", b"")
        reader.add(self._pieces if status else [])
        while isinstance(message := reader.take(), bytes):
            messages.append(message)
        reason = unquote(self._fields.get(b"grpc-message", b""))
        if not status.isdigit():
            reason = f"HTTP {self._fields.get(b':status', b'').decode('latin-1')}, and no gRPC"
        self.usable &= not self._unsent  # or else the server still waits for the rest
        self._unsent = memoryview(b"")
        if self._result is not None and not self._result.done():
            number = int(status) if status.isdigit() else _UNKNOWN
            self._result.set_result(GrpcResult(number, reason, messages))

    def _fail(self, what: str) -> None:
        self.close()
        if self._result is not None and not self._result.done():
            self._result.set_exception(ConnectionError(what))


@lru_cache(maxsize=64)
def _encode(head: Metadata) -> bytes:
    return headers.encode(head)

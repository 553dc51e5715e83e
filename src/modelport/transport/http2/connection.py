"""One HTTP/2 connection: its settings, its streams, and who may write next."""

import asyncio
import struct
from collections.abc import Callable
from itertools import starmap
from typing import Final, cast

from modelport.core.tensor import Buffer
from modelport.system.socket_writer import SocketWriter
from modelport.transport import connections
from modelport.transport.connections import ConnectionManager, linger
from modelport.transport.failures import public
from modelport.transport.http2 import frames, headers
from modelport.transport.http2.abuse import AbuseGuard
from modelport.transport.http2.frames import (
    MAX_31_BITS,
    WORD,
    FrameReader,
    NotHttp2Error,
    ProtocolError,
    frame,
)
from modelport.transport.http2.headers import HeaderReader, Headers
from modelport.transport.http2.stream import WINDOW, Http2Stream, StreamOwner

_SETTING = struct.Struct(">HI")
_MAX_CONCURRENT_STREAMS, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE, _MAX_HEADER_LIST_SIZE = range(3, 7)
_FIRST_WINDOW: Final = 65535
_OUR_WINDOW: Final = 1 << 30  # the connection's never holds a client back; only a stream's does
_SIZES = {frames.PRIORITY: 5, frames.RST_STREAM: 4, frames.PING: 8, frames.WINDOW_UPDATE: 4}
_WRONG_PORT = (
    b"HTTP/1.1 400 Bad Request\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"
    b'{"error": "this port speaks gRPC; HTTP is on the port of --http-port"}'
)


class Http2Connection(StreamOwner):
    """One HTTP/2 connection. While the client does not read, neither does the server."""

    transport: asyncio.Transport
    _writer: SocketWriter

    def __init__(
        self, manager: ConnectionManager, accept: Callable[[StreamOwner, int, Headers], Http2Stream]
    ) -> None:
        super().__init__(manager.bodies, manager.timeouts)
        self._manager = manager
        self._accept = accept
        self.silent_ticks = 0
        self._reader: FrameReader | None = FrameReader()
        self._limits = manager.limits
        self._io, self._max_streams = manager.io, manager.limits.max_streams
        self._headers = HeaderReader(self._limits.max_header_size)
        self.guard = AbuseGuard(manager)
        self._write_stall = connections.StallDetector()
        self._received = self._sent = 0
        self._settings_sent = False
        self._last_id = 0
        self._block: tuple[int, int, bytearray] | None = None  # stream, flags, fragments so far
        self._unread = 0
        self._out: list[Buffer] = []
        self._sending: dict[Http2Stream, None] = {}
        self._scheduled = False
        self._blocked = False

    @property
    def busy(self) -> bool:
        return bool(self.streams or self._out or self.transport.get_write_buffer_size())

    def check_stalled(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        taken = self._sent - unsent if unsent else None
        if self._write_stall.has_stalled(taken, 1, now, self._limits.stall_timeout):
            self._manager.warn(connections.NOT_READ)
            self.transport.abort()
        elif not self._blocked:
            self.guard.check_stalled(self.streams.values(), self._received, now)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._writer = SocketWriter(self.transport)
        self.over_limit = self._manager.register(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.connections.discard(self)
        self._stop()

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        self._io.read(self, data)

    def pause_writing(self) -> None:
        self._blocked = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._blocked = False
        self.transport.resume_reading()
        self._schedule_flush()

    def begin_drain(self) -> None:
        """Send GOAWAY, so that the client goes elsewhere. Calls on their way are still served."""
        self.write(frame(frames.GOAWAY, 0, 0, WORD.pack(MAX_31_BITS) + WORD.pack(frames.NO_ERROR)))
        for stream in list(self.streams.values()):
            stream.begin_drain()

    def close(self) -> None:
        if self._reader is not None:
            self._send_goaway(frames.NO_ERROR, "")
        self.transport.close()

    def handle(self, data: bytes) -> None:
        if self._reader is None:
            return
        try:
            arrived = self._reader.feed(data)
            if arrived and not self._settings_sent:
                self._send_settings(arrived[0][0])
            for frame_type, flags, id, payload in arrived:
                if self._block is not None:
                    self._continuation(frame_type, flags, id, payload)
                elif frame_type == frames.DATA:
                    data = frames.unpadded(payload) if flags & frames.PADDED else payload
                    self._data(flags, id, len(payload), [data])
                elif frame_type == frames.RUN:
                    self._data(flags, id, len(payload) * frames.MAX_FRAME, payload)
                elif frame_type == frames.HEADERS:
                    self._first_fragment(flags, id, payload)
                else:
                    self._control(frame_type, flags, id, payload)
            if self.resets and self.guard.check_resets(self.resets):
                self.resets = 0
        except NotHttp2Error:
            self._stop()
            self.transport.write(_WRONG_PORT)
            linger(self.transport)
        except ProtocolError as error:
            self._send_goaway(error.code, error.message)
            linger(self.transport)
        except Exception as error:  # it must not cost other connections their turn
            self._send_goaway(frames.INTERNAL_ERROR, public(error).message)
            linger(self.transport)

    def write(self, data: Buffer) -> None:
        if self._settings_sent and self._reader is not None:
            self._out.append(data)
            if not self._scheduled:
                self._schedule_flush()

    def write_headers(self, id: int, block: bytes, flags: int) -> None:
        """Write a header block, which must fit in one frame."""
        opening, self.primed = (b"" if self.primed else headers.NO_TABLE), True
        self.write(frame(frames.HEADERS, flags, id, opening + block))

    def schedule(self, stream: Http2Stream) -> None:
        """Queue a stream that has data to send."""
        self._sending[stream] = None
        self._schedule_flush()

    def flush(self) -> None:
        """Let the streams write in turn, until the windows or the socket are full."""
        self._send()
        while self._sending and not self._blocked and not self.transport.is_closing():
            stream, window = next(iter(self._sending)), self.window
            del self._sending[stream]
            if stream.pump():
                self._sending[stream] = None
                if window <= 0:
                    break
            if len(self._out) > 64 or window - self.window > frames.MAX_FRAME:
                self._send()
        self._send()
        self._scheduled = False

    def _send(self) -> None:
        if self._out:
            data = b"".join(self._out)
            self._out.clear()
            self._sent += len(data)
            self._writer.write(data)

    def _schedule_flush(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._io.write(self)

    def _send_settings(self, first: int) -> None:
        self._settings_sent = True
        ours = {
            _MAX_CONCURRENT_STREAMS: self._limits.max_streams,
            _INITIAL_WINDOW_SIZE: WINDOW,
            _MAX_HEADER_LIST_SIZE: self._limits.max_header_size,
        }
        self.write(frame(frames.SETTINGS, 0, 0, b"".join(starmap(_SETTING.pack, ours.items()))))
        self.write(frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(_OUR_WINDOW - _FIRST_WINDOW)))
        if first != frames.SETTINGS:
            raise ProtocolError("the first frame must be SETTINGS")

    def _data(self, flags: int, id: int, size: int, pieces: list[Buffer]) -> None:
        self._unread += size
        self._received += size
        if self._unread >= _OUR_WINDOW // 2:
            self.write(frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(self._unread)))
            self._unread = 0
        stream = self.streams.get(id)
        if stream is None:  # it may have been on its way when we ended the stream
            self._check_known(id)
        elif stream.half_closed:
            stream.reset(frames.STREAM_CLOSED)
        else:
            if flags & frames.END_STREAM:
                stream.half_closed = True
            else:
                stream.count(size)
            if not stream.ended:
                stream.on_data(pieces)

    def _first_fragment(self, flags: int, id: int, payload: bytes) -> None:
        if not id & 1:
            raise ProtocolError("a client's streams have odd numbers")
        if flags & frames.PADDED:
            payload = frames.unpadded(payload)
        if flags & frames.PRIORITIZED:
            payload = payload[5:]
        if flags & frames.END_HEADERS:
            self._complete_block(flags, id, payload)
        else:
            self._block = id, flags, bytearray(payload)

    def _continuation(self, frame_type: int, flags: int, id: int, payload: bytes) -> None:
        assert self._block is not None
        expected, first_flags, block = self._block
        if frame_type != frames.CONTINUATION or id != expected:
            raise ProtocolError("another frame came in the middle of a header block")
        block += payload
        if len(block) > self._limits.max_header_size:
            raise headers.too_large(self._limits.max_header_size)
        if flags & frames.END_HEADERS:
            self._block = None
            self._complete_block(first_flags, id, bytes(block))

    def _complete_block(self, flags: int, id: int, block: bytes) -> None:
        fields = self._headers.read(block)  # in any case, since it may change the table
        if id > self._last_id:
            self._last_id = id
            if len(self.streams) >= self._max_streams:
                self.resets += 1
                self._manager.warn("A call is rejected for too many others (--max-streams)")
                self.write(frame(frames.RST_STREAM, 0, id, WORD.pack(frames.REFUSED_STREAM)))
                return
            stream = self.streams[id] = self._accept(self, id, fields)
            stream.on_open()
            if self._manager.draining:
                stream.begin_drain()
        elif id in self.streams and not flags & frames.END_STREAM:  # trailers must be the end
            self.streams[id].reset(frames.PROTOCOL_ERROR)
        if flags & frames.END_STREAM:
            self._data(frames.END_STREAM, id, 0, [])

    def _control(self, frame_type: int, flags: int, id: int, payload: bytes) -> None:
        """Handle any other frame. Priorities, a client's GOAWAY and unknown types are ignored."""
        if len(payload) != _SIZES.get(frame_type, len(payload)):
            message = f"a frame of type {frame_type} has the wrong size"
            raise ProtocolError(message, frames.FRAME_SIZE_ERROR)
        if frame_type in (frames.PUSH_PROMISE, frames.CONTINUATION) or (
            id and frame_type in (frames.SETTINGS, frames.PING, frames.GOAWAY)
        ):
            raise ProtocolError(f"a frame of type {frame_type} is out of place")
        if frame_type == frames.WINDOW_UPDATE:
            self._update_window(id, int.from_bytes(payload) & MAX_31_BITS)
        elif frame_type == frames.RST_STREAM:
            self._check_known(id)
            if id in self.streams:
                self.streams[id].reset(None)
        elif frame_type == frames.PING and not flags & frames.ACK:
            self.write(frame(frames.PING, frames.ACK, 0, payload))
        elif frame_type == frames.SETTINGS and not flags & frames.ACK:
            self._settings(payload)

    def _update_window(self, id: int, increment: int) -> None:
        if not id:
            self.window += increment
            if not increment or self.window > MAX_31_BITS:
                raise ProtocolError("a window is out of range", _window_error(increment))
            if self._sending:
                self._schedule_flush()
        elif (stream := self.streams.get(id)) is None:
            self._check_known(id)
        else:
            stream.window += increment
            if not increment or stream.window > MAX_31_BITS:
                stream.reset(_window_error(increment))
            elif stream.backlog:
                self.schedule(stream)

    def _settings(self, payload: bytes) -> None:
        if len(payload) % _SETTING.size:
            raise ProtocolError("SETTINGS has the wrong size", frames.FRAME_SIZE_ERROR)
        settings = dict(_SETTING.iter_unpack(payload))
        window = settings.get(_INITIAL_WINDOW_SIZE, self.stream_window)
        self.max_frame = settings.get(_MAX_FRAME_SIZE, self.max_frame)
        if window > MAX_31_BITS:
            raise ProtocolError("a window is out of range", frames.FLOW_CONTROL_ERROR)
        if not frames.MAX_FRAME <= self.max_frame < 1 << 24:
            raise ProtocolError("the largest size of a frame is out of range")
        change, self.stream_window = window - self.stream_window, window
        self.write(frame(frames.SETTINGS, frames.ACK, 0))
        for stream in self.streams.values() if change else ():
            stream.window += change
            if stream.backlog:
                self.schedule(stream)

    def _check_known(self, id: int) -> None:
        if not id & 1 or id > self._last_id:
            raise ProtocolError(f"stream {id} was never opened")

    def _send_goaway(self, code: int, reason: str) -> None:
        """Send GOAWAY and stop. Its stream number shows which calls are safe to retry."""
        payload = WORD.pack(self._last_id) + WORD.pack(code) + reason.encode()
        self.write(frame(frames.GOAWAY, 0, 0, payload))
        self._send()
        self._stop()

    def _stop(self) -> None:
        self._reader = None
        self._sending.clear()
        self._out.clear()
        for stream in list(self.streams.values()):
            stream.reset(None)


def _window_error(increment: int) -> int:
    return frames.FLOW_CONTROL_ERROR if increment else frames.PROTOCOL_ERROR

"""A closed loop of gRPC calls that differ from each other, which h2load cannot send.

It writes HTTP/2's frames itself, since a gRPC library would take most of the machine.
"""

import asyncio
import random
import struct
import time

import hpack
import uvloop

from modelport.transport.http2.frames import (
    ACK,
    DATA,
    END_HEADERS,
    END_STREAM,
    HEAD,
    HEADERS,
    MAX_FRAME,
    PING,
    PREFACE,
    RST_STREAM,
    SETTINGS,
    WINDOW_UPDATE,
    frame,
)

METHOD = "/inference.GRPCInferenceService/ModelInfer"

_INITIAL_WINDOW_SIZE, _FIRST_WINDOW = 4, 65535


class Calls:
    """The calls to cycle through, each with its own metadata and its message."""

    def __init__(self, port: int, metadata: list[dict[str, str]], messages: list[bytes]) -> None:
        fixed = {":method": "POST", ":scheme": "http", ":path": METHOD, "te": "trailers"}
        fixed = {":authority": f"127.0.0.1:{port}", **fixed, "content-type": "application/grpc"}
        encoder = hpack.Encoder()
        # A connection's first block fills the table, which the others refer to and leave alone.
        self.first, *self.blocks = (
            encoder.encode([*fixed.items(), *((*field, True) for field in own.items())])
            for own in [metadata[0], *metadata]
        )
        self.port, self.messages = port, messages
        self.latencies: list[float] = []
        self.failures = 0

    def run(self, connections: int, seconds: int) -> tuple[list[float], float]:
        """Return each call's seconds, and those of the whole run. Any failure ends the program."""
        self.latencies = []
        took = uvloop.run(self._run(connections, seconds))
        if self.failures:
            raise SystemExit(f"{self.failures} calls failed")
        return self.latencies, took

    async def _run(self, connections: int, seconds: int) -> float:
        connect, began = asyncio.get_running_loop().create_connection, time.perf_counter()
        callers = [
            (await connect(lambda: _Caller(self), "127.0.0.1", self.port))[1]
            for _ in range(connections)
        ]
        await asyncio.sleep(seconds)
        for caller in callers:
            caller.is_last = True
        await asyncio.wait([caller.closed for caller in callers])
        return time.perf_counter() - began


class _Caller(asyncio.Protocol):
    """One connection, with one call at a time."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._number = calls, random.randrange(len(calls.messages))
        self._stream, self._rest = -1, b""
        self._window = self._first_stream_window = _FIRST_WINDOW
        self.is_last = False
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        opening = frame(SETTINGS, 0, 0) + frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
        transport.write(PREFACE + opening)
        self._call(self._calls.first)

    def connection_lost(self, exc: Exception | None) -> None:
        self._calls.failures += self._stream > 0
        self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        data, at = self._rest + data, 0
        while len(data) - at >= 9:
            word, flags, stream = HEAD.unpack_from(data, at)
            kind, end = word & 255, at + 9 + (word >> 8)
            if end > len(data):
                break
            if kind == DATA:
                self._has_message = True  # which a failed call lacks
            elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                self._finish(stream)
            elif kind != HEADERS:
                self._control(kind, flags, stream, data[at + 9 : end])
            at = end
        self._rest = data[at:]

    def _finish(self, stream: int) -> None:
        if stream != self._stream:
            return
        self._calls.latencies.append(time.perf_counter() - self._began)
        self._calls.failures += not self._has_message
        if self.is_last:
            self._stream = 0
            self._transport.close()
        else:
            self._number = (self._number + 1) % len(self._calls.messages)
            self._call(self._calls.blocks[self._number])

    def _call(self, block: bytes) -> None:
        self._stream, self._has_message, self._began = self._stream + 2, False, time.perf_counter()
        self._unsent = memoryview(self._calls.messages[self._number])
        self._stream_window = self._first_stream_window
        self._send([frame(HEADERS, END_HEADERS, self._stream, block)])

    def _send(self, parts: list[bytes | memoryview]) -> None:
        unsent = self._unsent
        while (size := min(len(unsent), self._window, self._stream_window, MAX_FRAME)) > 0:
            parts += HEAD.pack(size << 8, size == len(unsent), self._stream), unsent[:size]
            unsent = unsent[size:]
            self._window -= size
            self._stream_window -= size
        self._unsent = unsent
        if parts and not self._transport.is_closing():
            self._transport.write(b"".join(parts))

    def _control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        replies: list[bytes | memoryview] = []
        if kind == WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(payload)
        elif kind == WINDOW_UPDATE and stream == self._stream:
            self._stream_window += int.from_bytes(payload)
        elif kind == SETTINGS and not flags & ACK:
            settings = dict(struct.iter_unpack(">HI", payload))
            window = settings.get(_INITIAL_WINDOW_SIZE, self._first_stream_window)
            self._stream_window += window - self._first_stream_window
            self._first_stream_window = window
            replies.append(frame(SETTINGS, ACK, 0))
        elif kind == PING and not flags & ACK:
            replies.append(frame(PING, ACK, 0, payload))
        self._send(replies)

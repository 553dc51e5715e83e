"""Cut a connection's bytes into frames (RFC 9113, section 4)."""

import struct

from modelport.core.tensor import Buffer

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY = range(8)
WINDOW_UPDATE, CONTINUATION = 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITIZED = 1, 1, 4, 8, 32
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, FLOW_CONTROL_ERROR = range(4)
STREAM_CLOSED, FRAME_SIZE_ERROR, REFUSED_STREAM, CANCEL, COMPRESSION_ERROR = range(5, 10)
ENHANCE_YOUR_CALM = 11

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD = struct.Struct(">IBI")  # the length and the type, the flags, the stream
WORD = struct.Struct(">I")
MAX_FRAME = 16384  # the protocol's default, which we keep
MAX_31_BITS = 2**31 - 1

_VIEWED = 4096  # a larger payload is not copied out of what was read (benchmark `w3-grpc`)

Frame = tuple[int, int, int, Buffer]  # type, flags, stream, payload


class ProtocolError(Exception):
    """Nothing more can be read from this connection."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        self.message = message
        self.code = code


class NotHttp2Error(Exception):
    pass


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def unpadded(payload: Buffer) -> Buffer:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


class FrameReader:
    def __init__(self) -> None:
        self._preface = PREFACE  # what is yet to come of it
        self._rest = b""  # the start of a frame

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that `data` completes."""
        frames: list[Frame] = []
        at = 0
        if self._preface:
            at = min(len(data), len(self._preface))
            if data[:at] != self._preface[:at]:
                raise NotHttp2Error
            self._preface = self._preface[at:]
        while self._rest and at < len(data):  # first its head, then its payload
            rest = self._rest
            size = HEAD.size + (int.from_bytes(rest[:3]) if len(rest) >= HEAD.size else 0)
            piece = data[at : at + size - len(rest)]
            at += len(piece)
            self._cut(rest + piece, 0, frames)
        if at < len(data):
            self._cut(data, at, frames)
        return frames

    def _cut(self, data: bytes, at: int, frames: list[Frame]) -> None:
        total = len(data)
        while total - at >= 9:
            word, flags, stream = HEAD.unpack_from(data, at)
            size = word >> 8
            if size > MAX_FRAME:
                raise ProtocolError(f"a frame has more than {MAX_FRAME} bytes", FRAME_SIZE_ERROR)
            end = at + 9 + size
            if end > total:
                break
            payload = data[at + 9 : end] if size < _VIEWED else memoryview(data)[at + 9 : end]
            frames.append((word & 255, flags, stream & MAX_31_BITS, payload))
            at = end
        self._rest = data[at:]

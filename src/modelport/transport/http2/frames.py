"""Cut a connection's bytes into frames (RFC 9113, section 4)."""

import struct
from typing import Any, Final

# The types of frames.
DATA: Final = 0
HEADERS: Final = 1
PRIORITY: Final = 2
RST_STREAM: Final = 3
SETTINGS: Final = 4
PUSH_PROMISE: Final = 5
PING: Final = 6
GOAWAY: Final = 7
WINDOW_UPDATE: Final = 8
CONTINUATION: Final = 9
# Their flags.
END_STREAM: Final = 1
ACK: Final = 1
END_HEADERS: Final = 4
PADDED: Final = 8
PRIORITIZED: Final = 32
# Error codes.
NO_ERROR: Final = 0
PROTOCOL_ERROR: Final = 1
INTERNAL_ERROR: Final = 2
FLOW_CONTROL_ERROR: Final = 3
STREAM_CLOSED: Final = 5
FRAME_SIZE_ERROR: Final = 6
REFUSED_STREAM: Final = 7
CANCEL: Final = 8
COMPRESSION_ERROR: Final = 9
ENHANCE_YOUR_CALM: Final = 11

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEAD: Final = struct.Struct(">IBI")  # the length and the type, the flags, the stream
WORD: Final = struct.Struct(">I")
MAX_FRAME: Final = 16384  # the protocol's default, which we keep
MAX_31_BITS: Final = 2**31 - 1

# A large message is a run of full DATA frames. They are passed on as one, and their payloads are
# not copied out of what was read (benchmark `w3-grpc`).
RUN: Final = -1
_FULL_DATA: Final = MAX_FRAME << 8 | DATA

Frame = tuple[int, int, int, Any]  # type, flags, stream, payload: bytes, or a RUN's list of views


class ProtocolError(Exception):
    """A connection error, after which nothing more can be read."""

    def __init__(self, message: str, code: int = PROTOCOL_ERROR) -> None:
        self.message = message
        self.code = code


class NotHttp2Error(Exception):
    """The error for a connection that does not begin with HTTP/2's preface."""


def frame(frame_type: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | frame_type, flags, stream) + payload


def word_at(data: bytes, at: int) -> int:
    """Read four bytes. Compiled, this is quicker than `struct`."""
    return data[at] << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]


def unpadded(payload: bytes) -> bytes:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame has more padding than payload")
    return payload[1 : len(payload) - payload[0]]


class FrameReader:
    """A parser of one connection's frames. A client's reader has an empty `preface`."""

    def __init__(self, preface: bytes = PREFACE) -> None:
        self._preface = preface  # what is yet to come of it
        self._rest = b""  # the start of a frame

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that `data` completes."""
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
            word, flags, stream = word_at(data, at), data[at + 4], word_at(data, at + 5)
            size = word >> 8
            if size > MAX_FRAME:
                raise ProtocolError(f"a frame has more than {MAX_FRAME} bytes", FRAME_SIZE_ERROR)
            end = at + 9 + size
            if end > total:
                break
            if word == _FULL_DATA and not flags:
                head, view, run = data[at : at + 9], memoryview(data), []
                if frames and frames[-1][:3] == (RUN, 0, stream):  # the last read ended in it
                    run = frames.pop()[3]
                while end <= total and data.startswith(head, at):
                    run.append(view[at + 9 : end])
                    at, end = end, end + 9 + size
                frames.append((RUN, 0, stream & MAX_31_BITS, run))
            else:
                frames.append((word & 255, flags, stream & MAX_31_BITS, data[at + 9 : end]))
                at = end
        self._rest = data[at:]

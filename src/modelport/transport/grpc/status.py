"""The header blocks that begin and end a call."""

from typing import Final
from urllib.parse import quote

from modelport.core.errors import Code, ServingError
from modelport.transport.grpc.messages import ENCODINGS
from modelport.transport.http2.headers import encode

_STATUS = {
    Code.CANCELLED: 1,
    Code.UNKNOWN: 2,
    Code.INVALID_ARG: 3,
    Code.DEADLINE_EXCEEDED: 4,
    Code.NOT_FOUND: 5,
    Code.ALREADY_EXISTS: 6,
    Code.FORBIDDEN: 7,
    Code.TOO_LARGE: 8,
    Code.UNSUPPORTED: 12,
    Code.INTERNAL: 13,
    Code.UNAVAILABLE: 14,
    Code.UNAUTHENTICATED: 16,
}
_PLAIN = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_MAX_MESSAGE = 7000  # clients reject metadata over 8 KiB, and would then show no reason at all

HEAD: Final = encode([(b":status", b"200"), (b"content-type", b"application/grpc")])
GZIP_HEAD = HEAD + encode([(b"grpc-encoding", b"gzip")])
BARE_HEAD = HEAD + encode([(b"grpc-accept-encoding", b",".join(ENCODINGS))])  # with no message
OK: Final = encode([(b"grpc-status", b"0")])


class StatusError(ServingError):
    """An error whose dialect chooses gRPC's status itself."""

    def __init__(self, message: str, number: int, retry_after: int) -> None:
        super().__init__(message, retry_after=retry_after)
        self.number = number


def number_of(error: ServingError) -> int:
    return error.number if isinstance(error, StatusError) else _STATUS[error.code]


def trailers(error: ServingError | None) -> bytes:
    if error is None:
        return OK
    text = error.message[:_MAX_MESSAGE]
    while len(quoted := quote(text, _PLAIN, errors="replace").strip()) > _MAX_MESSAGE:
        text = text[: len(text) * 3 // 4]
    quoted += "..." if len(text) < len(error.message) else ""
    fields = [(b"grpc-status", b"%d" % number_of(error)), (b"grpc-message", quoted.encode())]
    if error.retry_after:  # gRPC's own retries go by the second
        fields.append((b"retry-after", b"%d" % error.retry_after))
        fields.append((b"grpc-retry-pushback-ms", b"%d" % (error.retry_after * 1000)))
    return encode(fields)


def not_grpc(status: int) -> bytes:
    return encode([(b":status", b"%d" % status)])

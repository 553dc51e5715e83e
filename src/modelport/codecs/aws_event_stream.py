"""AWS's event-stream framing, as the SageMaker runtime API sends it."""

import json
import struct
import zlib

CONTENT_TYPE = b"application/vnd.amazon.eventstream"

_STRING = 7  # the type of a header's value


def _headers(fields: dict[str, str]) -> bytes:
    return b"".join(
        struct.pack(f">B{len(k)}sBH{len(v)}s", len(k), k.encode(), _STRING, len(v), v.encode())
        for k, v in fields.items()
    )


_PART = _headers(
    {
        ":event-type": "PayloadPart",
        ":content-type": "application/octet-stream",
        ":message-type": "event",
    }
)
_ERROR = _headers(
    {
        ":exception-type": "ModelStreamError",
        ":content-type": "application/json",
        ":message-type": "exception",
    }
)
_MAX_PART = 1 << 20  # in one part; readers reject a message of many megabytes


def parts(data: bytes) -> bytes:
    starts = range(0, len(data), _MAX_PART)
    return b"".join([_message(_PART, data[at : at + _MAX_PART]) for at in starts])


def stream_error(message: str, code: str) -> bytes:
    return _message(_ERROR, json.dumps({"Message": message, "ErrorCode": code}).encode())


def _message(headers: bytes, payload: bytes) -> bytes:
    """Two lengths and their checksum, the headers, the payload, and a checksum of it all."""
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    start = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return start + struct.pack(">I", zlib.crc32(start))

"""Header blocks (RFC 7541): a client's as a dictionary, and ours as bytes."""

from collections.abc import Iterable
from typing import Any, Final

from jh2._hazmat import Encoder

from modelport.transport.http2.frames import COMPRESSION_ERROR, ENHANCE_YOUR_CALM, ProtocolError
from modelport.transport.http2.hpack_decoder import Decoder
from modelport.transport.request_head import fields_of

# Opens a connection's first block. We keep no table, so every block that we send is the same
# bytes on any connection, whatever size of table the client allows.
NO_TABLE: Final = b"\x20"


Headers = dict[bytes, bytes]


def encode(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    block: bytes = Encoder().encode([(name, value, True) for name, value in headers], False)
    return block


class HeaderReader:
    """A decoder of one connection's header blocks."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._decode: Any = Decoder(min(max_size, 2**31 - 1)).decode

    def read(self, block: bytes) -> Headers:
        try:
            fields: list[Any] | None = self._decode(block)
        except ValueError as error:
            raise ProtocolError(f"bad header block: {error}", COMPRESSION_ERROR) from None
        if fields is None:
            raise too_large(self._max_size)
        headers: Headers = {}
        for field in fields:
            headers[field[0]] = field[1]
        return headers if len(headers) == len(fields) else fields_of(fields)


def too_large(max_size: int) -> ProtocolError:
    message = f"the headers are longer than {max_size} bytes (--max-header-size)"
    return ProtocolError(message, ENHANCE_YOUR_CALM)

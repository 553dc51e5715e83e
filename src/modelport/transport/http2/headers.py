"""Header blocks (RFC 7541), which `hpack_decoder` reads, or in the plain source the jh2 library."""

from collections.abc import Iterable
from typing import Any, Final

from jh2._hazmat import Decoder, Encoder, HPACKError, OversizedHeaderListError

from modelport.compiled import from_cython
from modelport.transport.http2.frames import COMPRESSION_ERROR, ENHANCE_YOUR_CALM, ProtocolError
from modelport.transport.request_head import fields_of

# Opens a connection's first block. We keep no table, so every block that we send is the same
# bytes on any connection, whatever size of table the client allows.
NO_TABLE: Final = b"\x20"

_CompiledDecoder: Final[Any] = from_cython("transport.http2.hpack_decoder", "Decoder")
_FIELD_OVERHEAD: Final = 32  # what each field adds to the size of a list (RFC 9113, 6.5.2)
_MAX_SHIFT: Final = 21  # no size or index that we take has more bits than this, and seven

Headers = dict[bytes, bytes]


def encode(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    block: bytes = Encoder().encode([(name, value, True) for name, value in headers], False)
    return block


class HeaderReader:
    """A decoder of one connection's header blocks."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        decoder = _CompiledDecoder or LibraryDecoder
        self._decode: Any = decoder(min(max_size, 2**31 - 1)).decode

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


class LibraryDecoder:
    """jh2's decoder, with the interface of `hpack_decoder.Decoder`."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._decoder: Any = Decoder(max_size)

    def decode(self, block: bytes) -> list[Any] | None:
        size = _count_fields(block) * _FIELD_OVERHEAD
        if size > self._max_size:
            return None
        try:
            fields = [line[:2] for line in self._decoder.decode(block)]
        except OversizedHeaderListError:
            return None
        except HPACKError:
            raise ValueError("it has a wrong index, size of table or Huffman code") from None
        size += sum([len(name) + len(value) for name, value in fields])
        return fields if size <= self._max_size else None


def too_large(max_size: int) -> ProtocolError:
    message = f"the headers are longer than {max_size} bytes (--max-header-size)"
    return ProtocolError(message, ENHANCE_YOUR_CALM)


def _count_fields(block: bytes) -> int:
    """Return how many fields a block has. Raises if it is cut short, which makes jh2 panic."""
    at = count = 0
    while at < len(block):
        first = block[at]
        if 0x80 <= first < 0xFF:  # a small index
            at, count = at + 1, count + 1
            continue
        if first & 0xE0 == 0x20:
            if count:
                raise ValueError("it changes the size of the table after a field")
            at = _integer(block, at, 0x1F)[1]
            continue
        index, at = _integer(block, at, 0x7F if first & 0x80 else 0x3F if first & 0x40 else 0x0F)
        for _ in range(0 if first & 0x80 else 1 if index else 2):  # the name, and the value
            size, at = _integer(block, at, 0x7F)
            at += size
        count += 1
    if at > len(block):
        raise ValueError("it is cut short")
    return count


def _integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    """Return the integer that begins in the `mask` of a byte, and where it ends."""
    if at >= len(block):
        raise ValueError("it is cut short")
    value, shift = block[at] & mask, 0
    has_more = value == mask
    while has_more:
        at += 1
        if at >= len(block) or shift > _MAX_SHIFT:
            raise ValueError("it has a number that is cut short or too large")
        value += (block[at] & 0x7F) << shift
        has_more, shift = block[at] >= 0x80, shift + 7
    return value, at + 1

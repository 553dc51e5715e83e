"""Decode header blocks (RFC 7541) with jh2. A compiled build has `hpack_decoder.pyx` instead."""

from typing import Final

from jh2 import _hazmat

_FIELD_OVERHEAD: Final = 32  # what each field adds to the size of a list (RFC 9113, 6.5.2)
_MAX_SHIFT: Final = 21  # no size or index that we take has more bits than this, and seven


class Decoder:
    """The decoder of one connection, which has its dynamic table."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._decoder = _hazmat.Decoder(max_size)

    def decode(self, block: bytes) -> list[tuple[bytes, bytes]] | None:
        """Return each field's name and value, or None if together they are over `max_size`.

        Raises ValueError for a block that is not valid.
        """
        size = _count_fields(block) * _FIELD_OVERHEAD
        if size > self._max_size:
            return None
        try:
            fields = [line[:2] for line in self._decoder.decode(block)]
        except _hazmat.OversizedHeaderListError:
            return None
        except _hazmat.HPACKError:
            raise ValueError("it has a wrong index, size of table or Huffman code") from None
        size += sum([len(name) + len(value) for name, value in fields])
        return fields if size <= self._max_size else None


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

"""Header blocks. Compression is the job of the hpack library."""

from collections.abc import Iterable

import hpack

from modelport.transport.exchange import fields_of
from modelport.transport.http2.frames import COMPRESSION_ERROR, ENHANCE_YOUR_CALM, ProtocolError

# Opens a connection's first block. We keep no table, so every block that we send is the same
# bytes on any connection, whatever size of table the client allows.
NO_TABLE = b"\x20"

_KEPT_BLOCKS, _KEPT_BLOCK_SIZE = 32, 1024

Headers = dict[bytes, bytes]  # calls with the same block share one: read only


def encode(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return hpack.Encoder().encode([(name, value, True) for name, value in headers], huffman=False)


class HeaderReader:
    """A decoder of one connection's header blocks. It caches those that repeat (benchmark `w2`)."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._decoder = hpack.Decoder(max_size)
        self._known: dict[bytes, Headers] = {}  # what they mean while the table stays as it is

    def read(self, block: bytes) -> Headers:
        if (headers := self._known.get(block)) is not None:
            return headers
        count, size, newest = self._table()
        try:
            lines = list(self._decoder.decode(block, raw=True))
        except hpack.OversizedHeaderListError:
            raise too_large(self._max_size) from None
        except hpack.HPACKError as error:
            raise ProtocolError(f"bad header block: {error}", COMPRESSION_ERROR) from None
        headers = dict(lines)
        if len(headers) < len(lines):
            headers = fields_of(lines)
        after = self._table()
        if after[:2] != (count, size) or after[2] is not newest or len(self._known) >= _KEPT_BLOCKS:
            self._known.clear()
        elif len(block) <= _KEPT_BLOCK_SIZE:
            self._known[block] = headers
        return headers

    def _table(self) -> tuple[int, int, object]:
        table = self._decoder.header_table
        return len(table.dynamic_entries), table.maxsize, next(iter(table.dynamic_entries), None)


def too_large(max_size: int) -> ProtocolError:
    message = f"the headers are longer than {max_size} bytes (--max-header-size)"
    return ProtocolError(message, ENHANCE_YOUR_CALM)

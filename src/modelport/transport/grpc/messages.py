"""Cut a call's bytes into messages, each of which has a flag and a length in front."""

import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from modelport.codecs import compression
from modelport.core.errors import Code, ServingError, clip
from modelport.core.tensor import Buffer
from modelport.ipc.shared_memory import LARGE, message_buffer

PREFIX: Final = struct.Struct(">BI")  # whether it is compressed, and its size
ENCODINGS = (b"identity", b"deflate", b"gzip")
FLAG = "--grpc-max-input-size"


class MessageReader:
    """The buffer of a call's incoming bytes, from which messages are taken."""

    def __init__(self, encoding: bytes, limit: int, in_place: bool = False) -> None:
        """If `in_place`, a large message is gathered in shared memory, and taken as a view."""
        self._in_place = in_place
        self._block: memoryview | None = None  # of the message that has begun
        self._filled = 0
        self._encoding = encoding
        self._limit = limit
        self._chunks: deque[Buffer] = deque()
        self._next: tuple[int, int] | None = None  # the prefix of the message that has begun
        self.size = 0

    @property
    def empty(self) -> bool:
        return not self.size and self._next is None

    def add(self, pieces: list[Buffer]) -> None:
        if size := sum(map(len, pieces)):
            self._chunks += pieces
            self.size += size

    def take(self) -> Buffer | Callable[[], bytes] | None:
        """Return the next message if it is complete, or a slow function that inflates it.

        Both raise ServingError.
        """
        if self._next is None:
            if self.size < PREFIX.size:
                return None
            self._next = PREFIX.unpack(self._cut(PREFIX.size))
            self._check(*self._next)
            if self._in_place and not self._next[0] and self._next[1] >= LARGE:
                self._block, self._filled = message_buffer(self._next[1]), 0
        if self._block is not None:
            return self._fill(self._block)
        compressed, size = self._next
        if self.size < size:
            return None
        self._next, message = None, self._cut(size)
        if not compressed:
            return message
        inflated = compression.decompress_small(message, self._encoding, self._limit, FLAG)
        if inflated is None:
            return partial(compression.decompress, message, self._encoding, self._limit, FLAG)
        return inflated

    def _fill(self, block: memoryview) -> memoryview | None:
        """Copy the frames' payloads while they are still in the cache (benchmark `w3-grpc`)."""
        while self._chunks and self._filled < len(block):
            chunk, room = self._chunks.popleft(), len(block) - self._filled
            if len(chunk) > room:
                self._chunks.appendleft(memoryview(chunk)[room:])
                chunk = chunk[:room]
            block[self._filled : self._filled + len(chunk)] = chunk
            self._filled += len(chunk)
        if self._filled < len(block):
            return None
        self._next = self._block = None
        self.size -= len(block)
        return block

    def _check(self, compressed: int, size: int) -> None:
        if size > self._limit:
            message = f"the message has {size} bytes; the limit is {self._limit} ({FLAG})"
            raise ServingError(message, Code.TOO_LARGE)
        if compressed and self._encoding not in ENCODINGS:
            encoding = clip(self._encoding.decode("latin-1"))
            message = f"grpc-encoding is `{encoding}`; expected gzip or deflate"
            raise ServingError(message, Code.UNSUPPORTED)
        if compressed > (self._encoding != b"identity"):
            raise ServingError("a message's flag does not go with grpc-encoding", Code.INTERNAL)

    def _cut(self, size: int) -> bytes:
        self.size -= size
        pieces: list[Buffer] = []
        if not self.size:
            pieces += self._chunks
            self._chunks.clear()
            size = 0
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                self._chunks.appendleft(memoryview(chunk)[size:])
                chunk = chunk[:size]
            pieces.append(chunk)
            size -= len(chunk)
        return b"".join(pieces)

"""The frames on a channel between two of a server's processes.

A frame is a fixed prefix and a header of `marshal` data: reading that calls no code, and format 4
is the same on every Python that we support. A large buffer stays in shared memory, and is lent to
the reader until a later frame returns it. When that memory is full, the buffer follows the header.
"""

from __future__ import annotations

import marshal
import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, Final

from modelport.core.tensor import Buffer
from modelport.ipc.shared_memory import SharedMemory

STREAM_WINDOW: Final = 16  # responses that a stream may be ahead of its reader

_PREFIX: Final = struct.Struct("<BQQ")  # the tag, the header's size, the size of what follows it
_PREFIX_SIZE: Final = 17
_dumps: Final[Callable[..., bytes]] = marshal.dumps
_loads: Final[Any] = marshal.loads


class Tag(IntEnum):
    """The type of a frame. Each comment gives its body."""

    # Server to worker.
    OPEN = 1  # a LaunchConfig
    START = 2  # the ModelSpec
    BATCH = 3  # requests; see `ipc.packing`
    ENGINE_RESULT = 4  # (key, value, error message) for an ENGINE_CALL
    STOP = 5  # None
    DROP = 6  # the key of a rescheduled request that will not come again
    NEXT = 7  # as BATCH, sent while another runs; see `ipc.prefetch_token`
    # Worker to server.
    OPENED = 10  # (Signature or None, config or None, whether it runs users' code)
    STARTED = 11  # None
    FAILED = 12  # why the model cannot load, as the arguments of a SetupError
    DONE = 13  # (keys, their responses, whether it raised, three durations, keys to reschedule)
    CALL = 14  # (model, version, whether the caller reads a stream, the request)
    ENGINE_CALL = 15  # (key or None for no result, function, arguments)
    LOG = 16  # (level, text, the keys of the requests that it explains)
    FILE = 17  # (a path in the model's folders, the number of a FileUse)
    TOKENS = 18  # (prompt, cached, generated), to add to the model's counts
    # Both ways: about the server's requests, or about a worker's calls to other models.
    PART = 20  # (key, response)
    CREDIT = 21  # (key, how many more responses the reader will take)
    CANCEL = 22  # key
    RETURN = 23  # None; it only returns buffers


Frame = tuple[int, Any, list[Buffer]]  # tag, body, the large buffers that the body refers to


class Framer:
    """One end of a channel. Frames must be sent in the order in which they were encoded.

    The reader may write into a buffer, unless it was given here as a read-only view.
    """

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._pending = bytearray()
        self._loans = 0
        self._lent: dict[int, Buffer] = {}  # by the numbers of their loans
        self._borrowed: dict[int, tuple[int, int]] = {}  # each loan's offset and size
        self._returned: deque[int] = deque()  # a finalizer adds to it, on any thread

    @property
    def has_returns(self) -> bool:
        """Whether the next frame would return a buffer."""
        return bool(self._returned)

    def borrowed_size(self) -> int:
        return sum([size for _, size in self._borrowed.copy().values()])

    def encode(self, tag: int, body: Any, buffers: list[Buffer] | None = None) -> bytes:
        returned = []
        while self._returned:
            returned.append(self._returned.popleft())
        following: list[Buffer] = []
        places = [self._place(buffer, following) for buffer in buffers or ()]
        header = _dumps((body, places, returned), 4)
        if not following:
            return _PREFIX.pack(tag, len(header), 0) + header
        prefix = _PREFIX.pack(tag, len(header), sum([len(buffer) for buffer in following]))
        return b"".join([prefix, header, *following])

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that `data` completes."""
        source: Any = data
        if self._pending:
            self._pending += data
            source = self._pending
        frames, at, size = [], 0, len(source)
        while size - at >= _PREFIX_SIZE:
            tag, header_size, following = _PREFIX.unpack_from(source, at)
            start: int = at + _PREFIX_SIZE + header_size
            if size < start + following:
                break
            body, places, returned = _loads(source[at + _PREFIX_SIZE : start])
            at = start
            buffers: list[Buffer] = []
            for place in places:
                if isinstance(place, int):
                    buffers.append(bytearray(memoryview(source)[at : at + place]))
                    at += place
                else:
                    buffers.append(self._borrow(place[0], place[1], place[2], place[3]))
            for loan in returned:
                self._lent.pop(loan, None)
            frames.append((tag, body, buffers))
        if source is not data:
            del self._pending[:at]
        elif at < size:
            self._pending += data[at:]
        return frames

    def copy_borrowed(self) -> None:
        """Return every loan, and leave a copy at its address for the views that are in use."""
        loans = self._borrowed.copy()
        self._memory.make_private(loans.values())
        for loan in loans:
            _give_back(loan, self._borrowed, self._returned)

    def close(self) -> None:
        """Take back all that was lent. The reader's process must have ended."""
        self._lent.clear()

    def _place(self, buffer: Buffer, following: list[Buffer]) -> object:
        """Return the loan of a buffer, or its size if it has to follow the header."""
        offset, is_writable = self._memory.offset_of(buffer), True
        if offset is not None:
            is_writable = not memoryview(buffer).readonly
        elif buffer and (copy := self._memory.allocate(len(buffer))) is not None:
            copy[:] = buffer
            buffer, offset = copy, self._memory.offset_of(copy)
        else:
            following.append(buffer)
            return len(buffer)
        self._loans += 1
        self._lent[self._loans] = buffer
        return self._loans, offset, len(buffer), is_writable

    def _borrow(self, loan: int, offset: int, size: int, is_writable: bool) -> Buffer:
        self._borrowed[loan] = offset, size
        release = partial(_give_back, loan, self._borrowed, self._returned)
        view = self._memory.borrow(offset, size, release)
        return view if is_writable else view.toreadonly()


def _give_back(loan: int, borrowed: dict[int, tuple[int, int]], returned: deque[int]) -> None:
    if borrowed.pop(loan, None) is not None:
        returned.append(loan)

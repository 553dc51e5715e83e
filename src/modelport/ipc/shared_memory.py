"""The memory in which large tensors pass between a server's processes, without a copy.

It is one file with no name, so no crash leaves it behind. The file is divided into segments, and
each process allocates blocks in its own. A block is free again when the last view of it is gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import IO, Any, Final

import numpy as np

from modelport.core.tensor import Buffer

LARGE: Final = 32 << 10  # a smaller buffer is quicker to copy
SEGMENT = 512 << 20  # only the pages that were written take up memory
NO_SEGMENT = -1

_KEPT = 32 << 20  # pages past this go back to the system once no block lies there
_ALIGNMENT = 64
_MAP_FIXED = 0x10  # on Linux and macOS; the `mmap` module cannot map at an address
_MARK = struct.Struct("<Q")
_MARK_AT = SEGMENT - mmap.PAGESIZE


class Block(np.ndarray):
    """A range of bytes in the file. Every view and array that is made of it keeps it alive."""

    offset = 0
    is_borrowed = False  # another process has allocated it
    release: Callable[[], None] | None = None
    segment: Segment | None = None

    def __del__(self) -> None:
        if self.release is not None:
            self.release()


class Segment:
    """One process's part of the file. It is mapped when it is first used."""

    def __init__(self, file: int, index: int) -> None:
        self._file = file
        self.index = index
        self._mapping: mmap.mmap | None = None

    @property
    def mapping(self) -> mmap.mmap:
        if self._mapping is None:
            self._mapping = mmap.mmap(self._file, SEGMENT, offset=self.index * SEGMENT)
        return self._mapping

    @cached_property
    def address(self) -> int:
        return _address_of(memoryview(self.mapping))

    def block(self, start: int, size: int, release: Callable[[], None]) -> Block:
        block = Block((size,), np.uint8, self.mapping, start)
        block.offset, block.release, block.segment = self.index * SEGMENT + start, release, self
        return block

    def discard(self, start: int, end: int) -> None:
        """Give these pages back to the system. Some sandboxes and macOS cannot."""
        with contextlib.suppress(AttributeError, OSError):
            self.mapping.madvise(mmap.MADV_REMOVE, start, end - start)

    def make_private(self, ranges: list[tuple[int, int]]) -> None:
        """Map these pages copy-on-write in their place, and write to each, so that it is copied."""
        first, end = min(ranges)[0], max(end for _, end in ranges)
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        address = self.address + first
        mode = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if remap(address, end - first, *mode, self._file, self.index * SEGMENT + first) != address:
            raise OSError(ctypes.get_errno(), "inputs cannot be made private")
        for start, stop in ranges:
            for at in range(start, stop, mmap.PAGESIZE):
                self.mapping[at] = self.mapping[at]

    def write_mark(self, number: int) -> None:
        """Store a number that outlasts the process."""
        _MARK.pack_into(self.mapping, _MARK_AT, number)

    def read_mark(self) -> int:
        data = os.pread(self._file, _MARK.size, self.index * SEGMENT + _MARK_AT)
        return int.from_bytes(data, "little")


class _Allocator:
    """A first-fit allocator of one segment, so that steady traffic stays on the same few pages."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._used: list[tuple[int, int]] = []  # the start and end of each block, in order
        self._freed: deque[tuple[int, int]] = deque()
        self._touched = 0
        self._lock = threading.Lock()

    def allocate(self, size: int, limit: int) -> Block | None:
        pages = size + -size % mmap.PAGESIZE
        limit = min(limit, len(self._segment.mapping))  # which raises before anything is taken
        with self._lock:
            self._collect()
            start = position = 0
            for begin, end in self._used:
                if begin - start >= pages:
                    break
                start, position = end, position + 1
            if start + pages > limit:
                return None
            span = start, start + pages
            self._used.insert(position, span)
            self._touched = max(self._touched, span[1])
        # A message's tensor comes last, so aligning the end aligns that.
        return self._segment.block(start + -size % _ALIGNMENT, size, partial(self._free, span))

    def _free(self, span: tuple[int, int]) -> None:
        """A finalizer calls this, on any thread, and perhaps in the middle of `allocate`."""
        self._freed.append(span)
        if self._touched > _KEPT and self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._freed:
            self._used.remove(self._freed.popleft())
        if self._touched > _KEPT and (not self._used or self._used[-1][1] <= _KEPT):
            self._segment.discard(_KEPT, self._touched)
            self._touched = _KEPT


class SharedMemory:
    """One process's access to the file. `index` is that of its own segment, or NO_SEGMENT."""

    def __init__(self, file: int, index: int) -> None:
        os.set_inheritable(file, False)
        self.file = file
        self.own = None if index == NO_SEGMENT else Segment(file, index)
        self._allocator = None if self.own is None else _Allocator(self.own)
        self._segments: Any = {}  # by index, as they are mapped for borrowed blocks

    def allocate(self, size: int, limit: int = _MARK_AT) -> memoryview | None:
        """Return a new block in the segment's first `limit` bytes, or None if there is no room."""
        try:
            block = None if self._allocator is None else self._allocator.allocate(size, limit)
        except OSError:  # the segment cannot be mapped
            return None
        return None if block is None else block.data

    def borrow(self, offset: int, size: int, release: Callable[[], None]) -> memoryview:
        """Return a view of another process's block. `release` is called once it is not used."""
        index, start = divmod(offset, SEGMENT)
        if index not in self._segments:
            self._segments[index] = Segment(self.file, index)
        block: Block = self._segments[index].block(start, size, release)
        block.is_borrowed = True
        return block.data

    def make_private(self, places: Iterable[tuple[int, int]]) -> None:
        """Turn borrowed blocks, by offset and size, into copies at the same addresses."""
        ranges: dict[int, list[tuple[int, int]]] = {}
        for offset, size in places:
            index, start = divmod(offset, SEGMENT)
            ranges.setdefault(index, []).append((start - start % mmap.PAGESIZE, start + size))
        for index, own in ranges.items():
            self._segments.pop(index).make_private(own)  # later blocks get a new mapping

    def offset_of(self, buffer: Buffer) -> int | None:
        """Return where a buffer lies in the file, if this process may lend it as it is.

        A child copies what it has borrowed. Otherwise its death would free a block that it had
        lent back to the main process.
        """
        block = block_of(buffer)
        return None if block is None or block.is_borrowed else _offset_in(block, buffer)

    def new_segment(self) -> Segment | None:
        """Return a segment for a child. Only the main process has any to give."""
        return None


class MainMemory(SharedMemory):
    """The main process's `SharedMemory`, which makes the file and hands out its segments."""

    def __init__(self) -> None:
        with _anonymous_file() as file:
            file.truncate(SEGMENT)
            super().__init__(os.dup(file.fileno()), 0)
        self._segments = weakref.WeakValueDictionary({0: self.own})
        self._count = 1
        self._unused: deque[int] = deque()
        self._lock = threading.Lock()  # several servers may run in one process
        self._pid = os.getpid()

    def offset_of(self, buffer: Buffer) -> int | None:
        block = block_of(buffer)
        return None if block is None else _offset_in(block, buffer)

    def new_segment(self) -> Segment:
        """Return a segment that is used again once it, and every block in it, is dropped."""
        with self._lock:
            if not self._unused:
                os.ftruncate(self.file, (self._count + 1) * SEGMENT)
                self._unused.append(self._count)
                self._count += 1
            index = self._unused.popleft()
        segment = self._segments[index] = Segment(self.file, index)
        weakref.finalize(segment, self._reclaim, index).atexit = False
        return segment

    def _reclaim(self, index: int) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):  # as when descriptors have run out
                segment = Segment(self.file, index)
                segment.write_mark(0)
                segment.discard(0, SEGMENT)
                self._unused.append(index)


_memories: dict[int, SharedMemory] = {}  # by process id, since a fork must not allocate in ours


def of_this_process() -> SharedMemory:
    """Return the memory that this process has joined, or else a new one."""
    return _memories.get(os.getpid()) or _memories.setdefault(os.getpid(), MainMemory())


def join(file: int, index: int) -> SharedMemory:
    """In a child: use the parent's file, and this segment of it."""
    memory = _memories[os.getpid()] = SharedMemory(file, index)
    return memory


def message_buffer(size: int) -> memoryview | None:
    """Return a block to read a client's message into, or None if there is no room.

    Messages get half of the segment, so that a long queue leaves room to copy the others' tensors.
    """
    try:
        return of_this_process().allocate(size, SEGMENT // 2)
    except OSError:  # as under a limit on the size of files
        return None


def block_of(buffer: Buffer) -> Block | None:
    owner: object = buffer.obj if isinstance(buffer, memoryview) else None
    return owner if isinstance(owner, Block) else None


def _address_of(buffer: Buffer) -> int:
    address: int = np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
    return address


def _offset_in(block: Block, view: Buffer) -> int:
    if len(view) == len(block):
        return block.offset
    assert block.segment is not None
    return block.segment.index * SEGMENT + _address_of(view) - block.segment.address


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("modelport"), "r+b", buffering=0)
    import tempfile

    return tempfile.TemporaryFile()

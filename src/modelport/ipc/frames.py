"""The frames on a worker's channel.

A frame is a fixed prefix, a header and raw buffers. The header is `marshal` data of plain
values: reading it calls no code, and format 4 is the same on every Python that we support. Small
tensors sit in the header. Large ones go through shared memory, or follow the header when that is
full. The reader copies them out, so a model may keep or change its inputs.
"""

from __future__ import annotations

import marshal
import mmap
import struct
from enum import IntEnum
from typing import Any

from modelport.core.errors import Code, Reason, ServingError
from modelport.core.messages import Request, Response
from modelport.core.tensor import Buffer, Tensor
from modelport.ipc.shared_memory import Arena

STREAM_WINDOW = 16  # responses that a stream may be ahead of its reader

_LARGE = 32 << 10
# tag, header size, buffers' size, their offset in shared memory or -1, regions read so far
_PREFIX = struct.Struct("<BQQqQ")
_BEGUN = struct.Struct("<Q")  # in the last page of the worker's shared memory


class Tag(IntEnum):
    """The type of a frame. Each comment gives its body."""

    # Server to worker.
    OPEN = 1  # a LaunchConfig
    START = 2  # the ModelSpec
    BATCH = 3  # [request, ...]
    ENGINE_RESULT = 4  # (key, value, error message) for an ENGINE_CALL
    STOP = 5  # None
    DROP = 6  # the key of a rescheduled request that will not come again
    NEXT = 7  # as BATCH, sent while another runs; see `ipc.prefetch_token`
    # Worker to server.
    OPENED = 10  # (Signature or None, config or None, whether it runs users' code)
    STARTED = 11  # None
    FAILED = 12  # why the model cannot load, as the arguments of a SetupError
    DONE = 13  # ({key: response or None}, whether it raised, three durations, keys to reschedule)
    CALL = 14  # (model, version, whether the caller reads a stream, [request])
    ENGINE_CALL = 15  # (key or None for no result, function, arguments)
    LOG = 16  # (level, text, the keys of the requests that it explains)
    FILE = 17  # (a path in the model's folders, the number of a FileUse)
    # Both ways: about the server's requests, or about a worker's calls to other models.
    PART = 20  # (key, response)
    CREDIT = 21  # (key, how many more responses the reader will take)
    CANCEL = 22  # key


Frame = tuple[int, Any, list[Buffer]]  # tag, body, the large buffers that the body refers to


class Framer:
    """One end of a channel. Frames must be sent in the order in which they were encoded."""

    def __init__(self, outgoing: mmap.mmap, incoming: mmap.mmap) -> None:
        self._begun_at = len(outgoing) - mmap.PAGESIZE
        self._arena = Arena(outgoing, self._begun_at)
        self._incoming = incoming
        self._regions_read = 0
        self._pending = bytearray()

    def encode(self, tag: Tag, body: object, buffers: list[Buffer] | None = None) -> bytes:
        if not buffers:
            header = marshal.dumps((body, None), 4)  # type: ignore[arg-type]
            return _PREFIX.pack(tag, len(header), 0, -1, self._regions_read) + header
        sizes = [len(buffer) for buffer in buffers]
        header = marshal.dumps((body, sizes), 4)  # type: ignore[arg-type]
        at = self._arena.take(sum(sizes))
        offset = -1 if at is None else at
        prefix = _PREFIX.pack(tag, len(header), sum(sizes), offset, self._regions_read)
        if at is None:
            return b"".join([prefix, header, *buffers])
        for buffer in buffers:
            self._arena.memory[at : at + len(buffer)] = buffer
            at += len(buffer)
        return prefix + header

    def feed(self, data: bytes) -> list[Frame]:
        """Return the frames that `data` completes."""
        pending = self._pending
        pending += data
        frames = []
        while len(pending) >= _PREFIX.size:
            tag, header_size, total, offset, regions_read = _PREFIX.unpack_from(pending)
            header_end = _PREFIX.size + header_size
            end = header_end + (total if offset < 0 else 0)
            if len(pending) < end:
                break
            body, sizes = marshal.loads(pending[_PREFIX.size : header_end])
            self._arena.free(regions_read)
            buffers: list[Buffer] = []
            if offset >= 0:
                buffers = _copy_out(self._incoming, offset, sizes)
                self._regions_read += 1
            elif sizes:
                buffers = _copy_out(pending, header_end, sizes)
            del pending[:end]
            frames.append((tag, body, buffers))
        return frames

    def mark_begun(self, key: int) -> None:
        """In a worker: record the highest key that it has begun to run. It outlasts the process."""
        _BEGUN.pack_into(self._arena.memory, self._begun_at, key)

    def last_begun(self) -> int:
        """In the server: what the worker has recorded with `mark_begun`."""
        key: int = _BEGUN.unpack_from(self._incoming, self._begun_at)[0]
        return key

    def close(self) -> None:
        self._arena.memory.close()
        self._incoming.close()


def _copy_out(source: mmap.mmap | bytearray, at: int, sizes: list[int]) -> list[Buffer]:
    buffers: list[Buffer] = []
    with memoryview(source) as view:
        for size in sizes:
            buffers.append(bytearray(view[at : at + size]))
            at += size
    return buffers


def _pack_tensors(tensors: list[Tensor], buffers: list[Buffer]) -> list[Any]:
    packed: list[Any] = []
    for tensor in tensors:
        if len(tensor.data) < _LARGE:
            packed.append((tensor.name, tensor.datatype, tensor.shape, tensor.data))
        else:
            packed.append((tensor.name, tensor.datatype, tensor.shape, len(buffers)))
            buffers.append(tensor.data)
    return packed


def _unpack_tensors(packed: list[Any], buffers: list[Buffer]) -> list[Tensor]:
    tensors = []
    for name, datatype, shape, data in packed:
        tensors.append(
            Tensor(name, datatype, shape, buffers[data] if type(data) is int else bytearray(data))
        )
    return tensors


def pack_requests(requests: list[Request], buffers: list[Buffer]) -> list[Any]:
    return [
        (_pack_tensors(r.inputs, buffers), r.id, r.parameters, r.outputs, r.key) for r in requests
    ]


def unpack_requests(packed: list[Any], buffers: list[Buffer]) -> list[Request]:
    return [
        Request(_unpack_tensors(inputs, buffers), id, parameters, outputs, key)
        for inputs, id, parameters, outputs, key in packed
    ]


def _pack_error(error: ServingError) -> tuple[Any, ...]:
    numbers = int(error.code), error.status, error.retry_after, int(error.reason)
    return error.detail, error.model, numbers, error.withheld


def _unpack_error(packed: tuple[Any, ...]) -> ServingError:
    detail, model, (code, status, retry_after, reason), withheld = packed
    error = ServingError(detail, Code(code), status, retry_after, Reason(reason))
    error.withheld = withheld
    return error.about(model) if model else error


def pack_response(response: Response, buffers: list[Buffer]) -> tuple[Any, ...]:
    outputs, error = response.outputs, response.error
    return (
        outputs and _pack_tensors(outputs, buffers),
        response.parameters,
        error and _pack_error(error),
        response.final,
    )


def unpack_response(packed: tuple[Any, ...], buffers: list[Buffer]) -> Response:
    outputs, parameters, error, final = packed
    return Response(
        outputs and _unpack_tensors(outputs, buffers),
        parameters,
        error and _unpack_error(error),
        final,
    )

"""Values between the server and its own helper, on a socket pair that nobody else has.

They are pickled. A caller's bytes travel inside as a value, and are never loaded as a pickle.
Large buffers follow apart, so that the event loop never waits while one is copied.
"""

import io
import pickle
import socket
import struct
from typing import Any

from modelport.core.tensor import Buffer

_SIZE = struct.Struct("<Q")
_LARGE = 32 << 10


def send(link: socket.socket, value: object) -> None:
    buffers: list[Buffer] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> object:
            if isinstance(obj, memoryview) or (
                isinstance(obj, bytes | bytearray) and len(obj) > _LARGE
            ):
                buffers.append(obj)
                return len(obj)
            return None

    Pickler(stream := io.BytesIO()).dump(value)
    link.sendall(_SIZE.pack(stream.tell()) + stream.getvalue())
    for buffer in buffers:
        link.sendall(buffer)


def receive(link: socket.socket) -> Any:
    """Raises EOFError if the other end has gone."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> bytes:
            return _read(link, pid)

    return Unpickler(io.BytesIO(_read(link, *_SIZE.unpack(_read(link, _SIZE.size))))).load()


def ask(link: socket.socket, value: object) -> Any:
    send(link, value)
    return receive(link)


def _read(link: socket.socket, size: int) -> bytes:
    data = link.recv(size, socket.MSG_WAITALL) if size else b""
    while len(data) < size:  # a signal came between
        if not (more := link.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data

"""Write a small message to a socket at once, past the event loop's transport."""

import asyncio
import os
from typing import Any, Final

_SMALL: Final = 16 << 10
_write: Final[Any] = os.write


class SocketWriter:
    """A transport's `write`, without the queue that uvloop puts each message in (benchmark `w1`).

    Whatever the socket does not take goes to the transport, which also finds a broken connection.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._unsent: Any = transport.get_write_buffer_size
        self._is_closing: Any = transport.is_closing
        socket = transport.get_extra_info("socket")
        is_plain = socket is not None and transport.get_extra_info("sslcontext") is None
        self._file: int = socket.fileno() if is_plain else -1

    def write(self, data: bytes) -> bool:
        """Returns False, and sends nothing, if the transport is closing."""
        if self._is_closing():
            return False
        sent = 0
        if self._file >= 0 and len(data) < _SMALL and not self._unsent():
            try:
                sent = _write(self._file, data)
            except OSError:
                sent = 0
        if sent < len(data):
            self._transport.write(data[sent:])
        return True

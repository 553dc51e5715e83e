"""Have the kernel write a large body straight into shared memory (benchmark `w3-binary`)."""

import asyncio
from typing import Protocol


class Reader(Protocol):
    """An `asyncio.Protocol` that can say where its next bytes belong."""

    def space(self) -> memoryview | None: ...

    def filled(self, size: int) -> None: ...

    def data_received(self, data: bytes) -> None: ...

    def eof_received(self) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...


class DirectReads(asyncio.BufferedProtocol):
    """The protocol of a connection from its first large body on. Small reads cost more with it."""

    def __init__(self, reader: Reader, scratch: memoryview) -> None:
        """`scratch` takes all other bytes. It is emptied at once, so connections may share it."""
        self._reader = reader
        self._scratch = scratch
        self._is_direct = False

    def take_over(self, transport: asyncio.Transport) -> None:
        """Become the protocol of a transport that is reading. uvloop notices only on a resume."""
        transport.set_protocol(self)
        transport.pause_reading()
        transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        space = self._reader.space()
        self._is_direct = space is not None
        return self._scratch if space is None else space

    def buffer_updated(self, nbytes: int) -> None:
        if nbytes and self._is_direct:
            self._reader.filled(nbytes)
        elif nbytes:
            self._reader.data_received(bytes(self._scratch[:nbytes]))

    def eof_received(self) -> None:
        self._reader.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader.connection_lost(exc)

    def pause_writing(self) -> None:
        self._reader.pause_writing()

    def resume_writing(self) -> None:
        self._reader.resume_writing()

"""Stand between a caller and a handler."""

from collections.abc import Callable

from modelport.core.errors import ServingError
from modelport.transport.exchange import Exchange


class ExchangeWrapper(Exchange):
    """An Exchange that passes everything on. A subclass changes what it needs to."""

    __slots__ = ("_outer", "body", "head")

    def __init__(self, outer: Exchange) -> None:
        self._outer = outer
        self.head = outer.head
        self.body, outer.body = outer.body, b""

    @property
    def deadline(self) -> int:  # type: ignore[override]
        return self._outer.deadline

    @property
    def on_disconnect(self) -> Callable[[], None] | None:
        return self._outer.on_disconnect

    @on_disconnect.setter
    def on_disconnect(self, callback: Callable[[], None] | None) -> None:
        self._outer.on_disconnect = callback

    def hold(self, size: int) -> None:
        self._outer.hold(size)

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._outer.respond(status, body, headers)

    def begin(self, status: int, headers: bytes) -> None:
        self._outer.begin(status, headers)

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self._outer.write(chunk, taken)

    def end(self) -> None:
        self._outer.end()

    def abort(self, error: ServingError) -> None:
        self._outer.abort(error)

"""Stand between a caller and a handler, as the platform stands in front of a container."""

from collections.abc import Callable

from modelport.core.errors import ServingError, is_out_of_memory
from modelport.transport.exchange import Exchange


class Relay:
    """An Exchange that passes everything on. A subclass changes what it needs to."""

    def __init__(self, outer: Exchange) -> None:
        self._outer = outer
        self.head = outer.head
        self.body, outer.body = outer.body, b""

    @property
    def on_leave(self) -> Callable[[], None] | None:
        return self._outer.on_leave

    @on_leave.setter
    def on_leave(self, callback: Callable[[], None] | None) -> None:
        self._outer.on_leave = callback

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._outer.respond(status, body, headers)

    def begin(self, status: int, headers: bytes) -> None:
        self._outer.begin(status, headers)

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self._outer.write(chunk, taken)

    def end(self) -> None:
        self._outer.end()

    def cut(self, error: ServingError) -> None:
        self._outer.cut(error)


def is_full(name: str, message: str) -> bool:
    return is_out_of_memory(message.replace(f"`{name}`", ""))


class MemoryWatch(Relay):
    """On a 507 the platform unloads another model, and tries again.

    Only a failure of the model counts, since a refusal may quote the caller's own words.
    """

    def __init__(self, outer: Exchange, name: str) -> None:
        super().__init__(outer)
        self._name = name

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        full = status == 500 and is_full(self._name, body.decode(errors="replace"))
        super().respond(507 if full else status, body, headers)

"""A request to another server, which is told of its response piece by piece."""

import asyncio
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol


class Connection(Protocol):
    """The part of a `ClientConnection` that its request uses."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def drop(self) -> object: ...


class ClientRequest(ABC):
    """One request and its response. It ends once: with `finish`, with `fail`, or by `cancel`."""

    if not TYPE_CHECKING:  # mypy would allow no attribute
        __slots__ = ()

    message: bytes  # the whole request
    timeout: float  # for connecting, and for each read
    connection: Connection | None  # these two are None at first
    connecting: asyncio.Task[None] | None

    def cancel(self) -> None:
        if self.connection is not None:
            self.connection.drop()
        elif self.connecting is not None:
            self.connecting.cancel()

    @abstractmethod
    def receive_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...

    @abstractmethod
    def receive(self, data: bytes) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def fail(self, what: str, timed_out: bool) -> None:
        """Report a failure. `what` is what the server did, with no address in it."""

    def fail_to_connect(self, what: str, timed_out: bool) -> None:
        """As `fail`, for a request that was never sent."""
        self.fail(what, timed_out)

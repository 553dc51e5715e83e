"""The base of services that take a stream of messages."""

from typing import TYPE_CHECKING

from modelport.core.errors import Code, ServingError

if TYPE_CHECKING:
    from modelport.transport.grpc.call import Call


class StreamHandler:
    """What serves a call on which the caller may send many messages."""

    def __init__(self, call: "Call") -> None:
        self.call = call

    def on_message(self, message: bytes) -> None:
        """An error that this raises ends the call."""

    def on_half_close(self) -> None:
        """The caller has sent its last message."""
        self.call.end()

    def begin_drain(self) -> None:
        self.call.end(ServingError("the server is stopping", Code.UNAVAILABLE))

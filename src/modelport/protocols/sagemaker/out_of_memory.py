"""Tell the platform when a model of a multi-model endpoint is out of memory."""

from modelport.core.errors import is_out_of_memory
from modelport.transport.exchange import Exchange
from modelport.transport.relay import Relay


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

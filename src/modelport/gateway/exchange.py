"""One request at the gateway, and what is known of it for its line in the log."""

import asyncio
from collections.abc import Callable
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING

from modelport.core.errors import Code, ServingError
from modelport.gateway.settings import GatewayKey
from modelport.transport.exchange import NOT_A_TIME, Exchange, not_a_time, status_of
from modelport.transport.http.openai import OpenAIExchange

if TYPE_CHECKING:
    from modelport.telemetry.spans import Span

_CLIENT_CLOSED = 499  # nginx's status for a client that did not wait


class GatewayExchange(OpenAIExchange):
    """One request, with the fields of its line in the access log. Calls `on_close` exactly once."""

    __slots__ = (
        "_on_close", "_timer", "began", "begun", "cancel", "charged", "completion_tokens",
        "endpoint", "error", "estimated", "key", "model", "path", "prompt_tokens", "span", "status",
        "tries",
    )  # fmt: skip

    def __init__(self, outer: Exchange, on_close: Callable[["GatewayExchange"], None]) -> None:
        super().__init__(outer)
        self._on_close = on_close
        self._timer: asyncio.TimerHandle | None = None
        outer.on_disconnect = self._on_disconnect
        self.began = monotonic()
        # No text here is the client's or an upstream's own.
        self.path = self.model = self.endpoint = "-"
        self.error = ""  # why it failed
        self.key: GatewayKey | None = None
        self.status = 0  # until it has ended
        self.tries = self.prompt_tokens = self.completion_tokens = 0
        self.estimated = False  # the upstream did not count the tokens
        self.begun = False  # its response has begun, as a stream
        self.charged: int | None = None  # the tokens that its key has paid in advance
        self.span: Span | None = None
        self.cancel: Callable[[], None] | None = None  # cancels its upstream call

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        super().respond(status, body, headers)
        self._close(status)

    def begin(self, status: int, headers: bytes) -> None:
        self.begun = True
        super().begin(status, headers)

    def end(self) -> None:
        super().end()
        self._close(200)

    def abort(self, error: ServingError) -> None:
        super().abort(error)
        self._close(status_of(error))

    def start_deadline_timer(self) -> None:
        """Start the timer of a request that has a deadline. Raises if its header is wrong."""
        if self.deadline == NOT_A_TIME:
            raise not_a_time(self.head)
        error = ServingError("The request's deadline has passed", Code.DEADLINE_EXCEEDED)
        seconds = (self.deadline - monotonic_ns()) / 1e9
        self._timer = asyncio.get_running_loop().call_later(seconds, self.interrupt, error)

    def interrupt(self, error: ServingError) -> None:
        if self.cancel is not None:
            self.cancel()
        (self.abort if self.begun else self.send_error)(error)

    def _on_disconnect(self) -> None:
        if self.cancel is not None:
            self.cancel()
        self._close(_CLIENT_CLOSED)

    def _close(self, status: int) -> None:
        if not self.status:
            self.status, self.cancel = status, None
            if self._timer is not None:
                self._timer.cancel()
            if self.span is not None:
                failure = str(status) if status >= 500 else ""
                attributes = {
                    "http.response.status_code": status,
                    "gen_ai.usage.input_tokens": self.prompt_tokens,
                    "gen_ai.usage.output_tokens": self.completion_tokens,
                }
                self.span.end(monotonic_ns(), failure, attributes)
            self._on_close(self)

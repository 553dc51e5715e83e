"""Ask one upstream after another, until one answers or the caller has had its first byte."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING

from modelport.codecs import openai
from modelport.codecs.openai import Api, OpenAIRequest
from modelport.gateway import responses
from modelport.gateway.exchange import GatewayExchange
from modelport.gateway.responses import EventStream, TokenUsage
from modelport.gateway.upstreams import failures
from modelport.gateway.upstreams.balancing import Balancer
from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.gateway.upstreams.upstream import Unframe, Upstream
from modelport.transport.client.pool import ClientRequest
from modelport.transport.exchange import JSON, header_lines

if TYPE_CHECKING:
    from modelport.telemetry.spans import Span

BYTES_PER_TOKEN = 4  # as a rule of thumb
_EVENTS = b"Content-Type: text/event-stream\r\n"
_MOST_ANSWER, _MOST_AFTER_DONE = 256 << 20, 1024
_LAST_SECONDS = 2.0  # for an upstream to end its body after `[DONE]`


@dataclass(frozen=True)
class FailoverPolicy:
    balancer: Balancer
    timeout: float  # unless a route has its own
    failed: Callable[[GatewayExchange, UpstreamFailure], None]  # hears of each upstream that fails


class Failover:
    """It answers the visit exactly once, unless that leaves first."""

    __slots__ = (
        "_api",
        "_ask_usage",
        "_attempt",
        "_body",
        "_failures",
        "_groups",
        "_model",
        "_rules",
        "_size",
        "_tried",
        "exchange",
        "streams",
        "wants_usage",
    )  # fmt: skip

    def __init__(
        self,
        exchange: GatewayExchange,
        api: Api,
        body: bytes,
        envelope: OpenAIRequest,
        groups: Sequence[Sequence[Upstream]],
        rules: FailoverPolicy,
    ) -> None:
        """`groups` are the model's upstreams, and then those of each fallback."""
        self.exchange, self._api, self._body, self._size = exchange, api, body, len(body)
        self._model, self._groups, self._rules = envelope.model, groups, rules
        self.streams = bool(envelope.stream) and api.field != "input"
        options = envelope.stream_options
        self.wants_usage = bool(options and options.include_usage)
        # Some containers refuse `stream_options`, so it is added only where a limit needs it.
        limited = exchange.key is not None and exchange.key.tokens_per_minute > 0
        self._ask_usage = limited and self.streams and not self.wants_usage
        self._tried: list[Upstream] = []
        self._failures: list[UpstreamFailure] = []
        self._attempt: _Attempt | None = None

    def start(self) -> None:
        """Or go on, after a failure."""
        exchange, rules = self.exchange, self._rules
        upstream = rules.balancer.choose(self._groups, self._tried, monotonic())
        if upstream is None:
            exchange.send_error(failures.to_error(exchange.model, self._failures))
            return
        self._tried.append(upstream)
        exchange.endpoint, exchange.tries, exchange.why = upstream.label, exchange.tries + 1, ""
        route, body = upstream.route, self._body
        name = route.served_name or (None if upstream in self._groups[0] else route.model)
        if name not in (None, self._model) or self._ask_usage:
            body = openai.edit(body, name, self._ask_usage)
        message = upstream.message(self._api, body, self.streams)
        if isinstance(message, UpstreamFailure):
            self.fail(upstream, message)
            return
        self._attempt = attempt = _Attempt(self, upstream, message, route.timeout or rules.timeout)
        exchange.cancel = self._cancel
        upstream.pool.send(attempt)

    def commit(self) -> None:
        """No other upstream will be asked, and a stream may be open for long."""
        self._body = b""

    def count(self, usage: TokenUsage | None, chunks: int) -> None:
        """Where the upstream did not, a chunk counts as a token."""
        exchange = self.exchange
        if usage is None:
            exchange.prompt_tokens, exchange.completion_tokens = (
                self._size // BYTES_PER_TOKEN,
                chunks,
            )
            exchange.estimated = True
        else:
            exchange.prompt_tokens = max(0, usage.prompt_tokens or 0)
            exchange.completion_tokens = max(0, usage.completion_tokens or 0)

    def fail(self, upstream: Upstream, failure: UpstreamFailure) -> None:
        exchange = self.exchange
        self._failures.append(failure)
        self._rules.balancer.note(upstream, failure, monotonic())
        exchange.why = failure.what
        self._rules.failed(exchange, failure)
        if exchange.begun:
            exchange.abort(failures.to_error(exchange.model, [failure]))
        elif failure.kind is FailureKind.MISTAKE:
            exchange.send_error(failures.to_error(exchange.model, self._failures))
        else:
            self.start()

    def _cancel(self) -> None:
        if self._attempt is not None:
            self._attempt.abandon()


class _Attempt(ClientRequest):
    __slots__ = (
        "_call", "_headers", "_parts", "_size", "_span", "_status", "_stream", "_unframe",
        "_unread", "_upstream",
    )  # fmt: skip

    _unframe: Unframe
    _headers: dict[bytes, bytes]

    def __init__(self, call: Failover, upstream: Upstream, message: bytes, timeout: float) -> None:
        self._span: Span | None = None
        if call.exchange.span is not None:
            about: dict[str, str | int] = {
                "modelport.endpoint": upstream.label,
                "modelport.try": call.exchange.tries,
            }
            self._span = call.exchange.span.part("upstream", monotonic_ns(), about, remote=True)
            message = message.replace(b"\r\n", b"\r\n" + header_lines(self._span.headers()), 1)
        super().__init__(message, timeout)
        self._call: Failover | None = call  # until this has ended
        self._upstream = upstream
        upstream.busy += 1
        self._status = self._size = 0
        self._parts: list[bytes] = []
        self._stream: EventStream | None = None
        self._unread = 0  # writes that the caller is behind with

    def abandon(self) -> None:
        """The caller has left. The model has most likely read the prompt, so that is counted."""
        stream = self._stream
        if call := self._leave():
            call.count(stream.usage if stream else None, stream.chunks if stream else 0)
        self.cancel()

    def receive_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status, self._headers, self.message = status, headers, b""
        if self._call is not None and self._call.streams and status == 200:
            self._stream = EventStream(self._call.wants_usage, self._upstream.redact)
            self._unframe = self._upstream.unframe()

    def receive(self, data: bytes) -> None:
        stream = self._stream
        if stream is None or self._call is None:
            self._parts.append(data)
            self._size += len(data)
            if self._size > (_MOST_ANSWER if self._call else _MOST_AFTER_DONE):
                self._give_up(
                    UpstreamFailure(FailureKind.BROKEN, f"sent over {_MOST_ANSWER} bytes")
                )
        else:
            events = []
            for part in self._unframe(data):
                if not isinstance(part, UpstreamFailure):
                    events.append(stream.feed(part))
                elif not (stream.done or stream.failure):
                    stream.failure = part
            self._relay(stream, b"".join(events))

    def finish(self) -> None:
        if self._stream is not None:
            self.fail("ended its stream before the answer was whole", late=False)
            return
        body = b"".join(self._parts)
        if self._status != 200:
            self._give_up(self._upstream.judge(self._status, self._headers, body))
        elif (answer := responses.parse(body)) is None:
            self._give_up(UpstreamFailure(FailureKind.BROKEN, "did not answer in OpenAI's JSON"))
        elif failure := answer.failure(body, self._upstream.redact):
            self._give_up(failure)
        elif call := self._leave():
            self._upstream.cool_until = 0
            call.count(answer.usage, 0 if answer.choices is None else len(body) // BYTES_PER_TOKEN)
            call.exchange.respond(
                200, self._upstream.redact(body) if answer.is_foreign else body, JSON
            )

    def fail(self, what: str, late: bool) -> None:
        failure = UpstreamFailure(FailureKind.LATE if late else FailureKind.BROKEN, what)
        if self._stream is None:
            self._give_up(failure)
        elif self._call is not None:
            self._relay(self._stream, self._stream.end(failure))

    def _relay(self, stream: EventStream, events: bytes) -> None:
        call = self._call
        assert call
        exchange = call.exchange
        if events and (
            exchange.begun or not stream.failure
        ):  # or else another upstream may do better
            if not exchange.begun:
                self._upstream.cool_until = 0
                call.commit()
                exchange.begin(200, _EVENTS)
            self._unread += 1
            exchange.write(events, self._taken)
            if self._unread and self.connection is not None:
                self.connection.pause()
        if exchange.begun and (stream.done or stream.failure):
            call.count(stream.usage, stream.chunks)
        if stream.failure:
            self._give_up(stream.failure)
        elif stream.done:
            self._leave()
            if self.connection is not None:  # which is kept, if its body now ends too
                self.timeout = _LAST_SECONDS
                self.connection.resume()
            exchange.end()

    def _taken(self) -> None:
        self._unread -= 1
        if not self._unread and self.connection is not None:
            self.connection.resume()

    def _give_up(self, failure: UpstreamFailure) -> None:
        self.cancel()
        if call := self._leave(failure.kind.value):
            call.fail(self._upstream, failure)

    def _leave(self, failure: str = "") -> Failover | None:
        call, self._call = self._call, None
        if call is not None:
            self._upstream.busy -= 1
            if self._span is not None:
                self._span.end(monotonic_ns(), failure)
        return call

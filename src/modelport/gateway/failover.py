"""Try one upstream after another, until one succeeds or the client has had its first byte."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic, monotonic_ns
from typing import TYPE_CHECKING, Final

from modelport.codecs import openai
from modelport.codecs.openai import Api, OpenAIRequest
from modelport.gateway import responses
from modelport.gateway.exchange import GatewayExchange
from modelport.gateway.responses import EventStream, TokenUsage
from modelport.gateway.upstreams import failures
from modelport.gateway.upstreams.balancing import Balancer
from modelport.gateway.upstreams.failures import FailureKind, UpstreamFailure
from modelport.gateway.upstreams.upstream import Unframe, Upstream
from modelport.transport.client.request import ClientRequest
from modelport.transport.exchange import JSON, header_lines

if TYPE_CHECKING:
    from modelport.telemetry.spans import Span

BYTES_PER_TOKEN: Final = 4  # as a rule of thumb
_EVENTS = b"Content-Type: text/event-stream\r\n"
_MAX_RESPONSE, _MAX_AFTER_DONE = 256 << 20, 1024
_END_TIMEOUT = 2.0  # for an upstream to end its body after `[DONE]`


@dataclass(frozen=True)
class FailoverPolicy:
    """What the failovers of one gateway share."""

    balancer: Balancer
    timeout: float  # unless a route has its own
    on_failure: Callable[[GatewayExchange, UpstreamFailure], None]  # called for each failed try


class Failover:
    """The tries of one request. It responds exactly once, unless the client disconnects first."""

    def __init__(
        self,
        exchange: GatewayExchange,
        api: Api,
        body: bytes,
        envelope: OpenAIRequest,
        groups: Sequence[Sequence[Upstream]],
        policy: FailoverPolicy,
    ) -> None:
        """`groups` are the model's upstreams, and then those of each fallback."""
        self.exchange, self._api, self._body, self._size = exchange, api, body, len(body)
        self._model, self._groups, self._policy = envelope.model, groups, policy
        self.streams = bool(envelope.stream) and api.field != "input"
        options = envelope.stream_options
        self.wants_usage = bool(options and options.include_usage)
        # Some containers reject `stream_options`, so it is added only where a limit needs it.
        limited = exchange.key is not None and exchange.key.tokens_per_minute > 0
        self._ask_usage = limited and self.streams and not self.wants_usage
        self._tried: list[Upstream] = []
        self._failures: list[UpstreamFailure] = []
        self._attempt: _Attempt | None = None

    def start(self) -> None:
        """Try the next upstream, or send the error if none is left."""
        exchange, policy = self.exchange, self._policy
        upstream = policy.balancer.choose(self._groups, self._tried, monotonic())
        if upstream is None:
            exchange.send_error(failures.to_error(exchange.model, self._failures))
            return
        self._tried.append(upstream)
        exchange.endpoint, exchange.tries, exchange.error = upstream.label, exchange.tries + 1, ""
        route, body = upstream.route, self._body
        name = route.served_name or (None if upstream in self._groups[0] else route.model)
        if name not in (None, self._model) or self._ask_usage:
            body = openai.edit(body, name, self._ask_usage)
        message = upstream.message(self._api, body, self.streams)
        if isinstance(message, UpstreamFailure):
            self.fail(upstream, message)
            return
        self._attempt = attempt = _Attempt(self, upstream, message, route.timeout or policy.timeout)
        exchange.cancel = self._cancel
        upstream.pool.send(attempt)

    def commit(self) -> None:
        """Free the body: no other upstream will be tried, and a stream may be open for long."""
        self._body = b""

    def count(self, usage: TokenUsage | None, chunks: int) -> None:
        """Record the tokens. Where the upstream did not count them, a chunk counts as one."""
        exchange = self.exchange
        if usage is None:
            exchange.prompt_tokens = self._size // BYTES_PER_TOKEN
            exchange.completion_tokens = chunks
            exchange.estimated = True
        else:
            exchange.prompt_tokens = max(0, usage.prompt_tokens or 0)
            exchange.completion_tokens = max(0, usage.completion_tokens or 0)

    def fail(self, upstream: Upstream, failure: UpstreamFailure) -> None:
        exchange = self.exchange
        self._failures.append(failure)
        self._policy.balancer.record_failure(upstream, failure, monotonic())
        exchange.error = failure.what
        self._policy.on_failure(exchange, failure)
        if exchange.begun:
            exchange.abort(failures.to_error(exchange.model, [failure]))
        elif failure.kind is FailureKind.CLIENT_ERROR:
            exchange.send_error(failures.to_error(exchange.model, self._failures))
        else:
            self.start()

    def _cancel(self) -> None:
        if self._attempt is not None:
            self._attempt.abandon()


class _Attempt(ClientRequest):
    _unframe: Unframe
    _headers: dict[bytes, bytes]

    def __init__(
        self, failover: Failover, upstream: Upstream, message: bytes, timeout: float
    ) -> None:
        self._span: Span | None = None
        if (span := failover.exchange.span) is not None:
            attributes: dict[str, str | int] = {
                "modelport.endpoint": upstream.label,
                "modelport.try": failover.exchange.tries,
            }
            self._span = span.part("upstream", monotonic_ns(), attributes, remote=True)
            message = message.replace(b"\r\n", b"\r\n" + header_lines(self._span.headers()), 1)
        self.message, self.timeout = message, timeout
        self.connection = self.connecting = None
        self._failover: Failover | None = failover  # until this has ended
        self._upstream = upstream
        upstream.busy += 1
        self._status = self._size = 0
        self._parts: list[bytes] = []
        self._stream: EventStream | None = None
        self._unread = 0  # writes that the client is behind with

    def abandon(self) -> None:
        """Stop, as the client has left. The model has probably read the prompt, so that counts."""
        stream = self._stream
        if failover := self._detach():
            failover.count(stream.usage if stream else None, stream.chunks if stream else 0)
        self.cancel()

    def receive_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status, self._headers, self.message = status, headers, b""
        if self._failover is not None and self._failover.streams and status == 200:
            self._stream = EventStream(self._failover.wants_usage, self._upstream.redact)
            self._unframe = self._upstream.unframe()

    def receive(self, data: bytes) -> None:
        stream = self._stream
        if stream is None or self._failover is None:
            self._parts.append(data)
            self._size += len(data)
            if self._size > (_MAX_RESPONSE if self._failover else _MAX_AFTER_DONE):
                what = f"sent over {_MAX_RESPONSE} bytes"
                self._fail_over(UpstreamFailure(FailureKind.BROKEN, what))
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
            self.fail("ended its stream before the response was complete", timed_out=False)
            return
        body = b"".join(self._parts)
        if self._status != 200:
            self._fail_over(self._upstream.classify(self._status, self._headers, body))
        elif (response := responses.parse(body)) is None:
            self._fail_over(UpstreamFailure(FailureKind.BROKEN, "did not respond in OpenAI's JSON"))
        elif failure := response.failure(body, self._upstream.redact):
            self._fail_over(failure)
        elif failover := self._detach():
            self._upstream.cool_until = 0
            tokens = 0 if response.choices is None else len(body) // BYTES_PER_TOKEN
            failover.count(response.usage, tokens)
            body = self._upstream.redact(body) if response.is_foreign else body
            failover.exchange.respond(200, body, JSON)

    def fail(self, what: str, timed_out: bool) -> None:
        failure = UpstreamFailure(FailureKind.TIMEOUT if timed_out else FailureKind.BROKEN, what)
        if self._stream is None:
            self._fail_over(failure)
        elif self._failover is not None:
            self._relay(self._stream, self._stream.end(failure))

    def _relay(self, stream: EventStream, events: bytes) -> None:
        failover = self._failover
        assert failover
        exchange = failover.exchange
        if events and (exchange.begun or not stream.failure):  # else the next may do better
            if not exchange.begun:
                self._upstream.cool_until = 0
                failover.commit()
                exchange.begin(200, _EVENTS)
            self._unread += 1
            exchange.write(events, self._on_written)
            if self._unread and self.connection is not None:
                self.connection.pause()
        if exchange.begun and (stream.done or stream.failure):
            failover.count(stream.usage, stream.chunks)
        if stream.failure:
            self._fail_over(stream.failure)
        elif stream.done:
            self._detach()
            if self.connection is not None:  # which is kept, if its body now ends too
                self.timeout = _END_TIMEOUT
                self.connection.resume()
            exchange.end()

    def _on_written(self) -> None:
        self._unread -= 1
        if not self._unread and self.connection is not None:
            self.connection.resume()

    def _fail_over(self, failure: UpstreamFailure) -> None:
        self.cancel()
        if failover := self._detach(failure.kind.value):
            failover.fail(self._upstream, failure)

    def _detach(self, failure: str = "") -> Failover | None:
        failover, self._failover = self._failover, None
        if failover is not None:
            self._upstream.busy -= 1
            if self._span is not None:
                self._span.end(monotonic_ns(), failure)
        return failover

"""Forward an HTTP request from a front end to the main process. Both sides are here."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from modelport.core.errors import ServingError
from modelport.system.children import Channel
from modelport.transport.exchange import Application, Exchange
from modelport.transport.request_head import RequestHead


class ExchangeSender:
    """The front end's side, which forwards a request to the main process."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, Exchange] = {}
        channel.on("exchange", self._act)

    def send(self, port: str, exchange: Exchange) -> None:
        key, head = next(self._channel.keys), exchange.head
        body, exchange.body = exchange.body, b""
        exchange.on_disconnect = partial(self._disconnect, key)
        self._open[key] = exchange
        line = head.method, head.target, head.headers, head.keep_alive, head.is_http10
        self._channel.send("request", key, port, line, head.names, body, exchange.deadline)

    def _disconnect(self, key: int) -> None:
        if self._open.pop(key, None) is not None:
            self._channel.send("disconnect", key)

    def _act(self, key: int, action: str, *arguments: Any) -> None:
        if (exchange := self._open.get(key)) is None:
            return
        if action == "write":
            exchange.write(arguments[0], partial(self._channel.send, "chunk taken", key))
        elif action == "begin":
            exchange.begin(*arguments)
        else:
            del self._open[key]
            if action == "abort":
                exchange.abort(ServingError(*arguments))
            else:
                getattr(exchange, action)(*arguments)


class ExchangeReceiver:
    """The main process's side, which serves the requests of one front end."""

    def __init__(self, channel: Channel, routers: Mapping[str, Application]) -> None:
        self.channel = channel
        self.open: dict[int, _RemoteExchange] = {}
        self._routers = routers
        channel.on("request", self._request)
        channel.on("disconnect", self._disconnect)
        channel.on("chunk taken", self._taken)
        channel.on_close(self._all_disconnect)

    def _request(
        self, key: int, port: str, line: Any, names: list[bytes], body: bytes, deadline: int
    ) -> None:
        exchange = self.open[key] = _RemoteExchange(self, key, RequestHead(*line), body, deadline)
        exchange.head.names = names
        self._routers[port](exchange)

    def _taken(self, key: int) -> None:
        if key in self.open:
            self.open[key].unread.popleft()()

    def _disconnect(self, key: int) -> None:
        exchange = self.open.pop(key, None)
        if exchange is not None and (on_disconnect := exchange.on_disconnect) is not None:
            exchange.on_disconnect = None
            on_disconnect()

    def _all_disconnect(self) -> None:
        for key in list(self.open):
            self._disconnect(key)


class _RemoteExchange(Exchange):
    def __init__(
        self, receiver: ExchangeReceiver, key: int, head: RequestHead, body: bytes, deadline: int
    ) -> None:
        self._receiver, self._key = receiver, key
        self.head, self.body, self.deadline, self.on_disconnect = head, body, deadline, None
        self.unread = deque[Callable[[], None]]()

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._finish("respond", status, body, headers)

    def begin(self, status: int, headers: bytes) -> None:
        self._forward("begin", status, headers)

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self.unread.append(taken)
        self._forward("write", chunk)

    def end(self) -> None:
        self._finish("end")

    def abort(self, error: ServingError) -> None:
        self._finish("abort", error.message)

    def _forward(self, *action: object) -> None:
        if self._key in self._receiver.open:
            self._receiver.channel.send("exchange", self._key, *action)

    def _finish(self, *action: object) -> None:
        self._forward(*action)
        self._receiver.open.pop(self._key, None)
        self.on_disconnect = None

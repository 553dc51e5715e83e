"""An HTTP request that a front leaves to the main process. Both ends are here."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from modelport.core.errors import ServingError
from modelport.server.frontends.channel import Channel
from modelport.transport.exchange import Application, Exchange, RequestHead


class ExchangeSender:
    """In the front."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, Exchange] = {}
        channel.on("exchange", self._act)

    def send(self, port_name: str, exchange: Exchange) -> None:
        key, head = next(self._channel.keys), exchange.head
        body, exchange.body, exchange.on_disconnect = exchange.body, b"", partial(self._left, key)
        self._open[key] = exchange
        line = head.method, head.target, head.headers, head.keep_alive, head.is_http10
        self._channel.send("request", key, port_name, line, head.names, body, exchange.deadline)

    def _left(self, key: int) -> None:
        if self._open.pop(key, None) is not None:
            self._channel.send("request left", key)

    def _act(self, key: int, action: str, *arguments: Any) -> None:
        if (exchange := self._open.get(key)) is None:
            return
        if action == "write":
            exchange.write(arguments[0], partial(self._channel.send, "chunk taken", key))
        elif action == "begin":
            exchange.begin(*arguments)
        else:
            del self._open[key]
            if action == "cut":
                exchange.abort(ServingError(*arguments))
            else:
                getattr(exchange, action)(*arguments)


class ExchangeReceiver:
    """In the main process, for one front."""

    def __init__(self, channel: Channel, builder: Mapping[str, Application]) -> None:
        self.channel = channel
        self.open: dict[int, _Distant] = {}
        self._builder = builder
        channel.on("request", self._request)
        channel.on("request left", self._left)
        channel.on("chunk taken", self._taken)
        channel.on_close(self._all_left)

    def _request(
        self, key: int, port_name: str, line: Any, names: list[bytes], body: bytes, deadline: int
    ) -> None:
        exchange = self.open[key] = _Distant(self, key, RequestHead(*line), body, deadline)
        exchange.head.names = names
        self._builder[port_name](exchange)

    def _taken(self, key: int) -> None:
        if key in self.open:
            self.open[key].untaken.popleft()()

    def _left(self, key: int) -> None:
        exchange = self.open.pop(key, None)
        if exchange is not None and (on_leave := exchange.on_disconnect) is not None:
            exchange.on_disconnect = None
            on_leave()

    def _all_left(self) -> None:
        for key in list(self.open):
            self._left(key)


class _Distant(Exchange):
    def __init__(
        self, receiver: ExchangeReceiver, key: int, head: RequestHead, body: bytes, deadline: int
    ) -> None:
        self._receiver, self._key = receiver, key
        self.head, self.body, self.deadline, self.on_disconnect = head, body, deadline, None
        self.untaken = deque[Callable[[], None]]()

    def respond(self, status: int, body: bytes = b"", headers: bytes = b"") -> None:
        self._finish("respond", status, body, headers)

    def begin(self, status: int, headers: bytes) -> None:
        self._tell("begin", status, headers)

    def write(self, chunk: bytes, taken: Callable[[], None]) -> None:
        self.untaken.append(taken)
        self._tell("write", chunk)

    def end(self) -> None:
        self._finish("end")

    def abort(self, error: ServingError) -> None:
        self._finish("cut", error.message)

    def _tell(self, *action: object) -> None:
        if self._key in self._receiver.open:
            self._receiver.channel.send("exchange", self._key, *action)

    def _finish(self, *action: object) -> None:
        self._tell(*action)
        self._receiver.open.pop(self._key, None)
        self.on_disconnect = None

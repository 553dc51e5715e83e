"""A gRPC call that a front leaves to the main process. Both ends are here."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modelport.server.frontends.channel import Channel
from modelport.transport.grpc import status
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.remote import RemoteCall
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.grpc.streaming import StreamHandler
from modelport.transport.http2.headers import Headers


class CallSender:
    """In the front."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, Call] = {}
        channel.on("call", self._act)

    def send(self, call: Call, message: bytes) -> None:
        self._begin(call, message)

    def converse(self, call: Call) -> StreamHandler:
        return _Interpreter(call, partial(self._channel.send, "caller", self._begin(call, None)))

    def _begin(self, call: Call, message: bytes | None) -> int:
        key = next(self._channel.keys)
        self._open[key], call.on_disconnect = call, partial(self._left, key)
        self._channel.send("new call", key, call.headers, call.deadline, message)
        return key

    def _left(self, key: int) -> None:
        if self._open.pop(key, None) is not None:
            self._channel.send("caller", key, "on_reset")

    def _act(self, key: int, action: str, *arguments: Any) -> None:
        if (call := self._open.get(key)) is None:
            return
        if action in ("reply", "end"):
            del self._open[key]
        if action == "send":
            call.send(arguments[0], partial(self._channel.send, "caller", key, "taken"))
        elif action == "end" and arguments:
            call.end(status.StatusError(*arguments))
        else:
            getattr(call, action)(*arguments)


class _Interpreter(StreamHandler):
    def __init__(self, call: Call, tell: Callable[..., None]) -> None:
        super().__init__(call)
        self._tell = tell
        self._heard_all = False

    def on_message(self, message: bytes) -> None:
        self._tell("said", message)

    def on_half_close(self) -> None:
        if not self._heard_all:
            self._heard_all = True
            self._tell("said", None)

    def begin_drain(self) -> None:
        self._tell("begin_drain")


class CallReceiver:
    """In the main process, for one front."""

    def __init__(self, channel: Channel, methods: GrpcRouter) -> None:
        self.channel, self.methods = channel, methods
        self.open: dict[int, RemoteCall] = {}
        channel.on("new call", self._begin)
        channel.on("caller", self._act)
        channel.on_close(self._all_left)

    def _begin(self, key: int, headers: Headers, deadline: int, message: bytes | None) -> None:
        self.open[key] = RemoteCall(
            self.methods,
            headers,
            deadline,
            partial(self.channel.send, "call", key),
            partial(self.open.pop, key),
        )
        self._act(key, "begin", message)

    def _act(self, key: int, action: str, *arguments: object) -> None:
        if (call := self.open.get(key)) is not None:
            call.act(action, *arguments)

    def _all_left(self) -> None:
        for key in list(self.open):
            self._act(key, "on_reset")

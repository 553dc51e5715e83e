"""Forward a gRPC call from a front end to the main process. Both sides are here."""

from collections.abc import Callable
from functools import partial
from typing import Any

from modelport.system.children import Channel
from modelport.transport.grpc import status
from modelport.transport.grpc.call import Call, StreamHandler
from modelport.transport.grpc.remote import RemoteCall
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http2.headers import Headers


class CallSender:
    """The front end's side, which forwards a call to the main process."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: dict[int, Call] = {}
        channel.on("call", self._act)

    def send(self, call: Call, message: bytes) -> None:
        self._begin(call, message)

    def stream(self, call: Call) -> StreamHandler:
        return _Forwarder(call, partial(self._channel.send, "client", self._begin(call, None)))

    def _begin(self, call: Call, message: bytes | None) -> int:
        key = next(self._channel.keys)
        self._open[key], call.on_disconnect = call, partial(self._disconnect, key)
        self._channel.send("new call", key, call.headers, call.deadline, message)
        return key

    def _disconnect(self, key: int) -> None:
        if self._open.pop(key, None) is not None:
            self._channel.send("client", key, "on_reset")

    def _act(self, key: int, action: str, *arguments: Any) -> None:
        if (call := self._open.get(key)) is None:
            return
        if action in ("reply", "end"):
            del self._open[key]
        if action == "send":
            call.send(arguments[0], partial(self._channel.send, "client", key, "on_taken"))
        elif action == "end" and arguments:
            call.end(status.StatusError(*arguments))
        else:
            getattr(call, action)(*arguments)


class _Forwarder(StreamHandler):
    def __init__(self, call: Call, forward: Callable[..., None]) -> None:
        super().__init__(call)
        self._forward = forward
        self._half_closed = False

    def on_message(self, message: bytes) -> None:
        self._forward("on_message", message)

    def on_half_close(self) -> None:
        if not self._half_closed:
            self._half_closed = True
            self._forward("on_message", None)

    def begin_drain(self) -> None:
        self._forward("begin_drain")


class CallReceiver:
    """The main process's side, which serves the calls of one front end."""

    def __init__(self, channel: Channel, methods: GrpcRouter) -> None:
        self.channel, self.methods = channel, methods
        self.open: dict[int, RemoteCall] = {}
        channel.on("new call", self._begin)
        channel.on("client", self._act)
        channel.on_close(self._all_disconnect)

    def _begin(self, key: int, headers: Headers, deadline: int, message: bytes | None) -> None:
        self.open[key] = RemoteCall(
            self.methods,
            headers,
            deadline,
            partial(self.channel.send, "call", key),
            partial(self.open.pop, key),
        )
        self._act(key, "on_open", message)

    def _act(self, key: int, action: str, *arguments: object) -> None:
        if (call := self.open.get(key)) is not None:
            call.act(action, *arguments)

    def _all_disconnect(self) -> None:
        for key in list(self.open):
            self._act(key, "on_reset")

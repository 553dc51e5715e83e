"""`grpc.health.v1.Health`. As in Triton, any service's name stands for the server's readiness."""

import asyncio
from collections.abc import Callable
from functools import partial

from modelport.codecs.grpc_schema import message_class
from modelport.transport.auth.policy import Area
from modelport.transport.grpc.call import Call, StreamHandler
from modelport.transport.grpc.router import GrpcRouter

_POLL_INTERVAL = 0.25  # seconds, for a watcher


def add_methods(methods: GrpcRouter, is_ready: Callable[[], bool]) -> None:
    def check(call: Call, _: bytes) -> None:
        call.reply(_status(is_ready()))

    methods.add("/grpc.health.v1.Health/Check", check, Area.HEALTH)
    methods.add_streaming("/grpc.health.v1.Health/Watch", partial(_Watch, is_ready), Area.HEALTH)


class _Watch(StreamHandler):
    def __init__(self, is_ready: Callable[[], bool], call: Call) -> None:
        super().__init__(call)
        self._is_ready = is_ready
        self._last_sent: bool | None = None

    def on_half_close(self) -> None:
        if not self.call.ended:
            self._send_if_changed()
            asyncio.get_running_loop().call_later(_POLL_INTERVAL, self.on_half_close)

    def begin_drain(self) -> None:
        self._send_if_changed()
        super().begin_drain()

    def _send_if_changed(self) -> None:
        if (ready := self._is_ready()) != self._last_sent:
            self._last_sent = ready
            self.call.send(_status(ready))


def _status(ready: bool) -> bytes:
    response = message_class("grpc.health.v1.HealthCheckResponse")
    data: bytes = response(status="SERVING" if ready else "NOT_SERVING").SerializeToString()
    return data

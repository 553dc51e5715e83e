"""The fronts of `modelport serve`.

A front has the same tables as the main process, over a `RemoteEngine` in the engine's place. It
uses them for inference on a model that it knows, and passes every other request on as it came.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

from modelport.codecs.v2 import grpc_messages
from modelport.content.body_limits import BodyLimits
from modelport.engine.engine import Engine
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.v2.grpc.infer import GrpcInfer, submit
from modelport.protocols.v2.service import V2Service
from modelport.protocols.v2.shared_memory import SharedMemoryRegions
from modelport.server.frontends.calls import CallReceiver, CallSender
from modelport.server.frontends.channel import Channel
from modelport.server.frontends.exchanges import ExchangeReceiver, ExchangeSender
from modelport.server.frontends.jobs import JobReceiver, RemoteEngine, Wanted
from modelport.server.frontends.pool import FrontendPool
from modelport.server.frontends.process import Opened
from modelport.server.routes import Door, RouteBuilder, connector, forwarded_metadata
from modelport.server.settings import NetworkSettings
from modelport.telemetry.logs import LogSettings
from modelport.transport.auth.keys import ApiKey
from modelport.transport.exchange import Application, Exchange
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http.router import Router

_NAME = rb"([-\w.]{1,256})"
_INFERENCE = [
    re.compile(pattern % _NAME)
    for pattern in (
        rb"/v2/models/%b(?:/versions/([-\w.]{1,64}))?/infer",
        rb"/v1/models/%b():predict",
        rb"/predictions/%b()",
        rb"/endpoints/%b()/invocations",
    )
]
_TARGET, _COMPONENT = b"x-amzn-sagemaker-target-model", b"x-amzn-sagemaker-inference-component"


def frontends(
    builder: RouteBuilder, network: NetworkSettings, behind: Mapping[Door, Router | GrpcRouter]
) -> FrontendPool:
    service = builder.service
    routes = {
        port_name.name: table for port_name, table in behind.items() if isinstance(table, Router)
    }

    def attend(channel: Channel) -> None:
        JobReceiver(channel, service.engine)
        ExchangeReceiver(channel, routes)
        for table in behind.values():
            if isinstance(table, GrpcRouter):
                CallReceiver(channel, table)

    def changed(name: str) -> None:
        for channel in made.channels:
            channel.send("changed", name)
            channel.flush()  # before the answer to a load call can leave by another front

    # The recording and the regions of shared memory exist once.
    reads = builder.recorder is None and not service.regions.allowed
    setup = _Setup(network, [*behind], builder.endpoint, builder.keys, service.limits, reads)
    made = FrontendPool(network.http_workers, network.limits(), setup, attend)
    service.engine.on_model_change(changed)
    return made


@dataclass(frozen=True)
class _Setup:
    """It is called in the front."""

    network: NetworkSettings
    doors: Sequence[Door]
    endpoint: Endpoint
    keys: Sequence[ApiKey]
    rules: BodyLimits
    reads: bool  # whether it takes any request itself

    def __call__(self, channel: Channel) -> Opened:
        directory, exchanges = RemoteEngine(channel), ExchangeSender(channel)
        service = V2Service(
            cast(Engine, directory), True, SharedMemoryRegions(False), LogSettings(), self.rules
        )
        builder, doors = RouteBuilder(service, self.endpoint, self.keys), {}
        for port_name in self.doors:
            table = builder.behind(port_name, self.network)
            to: Application = partial(exchanges.send, port_name.name)
            if isinstance(table, GrpcRouter):
                self._divert(table, service, directory)
            elif self.reads:
                to = partial(self._sort, directory, table, to)
            doors[port_name.name] = connector(table, self.network, to), port_name.tls(self.network)

        async def close() -> None:
            service.codec_pool.close()

        return Opened(doors, None, close)

    def _sort(
        self, directory: RemoteEngine, own: Application, other: Application, exchange: Exchange
    ) -> None:
        head = exchange.head
        wanted = len(head.target) < 512 and _wanted(head.target, self.endpoint.default_model)
        plain = _TARGET not in head.headers and _COMPONENT not in head.headers
        (own if wanted and plain and directory.has(wanted) else other)(exchange)

    def _divert(self, methods: GrpcRouter, service: V2Service, directory: RemoteEngine) -> None:
        calls, infer = (
            CallSender(directory.channel),
            GrpcInfer(service, forwarded_metadata(self.network)),
        )

        def handle(call: Call, data: bytes) -> None:
            parsed = grpc_messages.parse(data)
            version = grpc_messages.version_of(parsed[0].model_version)
            if directory.has((parsed[0].model_name, version)):
                submit(call, *infer.read(call, parsed))
            else:
                calls.send(call, data)

        own: dict[str, Callable[[Call, bytes], None]] = {}
        if self.reads:
            own["/inference.GRPCInferenceService/ModelInfer"] = handle
        methods.divert(calls.send, calls.converse, own)


@lru_cache(maxsize=1024)
def _wanted(target: bytes, default: str) -> Wanted | None:
    if target == b"/invocations" and default:
        return default, None
    for pattern in _INFERENCE:
        if match := pattern.fullmatch(target):
            return match[1].decode(), grpc_messages.version_of((match[2] or b"").decode())
    return None

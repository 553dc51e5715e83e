"""Open a server's ports, drain them and close them."""

import asyncio
import logging
import os
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from modelport.core.errors import SetupError
from modelport.protocols import metrics as prometheus
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.v2.service import V2Service
from modelport.server import certificates
from modelport.server.routes import Door, RouteBuilder, connector, web_rules
from modelport.server.settings import HttpSettings, NetworkSettings
from modelport.system import memory
from modelport.transport.auth import keys
from modelport.transport.auth.policy import AccessPolicy
from modelport.transport.body_budget import DEFAULT_SIZE, BodyBudget
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http.router import Router
from modelport.transport.http1.connection import Http1Connection
from modelport.transport.http1.parser import BodyLimit
from modelport.transport.limits import ConnectionLimits
from modelport.transport.listener import Listener
from modelport.transport.recorder import Recorder

if TYPE_CHECKING:
    from modelport.server.frontends.pool import FrontendPool

log = logging.getLogger(__name__)

NO_BODY = BodyLimit(1 << 20)  # for a port that takes none
_LEAST_BODY_MEMORY = 64 << 20


class Ports:
    def __init__(self, service: V2Service, endpoint: Endpoint) -> None:
        self._service = service
        self._bodies: BodyBudget | None = None  # of all its listeners
        self._endpoint = endpoint
        self._listeners: dict[str, Listener] = {}
        self._frontends: FrontendPool | None = None
        self._recorder: Recorder | None = None

    @property
    def secure(self) -> list[str]:
        return [name for name, listener in self._listeners.items() if listener.secure]

    @property
    def loopback_only(self) -> bool:
        return all(listener.loopback for listener in self._listeners.values())

    async def open(self, network: NetworkSettings) -> dict[str, str]:
        """Returns `host:port` for each kind of port that is on. All open, or none."""
        if self._listeners:
            raise SetupError("the server is listening already")
        if not (network.allow_http or network.allow_grpc or network.allow_sagemaker):
            raise SetupError("with both HTTP and gRPC off, there is nothing to serve on")
        certificates.check(network)
        most = self.body_memory(network.max_body_memory)
        network = msgspec.structs.replace(_within_safe_range(network), max_body_memory=most)
        host = network.http_address or os.environ.get("MODELPORT_HOST") or "127.0.0.1"
        metrics = network.metrics_address or host, network.metrics_port
        one_port = network.allow_http and network.http_port and metrics == (host, network.http_port)
        try:
            await self._open_doors(network, host, bool(one_port and network.allow_metrics))
            if network.allow_metrics and not one_port:
                await self._open_metrics(network, *metrics)
        except BaseException:
            await self.close()
            raise
        self._warn_if_unmanageable(network)
        addresses = {name: listener.address for name, listener in self._listeners.items()}
        if network.allow_metrics and one_port:
            addresses["metrics"] = addresses["http"]
        return addresses

    def routes(self, web: HttpSettings, loopback: bool, metrics: bool) -> Router:
        return RouteBuilder(self._service, self._endpoint, keys.read()).http(web, loopback, metrics)

    def body_memory(self, given: int | None) -> int:
        """--max-body-memory. By default one model's full queue leaves as much for the others."""
        usual = min(2 * self._service.limits.queue_bytes, memory.total() // 2 or DEFAULT_SIZE)
        return given or max(usual, _LEAST_BODY_MEMORY)

    def methods(self, network: NetworkSettings) -> GrpcRouter:
        """For a port that is another's, and so may be beyond loopback."""
        return RouteBuilder(self._service, self._endpoint, keys.read()).grpc(
            network, loopback=False
        )

    def bind(
        self,
        name: str,
        host: str,
        port: int,
        setting: str,
        limits: ConnectionLimits,
        shared: bool = False,
    ) -> Listener:
        """Its caller opens it. It drains and closes with the others."""
        self._bodies = self._bodies or BodyBudget(self.body_memory(limits.max_body_memory))
        self._listeners[name] = Listener(host, port, setting, limits, shared, self._bodies)
        return self._listeners[name]

    async def drain(self) -> None:
        """Metrics are served meanwhile."""
        serving = (listener for name, listener in self._listeners.items() if name != "metrics")
        await asyncio.gather(*(listener.drain() for listener in serving))
        if self._frontends is not None:
            await self._frontends.drain()

    async def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()
        frontends, recorder, self._frontends, self._recorder = (
            self._frontends,
            self._recorder,
            None,
            None,
        )
        if frontends is not None:
            await frontends.stop()
        if recorder is not None:
            recorder.close()

    async def _open_doors(self, network: NetworkSettings, host: str, metrics: bool) -> None:
        """`metrics` says whether the HTTP port has them."""
        if network.record:
            secret = (name for name, _ in web_rules(network)[0].values())
            self._recorder = Recorder(network.record, secret, network.max_record_size)
        builder = RouteBuilder(self._service, self._endpoint, keys.read(), self._recorder)
        behind: dict[Door, Router | GrpcRouter] = {}
        for name in ("sagemaker", "http", "grpc"):
            if getattr(network, f"allow_{name}"):
                address = getattr(network, f"{name}_address") or host
                shared = getattr(network, f"reuse_{name}_port", False)
                port = getattr(network, f"{name}_port")
                listener = self._bind(network, name, address, port, shared)
                port_name = Door(name, listener.loopback, metrics and name == "http")
                behind[port_name] = builder.behind(port_name, network)
        if network.http_workers > 1:
            from modelport.server.frontends import serving

            self._frontends = serving.frontends(builder, network, behind)
        for port_name, table in behind.items():
            listener, tls = self._listeners[port_name.name], port_name.tls(network)
            if self._frontends is None:
                await listener.open(connector(table, network), tls)
            else:
                listener.hand_off(partial(self._frontends.take, port_name.name), tls is not None)

    async def _open_metrics(self, network: NetworkSettings, host: str, port: int) -> None:
        routes = Router(AccessPolicy())
        prometheus.add_routes(routes, self._service.engine)
        listener = self._bind(network, "metrics", host, port)
        await listener.open(partial(Http1Connection, routes, NO_BODY))

    def _warn_if_unmanageable(self, network: NetworkSettings) -> None:
        exposed = any(not v.loopback for k, v in self._listeners.items() if k in ("http", "grpc"))
        keyed = keys.read() or network.http_restricted_api or network.grpc_restricted_protocol
        if (
            exposed
            and self._service.engine.mode == "explicit"
            and not (keyed or network.allow_remote_management)
        ):
            log.warning(
                "Beyond loopback, load and unload calls need a key in MODELPORT_API_KEYS, "
                "or --allow-remote-management=true"
            )

    def _bind(
        self, network: NetworkSettings, name: str, host: str, port: int, shared: bool = False
    ) -> Listener:
        return self.bind(name, host, port, f"--{name}-port", network.limits(), shared)


def _within_safe_range(network: NetworkSettings) -> NetworkSettings:
    """Containers that share a host each get a range. A port that was left as it is moves there."""
    if not network.sagemaker_safe_port_range:
        return network
    first, last = map(int, network.sagemaker_safe_port_range.split("-"))
    safe, moved = range(first, last + 1), {}
    ports = {name: getattr(network, f"{name}_port") for name in ("http", "grpc", "metrics")}
    free = (port for port in safe if port not in (network.sagemaker_port, *ports.values()))
    for name, port in ports.items():
        if getattr(network, f"allow_{name}") and port not in safe:
            chosen = port not in (0, getattr(NetworkSettings(), f"{name}_port"))
            moved[f"{name}_port"] = None if chosen else next(free, None)
            if moved[f"{name}_port"] is None:
                raise SetupError(
                    f"the {name} port {port} is outside SageMaker's safe port range, {first}-{last}"
                )
    return msgspec.structs.replace(network, **moved)

"""Open a server's ports, and put the routes and methods behind them."""

import asyncio
import logging
import os
import re
from functools import partial

import msgspec

from modelport.app import certificates, compound_flags
from modelport.app.settings import Network, Web
from modelport.core.errors import Code, SetupError
from modelport.protocols import prometheus
from modelport.protocols.intake import Intake
from modelport.protocols.kserve import v1
from modelport.protocols.lookup import EngineLookup
from modelport.protocols.openai import OpenAI
from modelport.protocols.sagemaker import routes as sagemaker
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.sagemaker.invoke import Invoker
from modelport.protocols.torchserve import grpc_inference, inference
from modelport.protocols.torchserve.front import Front
from modelport.protocols.torchserve.predict import Predictor
from modelport.protocols.v2 import routes as v2
from modelport.protocols.v2.service import Service
from modelport.protocols.v2_grpc import methods as v2_grpc
from modelport.transport import keys
from modelport.transport.access import Access, Area
from modelport.transport.connection import Connection
from modelport.transport.grpc.methods import Methods
from modelport.transport.limits import Limits
from modelport.transport.listener import Listener
from modelport.transport.reader import BodyLimit
from modelport.transport.routes import Routes

log = logging.getLogger(__name__)

_GZIP_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}
NO_BODY = BodyLimit(1 << 20)  # for a port that takes none


class Ports:
    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        self._service = service
        self._endpoint = endpoint
        self._listeners: dict[str, Listener] = {}

    @property
    def secure(self) -> list[str]:
        return [name for name, listener in self._listeners.items() if listener.secure]

    @property
    def loopback_only(self) -> bool:
        return all(listener.loopback for listener in self._listeners.values())

    async def open(self, network: Network) -> dict[str, str]:
        """Returns `host:port` for each kind of port that is on. All open, or none."""
        if self._listeners:
            raise SetupError("the server is listening already")
        if not (network.allow_http or network.allow_grpc or network.allow_sagemaker):
            raise SetupError("with both HTTP and gRPC off, there is nothing to serve on")
        certificates.check(network)
        network = _within_safe_range(network)
        host = network.http_address or os.environ.get("MODELPORT_HOST") or "127.0.0.1"
        metrics = network.metrics_address or host, network.metrics_port
        one_port = network.allow_http and network.http_port and metrics == (host, network.http_port)
        try:
            if network.allow_sagemaker:
                await self._open_sagemaker(network, network.sagemaker_address or host)
            if network.allow_http:
                await self._open_http(network, host, bool(one_port and network.allow_metrics))
            if network.allow_grpc:
                await self._open_grpc(network, network.grpc_address or host)
            if network.allow_metrics and not one_port:
                await self._open_metrics(network, *metrics)
        except BaseException:
            self.close()
            raise
        self._warn_if_unmanageable(network)
        addresses = {name: listener.address for name, listener in self._listeners.items()}
        if network.allow_metrics and one_port:
            addresses["metrics"] = addresses["http"]
        return addresses

    def routes(self, web: Web, loopback: bool, metrics: bool) -> Routes:
        restricted, forwarded = web_rules(web)
        access = Access(keys.read(), restricted, loopback, web.allow_remote_management)
        routes, intake = Routes(access), Intake(self._service, web.http_max_input_size, forwarded)
        v2.add_routes(routes, self._service, intake)
        sagemaker.add_routes(routes, self._service, intake, self._endpoint, own_port=False)
        self._add_body_routes(routes, access, intake)
        if metrics:
            prometheus.add_routes(routes, self._service.engine)
        return routes

    def bind(
        self, name: str, host: str, port: int, setting: str, limits: Limits, shared: bool = False
    ) -> Listener:
        """Its caller opens it. It drains and closes with the others."""
        self._listeners[name] = Listener(host, port, setting, limits, shared)
        return self._listeners[name]

    def predictor(self, intake: Intake, keyed: bool) -> Predictor:
        """Models that are no archives read a body as they do on /invocations."""
        return Predictor(intake, Invoker(self._service, intake, None).invoke, keyed)

    async def drain(self) -> None:
        """Metrics are served meanwhile."""
        serving = (listener for name, listener in self._listeners.items() if name != "metrics")
        await asyncio.gather(*(listener.drain() for listener in serving))

    def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    async def _open_http(self, network: Network, host: str, metrics: bool) -> None:
        listener = self._bind(network, "http", host, network.http_port, network.reuse_http_port)
        routes = self.routes(network, listener.loopback, metrics)
        await _serve(listener, routes, network)

    async def _open_sagemaker(self, network: Network, host: str) -> None:
        """The platform loads models from beyond loopback, and has no key to give."""
        restricted, forwarded = web_rules(network)
        listener = self._bind(network, "sagemaker", host, network.sagemaker_port)
        is_open = not listener.loopback or network.allow_remote_management
        routes = Routes(Access(keys.read(), restricted, listener.loopback, is_open))
        intake = Intake(self._service, network.http_max_input_size, forwarded)
        sagemaker.add_routes(routes, self._service, intake, self._endpoint, own_port=True)
        await _serve(listener, routes, network)

    async def _open_grpc(self, network: Network, host: str) -> None:
        listener = self._bind(network, "grpc", host, network.grpc_port, network.reuse_grpc_port)
        restricted = compound_flags.restrictions(
            "--grpc-restricted-protocol", network.grpc_restricted_protocol, "triton-grpc-protocol-"
        )
        is_open = network.allow_remote_management
        methods = Methods(
            Access(keys.read(), restricted, listener.loopback, is_open, refusal=Code.UNAVAILABLE),
            network.grpc_max_input_size,
            _GZIP_LEVELS[network.grpc_infer_response_compression_level],
        )
        forwarded = compound_flags.header_pattern(
            "--grpc-header-forward-pattern", network.grpc_header_forward_pattern
        )
        v2_grpc.add_methods(methods, self._service, forwarded)
        lookup = EngineLookup(self._service.engine)
        intake = Intake(self._service, network.http_max_input_size, None)
        grpc_inference.add_methods(methods, lookup, intake, self._service.is_ready)
        own = callers = None
        if network.grpc_use_ssl or network.grpc_use_ssl_mutual:
            certificate = "--grpc-server-cert", network.grpc_server_cert
            own = certificate, ("--grpc-server-key", network.grpc_server_key)
        if network.grpc_use_ssl_mutual:
            callers = "--grpc-root-cert", network.grpc_root_cert
        context = certificates.context(network, certificates.GRPC, own, callers)
        await listener.open(methods.connection, context)

    async def _open_metrics(self, network: Network, host: str, port: int) -> None:
        routes = Routes(Access())
        prometheus.add_routes(routes, self._service.engine)
        listener = self._bind(network, "metrics", host, port)
        await listener.open(partial(Connection, routes, NO_BODY))

    def _warn_if_unmanageable(self, network: Network) -> None:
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
        self, network: Network, name: str, host: str, port: int, shared: bool = False
    ) -> Listener:
        return self.bind(name, host, port, f"--{name}-port", network.limits(), shared)

    def _add_body_routes(self, routes: Routes, access: Access, intake: Intake) -> None:
        """TorchServe's predictions, KServe v1 and OpenAI's routes."""
        lookup, predictor = (
            EngineLookup(self._service.engine),
            self.predictor(intake, bool(access.keys)),
        )
        predictions, kserve = Routes(access), Routes(access)
        inference.add_predictions(predictions, lookup, predictor)
        v1.add_routes(kserve, lookup, predictor, unwraps=True)
        for start in ("predictions", "explanations"):
            routes.mount(f"/{start}/{{rest}}", Front(predictions))
        OpenAI(self._service.engine, intake).add_routes(
            routes, access, Front(kserve, own_errors=False)
        )


async def _serve(listener: Listener, routes: Routes, network: Network) -> None:
    connect = partial(Connection, routes, BodyLimit(network.http_max_input_size))
    await listener.open(connect, certificates.context(network, certificates.HTTP))


def web_rules(web: Web) -> tuple[dict[Area, tuple[str, str]], re.Pattern[str] | None]:
    """The restricted areas, and the headers to forward. Raises SetupError."""
    return (
        compound_flags.restrictions("--http-restricted-api", web.http_restricted_api),
        compound_flags.header_pattern(
            "--http-header-forward-pattern", web.http_header_forward_pattern
        ),
    )


def _within_safe_range(network: Network) -> Network:
    """Containers that share a host each get a range. A port that was left as it is moves there."""
    if not network.sagemaker_safe_port_range:
        return network
    first, last = map(int, network.sagemaker_safe_port_range.split("-"))
    safe, moved = range(first, last + 1), {}
    ports = {name: getattr(network, f"{name}_port") for name in ("http", "grpc", "metrics")}
    free = (port for port in safe if port not in (network.sagemaker_port, *ports.values()))
    for name, port in ports.items():
        if getattr(network, f"allow_{name}") and port not in safe:
            chosen = port not in (0, getattr(Network(), f"{name}_port"))
            moved[f"{name}_port"] = None if chosen else next(free, None)
            if moved[f"{name}_port"] is None:
                raise SetupError(
                    f"the {name} port {port} is outside SageMaker's safe port range, {first}-{last}"
                )
    return msgspec.structs.replace(network, **moved)

"""TorchServe's five ports and KServe's two, and the routes and methods behind each."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from modelport.core.errors import SetupError
from modelport.protocols import kserve_v1
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.torchserve import grpc_inference
from modelport.protocols.torchserve.middleware import TorchServeMiddleware, describe_api
from modelport.protocols.v2.grpc import reflection
from modelport.protocols.v2.http.infer import HttpInfer
from modelport.server import certificates
from modelport.server.model_server import ModelServer
from modelport.server.ports import Port, reachable
from modelport.server.routes import body_predictor, connector
from modelport.server.settings import NetworkSettings
from modelport.torchserve import inference
from modelport.torchserve.config import Address
from modelport.torchserve.kserve.repository import KServeRepository
from modelport.torchserve.kserve.v2 import KServeV2
from modelport.torchserve.management import grpc as grpc_management
from modelport.torchserve.management import routes as management_routes
from modelport.torchserve.management.service import ManagementService
from modelport.torchserve.metrics.collector import TorchServeMetrics
from modelport.torchserve.tokens import TokenPolicy, Tokens
from modelport.transport.auth import keys
from modelport.transport.auth.policy import AccessPolicy, Area
from modelport.transport.exchange import header_lines
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http.router import Router
from modelport.transport.http1.connection import Http1Connection
from modelport.transport.http1.parser import BodyLimit
from modelport.transport.listener import Connect

if TYPE_CHECKING:
    from ssl import SSLContext

_ANY_HOST = ("0.0.0.0", "::")


class KServePorts(NamedTuple):
    """The ports of KServe's own server."""

    http: int
    grpc: int
    protocol: str  # only for the banner, since all are served


class TorchServePorts:
    """The ports that TorchServe's config asks for, and the router of each."""

    def __init__(
        self,
        server: ModelServer,
        management: ManagementService,
        metrics: TorchServeMetrics,
        network: NetworkSettings,
        kserve: KServePorts | None,
    ) -> None:
        """Only the settings of `network` that every command has flags for are used."""
        self._network = network
        self._keys = keys.read()
        self._server = server
        self._management = management
        self._registry, self._config = management.registry, management.registry.config
        self._metrics = metrics
        self._kserve = kserve
        self._ports = server.ports
        self._tokens: Tokens | None = None

    def bind(self) -> None:
        """Bind the ports. Only then are tokens written, so as not to replace another server's."""
        certificates.check(self._network)
        budget = self._server.body_memory(self._network.max_body_memory)
        self._ports.bind(self._addresses(), replace(self._network.limits(), max_body_memory=budget))
        if not self._config.disable_token_authorization:
            self._tokens = Tokens(self._config.token_expiration_min)

    def _addresses(self) -> Iterator[Port]:
        config, first = self._config, 8085 if self._kserve else 8080
        inference = _address(config.inference_address, first)
        management = _address(config.management_address, 8085 if self._kserve else 8081)
        grpc_host = inference.host if self._kserve and inference.port else ""
        yield self._port("inference", inference, "inference_address")
        if management[:2] != inference[:2] or not (inference.port or inference.host[0] == "/"):
            yield self._port("management", management, "management_address")
        if config.enable_metrics_api:
            yield self._port("metrics", _address(config.metrics_address, 8082), "metrics_address")
        for name, host, port in (
            ("inference", config.grpc_inference_address or grpc_host, config.grpc_inference_port),
            ("management", config.grpc_management_address, config.grpc_management_port),
        ):
            address = _address(Address(host, port, config.enable_grpc_ssl), port)
            yield self._port(f"gRPC {name}", address, f"grpc_{name}_port")
        if self._kserve:
            http, grpc = (_address(Address(_ANY_HOST[0], n), n) for n in self._kserve[:2])
            yield self._port("KServe", http, "--http_port")
            yield self._port("gRPC KServe", grpc, "--grpc_port")

    async def open(self) -> None:
        config, management, registry = self._config, self._management, self._registry
        reader = BodyReader(self._server.context, config.max_request_size, None)
        predictor = body_predictor(self._server.service, reader, bool(self._keys or self._tokens))
        repository = KServeRepository(registry, management.snapshots)
        v2 = KServeV2(repository, self._server.service)

        serving, methods = self._routes("inference"), self._methods("gRPC inference")
        managing = self._routes("management") if "management" in self._ports.bound else serving
        if config.ts_open_inference_protocol:
            v2.add_probes(serving)
            v2.add_methods(methods, manages=False)
        inference.add_routes(serving, management, predictor)
        management_routes.add_routes(managing, management)
        if self._tokens is not None:
            self._tokens.add_routes(managing)
        for routes in {serving, managing}:
            routes.add("OPTIONS", "/", describe_api(routes), Area.HEALTH)
            routes.add("GET", "/api-description", describe_api(routes), Area.HEALTH)
        grpc_inference.add_methods(methods, registry, reader, management.healthy)
        reflection.add_methods(methods)
        managing_methods = self._methods("gRPC management")
        grpc_management.add_methods(managing_methods, management)
        reflection.add_methods(managing_methods)
        page = Router(AccessPolicy())
        self._metrics.add_routes(page)
        if managing is serving and config.enable_metrics_api:
            self._metrics.add_routes(serving)
        routers: dict[str, Router | GrpcRouter] = {
            "inference": serving,
            "management": managing,
            "metrics": page,
            "gRPC inference": methods,
            "gRPC management": managing_methods,
        }
        if self._kserve:
            routers["KServe"] = kserve = self._routes("KServe")
            kserve_v1.add_routes(kserve, repository, predictor, unwraps=False)
            v2.add_routes(kserve, predictor, HttpInfer(self._server.service, reader))
            routers["gRPC KServe"] = kserve_methods = self._methods("gRPC KServe")
            v2.add_methods(kserve_methods, manages=True)
        await self._ports.open(
            {name: self._connect(name, routers[name]) for name in self._ports.bound}
        )

    def close(self) -> None:
        if self._tokens is not None:
            self._tokens.close()

    def banner(self) -> str:
        ports = self._ports
        urls = {n: ports.listeners[n].address if "gRPC" in n else ports.url(n) for n in ports.bound}
        main = urls.pop("KServe" if self._kserve else "inference")
        others = ", ".join(f"{name}: {url}" for name, url in urls.items())
        lines = [f"modelport is serving on {main} ({others})"]
        lines += [f"  {each.name}  version {each.version}" for each in self._registry]
        if self._tokens is not None:
            lines.append(f"Calls need the keys in {self._tokens.path}, or --disable-token-auth.")
        path = "/ping"
        if self._kserve:
            name = quote(next(iter(self._registry.names()), "model"), safe="")
            path = f"/v1/models/{name}" if self._kserve.protocol == "v1" else "/v2/health/ready"
        target = [reachable(main) + path]
        if main.startswith("unix:"):
            target = ["--unix-socket", main.removeprefix("unix:"), f"http://localhost{path}"]
        return "\n".join([*lines, "Try it:", f"  curl {shlex.join(target)}"])

    def _port(self, name: str, address: Address, setting: str) -> Port:
        return Port(name, *address[:2], setting, self._tls(name, setting, address.secure))

    def _tls(self, name: str, setting: str, wants_tls: bool) -> "SSLContext | None":
        """Build a port's TLS. --tls-cert holds for every port but that of the metrics."""
        config, network = self._config, self._network
        protocol = certificates.GRPC if "gRPC" in name else certificates.HTTP
        if wants_tls and config.certificate_file and config.private_key_file:
            certificate = "certificate_file", config.certificate_file
            identity = certificate, ("private_key_file", config.private_key_file)
            return certificates.context(network, protocol, identity)
        if wants_tls and not network.tls_cert:
            raise SetupError(
                f"{'enable_grpc_ssl' if 'gRPC' in name else setting} asks for TLS, which needs "
                "`certificate_file` and `private_key_file` in PEM; "
                "`openssl pkcs12 -nodes` gets them out of a `keystore`"
            )
        return certificates.context(network, protocol) if wants_tls or name != "metrics" else None

    def _access(self, name: str) -> AccessPolicy:
        return TokenPolicy(
            self._keys,
            loopback=self._ports.listeners[name].loopback,
            open_management=self._network.allow_remote_management,
            origin=self._config.cors_allowed_origin,
            tokens=self._tokens,
        )

    def _routes(self, name: str) -> Router:
        return Router(self._access(name))

    def _methods(self, name: str) -> GrpcRouter:
        return GrpcRouter(self._access(name), self._config.max_request_size, 0)

    def _connect(self, name: str, router: Router | GrpcRouter) -> Connect:
        config = self._config
        limit = BodyLimit(config.max_request_size, "max_request_size")
        if isinstance(router, GrpcRouter):
            return connector(router, limit)
        allowed = {
            "Origin": config.cors_allowed_origin,
            "Methods": config.cors_allowed_methods,
            "Headers": config.cors_allowed_headers,
        }
        cors = header_lines({f"Access-Control-Allow-{k}": v for k, v in allowed.items() if v})
        middleware = TorchServeMiddleware(router, self._metrics.statuses, cors, name != "KServe")
        return partial(Http1Connection, middleware, limit)


def _address(address: Address | None, port: int) -> Address:
    """Fill in defaults. MODELPORT_HOST replaces a host that is missing, or is "any address"."""
    address, host = address or Address("", port), os.environ.get("MODELPORT_HOST")
    if host and address.host in ("", *_ANY_HOST):
        return address._replace(host=host)
    return address._replace(host=address.host or "127.0.0.1")

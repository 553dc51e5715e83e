"""The routes and methods behind each kind of port."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from modelport.console import routes as console
from modelport.core.errors import Code
from modelport.protocols import kserve_v1
from modelport.protocols import metrics as prometheus
from modelport.protocols.common.bodies import BodyReader
from modelport.protocols.common.invoke import Invoker
from modelport.protocols.common.lookup import EngineLookup
from modelport.protocols.common.predict import Predictor
from modelport.protocols.openai import OpenAIRoutes
from modelport.protocols.sagemaker import routes as sagemaker
from modelport.protocols.sagemaker.endpoint import Endpoint
from modelport.protocols.torchserve import grpc_inference, inference
from modelport.protocols.torchserve.middleware import TorchServeMiddleware
from modelport.protocols.v2.grpc import methods as v2_grpc
from modelport.protocols.v2.http import routes as v2
from modelport.protocols.v2.service import V2Service
from modelport.server import certificates, triton_settings
from modelport.server.settings import HttpSettings, NetworkSettings
from modelport.transport.auth.keys import ApiKey
from modelport.transport.auth.policy import AccessPolicy, Area
from modelport.transport.exchange import Application
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http import openapi
from modelport.transport.http.router import Router
from modelport.transport.http1.connection import Http1Connection
from modelport.transport.http1.parser import BodyLimit
from modelport.transport.listener import Connect
from modelport.transport.recorder import Recorder

if TYPE_CHECKING:
    from ssl import SSLContext

_GZIP_LEVELS = {"none": 0, "low": 1, "medium": 6, "high": 9}


class Door(NamedTuple):
    """A port that takes inference."""

    name: str  # http, grpc or sagemaker
    loopback: bool
    metrics: bool = False  # whether it has /metrics too

    def tls(self, network: NetworkSettings) -> "SSLContext | None":
        if self.name != "grpc":
            return certificates.context(network, certificates.HTTP)
        own = callers = None
        if network.grpc_use_ssl or network.grpc_use_ssl_mutual:
            certificate = "--grpc-server-cert", network.grpc_server_cert
            own = certificate, ("--grpc-server-key", network.grpc_server_key)
        if network.grpc_use_ssl_mutual:
            callers = "--grpc-root-cert", network.grpc_root_cert
        return certificates.context(network, certificates.GRPC, own, callers)


@dataclass(frozen=True)
class RouteBuilder:
    service: V2Service
    endpoint: Endpoint
    keys: Sequence[ApiKey]
    recorder: Recorder | None = None

    def behind(self, port_name: Door, network: NetworkSettings) -> Router | GrpcRouter:
        if port_name.name == "grpc":
            return self.grpc(network, port_name.loopback)
        if port_name.name == "sagemaker":
            return self._sagemaker(network, port_name.loopback)
        return self.http(network, port_name.loopback, port_name.metrics)

    def http(self, web: HttpSettings, loopback: bool, metrics: bool) -> Router:
        restricted, forwarded = web_rules(web)
        access = self._access(restricted, loopback, web.allow_remote_management)
        routes, body_reader = (
            Router(access),
            BodyReader(self.service, web.http_max_input_size, forwarded),
        )
        v2.add_routes(routes, self.service, body_reader)
        sagemaker.add_routes(routes, self.service, body_reader, self.endpoint, own_port=False)
        self._add_body_routes(routes, access, body_reader)
        if metrics:
            prometheus.add_routes(routes, self.service.engine)
        if web.allow_console:
            console.add_routes(routes, access, self.service.engine)
        self._describe(routes)
        return routes

    def _sagemaker(self, network: NetworkSettings, loopback: bool) -> Router:
        """The platform loads models from beyond loopback, and has no key to give."""
        restricted, forwarded = web_rules(network)
        is_open = not loopback or network.allow_remote_management
        routes = Router(self._access(restricted, loopback, is_open))
        body_reader = BodyReader(self.service, network.http_max_input_size, forwarded)
        sagemaker.add_routes(routes, self.service, body_reader, self.endpoint, own_port=True)
        self._describe(routes)
        return routes

    def grpc(self, network: NetworkSettings, loopback: bool) -> GrpcRouter:
        restricted = triton_settings.restrictions(
            "--grpc-restricted-protocol", network.grpc_restricted_protocol, "triton-grpc-protocol-"
        )
        methods = GrpcRouter(
            self._access(restricted, loopback, network.allow_remote_management, Code.UNAVAILABLE),
            network.grpc_max_input_size,
            _GZIP_LEVELS[network.grpc_infer_response_compression_level],
        )
        v2_grpc.add_methods(methods, self.service, forwarded_metadata(network))
        lookup = EngineLookup(self.service.engine)
        body_reader = BodyReader(self.service, network.http_max_input_size, None)
        grpc_inference.add_methods(methods, lookup, body_reader, self.service.is_ready)
        return methods

    def _describe(self, routes: Router) -> None:
        def is_on(path: str) -> bool:
            if path.endswith(("/load", "/unload")):
                return self.service.engine.mode == "explicit"
            shared = "/systemsharedmemory" in path and self.service.regions.allowed
            return shared or not re.search("sharedmemory|^/ui", path)

        describe = openapi.handler(routes, bool(self.keys), is_on)
        routes.add("GET", "/openapi.json", describe, Area.METADATA)

    def _access(
        self,
        restricted: dict[Area, tuple[str, str]],
        loopback: bool,
        is_open: bool,
        refusal: Code = Code.FORBIDDEN,
    ) -> AccessPolicy:
        return AccessPolicy(
            self.keys, restricted, loopback, is_open, refusal, recorder=self.recorder
        )

    def _add_body_routes(
        self, routes: Router, access: AccessPolicy, body_reader: BodyReader
    ) -> None:
        """TorchServe's predictions, KServe v1 and OpenAI's routes."""
        lookup = EngineLookup(self.service.engine)
        predictor = body_predictor(self.service, body_reader, bool(access.keys))
        predictions, kserve = Router(access), Router(access)
        inference.add_predictions(predictions, lookup, predictor)
        kserve_v1.add_routes(kserve, lookup, predictor, unwraps=True)
        routes.include(predictions)
        routes.include(kserve)
        for start in ("predictions", "explanations"):
            routes.mount(f"/{start}/{{rest}}", TorchServeMiddleware(predictions))
        OpenAIRoutes(self.service.engine, body_reader).add_routes(
            routes, access, TorchServeMiddleware(kserve, own_errors=False)
        )


def body_predictor(service: V2Service, body_reader: BodyReader, keyed: bool) -> Predictor:
    """Models that are no archives read a body as they do on /invocations."""
    return Predictor(body_reader, Invoker(service, body_reader, None).invoke, keyed)


def connector(
    table: Router | GrpcRouter, network: NetworkSettings, to: Application | None = None
) -> Connect:
    """Whole HTTP requests go `to` another application, if one is given."""
    if isinstance(table, GrpcRouter):
        return table.connection
    return partial(
        Http1Connection, to or table, BodyLimit(network.http_max_input_size), routes=table
    )


def forwarded_metadata(network: NetworkSettings) -> re.Pattern[str] | None:
    return triton_settings.header_pattern(
        "--grpc-header-forward-pattern", network.grpc_header_forward_pattern
    )


def web_rules(web: HttpSettings) -> tuple[dict[Area, tuple[str, str]], re.Pattern[str] | None]:
    """The restricted areas, and the headers to forward. Raises SetupError."""
    return (
        triton_settings.restrictions("--http-restricted-api", web.http_restricted_api),
        triton_settings.header_pattern(
            "--http-header-forward-pattern", web.http_header_forward_pattern
        ),
    )

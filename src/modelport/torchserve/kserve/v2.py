"""The v2 paths and methods of KServe's own server. Unlike Triton's, its probes have bodies."""

from collections.abc import Callable
from functools import partial

import modelport
from modelport.codecs import grpc_schema
from modelport.codecs.grpc_schema import Message, message_class
from modelport.codecs.v2 import grpc_messages
from modelport.core.errors import Code, ServingError
from modelport.protocols import kserve_v1
from modelport.protocols.common.predict import PREDICT, Predictor
from modelport.protocols.torchserve.middleware import TorchServeExchange
from modelport.protocols.v2.grpc import health, infer, methods
from modelport.protocols.v2.http.infer import HttpInfer
from modelport.protocols.v2.service import Json, V2Service
from modelport.torchserve.kserve import tensors
from modelport.torchserve.kserve.repository import KServeRepository
from modelport.transport.auth.policy import Area, Effect
from modelport.transport.exchange import JSON, Exchange, respond_json
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.router import GrpcRouter
from modelport.transport.http.router import Router

_SERVICE = "/inference.GRPCInferenceService/"
_CHANGES = {"load": Effect.RUNS_CODE, "unload": Effect.CHANGES_STATE}
_SERVER = {
    "name": "modelport",
    "version": modelport.__version__,
    "extensions": ["model_repository_extension"],
}


class KServeV2:
    """The handlers of KServe's v2 routes and methods, on TorchServe's registry."""

    def __init__(self, repository: KServeRepository, service: V2Service) -> None:
        self._repository = repository
        self._service = service

    def add_probes(self, routes: Router) -> None:
        """Add the health and metadata routes."""
        repository = self._repository

        def show(path: str, area: Area, view: Callable[..., object]) -> None:
            routes.add("GET", path, lambda to, *of: respond_json(to, view(*of)), area)

        def ready() -> Json:
            if not repository.all_ready():
                raise ServingError("Server is not ready.", Code.UNAVAILABLE)
            return {"ready": True}

        def model_ready(exchange: Exchange, name: str, version: str | None = None) -> None:
            self._metadata(name, version)
            kserve_v1.model_ready(repository, exchange, name)

        show("/v2/?", Area.METADATA, lambda: _SERVER)
        show("/v2/health/live", Area.HEALTH, lambda: {"live": True})
        show("/v2/health/ready", Area.HEALTH, ready)
        show("/v2/models/?", Area.METADATA, lambda: {"models": repository.names()})
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{label}"):
            show(model, Area.METADATA, self._metadata)
            routes.add("GET", f"{model}/ready", model_ready, Area.HEALTH)

    def add_routes(self, routes: Router, predictor: Predictor, binary: HttpInfer) -> None:
        repository = self._repository

        def run(exchange: TorchServeExchange, name: str, version: str | None = None) -> None:
            """An archive gets JSON as it came, since its clients are lax with shapes and types."""
            model = repository.model(name, version)
            is_binary = b"inference-header-content-length" in exchange.head.headers
            if model.spec.payload and not is_binary:
                predictor.run(exchange, model, PREDICT, type_line=JSON)
            else:
                binary.serve(exchange, tensors.target(repository, name, version, over_grpc=False))

        async def change(action: str, exchange: Exchange, name: str) -> None:
            await getattr(repository, action)(name)
            respond_json(exchange, {"name": name, action: True})

        self.add_probes(routes)
        routes.add("GET", "/", lambda to: respond_json(to, {"status": "alive"}), Area.HEALTH)
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{label}"):
            routes.add("POST", f"{model}/infer", run, Area.INFERENCE)
        for action, effect in _CHANGES.items():
            path = f"/v2/repository/models/{{name}}/{action}"
            routes.add("POST", path, partial(change, action), Area.MODEL_REPOSITORY, effect)

    def add_methods(self, table: GrpcRouter, manages: bool) -> None:
        repository = self._repository

        def run(call: Call, data: bytes) -> None:
            parsed = grpc_messages.parse(data)
            name, version = parsed[0].model_name, parsed[0].model_version or None
            model = tensors.target(repository, name, version, over_grpc=True)
            infer.submit(call, model, *infer.decode(self._service, parsed))

        async def change(action: str, call: Call, data: bytes) -> None:
            message = grpc_schema.parse(message_class("kserve.RepositoryChange"), data)
            await getattr(repository, action)(message.model_name)
            call.reply(type(message)(model_name=message.model_name, done=True).SerializeToString())

        def model_ready(request: Message) -> Json:
            name = request.name
            return {"ready": name in repository.names() and repository.is_ready(name)}

        methods.add_handlers(
            table,
            {
                Area.HEALTH: {
                    "ServerLive": lambda _: {"live": True},
                    "ServerReady": lambda _: {"ready": repository.all_ready()},
                    "ModelReady": model_ready,
                },
                Area.METADATA: {
                    "ServerMetadata": lambda _: dict(_SERVER),
                    "ModelMetadata": lambda r: self._metadata(r.name, r.version or None),
                },
            },
        )
        table.add(_SERVICE + "ModelInfer", run, Area.INFERENCE)
        for action, effect in _CHANGES.items() if manages else ():
            path = f"{_SERVICE}RepositoryModel{action.title()}"
            table.add(path, partial(change, action), Area.MODEL_REPOSITORY, effect)
        health.add_methods(table, repository.all_ready)

    def _metadata(self, name: str, version: str | None = None) -> Json:
        """Return a model's metadata. An archive does not declare its tensors."""
        versions = self._repository.versions(name)
        if version is not None and version not in versions:
            self._repository.model(name, version)  # which raises
        metadata: Json = {"platform": "", "inputs": [], "outputs": []}
        spec = self._repository.model(name).spec if self._repository.is_ready(name) else None
        if spec is not None and not spec.payload:
            metadata = self._service.metadata(spec.name)
        return metadata | {"name": name, "versions": versions}

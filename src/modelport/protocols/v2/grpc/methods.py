"""The methods of `inference.GRPCInferenceService`."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from modelport.codecs import grpc_schema
from modelport.codecs.grpc_schema import Message, message_class, plain_values
from modelport.codecs.v2.grpc_messages import version_of
from modelport.core.versions import Version
from modelport.protocols.v2.grpc import health, reflection
from modelport.protocols.v2.grpc.infer import GrpcInfer
from modelport.protocols.v2.grpc.stream import InferStream
from modelport.protocols.v2.service import Json, V2Service
from modelport.transport.auth.policy import Area, Effect, Guard
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.router import GrpcRouter

_SERVICE = "/inference.GRPCInferenceService/"
_SETTING_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}

# From the request, the response's fields as JSON has them; None if it has none.
JsonHandler = Callable[[Message], Json | Awaitable[Json | None] | None]


def add_methods(methods: GrpcRouter, service: V2Service, forwarded: re.Pattern[str] | None) -> None:
    """Add every v2 method. `forwarded` picks the metadata that become parameters."""
    infer = GrpcInfer(service, forwarded)
    methods.add(_SERVICE + "ModelInfer", infer.handle, Area.INFERENCE, in_place=True)
    stream = partial(InferStream, infer)
    methods.add_streaming(_SERVICE + "ModelStreamInfer", stream, Area.INFERENCE)
    add_handlers(methods, _handlers(service))
    health.add_methods(methods, service.is_ready)
    reflection.add_methods(methods)


def add_handlers(methods: GrpcRouter, by_area: dict[Area, dict[str, JsonHandler]]) -> None:
    for area, handlers in by_area.items():
        for name, handler in handlers.items():
            effect = Effect.RUNS_CODE if name.startswith("RepositoryModel") else Effect.NONE
            # One method both reads and changes settings, so its message decides.
            settings = area in (Area.LOGGING, Area.TRACE)
            guard = methods.access.guard(area, Effect.RUNS_CODE) if settings else None
            methods.add(_SERVICE + name, partial(_handle, name, handler, guard), area, effect)


def _handlers(service: V2Service) -> dict[Area, dict[str, JsonHandler]]:
    regions = service.regions

    def model(request: Message) -> tuple[str, Version | None]:
        return request.name, version_of(request.version)

    async def index(request: Message) -> Json:
        return {"models": await service.index(request.ready)}

    def log_settings(request: Message) -> Json:
        settings = service.log_settings(plain_values(request.settings))
        return {"settings": {k: {_SETTING_FIELDS[type(v)]: v} for k, v in settings.items()}}

    def trace_settings(request: Message) -> Json:
        changes = {name: list(setting.value) for name, setting in request.settings.items()}
        settings = service.trace_settings(request.model_name, changes).items()
        return {"settings": {k: {"value": v if isinstance(v, list) else [v]} for k, v in settings}}

    def by_name(rows: list[Json]) -> Json:
        return {"regions": {row["name"]: row for row in rows}}

    return {
        Area.HEALTH: {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.is_ready()},
            "ModelReady": lambda r: {"ready": service.engine.is_ready(*model(r))},
        },
        Area.METADATA: {
            "ServerMetadata": lambda _: service.server(),
            "ModelMetadata": lambda r: service.metadata(*model(r)),
        },
        Area.MODEL_CONFIG: {"ModelConfig": lambda r: {"config": service.config(*model(r))}},
        Area.STATISTICS: {
            "ModelStatistics": lambda r: {"model_stats": service.statistics(*model(r))}
        },
        Area.MODEL_REPOSITORY: {
            "RepositoryIndex": index,
            "RepositoryModelLoad": lambda r: service.load(r.model_name, plain_values(r.parameters)),
            "RepositoryModelUnload": lambda r: service.unload(
                r.model_name, plain_values(r.parameters)
            ),
        },
        Area.LOGGING: {"LogSettings": log_settings},
        Area.TRACE: {"TraceSetting": trace_settings},
        Area.SHARED_MEMORY: {
            "SystemSharedMemoryStatus": lambda r: by_name(regions.status(r.name)),
            "SystemSharedMemoryRegister": lambda r: regions.register(
                r.name, r.key, r.offset, r.byte_size
            ),
            "SystemSharedMemoryUnregister": lambda r: regions.unregister(r.name),
            "CudaSharedMemoryStatus": lambda r: by_name(service.cuda_regions(r.name)),
            "CudaSharedMemoryRegister": lambda _: service.register_cuda_region(),
            "CudaSharedMemoryUnregister": lambda _: None,
        },
    }


def _handle(
    name: str, handler: JsonHandler, guard_of_changes: Guard | None, call: Call, data: bytes
) -> Coroutine[Any, Any, None] | None:
    request = grpc_schema.parse(message_class(f"inference.{name}Request"), data)
    if guard_of_changes is not None and request.settings:
        guard_of_changes(call.headers, None)
    fields = handler(request)
    if inspect.isawaitable(fields):
        return _reply_later(name, call, fields)
    _reply(name, call, fields)
    return None


async def _reply_later(name: str, call: Call, fields: Awaitable[Json | None]) -> None:
    _reply(name, call, await fields)


def _reply(name: str, call: Call, fields: Json | None) -> None:
    from google.protobuf import json_format

    response = message_class(f"inference.{name}Response")()
    # Through text, so that a name from the disk that is not UTF-8 cannot fail the response.
    text = json.dumps(fields or {}, ensure_ascii=False).encode(errors="replace")
    # Over HTTP, a model's metadata has fields that the protocol's message lacks.
    json_format.Parse(text, response, ignore_unknown_fields=name == "ModelMetadata")
    call.reply(response.SerializeToString())

"""The methods of `ManagementAPIsService`."""

from collections.abc import Awaitable, Callable
from functools import partial

from modelport.codecs import grpc_schema
from modelport.codecs.grpc_schema import Message, message_class
from modelport.protocols.torchserve.middleware import pretty
from modelport.torchserve.management.service import ManagementService, Status
from modelport.transport.auth.policy import Area, Effect
from modelport.transport.grpc.call import Call
from modelport.transport.grpc.router import GrpcRouter

_PACKAGE = "org.pytorch.serve.grpc.management."
_CHANGES = {
    "RegisterModel": Effect.RUNS_CODE,
    "ListModels": Effect.NONE,
    "DescribeModel": Effect.NONE,
}

Handler = Callable[[Message], Awaitable[Status]]


def add_methods(methods: GrpcRouter, service: ManagementService) -> None:
    async def list_models(request: Message) -> Status:
        return Status(pretty(service.list_models(_parameters(request))))

    async def describe(request: Message) -> Status:
        headers: dict[str, str | int | float | bool] | None = {} if request.customized else None
        return Status(pretty(await service.describe(*_model(request), headers)))

    handlers: dict[str, Handler] = {
        "ListModels": list_models,
        "DescribeModel": describe,
        "RegisterModel": lambda r: service.register({"synchronous": False, **_parameters(r)}),
        "ScaleWorker": lambda r: service.scale(*_model(r), _parameters(r)),
        "SetDefault": lambda r: service.set_default(r.model_name, r.model_version),
        "UnregisterModel": lambda r: service.unregister(*_model(r)),
    }
    for name, handler in handlers.items():
        path = f"/{_PACKAGE}ManagementAPIsService/{name}"
        effect = _CHANGES.get(name, Effect.CHANGES_STATE)
        methods.add(path, partial(_handle, name, handler), Area.MODEL_REPOSITORY, effect)


async def _handle(name: str, handler: Handler, call: Call, data: bytes) -> None:
    status = await handler(grpc_schema.parse(message_class(f"{_PACKAGE}{name}Request"), data))
    call.reply(message_class(f"{_PACKAGE}ManagementResponse")(msg=status.text).SerializeToString())


def _parameters(request: Message) -> dict[str, object]:
    """Return the fields that are set. In protobuf, 0 is the same as unset."""
    return {field.name: value for field, value in request.ListFields()}


def _model(request: Message) -> tuple[str, str | None]:
    return request.model_name, request.model_version or None

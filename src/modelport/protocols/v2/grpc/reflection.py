"""`grpc.reflection.v1.ServerReflection`, which lets tools such as grpcurl learn our schema."""

from functools import partial
from typing import Any

from modelport.codecs import grpc_schema
from modelport.codecs.grpc_schema import POOL, Message, message_class
from modelport.core.errors import clip
from modelport.transport.auth.policy import Area
from modelport.transport.grpc.call import Call, StreamHandler
from modelport.transport.grpc.router import GrpcRouter

_NOT_FOUND = 5  # gRPC's status


def add_methods(methods: GrpcRouter) -> None:
    for version in ("v1", "v1alpha"):
        path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        methods.add_streaming(path, partial(_Reflection, methods), Area.METADATA)


class _Reflection(StreamHandler):
    def __init__(self, methods: GrpcRouter, call: Call) -> None:
        super().__init__(call)
        self._services = [name for name in methods.services() if ".v1alpha." not in name]

    def on_message(self, message: bytes) -> None:
        request_class = message_class("grpc.reflection.v1.ServerReflectionRequest")
        request = grpc_schema.parse(request_class, message)
        try:
            fields = _response_fields(request, self._services)
        except (KeyError, TypeError) as error:
            fields = {"error_response": {"error_code": _NOT_FOUND, "error_message": clip(error)}}
        response = message_class("grpc.reflection.v1.ServerReflectionResponse")(
            valid_host=request.host, original_request=request, **fields
        )
        self.call.pause()  # one response at a time, since each is far larger than its request
        self.call.send(response.SerializeToString(), self.call.resume)


def _response_fields(request: Message, services: list[str]) -> dict[str, Any]:
    """Return the response's fields. Raises KeyError for what the schema lacks, as extensions."""
    query = request.WhichOneof("message_request")
    if query == "list_services":
        return {"list_services_response": {"service": [{"name": name} for name in services]}}
    if query == "all_extension_numbers_of_type":
        name = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
        return {"all_extension_numbers_response": {"base_type_name": name}}
    if query == "file_by_filename":
        file = POOL.FindFileByName(request.file_by_filename)
    elif query == "file_containing_symbol":
        file = _file_of(request.file_containing_symbol, services)
    else:
        raise KeyError("there is no such extension")
    files = [each.serialized_pb for each in (file, *file.dependencies)]
    return {"file_descriptor_response": {"file_descriptor_proto": files}}


def _file_of(symbol: str, services: list[str]) -> Any:
    """Return a symbol's file. The pool finds services and types, but not their methods."""
    service, _, method = symbol.rpartition(".")
    if service in services and method in POOL.FindServiceByName(service).methods_by_name:
        symbol = service
    return POOL.FindFileContainingSymbol(symbol)

"""The gRPC method ModelInfer."""

import re
from collections.abc import Callable
from functools import partial

from modelport.codecs.v2 import grpc_messages, mlserver
from modelport.codecs.v2.parameters import OutputOptions, TooCostlyError
from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.trace_context import trace_context_of
from modelport.core.versions import Version
from modelport.engine.scheduling.model import Servable
from modelport.protocols.common.bodies import forward
from modelport.protocols.v2.service import V2Service
from modelport.transport.failures import public
from modelport.transport.grpc.call import Call


class GrpcInfer:
    """The handler of ModelInfer, whose `read` also decodes the requests of a stream."""

    def __init__(self, service: V2Service, forwarded: re.Pattern[str] | None) -> None:
        self._find: Callable[[str, Version | None], Servable] = service.context.models.model
        self._service = service
        self._forwarded = forwarded

    def handle(self, call: Call, data: bytes) -> None:
        submit(call, *self.read(call, grpc_messages.parse(data)))

    def read(
        self, call: Call, parsed: grpc_messages.Parsed
    ) -> tuple[Servable, Request, OutputOptions]:
        message = parsed[0]
        name, version = message.model_name, message.model_version
        model = self._find(name, grpc_messages.version_of(version) if version else None)
        try:
            if model.spec.traits.table is not None or model.spec.traits.mlserver:
                request, options = self._decode_with_details(call, parsed, model.spec)
            else:
                request, options = decode(self._service, parsed)
        except ServingError as error:
            raise error.about(model.spec.name) from None
        if self._forwarded is not None:
            forward(self._forwarded, call.headers, request)
        return model, request, options

    def _decode_with_details(
        self, call: Call, parsed: grpc_messages.Parsed, spec: ModelSpec
    ) -> tuple[Request, OutputOptions]:
        is_custom = spec.traits.mlserver_class is not None
        shapes = grpc_messages.fix_shapes(parsed[0]) if is_custom else {}
        request, options = decode(self._service, parsed)
        options = grpc_messages.add_details(parsed, request, options, spec, shapes)
        if is_custom:
            mlserver.add_headers(request, call.headers)
        return request, options


def decode(service: V2Service, parsed: grpc_messages.Parsed) -> tuple[Request, OutputOptions]:
    """Decode a request. A costly one goes to the codec pool, and this raises NotYetError."""
    regions, max_elements = service.regions, service.context.limits.tensor_elements
    try:
        return grpc_messages.decode(parsed, regions.locate, max_elements)
    except TooCostlyError:
        if regions.status(""):  # which only this process has
            return grpc_messages.decode(parsed, regions.locate, max_elements, may_block=True)
        pool, (message, _, data) = service.context.codec_pool, parsed
        return pool.result(message.model_name, grpc_messages.decode_blocking, data, max_elements)


def submit(call: Call, model: Servable, request: Request, options: OutputOptions) -> None:
    spec = model.spec
    if spec.streams:
        message = "it is decoupled, and streams its responses; use ModelStreamInfer"
        raise ServingError(message, Code.UNSUPPORTED).about(spec.name)
    request.deadline, request.trace_context = call.deadline, trace_context_of(call.headers)
    job = model.submit(request, partial(_respond, call, request.id, options, spec))
    call.on_disconnect = job.cancel


def _respond(
    call: Call, request_id: str, options: OutputOptions, spec: ModelSpec, response: Response
) -> None:
    if response.error is not None:
        call.end(response.error)
        return
    try:
        call.reply(b"".join(grpc_messages.encode(response, request_id, options, spec)))
    except Exception as error:
        call.end(public(error).about(spec.name))

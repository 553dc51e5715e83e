"""Read a ModelInferRequest, and write a ModelInferResponse."""

import math
from functools import lru_cache
from typing import Any, Final

import numpy as np

from modelport.codecs import grpc_schema
from modelport.codecs.grpc_schema import Message, message_class, plain_values
from modelport.codecs.v2 import mlserver, table_inputs
from modelport.codecs.v2 import parameters as v2_parameters
from modelport.codecs.v2.classification import classify
from modelport.codecs.v2.parameters import (
    DEFAULT_OUTPUT_OPTIONS,
    MANY_ELEMENTS,
    Locate,
    OutputOptions,
    TooCostlyError,
)
from modelport.core import mlserver_terms, versions
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Parameters, Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import (
    DTYPES,
    MAX_RANK,
    Buffer,
    Shape,
    Tensor,
    check_size,
    pack_strings,
    to_array,
)
from modelport.core.versions import Version

_InferRequest = message_class("inference.ModelInferRequest")
_InferResponse = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")

EMPTY_FINAL = "triton_enable_empty_final_response"
_FINAL = "triton_final_response"
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
# A message is its fields one after another, in any order. So a tensor's bytes need only these
# tags and a length in front, and are not copied into a message and out again.
_RAW_OUTPUT, _INFER_RESPONSE = b"\x32", b"\x12"
RAW_INPUT: Final = 0x3A
ID: Final = 0x1A  # of a request, and of a response
_ID: Final = bytes([ID])
_TAGS = range(0x0A, RAW_INPUT + 1, 8)  # of a request's seven fields; a length follows each
_LARGE: Final = 32 << 10

Parsed = tuple[Message, list[Buffer], Buffer]  # a request, its `raw_input_contents`, and its bytes


def version_of(text: str) -> Version | None:
    return versions.parse(text) if text else None


def parse(data: Buffer) -> Parsed:
    """Parse a request, but leave large tensors in place: protobuf copies twice (`w3-grpc`)."""
    apart = _set_raw_apart(data) if len(data) > _LARGE else None
    message = grpc_schema.parse(_InferRequest, bytes(data) if apart is None else apart[0])
    return message, message.raw_input_contents[:] if apart is None else apart[1], data


def decode_blocking(data: Buffer, max_elements: int) -> tuple[Request, OutputOptions]:
    return decode(parse(data), v2_parameters.nowhere, max_elements, may_block=True)


def decode(
    parsed: Parsed, locate: Locate, max_elements: int, may_block: bool = False
) -> tuple[Request, OutputOptions]:
    """Return the request. Unless it `may_block`, a costly one raises TooCostlyError."""
    (message, raw, data), tensors, used = parsed, [], 0
    if len(data) > MANY_ELEMENTS and not may_block and _is_costly(message, bool(raw)):
        raise TooCostlyError
    for item in message.inputs[:]:  # a slice is quicker to walk than the field
        name, datatype, shape = item.name, item.datatype, tuple(item.shape[:])
        v2_parameters.check_input(name, datatype, shape, max_elements)
        tensor = None
        if item.parameters:
            parameters = plain_values(item.parameters)
            tensor = v2_parameters.shared_input(name, datatype, shape, parameters, locate)
        if (tensor or raw) and item.HasField("contents") and item.contents.ListFields():
            raise ServingError(
                f"input `{clip(name)}` has `contents` beside raw or shared data; expected just one"
            )
        if tensor is None and raw:
            if used == len(raw):
                raise ServingError(f"input `{clip(name)}` has no entry in `raw_input_contents`")
            tensor, used = Tensor(name, datatype, shape, raw[used]), used + 1
            check_size(tensor)
        tensors.append(tensor or _typed_input(name, datatype, shape, item.contents))
    if used < len(raw):
        raise ServingError(f"`raw_input_contents` has {len(raw)} entries; expected {used}")
    request, options = Request(tensors, message.id), DEFAULT_OUTPUT_OPTIONS
    if message.parameters:
        parameters = plain_values(message.parameters)
        parameters.pop(EMPTY_FINAL, None)
        parameters.pop("binary_data_output", None)  # KServe's client sends it on both protocols
        request.parameters = v2_parameters.check_parameters(parameters)
    if outputs := message.outputs[:]:
        request.outputs = tuple(dict.fromkeys([item.name for item in outputs]))
        options = OutputOptions()
        for item in outputs:
            if item.parameters:
                options.read(item.name, plain_values(item.parameters), locate)
    return request, options


def fix_shapes(message: Message) -> dict[str, list[int]]:
    """Give each BYTES input the shape that its `contents` fill. Returns those that were sent.

    Requests to a user's `MLModel` often have a string's length as its shape.
    """
    sent = {}
    for item in message.inputs:
        count = len(item.contents.bytes_contents)
        if item.datatype == "BYTES" and count and count != math.prod(item.shape[:MAX_RANK]):
            sent[item.name] = item.shape[:MAX_RANK]
            item.shape[:] = [count]
    return sent


def add_details(
    parsed: Parsed,
    request: Request,
    options: OutputOptions,
    spec: ModelSpec,
    shapes: dict[str, list[int]],
) -> OutputOptions:
    """Add what a table or MLServer model needs after `decode`. `shapes` are from `fix_shapes`."""
    message, raw, _ = parsed
    inputs: dict[str, dict[str, Any]] = {name: {"shape": shape} for name, shape in shapes.items()}
    for item in message.inputs:
        if item.parameters:
            parameters = plain_values(item.parameters)
            inputs.setdefault(item.name, {})["parameters"] = parameters
            table_inputs.add_content_type(request, item.name, parameters)
    if not spec.traits.mlserver:
        return options
    outputs = {item.name: {"parameters": plain_values(item.parameters)} for item in message.outputs}
    mlserver.finish_request(request, spec, inputs, outputs)
    options = options if outputs else OutputOptions()  # the default is shared
    options.typed = not (raw or options.shared)
    return options


def encode(
    response: Response, request_id: str, options: OutputOptions, spec: ModelSpec
) -> list[Buffer]:
    """Return the parts of a ModelInferResponse."""
    if spec.traits.mlserver:
        return [_encode_as_mlserver(response, request_id, options, spec)]
    parts: list[Buffer] = [_model_head(spec.name, response.version or spec.version)]
    if request_id:
        id = request_id.encode()
        parts += _ID, varint(len(id)), id
    if response.parameters:
        parts.append(_details(response.parameters))
    for result in response.outputs or ():
        tensor, data = result, result.data
        if result.name in options.classes:
            tensor = classify(result, options.classes[result.name], spec)
            data = tensor.data
        elif result.name in options.shared:
            options.shared[result.name].write(result)
            data = b""
        parts += _tensor_head(tensor.name, tensor.datatype, tensor.shape, len(data)), data
    return parts


def _encode_as_mlserver(
    response: Response, request_id: str, options: OutputOptions, spec: ModelSpec
) -> bytes:
    """Write a response whose outputs have parameters, and data in the form of the request's."""
    parameters, fields = mlserver.response_fields(response, spec)
    version, tensors = mlserver_terms.responder(response, spec), response.outputs or []
    message = _InferResponse(
        model_name=_text(spec.name), model_version=_text(version), id=request_id
    )
    _fill(message.parameters, parameters)
    is_typed = options.typed and all(tensor.datatype in _CONTENTS for tensor in tensors)
    for result in tensors:
        name, tensor, details = result.name, result, fields[result.name]
        if name in options.classes:
            tensor = classify(result, options.classes[name], spec)
            details = {"shape": tensor.shape, "parameters": {}}
        output = message.outputs.add(
            name=_text(name), datatype=tensor.datatype, shape=details["shape"]
        )
        _fill(output.parameters, details["parameters"])
        if name in options.shared:
            options.shared[name].write(tensor)
            message.raw_output_contents.append(b"")
        elif is_typed:
            values = to_array(tensor).ravel().tolist()
            getattr(output.contents, _CONTENTS[tensor.datatype]).extend(values)
        else:
            message.raw_output_contents.append(bytes(tensor.data))
    return _serialize(message)


def stream_response(parts: list[Buffer], final: bool) -> bytes:
    """Return a ModelStreamInferResponse around the parts from `encode`."""
    parts = [*parts, _FINAL_FLAGS[final]]
    return b"".join([_INFER_RESPONSE, varint(sum(map(len, parts))), *parts])


def stream_error(error: ServingError, model: str, version: str, id: str, final: bool) -> bytes:
    message = _StreamResponse(error_message=_text(error.message) or "the model gave no reason")
    details = message.infer_response
    details.model_name, details.model_version, details.id = model, version, id
    details.parameters[_FINAL].bool_param = final
    return _serialize(message)


# The same few tensors are described in every response (benchmark `w2`).
@lru_cache(maxsize=1024)
def _model_head(name: str, version: int) -> bytes:
    return _serialize(_InferResponse(model_name=_text(name), model_version=str(version)))


@lru_cache(maxsize=1024)
def _tensor_head(name: str, datatype: str, shape: Shape, size: int) -> bytes:
    output = {"name": _text(name), "datatype": datatype, "shape": shape}
    return _serialize(_InferResponse(outputs=[output])) + _RAW_OUTPUT + varint(size)


def _details(parameters: Parameters) -> bytes:
    message = _InferResponse()
    _fill(message.parameters, parameters)
    return _serialize(message)


def _fill(field: Any, parameters: Parameters) -> None:
    for name, value in parameters.items():
        parameter = field[_text(name)]
        if isinstance(value, bool):
            parameter.bool_param = value
        elif isinstance(value, float):
            parameter.double_param = value
        elif isinstance(value, int) and -(2**63) <= value < 2**63:
            parameter.int64_param = value
        elif isinstance(value, int) and 0 <= value < 2**64:
            parameter.uint64_param = value
        else:
            parameter.string_param = _text(str(value))


def _is_costly(message: Message, has_raw: bool) -> bool:
    """Whether it is costly to decode. Strings are read one by one; numbers ten times faster."""
    count = len(message.inputs) * 10
    for item in message.inputs[:1000]:
        if has_raw and item.datatype == "BYTES":
            count += math.prod(item.shape[:MAX_RANK])
        for field, values in item.contents.ListFields():
            count += len(values) // (1 if field.name == "bytes_contents" else 10)
    return count > MANY_ELEMENTS


def _typed_input(name: str, datatype: str, shape: Shape, contents: Any) -> Tensor:
    what, count = f"input `{clip(name)}`", math.prod(shape)
    if datatype not in _CONTENTS and count:
        raise ServingError(f"{what} is {datatype}, which must come in `raw_input_contents`")
    field = _CONTENTS.get(datatype, "bytes_contents")
    values = getattr(contents, field)[:]
    if len(values) != count:
        raise ServingError(
            f"{what} has {len(values)} elements in `{field}`; "
            f"expected {count} for shape {list(shape)}"
        )
    if datatype == "BYTES" or not values:
        return Tensor(name, datatype, shape, pack_strings(values))
    dtype = DTYPES[datatype]
    if dtype.kind in "iu" and dtype.itemsize < 4:
        limits = np.iinfo(dtype)
        for value in (min(values), max(values)):
            if not limits.min <= value <= limits.max:
                raise ServingError(f"{what} has {value}, which does not fit in {datatype}")
    return Tensor(name, datatype, shape, np.array(values, dtype).tobytes())


def _set_raw_apart(data: Buffer) -> tuple[bytes, list[Buffer]] | None:
    """Split a request from its raw contents. None leaves anything unusual to protobuf."""
    view, at = memoryview(data), 0
    rest: list[Buffer] = []
    raw: list[Buffer] = []
    while at < len(data):
        if data[at] not in _TAGS or len(rest) + len(raw) > 256:
            return None
        size = 0
        for index, byte in enumerate(data[at + 1 : at + 6]):
            size |= (byte & 127) << 7 * index
            if byte < 128:
                break
        else:
            return None
        start = at + index + 2
        if data[at] == RAW_INPUT:
            raw.append(view[start : start + size])
        else:
            rest.append(view[at : start + size])
        at = start + size
    return (b"".join(rest), raw) if raw and at == len(data) else None


def _serialize(message: Message) -> bytes:
    data: bytes = message.SerializeToString()
    return data


def _text(text: str) -> str:
    """Replace lone surrogates, which protobuf rejects."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def varint(number: int) -> bytes:
    groups = bytearray()
    while number > 127:
        groups.append(number & 127 | 128)
        number >>= 7
    groups.append(number)
    return bytes(groups)


_FINAL_FLAGS = [_details({_FINAL: final}) for final in (False, True)]

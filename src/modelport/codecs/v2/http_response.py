"""Write the body of a v2 inference response."""

import json
from functools import lru_cache
from typing import Final

import orjson

from modelport.codecs.v2 import json_data, mlserver
from modelport.codecs.v2.classification import classify
from modelport.codecs.v2.parameters import OutputOptions, TooCostlyError
from modelport.core import mlserver_terms, payload
from modelport.core.messages import Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Buffer, Shape

_MAX_INLINE_DATA: Final = 1 << 20  # bytes of floats that take some 15 ms to write as JSON


def encode(
    response: Response,
    request_id: str,
    options: OutputOptions,
    spec: ModelSpec,
    may_block: bool = False,
) -> tuple[bytes, int | None]:
    """Return the body, and the size of its JSON part if binary tensors follow that.

    Unless it `may_block`, a response with much JSON raises TooCostlyError.
    """
    if spec.traits.mlserver:
        return _encode_as_mlserver(response, request_id, options, spec, may_block)
    described = []
    binary: list[Buffer] = []
    for tensor in response.outputs or ():
        if tensor.name in options.classes:
            tensor = classify(tensor, options.classes[tensor.name], spec)  # noqa: PLW2901
        head = _tensor_head(tensor.name, tensor.datatype, tensor.shape)
        if tensor.name in options.shared:
            options.shared[tensor.name].write(tensor)
            described.append(head[:-1] + b"}")
        elif options.binary.get(tensor.name, options.all_binary):
            described.append(b'%b"parameters":{"binary_data_size":%d}}' % (head, len(tensor.data)))
            binary.append(tensor.data)
        elif len(tensor.data) > _MAX_INLINE_DATA and not may_block:
            raise TooCostlyError
        else:
            described.append(b'%b"data":%b}' % (head, json_data.encode(tensor)))
    start = _model_head(spec.name, response.version or spec.version)
    if request_id:
        start += b'"id":%b,' % orjson.dumps(request_id)
    if response.parameters:
        start += b'"parameters":%b,' % json.dumps(response.parameters).encode()
    text = b'%b"outputs":[%b]}' % (start, b",".join(described))
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


def _encode_as_mlserver(
    response: Response, request_id: str, options: OutputOptions, spec: ModelSpec, may_block: bool
) -> tuple[bytes, int | None]:
    """Write a response whose outputs have parameters, and null for a float that is not finite."""
    if mlserver_terms.JSON_BODY in (response.parameters or {}):
        return bytes(payload.unwrap(response.outputs or [])), None
    parameters, fields = mlserver.response_fields(response, spec)
    described = []
    binary: list[Buffer] = []
    for result in response.outputs or ():
        name, tensor, details, data = result.name, result, fields[result.name], b""
        if name in options.classes:
            tensor = classify(result, options.classes[name], spec)
            details = {"shape": tensor.shape, "parameters": {}}
        if name in options.shared:
            options.shared[name].write(tensor)
        elif options.binary.get(name, options.all_binary):
            details["parameters"]["binary_data_size"] = len(tensor.data)
            binary.append(tensor.data)
        elif len(tensor.data) > _MAX_INLINE_DATA and not may_block:
            raise TooCostlyError
        else:
            data = b',"data":%b' % json_data.encode(tensor, as_mlserver=True)
        head = orjson.dumps({"name": name, "datatype": tensor.datatype, **details})
        described.append(b"%b%b}" % (head[:-1], data))
    version = mlserver_terms.responder(response, spec)
    top = {"model_name": spec.name, "model_version": version, "id": request_id}
    top = {k: v for k, v in top.items() if v}
    start = json.dumps({**top, "parameters": parameters}, separators=(",", ":"))
    text = b'%b,"outputs":[%b]}' % (start[:-1].encode(), b",".join(described))
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


# The same few heads are written for every request (benchmark `w1`).
@lru_cache(maxsize=1024)
def _model_head(name: str, version: int) -> bytes:
    return b'{"model_name":%b,"model_version":"%d",' % (json.dumps(name).encode(), version)


@lru_cache(maxsize=1024)
def _tensor_head(name: str, datatype: str, shape: Shape) -> bytes:
    fields = {"name": name, "datatype": datatype, "shape": shape}
    return json.dumps(fields, separators=(",", ":")).encode()[:-1] + b","

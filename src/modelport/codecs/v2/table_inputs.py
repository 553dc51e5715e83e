"""What a v2 request to a table model may have beyond plain tensors: nulls and content types."""

import math
from typing import Any

import numpy as np

from modelport.codecs.v2 import json_data
from modelport.core import table_requests
from modelport.core.errors import ServingError, clip
from modelport.core.messages import Request
from modelport.core.tensor import DTYPES, Shape, Tensor, pack_strings, unpack_strings

_FLOATS = ("FP16", "FP32", "FP64", "BF16")


def resolve_shape(shape: Shape, data: Any) -> Shape:
    """Return the shape with its one size of -1 taken from the data, as under MLServer."""
    values = _as_list(data) if shape.count(-1) == 1 else None
    if values is None:
        return shape
    free = len(json_data.flatten(values)) // max(1, -math.prod(shape))
    return tuple(free if size == -1 else size for size in shape)


def decode(name: str, datatype: str, shape: Shape, data: Any) -> Tensor:
    """As `json_data.decode`, where a null is a missing value.

    Integers and booleans have no such value, so with a null they become FP64. Integers that this
    would round become their digits.
    """
    try:
        return Tensor(name, datatype, shape, json_data.decode(name, datatype, shape, data))
    except ServingError:
        values = json_data.flatten(_as_list(data) or [])
        if None not in values:
            raise
    stand_in = math.nan if datatype in _FLOATS else {"BYTES": "", "BOOL": False}.get(datatype, 0)
    filled: list[Any] = [stand_in if value is None else value for value in values]
    packed = json_data.decode(name, datatype, shape, filled)  # which checks the other values
    if datatype in _FLOATS:
        return Tensor(name, datatype, shape, packed)
    if datatype == "BYTES":
        texts = unpack_strings(packed)
    elif any(float(value) != value for value in filled):
        texts = [b"%d" % value for value in filled]
    else:
        floats = [math.nan if value is None else value for value in values]
        return Tensor(name, "FP64", shape, np.array(floats, DTYPES["FP64"]).tobytes())
    pairs = zip(values, texts, strict=True)
    items = (table_requests.NULL if value is None else text for value, text in pairs)
    return Tensor(name, "BYTES", shape, pack_strings(items))


def add_content_type(request: Request, name: str, parameters: dict[str, Any]) -> None:
    """Copy the `content_type` of the input `name` to the request's parameters."""
    content_type = parameters.get("content_type")
    if content_type is not None and not isinstance(content_type, str):
        shown = json_data.show(content_type)
        raise ServingError(f"input `{clip(name)}` has `content_type` {shown}; expected a string")
    if content_type:
        request.parameters = request.parameters or {}
        request.parameters[table_requests.CONTENT_TYPE + name] = content_type


def _as_list(data: Any) -> list[Any] | None:
    values = data.as_list() if hasattr(data, "as_list") else data
    return values if isinstance(values, list) else None

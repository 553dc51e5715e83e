"""The usual plain body, a small JSON matrix of numbers, with no numpy (benchmark `dialects`).

Each function gives what `content.conversions` would, or None to leave the case to that.
"""

import struct

import msgspec
import orjson

from modelport.core.messages import Request
from modelport.core.spec import ModelSpec, fits
from modelport.core.tensor import STRUCT_CODES, Tensor, to_array

_SMALL = 8192


# Compiled code keeps no more of a class's annotation than `list`, so this is made by a call.
_Instances = msgspec.defstruct(
    "Instances", [("instances", list[list[int | float]])], gc=False, forbid_unknown_fields=True
)
_parse = msgspec.json.Decoder(list[list[int | float]] | _Instances).decode


def read(body: bytes, spec: ModelSpec) -> Request | None:
    inputs = spec.inputs
    if len(body) > _SMALL or inputs is None or len(inputs) != 1 or "instances" in inputs:
        return None
    (declared,) = inputs.values()
    pattern, datatype = spec.shape_of(declared), declared.datatype
    if pattern is None or datatype is None:
        return None
    table = spec.traits.table
    if table is not None and table["mlflow"]:  # whose response depends on the body's form
        return None
    try:
        parsed = _parse(body)
        rows = parsed if isinstance(parsed, list) else parsed.instances
        shape = len(rows), len(rows[0])
        if not (shape[1] and fits(shape, pattern)):
            return None
        layout = f"<{shape[1]}{STRUCT_CODES[datatype]}"
        data = b"".join([struct.pack(layout, *row) for row in rows])
        request = Request([Tensor(declared.name, datatype, shape, data)])
    except (msgspec.DecodeError, struct.error, ArithmeticError, LookupError, ValueError):
        return None
    request.outputs = spec.default_outputs
    return request


def write(outputs: list[Tensor]) -> bytes | None:
    only = outputs[0] if len(outputs) == 1 else None
    if only is None or len(only.data) > _SMALL or only.datatype in ("BYTES", "BF16"):
        return None
    text = orjson.dumps(to_array(only).tolist())
    return None if b"null" in text else text.replace(b",", b", ")

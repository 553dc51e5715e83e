"""The usual plain body, a small JSON matrix of numbers, with no numpy (benchmark `dialects`).

Each function gives what `content.conversions` would, or None to leave the case to that.
"""

import struct

import msgspec
import orjson

from modelport.codecs.v2 import json_data
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec, fits
from modelport.core.tensor import Tensor, to_array

_SMALL = 8192


# Compiled code keeps no more of a class's annotation than `list`, so this is made by a call.
_Instances = msgspec.defstruct(
    "Instances", [("instances", list[list[int | float]])], gc=False, forbid_unknown_fields=True
)
_parse = msgspec.json.Decoder(list[list[int | float]] | _Instances).decode


def read(body: bytes, spec: ModelSpec) -> Request | None:
    if (
        len(body) > _SMALL
        or spec.inputs is None
        or len(spec.inputs) != 1
        or "instances" in spec.inputs
    ):
        return None
    (declared,) = spec.inputs.values()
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
        pack = json_data.packer(datatype, shape[1:])
        request = Request(
            [Tensor(declared.name, datatype, shape, b"".join([pack(*r) for r in rows]))]
        )
    except (msgspec.DecodeError, struct.error, ArithmeticError, LookupError, ValueError):
        return None
    request.outputs = spec.default_outputs
    return request


def write(outputs: list[Tensor]) -> bytes | None:
    if (
        len(outputs) != 1
        or len(outputs[0].data) > _SMALL
        or outputs[0].datatype in ("BYTES", "BF16")
    ):
        return None
    text = orjson.dumps(to_array(outputs[0]).tolist())
    return None if b"null" in text else text.replace(b",", b", ")

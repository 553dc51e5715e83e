"""Read the usual small v2 request, whose inputs are flat JSON arrays of numbers (benchmark `w1`).

This gives up on any other request, and on any fault, which the general reader then names. A
compiled build has `plain_request.pyx` in its place, which takes more forms and sizes.
"""

import math
import struct
from typing import Annotated

import msgspec

from modelport.core.tensor import MAX_RANK, STRUCT_CODES, Buffer, Shape

Input = tuple[str, str, Shape, Buffer]  # a name, a datatype, a shape and the data
_Size = Annotated[int, msgspec.Meta(ge=1)]

_MAX_SIZE = 8192  # beyond which the general reader is as quick
_DEPTH = 4  # of the data


class _Input(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    name: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    datatype: str
    data: tuple[int | float, ...]


class _Request(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    inputs: list[_Input]
    id: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    outputs: msgspec.Raw = msgspec.Raw()


_parse = msgspec.json.Decoder(_Request).decode


def read(
    body: Buffer, json_size: int, max_depth: int, max_elements: int
) -> tuple[list[Input], bytes] | None:
    """Return the inputs, or None to leave the body to the general reader.

    The request's other fields come second, as the text of a JSON object that is not checked yet,
    or empty if there are none. Binary data starts at `json_size`, which is -1 if there is none.
    """
    if json_size >= 0 or len(body) > min(_MAX_SIZE, max_elements) or max_depth < _DEPTH:
        return None
    inputs: list[Input] = []
    try:
        request = _parse(body)
        for item in request.inputs:
            layout = f"<{math.prod(item.shape)}{STRUCT_CODES[item.datatype]}"
            inputs.append((item.name, item.datatype, item.shape, struct.pack(layout, *item.data)))
    except (
        ValueError,
        LookupError,
        ArithmeticError,
        RuntimeError,
        msgspec.DecodeError,
        struct.error,
    ):
        return None
    fields = (b"id", request.id), (b"parameters", request.parameters), (b"outputs", request.outputs)
    others = b",".join([b'"%b":%b' % field for field in fields if field[1]])
    return inputs, others and b"{%b}" % others

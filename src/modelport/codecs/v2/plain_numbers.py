"""Read the usual v2 JSON request, in which every input is an array of numbers.

This gives up on anything else, and on any fault, which the general reader then names.
"""

import math
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

import msgspec

from modelport.codecs.v2 import envelope, json_data
from modelport.codecs.v2.envelope import Options
from modelport.content.body_limits import check_depth
from modelport.core.tensor import MAX_RANK, Shape, Tensor

MAX_SIZE: Final = 64 << 10

_MANY_NUMBERS: Final = 1536  # bytes from which simdjson is the quicker (benchmarks `w1` and `w4`)
_STRUCT_CODES: Final = {
    **{f"INT{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"UINT{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    **{f"FP{bits}": code for bits, code in zip((16, 32, 64), "efd", strict=True)},
}
_FAULTS: Final = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError,
    msgspec.DecodeError, struct.error,
)  # fmt: skip
_NO_OPTIONS: Final = Options()
_OPTION_NAMES: Final = frozenset(Options.__struct_fields__)
_parse: Final[Any] = envelope.parse_numbers
# It raises RuntimeError while another thread still uses its last result.
_parse_lazily: Final[Any] = envelope.simdjson and envelope.simdjson.Parser().parse


def read(body: bytes, max_depth: int) -> tuple[list[Tensor], Options] | None:
    """Return the inputs and the other fields. Raises only for a body that is nested too deeply."""
    is_lazy = len(body) >= _MANY_NUMBERS and _parse_lazily is not None
    try:
        tensors, options = _into_buffers(body) if is_lazy else _as_objects(body)
    except _FAULTS:
        return None
    # Only the data's arrays can be nested otherwise, and each level of those takes a bracket.
    may_be_deep = is_lazy and body.find(b"[", max_depth - 2) >= 0
    if may_be_deep or options.parameters or options.outputs:
        check_depth(body, max_depth)
    return tensors, options


def _as_objects(body: bytes) -> tuple[list[Tensor], Any]:
    parsed, tensors = _parse(body), []
    inputs: list[Any] = parsed.inputs
    for item in inputs:
        datatype, shape = item.datatype, item.shape
        tensors.append(Tensor(item.name, datatype, shape, packer(datatype, shape)(*item.data)))
    return tensors, parsed


def _into_buffers(body: bytes) -> tuple[list[Tensor], Any]:
    """Read the numbers without making an object of each."""
    root, tensors = _parse_lazily(body), []
    inputs = root["inputs"]
    for item in inputs:
        name, datatype, shape = item["name"], item["datatype"], tuple(item["shape"].as_list())
        if len(item) != 4 or not isinstance(name, str) or not _is_shape(shape):
            raise ValueError(name)
        if (data := json_data.decode_lazy(datatype, shape, item["data"])) is None:
            raise ValueError(name)
        tensors.append(Tensor(name, datatype, shape, data))
    if not tensors:
        raise ValueError(inputs)
    if len(root) == 1:
        return tensors, _NO_OPTIONS
    others = {key: envelope.plain(root[key]) for key in root if key != "inputs"}
    if len(others) + 1 < len(root) or not others.keys() <= _OPTION_NAMES:
        raise ValueError("a key is unknown, or is there twice")
    return tensors, msgspec.convert(others, Options)


def _is_shape(sizes: tuple[object, ...]) -> bool:
    return len(sizes) <= MAX_RANK and all(type(size) is int and size > 0 for size in sizes)


@lru_cache(maxsize=1024)
def packer(datatype: str, shape: Shape) -> Callable[..., bytes]:
    """Return a function that packs the numbers, and raises if they do not fit the tensor."""
    return struct.Struct(f"<{math.prod(shape)}{_STRUCT_CODES[datatype]}").pack

"""Tensors, and their conversion to and from numpy arrays."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import Any, Final, Union

import numpy as np
from numpy.typing import NDArray

from modelport.core.errors import Code, ServingError, clip

Array = NDArray[Any]
Buffer = Union[bytes, bytearray, memoryview]
Shape = tuple[int, ...]

# numpy has no bfloat16, and a worker may have only numpy. This type can be sliced and joined,
# and is never mistaken for UINT16.
BF16 = np.dtype([("bf16", "<u2")])

DTYPES: Final[dict[str, np.dtype[Any]]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
    "BF16": BF16,
}
DATATYPES: Final = {dtype: name for name, dtype in DTYPES.items()}
# The `struct` module's code for each datatype of numbers that it has.
STRUCT_CODES: Final = {
    **{f"INT{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq")},
    **{f"UINT{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ")},
    **{f"FP{bits}": code for bits, code in zip((16, 32, 64), "efd")},
}
MAX_RANK: Final = 32  # the most that numpy 1.x can hold

_LENGTH = struct.Struct("<I")
_EXCESS = 1000  # strings that are counted beyond a shape's, for the message


class Tensor:
    """A name, a datatype, a shape and a buffer.

    `data` is flat, little-endian and row-major; each BYTES element has a 4-byte length first.
    Whoever makes a tensor from outside bytes calls `check_size`; nobody checks it again.
    """

    __slots__ = ("data", "datatype", "name", "shape")

    def __init__(self, name: str, datatype: str, shape: Shape, data: Buffer) -> None:
        self.name = name
        self.datatype = datatype
        self.shape = shape
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.name, self.datatype, self.shape, self.data)


def same_layout(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two lists of tensors have the same names, datatypes and shapes, in order."""
    if len(first) != len(second):
        return False
    for index, one in enumerate(first):
        other = second[index]
        if one.name != other.name or one.datatype != other.datatype or one.shape != other.shape:
            return False
    return True


def check_elements(name: str, shape: Shape, limit: int) -> None:
    """Limit a shape's elements. A size of 0 counts as 1, as a model may size its work by the
    others.
    """
    if math.prod([size or 1 for size in shape]) > limit:
        raise ServingError(
            f"input `{clip(name)}` has shape {clip(list(shape))}; "
            f"expected at most {limit} elements (--max-tensor-elements)"
        )


def check_size(tensor: Tensor) -> None:
    """Raise unless the buffer holds exactly the elements that the shape calls for."""
    count = math.prod(tensor.shape)
    if tensor.datatype == "BYTES":
        try:
            size = len(unpack_strings(tensor.data, count + _EXCESS))
        except ValueError as error:
            raise ServingError(f"input `{tensor.name}` is not valid BYTES data: {error}") from None
        wanted, unit = count, "strings"
    else:
        size, wanted, unit = len(tensor.data), count * DTYPES[tensor.datatype].itemsize, "bytes"
    if size != wanted:
        raise ServingError(
            f"input `{tensor.name}` has {size} {unit} of binary data; expected {wanted} "
            f"for {tensor.datatype} of shape {list(tensor.shape)}"
        )


def zeros(name: str, datatype: str, shape: Shape) -> Tensor:
    """A tensor of zeros, or for BYTES of empty strings."""
    width = _LENGTH.size if datatype == "BYTES" else DTYPES[datatype].itemsize
    return Tensor(name, datatype, shape, bytes(math.prod(shape) * width))


def pack_strings(items: Iterable[bytes]) -> bytes:
    return b"".join([part for item in items for part in (_LENGTH.pack(len(item)), item)])


def unpack_strings(data: Buffer, limit: float = math.inf) -> list[bytes]:
    whole = bytes(data)
    items: list[bytes] = []
    at, end = 0, len(whole)
    while at < end:
        if len(items) > limit:
            raise ValueError(f"it has over {limit} strings")
        if at + 4 > end:
            raise ValueError(f"string {len(items)} is cut inside its 4-byte length")
        (size,) = _LENGTH.unpack_from(whole, at)
        at += 4
        if at + size > end:
            raise ValueError(f"string {len(items)} announces {size} bytes and has {end - at}")
        items.append(whole[at : at + size])
        at += size
    return items


def to_array(tensor: Tensor) -> Array:
    """A view of the tensor's buffer, writable if that is. BYTES gives an array of `bytes`."""
    if tensor.datatype == "BYTES":
        return np.array(unpack_strings(tensor.data), dtype=object).reshape(tensor.shape)
    return np.ndarray(tensor.shape, DTYPES[tensor.datatype], tensor.data)


def datatype_of(dtype: np.dtype[Any]) -> str | None:
    """The protocol's name for a numpy type, or None if it has none."""
    if dtype.kind in "OSUT":
        return "BYTES"
    if dtype.name == "bfloat16":  # from the ml_dtypes package
        return "BF16"
    return DATATYPES.get(dtype.newbyteorder("="))


def from_array(name: str, array: Array) -> Tensor:
    """Make a tensor, which may share the array's memory. Objects but `bytes` become their text."""
    datatype = DATATYPES.get(array.dtype)
    if datatype is None:
        datatype = datatype_of(array.dtype)
        if datatype is None:
            message = f"tensor `{name}` has numpy type {array.dtype}, which the protocol lacks"
            raise ServingError(message, Code.INTERNAL)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
    data: Buffer
    if datatype == "BYTES":
        items = array.ravel().tolist()
        data = pack_strings(x if isinstance(x, bytes) else str(x).encode() for x in items)
    elif array.nbytes < 4096:  # a copy is cheaper than a view
        data = array.tobytes()
    else:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return Tensor(name, datatype, array.shape, data)


def bf16_to_float(array: Array) -> Array:
    bits = array.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def float_to_bf16(array: Array) -> Array:
    """Round to the nearest value, ties to even."""
    floats = array.astype(np.float32).reshape(-1)
    bits = floats.view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(floats)] = 0x7FC0
    result: Array = rounded.view(BF16).reshape(array.shape)
    return result

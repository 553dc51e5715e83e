"""A tensor's elements as a JSON array, in both directions."""

import json
import math
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import orjson

from modelport.core.errors import ServingError, clip
from modelport.core.tensor import (
    BF16,
    DTYPES,
    Array,
    Buffer,
    Shape,
    Tensor,
    bf16_to_float,
    float_to_bf16,
    pack_strings,
    unpack_strings,
)

# numpy's `dtype.kind` of each datatype.
_KINDS: Final = {name: "f" if name == "BF16" else dtype.kind for name, dtype in DTYPES.items()}
_ELEMENT: dict[str, Any] = {"b": bool, "i": int, "u": int, "f": float, "O": str}
_EXPECTED = {
    "b": "true or false",
    "i": "an integer",
    "u": "an integer",
    "f": "a number",
    "O": "a string",
}
_LETTER_N: Final = 0x6E
_WIDE: Final = {kind: np.dtype(f"<{kind}8") for kind in "iuf"}
_frombuffer: Final[Any] = np.frombuffer
_cast_or_raise: Final[Callable[..., Array]] = np.errstate(over="raise")(np.ndarray.astype)
_dumps: Final[Any] = orjson.dumps
_AS_ARRAY: Final = orjson.OPT_SERIALIZE_NUMPY


def _decode_lazy(datatype: str, shape: Shape, data: Any) -> Buffer | None:
    """Copy numbers from simdjson straight into a buffer. None if anything is wrong with them."""
    dtype_kind = _KINDS[datatype]
    if dtype_kind not in "iuf":
        return None
    of_type = "d" if dtype_kind == "f" else dtype_kind
    try:
        wide = _frombuffer(data.as_buffer(of_type=of_type), _WIDE[dtype_kind])
    except (TypeError, ValueError):
        return None
    narrow = _narrow(wide, datatype) if len(wide) == math.prod(shape) else None
    if narrow is None:
        return None
    return narrow.tobytes() if len(narrow) < 4096 else narrow.view(np.uint8).data


def decode(name: str, datatype: str, shape: Shape, data: Any) -> Buffer:
    """Pack a parsed JSON array, flat or nested, or say exactly what is wrong with it."""
    if hasattr(data, "as_buffer"):
        if (buffer := _decode_lazy(datatype, shape, data)) is not None:
            return buffer
        data = data.as_list()
    if not isinstance(data, list):
        raise ServingError(f"input `{name}` has {show(data)} as its data; expected an array")
    values = flatten(data)
    if len(values) != math.prod(shape):
        raise ServingError(
            f"input `{name}` has {len(values)} elements; "
            f"expected {math.prod(shape)} for shape {list(shape)}"
        )
    dtype_kind = _KINDS[datatype]
    allowed = {int, float} if dtype_kind == "f" else {_ELEMENT[dtype_kind]}
    if not set(map(type, values)) <= allowed:
        at = next(i for i, value in enumerate(values) if type(value) not in allowed)
        raise ServingError(
            f"input `{name}` has {show(values[at])} at element {at}; "
            f"expected {_EXPECTED[dtype_kind]} for {datatype}"
        )
    if dtype_kind == "O":
        try:
            return pack_strings(value.encode() for value in values)
        except UnicodeEncodeError:
            raise ServingError(
                f"input `{name}` has half a surrogate pair; expected Unicode text"
            ) from None
    packed = _pack_numbers(values, datatype)
    if packed is None:
        raise _does_not_fit(name, datatype, values)
    return packed.tobytes()


def flatten(data: list[Any]) -> list[Any]:
    while list in set(map(type, data)):
        data = [leaf for item in data for leaf in (item if type(item) is list else (item,))]
    return data


def _pack_numbers(values: list[Any], datatype: str) -> Array | None:
    dtype_kind = _KINDS[datatype]
    if dtype_kind == "b" or not values:
        return np.array(values, bool)
    if dtype_kind == "u" and min(values) < 0:
        return None
    try:
        return _narrow(np.array(values, f"<{dtype_kind}8"), datatype)
    except OverflowError:
        return None


def _narrow(wide: Array, datatype: str) -> Array | None:
    """Cast, or return None if a value does not fit. A float may round, but not to infinity."""
    dtype = DTYPES[datatype]
    if datatype.endswith("64"):
        return wide
    if datatype == "FP32":
        try:
            return _cast_or_raise(wide, dtype)
        except FloatingPointError:
            return None
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        fits = not wide.size or limits.min <= int(wide.min()) <= int(wide.max()) <= limits.max
        return wide.astype(dtype) if fits else None
    with np.errstate(over="ignore"):
        narrow = float_to_bf16(wide) if dtype == BF16 else wide.astype(dtype)
    infinite = np.isinf(bf16_to_float(narrow) if dtype == BF16 else narrow)
    return None if infinite.any() and np.isfinite(wide[infinite]).any() else narrow


def _does_not_fit(name: str, datatype: str, values: list[Any]) -> ServingError:
    low, high = 0, len(values)  # halve the range that holds the first bad value
    while high - low > 1:
        middle = (low + high) // 2
        fits = _pack_numbers(values[low:middle], datatype) is not None
        low, high = (middle, high) if fits else (low, middle)
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        bounds = f"{np.iinfo(dtype).min} to {np.iinfo(dtype).max}"
    else:
        bounds = f"a magnitude up to {np.finfo(np.float32 if dtype == BF16 else dtype).max:g}"
    return ServingError(
        f"input `{name}` has {show(values[low])} at element {low}; expected {bounds} for {datatype}"
    )


def show(value: object) -> str:
    """Return a client's JSON value as text, to quote in a message."""
    try:
        return clip(json.dumps(value), 40)
    except RecursionError:
        return "a deeply nested value"


def encode(tensor: Tensor, as_mlserver: bool = False) -> bytes:
    """Write a flat array. As in Triton, floats that are not finite are `NaN` and `Infinity`.

    MLServer writes those as null, and every float with the digits of a double.
    """
    datatype = tensor.datatype
    if datatype == "BYTES":
        try:
            return orjson.dumps([item.decode() for item in unpack_strings(tensor.data)])
        except UnicodeDecodeError:
            raise ServingError(
                f"output `{tensor.name}` holds bytes that are not UTF-8 text, which JSON cannot "
                'carry; ask for it with the parameter "binary_data": true'
            ) from None
    array = _frombuffer(tensor.data, DTYPES[datatype])
    if datatype == "BF16":
        array = bf16_to_float(array)
    if as_mlserver and array.dtype.kind == "f":
        array = array.astype(np.float64, copy=False)
    text: bytes = _dumps(array, None, _AS_ARRAY)
    if _LETTER_N in text and not as_mlserver:  # of the `null` that orjson writes for them
        return json.dumps(array.tolist(), separators=(",", ":")).encode()
    return text

"""Triton's names and numbers for datatypes, and its encoding of strings."""

from __future__ import annotations

from typing import Any

import numpy as np

from modelport.core import tensor as core
from modelport.core.tensor import DTYPES, Array

# `DTYPES` lists the datatypes in the order of TRITONSERVER_DataType, which starts at 1.
TYPE_NUMBERS = {name: number for number, name in enumerate(DTYPES, start=1)}
_NUMPY_TYPES = {TYPE_NUMBERS[name]: dtype.type for name, dtype in DTYPES.items() if name != "BF16"}

TRITON_STRING_TO_NUMPY: dict[str, Any] = {
    **{f"TYPE_{name}": d.type for name, d in DTYPES.items() if name not in ("BYTES", "BF16")},
    "TYPE_BOOL": bool,
    "TYPE_STRING": np.object_,
}


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    return _NUMPY_TYPES.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    return TYPE_NUMBERS.get(core.datatype_of(np.dtype(data_type)) or "")


def serialize_byte_tensor(input_tensor: Array) -> bytes | tuple[()] | None:
    if not input_tensor.size:
        return ()
    is_text = input_tensor.dtype.kind in "OS"
    return bytes(core.from_array("", input_tensor).data) if is_text else None


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(core.unpack_strings(encoded_tensor), dtype=object)

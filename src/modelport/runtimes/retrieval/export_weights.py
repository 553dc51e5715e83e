"""Check that an ONNX export has a model's weights, and is not from before a fine-tuning."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.tensor import BF16, Array, bf16_to_float
from modelport.runtimes import onnx_file
from modelport.runtimes.retrieval.encoder import UnsupportedExportError

_FLOATS: dict[str, Any] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BF16}
_HEADS = re.compile(r"(^|\.)(pooler|cls|lm_head)\.")  # which an embedding does not pass through


def check(folder: Path, export: Path, with_heads: bool) -> None:
    """Raise unless each weight is in the export. A folder with no weights has only the export."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        if any(folder.glob("pytorch_model*.bin")):
            raise UnsupportedExportError("it cannot be compared with weights in a .bin file")
        return
    arrays = (each.float_array(export.parent) for each in onnx_file.read(str(export))[0].constants)
    exported = {_checksum(array) for array in arrays if array is not None}
    for file in files:
        for name, array in _weights(file):
            if (with_heads or not _HEADS.search(name)) and _checksum(array) not in exported:
                raise UnsupportedExportError(f"it lacks the values of `{name}` in {file.name}")


def _weights(file: Path) -> Iterator[tuple[str, Array]]:
    """Yield the floats of a safetensors file, as 32-bit ones."""
    data = np.memmap(file, np.uint8, "r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if entry.get("dtype") in _FLOATS:
            first, end = entry["data_offsets"]
            array = data[start + first : start + end].view(_FLOATS[entry["dtype"]])
            yield name, bf16_to_float(array) if array.dtype == BF16 else np.asarray(array, "<f4")


def _checksum(array: Array) -> tuple[int, int]:
    """The count and the sum of the values' bits. An export's matrices may be transposed."""
    return array.size, int(array.view("<u4").sum(dtype=np.uint64))

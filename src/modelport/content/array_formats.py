"""Arrays in the bodies of requests and responses: JSON, CSV, NPY, NPZ and LIBSVM."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.content import csv_arrays, media_types, nested
from modelport.core.errors import ServingError, clip
from modelport.core.tensor import Array, Buffer

READABLE = (media_types.JSON, media_types.CSV, media_types.NPY, media_types.NPZ)
READABLE_OR_LIBSVM = (*READABLE, *media_types.LIBSVM)
WRITABLE = (media_types.JSON, media_types.CSV, media_types.NPY)

_MAX_INFLATED = 1 << 30  # bytes that a sparse body may stand for
_SETTING = "four times --http-max-input-size"


def read(
    body: Buffer | str, content_type: str, names: Sequence[str] = (), numbers: bool = False
) -> Any:
    """Return an array, or for NPZ a sparse matrix. For the last two, see `csv_arrays.read`."""
    media = media_types.parse(content_type)
    if media.name == media_types.JSON:
        array = from_lists(media_types.read_json(media_types.text(body, media.charset)), numbers)
        # SageMaker's containers give a script numpy's own text type.
        text = nested.padded(array) if nested.is_text(array) else None
        return array if text is None else text
    if media.name == media_types.CSV:
        return csv_arrays.read(media_types.text(body, media.charset), names, numbers)
    if media.name in (media_types.NPY, media_types.NPZ) and not isinstance(body, str):
        return read_npy(body) if media.name == media_types.NPY else read_npz(body)
    raise media_types.unsupported(media.name, READABLE)


def write(value: Any, media_type: str) -> bytes | str:
    """Encode an array in one of the WRITABLE types."""
    if media_type == media_types.JSON:
        return media_types.write_json(value)
    if hasattr(value, "toarray"):
        value = value.toarray()
    if media_type == media_types.CSV:
        return csv_arrays.write(value)
    array, out = nested.as_array(value), io.BytesIO()
    keeps_objects = array is value and not all(isinstance(item, str) for item in array.flat)
    if not keeps_objects and nested.is_text(array):
        text = nested.padded(array)  # which a reader need not unpickle
        if text is None:
            raise ServingError(
                "NPY pads every text to the longest, which would make this response many times "
                f"its size; accept `{media_types.JSON}` or `{media_types.CSV}`",
                status=406,
            )
        array = text
    np.save(out, array)
    return out.getvalue()


def from_lists(value: Any, numbers: bool = False) -> Array:
    """Return JSON's lists as an array, with texts as objects. With `numbers`, null is NaN."""
    try:
        array = nested.as_array(value)
    except ValueError:
        raise ServingError("the JSON's rows differ in length or in depth") from None
    if array.dtype == float and array.size and array.max() >= 2**63 and array.min() >= 0:
        exact = np.array(value, object)  # numpy rounds a mix of int64 and uint64
        if all(isinstance(item, int) for item in exact.flat):
            array = exact.astype(np.uint64)
    return as_numbers(array) if numbers else array


def as_numbers(array: Array) -> Array:
    if array.dtype.kind in "biuf":
        return array
    for item in array.ravel().tolist():
        try:
            float("nan" if item is None else item)
        except (ValueError, TypeError, OverflowError):
            raise ServingError(f"the body has `{clip(item)}`; expected a number") from None
    return array.astype(float)


def narrow(array: Any, dtype: Any) -> Any:
    """Convert an array. A float may be rounded, but not made infinite, nor an integer changed."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    changed = np.isinf(result) & np.isfinite(array) if result.dtype.kind == "f" else result != array
    if changed.any():
        raise ServingError(
            f"the body has {array[changed].flat[0]}, which does not fit {np.dtype(dtype)}"
        )
    return result


def read_npy(body: Buffer) -> Array:
    """Read an NPY body. Its header is checked against its length before anything is allocated."""
    stream, formats = io.BytesIO(body), np.lib.format
    try:
        old = formats.read_magic(stream) == (1, 0)
        header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, _, dtype = header(stream)
        if dtype.hasobject:
            raise ServingError(
                "the NPY body holds pickled Python objects, which are never read; "
                "send an array of numbers, or of dtype str"
            )
        size, wanted = len(body) - stream.tell(), math.prod(shape) * dtype.itemsize
        if size != wanted or math.prod(filter(None, shape)) > max(size, 1 << 20):
            raise ValueError(f"it has {size} bytes of data, for {dtype} of shape {list(shape)}")
        stream.seek(0)
        array: Array = np.load(stream, allow_pickle=False)
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        _check_characters(array)
    except (ServingError, MemoryError):
        raise
    except Exception as error:  # the header is Python's syntax, and fails in all its ways
        raise ServingError(f"the body is not valid NPY: {clip(error, 200)}") from None
    return array


def _check_characters(array: Array) -> None:
    """Raise for a code that is no character, on which Python would later fail internally."""
    for name in array.dtype.names or ():
        _check_characters(array[name])
    if array.dtype.kind == "U" and np.frombuffer(array.tobytes(), "u4").max(initial=0) > 0x10FFFF:
        raise ValueError("its text has a code that is no character")


def read_npz(body: Buffer, max_bytes: int | None = None) -> Any:
    import zipfile

    try:
        from scipy import sparse
    except ImportError:
        raise ServingError("NPZ needs scipy, which is not installed", status=415) from None
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > (max_bytes or _MAX_INFLATED):
                raise ValueError(f"it inflates past {_limit(max_bytes)}")
            for member in archive.infolist():
                read_npy(archive.read(member))
        matrix = sparse.load_npz(io.BytesIO(body))
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # or a wrong index would reach native code
    except (ServingError, MemoryError):
        raise
    except Exception as error:
        raise ServingError(
            f"the body is not a matrix from scipy.sparse.save_npz: {clip(error, 200)}"
        ) from None
    return matrix


def read_libsvm(body: str, width: int | None) -> Any:
    """A sparse matrix. A label in front of a row is left out.

    An index is a column's number from 0, as XGBoost takes it in training.
    """
    from scipy import sparse

    rows: list[dict[int, float]] = []
    for number, line in enumerate(body.splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        try:
            if ":" not in words[0]:
                float(words.pop(0))
            pairs = [word.split(":") for word in words]
            row = {int(key): float(value) for key, value in pairs if key != "qid"}
            if not all(0 <= key < 2**31 - 1 for key in row):
                raise ValueError
        except ValueError:
            raise ServingError(
                f"line {number} is `{clip(line)}`; expected INDEX:VALUE pairs, after a label or not"
            ) from None
        rows.append(row)
    if not rows:
        raise ServingError("the body has no rows")
    columns = [key for row in rows for key in row]
    needed = max(columns, default=0) + 1
    if width is not None and needed > width:
        raise ServingError(
            f"the body has index {needed - 1}; expected 0 to {width - 1}, since they count from 0"
        )
    values = [value for row in rows for value in row.values()]
    starts = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((values, columns, starts), (len(rows), width or needed), float)


def densify(matrix: Any, absent: float, max_bytes: int | None = None) -> Array:
    if math.prod(matrix.shape) * 8 > (max_bytes or _MAX_INFLATED):
        raise ServingError(
            f"the sparse body has shape {list(matrix.shape)}, which when dense takes over "
            f"{_limit(max_bytes)}; send fewer rows",
            status=413,
        )
    entries = matrix.tocoo()
    entries.sum_duplicates()
    dense = np.full(matrix.shape, absent, float)
    dense[entries.row, entries.col] = as_numbers(entries.data)
    return dense


def _limit(max_bytes: int | None) -> str:
    return f"{max_bytes} bytes ({_SETTING})" if max_bytes else f"{_MAX_INFLATED} bytes"

"""Write the kept columns and the results, part by part."""

import contextlib
import csv
import io
import json
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import orjson

from modelport.core.errors import SetupError, clip
from modelport.tools.score.formats import Format

# By name: a result as a flat array, or a kept column as `reading.Part` has it.
Columns = dict[str, Any]


class OutputWriter(ABC):
    """One output format. Every part has the same columns."""

    @abstractmethod
    def write(self, columns: Columns) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Write what the format has at its end."""


@contextlib.contextmanager
def atomic_writer(path: Path, file_format: Format) -> Iterator[OutputWriter]:
    """Open a writer, whose file appears under its name only if the block ends without an error."""
    path = path.resolve()
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode & 0o777)
            writer = _writer(file, path, file_format)
            try:
                yield writer
            finally:
                writer.finish()
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _writer(file: BinaryIO, path: Path, file_format: Format) -> OutputWriter:
    if file_format is Format.CSV:
        return _Csv(file, "\t" if path.suffix.lower() == ".tsv" else ",")
    return _JsonLines(file) if file_format is Format.JSON_LINES else _Parquet(file)


class _Csv(OutputWriter):
    def __init__(self, file: BinaryIO, separator: str) -> None:
        self._file = file
        self._separator = separator

    def write(self, columns: Columns) -> None:
        text = io.StringIO()
        # With CRLF as the terminator, a field that has either character is quoted.
        writer = csv.writer(text, delimiter=self._separator, lineterminator="\r\n")
        if not self._file.tell():
            writer.writerow(columns)
        writer.writerows(zip(*map(_as_texts, columns.values()), strict=True))
        self._file.write(text.getvalue().encode(errors="backslashreplace"))


class _JsonLines(OutputWriter):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, columns: Columns) -> None:
        for row in zip(*map(_as_json_values, columns.values()), strict=True):
            record = dict(zip(columns, row, strict=True))
            self._file.write(orjson.dumps(record, str, orjson.OPT_APPEND_NEWLINE))


class _Parquet(OutputWriter):
    """Each column keeps the type that it has in the first part."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._writer: Any = None

    def write(self, columns: Columns) -> None:
        import pyarrow
        import pyarrow.parquet

        arrays = {name: self._array(name, column) for name, column in columns.items()}
        table = pyarrow.table(arrays)
        self._writer = self._writer or pyarrow.parquet.ParquetWriter(self._file, table.schema)
        self._writer.write_table(table)

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _array(self, name: str, column: Any) -> Any:
        import pyarrow

        if not isinstance(column, list | np.ndarray):
            return column
        known = self._writer and self._writer.schema.field(name).type
        is_json = len(column) and isinstance(column[0], msgspec.Raw)
        try:
            if not is_json:
                return pyarrow.array(column, known or (None if len(column) else pyarrow.string()))
            values = [json.loads(bytes(item)) for item in column]
            if known != pyarrow.string() and (known or _have_one_type(values)):
                array = pyarrow.array(values)
                return array.cast(known or array.type)
            return pyarrow.array(_as_texts(column), pyarrow.string())
        except (pyarrow.ArrowException, OverflowError) as error:
            raise SetupError(
                f"column `{clip(name)}` has values that do not fit one type in Parquet "
                f"({clip(error, 200)}); write CSV or JSON Lines"
            ) from None


def _have_one_type(values: list[Any]) -> bool:
    types = set(map(type, values)) - {type(None)}
    return len(types) == 1 or types == {int, float}


def _as_texts(column: Any) -> list[Any]:
    """Values that `str` writes as they were. A missing one is None."""
    if isinstance(column, np.ndarray):
        if column.dtype.kind != "f":
            return list(column.tolist())
        # A float32 has fewer digits than the double that `tolist` would make of it.
        values = column.tolist() if column.dtype == float else column.astype(str).tolist()
        gaps = np.isnan(column).tolist()
        return [None if gap else x for x, gap in zip(values, gaps, strict=True)]
    if not isinstance(column, list):
        is_narrow = str(column.type) == "float"
        return _as_texts(column.to_numpy()) if is_narrow else list(column.to_pylist())
    if column and isinstance(column[0], msgspec.Raw):
        texts = (bytes(item).decode() for item in column)
        return [json.loads(text) if text[0] in '"n' else text for text in texts]
    return column


def _as_json_values(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        is_narrow = column.dtype.kind == "f" and column.dtype != float
        return list((column.astype(str).astype(float) if is_narrow else column).tolist())
    if not isinstance(column, list):
        return list(column.to_pylist())
    if column and isinstance(column[0], msgspec.Raw):
        return [orjson.Fragment(bytes(item)) for item in column]
    return column

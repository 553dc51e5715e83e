"""CSV for tensor models and scripts, where pandas may be absent and no types are known.

What could be read in two ways is rejected, with its line.
"""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from modelport.content import nested
from modelport.core.errors import ServingError, clip, listing
from modelport.core.tensor import Array

_NUMBER = re.compile(r"\s*[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)\s*", re.I | re.A)
_INTEGER = re.compile(r"\s*[-+]?\d{1,18}\s*", re.A)
_GROUPED = re.compile(r"[-\u2212(]?\d{1,3}([,\s]\d{3})+(\.\d+)?\)?|\u2212[\d.]+")
_PLAIN = re.compile(r"[-+.,0-9eE\r\n]+")
_OTHER_SEPARATORS = ";\t|"


class CsvTable:
    """Rows of equal length, without the header. Their columns are in the order of `names`.

    `names` are the model's own for its features, if it has any. With `text`, every column is
    expected to be text, so only those names can make the first row a header.
    """

    def __init__(self, body: str, names: Sequence[str] = (), text: bool = False) -> None:
        self._lines: list[int] = []
        self.rows: list[list[str]] = []
        self._split(body, _separator(body, names, text), trim=not text)
        if not self.rows:
            raise ServingError("the CSV has no rows")
        self._drop_header(names, text)
        self.width = len(self.rows[0])
        for line, row in zip(self._lines, self.rows):
            if len(row) != self.width:
                raise ServingError(
                    f"line {line} of the CSV has {len(row)} fields; "
                    f"expected {self.width}, as in line {self._lines[0]}"
                )

    def numbers(self, at: int) -> Array:
        """A column, of integers or booleans if all are. An empty field is NaN."""
        cells = [row[at] for row in self.rows]
        joined = "".join(cells)
        if joined.isascii() and "_" not in joined:  # or Python would take `1_000`
            with contextlib.suppress(ValueError, OverflowError):
                integers = list(map(int, cells))
                unsigned = max(integers) >= 2**63 and min(integers) >= 0
                return np.array(integers, np.uint64 if unsigned else np.int64)
            with contextlib.suppress(ValueError):
                return np.array([float(cell or "nan") for cell in cells])
        if all(_folded(cell) in ("true", "false") for cell in cells):
            return np.array([_folded(cell) == "true" for cell in cells])
        for line, cell in zip(self._lines, cells):
            if not _is_number(cell):
                raise ServingError(
                    f"line {line} of the CSV has `{clip(cell)}` in field {at + 1}; "
                    "expected a number"
                )
        return np.array([float(cell.strip() or "nan") for cell in cells])

    def strings(self, at: int) -> Array:
        return np.array([row[at] for row in self.rows], object)

    def column(self, at: int) -> Array:
        """Return a column of no declared type: as numbers, if any field is meant as one."""
        cells = [row[at] for row in self.rows if row[at].strip()]
        if not cells and at == self.width - 1:
            raise ServingError(
                "every line of the CSV ends with a separator; "
                "leave it out, or write `nan` for a missing value"
            )
        numeric = not cells or any(_is_number(c) or _GROUPED.fullmatch(c) for c in cells)
        return self.numbers(at) if numeric else self.strings(at)

    def _split(self, body: str, separator: str, trim: bool) -> None:
        gap = 0  # the first blank line after a row
        for line, row in numbered_rows(body, separator, trim):
            if not row or (len(row) == 1 and not row[0].strip()):
                gap = gap or (line if self.rows else 0)
                continue
            if gap and len(row) == 1:  # of one column: is it a gap, or a missing value?
                raise _no_values(gap)
            if len(row) > 1 and not "".join(row).strip():
                raise _no_values(line)
            self.rows.append(row)
            self._lines.append(line)

    def _drop_header(self, names: Sequence[str], text: bool) -> None:
        first = self.rows[0]
        order = match(first, names)
        if order is not None and not all(map(_is_number, first)):
            if len(self.rows) == 1:
                raise ServingError("the CSV has a header, and no rows")
            del self.rows[0], self._lines[0]
            self.rows = [[r[at] for at in order] if len(r) == len(order) else r for r in self.rows]
            if len(self.rows[0]) != len(order):
                raise ServingError(
                    f"line {self._lines[0]} of the CSV has {len(self.rows[0])} fields; "
                    f"expected {len(order)}, as in its header"
                )
        elif self._begins_with_header(names, text):
            header = clip(listing(first), 200)
            expected = f"{clip(listing(names), 300)}, or none" if names else "none"
            why = "" if names else ", since the model has no names for its features"
            raise ServingError(f"the CSV has the header {header}; expected {expected}{why}")

    def _begins_with_header(self, names: Sequence[str], text: bool) -> bool:
        """Whether it has a feature's name, or a word above a column of numbers."""
        first, *rest = self.rows
        if rest and is_numbering(first, rest):
            return True
        known = {_folded(name) for name in names}
        for at, cell in enumerate(first):
            if _is_number(cell):
                continue
            below = [row[at] for row in rest if at < len(row) and row[at].strip()]
            if _folded(cell) in known or (below and not text and all(map(_is_number, below))):
                return True
        return False


def read(body: str, names: Sequence[str] = (), numbers: bool = False) -> Array:
    """Return a CSV as a matrix. Unless `numbers` are required, one with words holds objects."""
    if (quick := read_plain(body)) is not None:
        return quick
    table = CsvTable(body, names)
    columns = [table.numbers(at) if numbers else table.column(at) for at in range(table.width)]
    if any(c.dtype == np.uint64 for c in columns) and all(
        c.dtype.kind in "biu" and c.min() >= 0 for c in columns
    ):
        columns = [c.astype(np.uint64) for c in columns]  # or numpy would round them
    return np.stack(columns, axis=1)


def numbered_rows(
    lines: str | Iterable[str], separator: str = ",", trim: bool = False, lines_before: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row, blank ones too, with the line that it ends on."""
    stream = io.StringIO(lines, newline="") if isinstance(lines, str) else lines
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=trim, strict=True)
    try:
        for row in reader:
            yield lines_before + reader.line_num, row
    except csv.Error as error:
        line = lines_before + reader.line_num
        raise ServingError(f"line {line} is not valid CSV: {error}") from None


def write(value: Any) -> str:
    """Return an array as CSV, with a row for each item of its first dimension."""
    array = np.atleast_1d(nested.as_array(value))
    rows = array.reshape(len(array), -1) if array.size else array.reshape(0, 0)
    if array.dtype.kind == "f" and array.dtype.itemsize < 8:
        rows = rows.astype(str)  # or they would be written with the digits of a double
    elif array.dtype.kind in "OS":
        rows = np.frompyfunc(lambda x: x.decode() if isinstance(x, bytes) else x, 1, 1)(rows)
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(rows.tolist())
    return out.getvalue()


def match(header: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return each name's position in `header`, if those differ only in order, case and spaces."""
    for fold in (str, _folded):
        positions = {fold(name): at for at, name in enumerate(header)}
        if len(header) == len(names) == len(positions) and positions.keys() == set(
            map(fold, names)
        ):
            return [positions[fold(name)] for name in names]
    return None


def read_plain(body: str) -> Array | None:
    """Read the common body that has nothing but numbers. None leaves any other to `CsvTable`."""
    body = body.replace(", ", ",")
    lines = body.strip().splitlines() if _PLAIN.fullmatch(body) else []
    if not lines or "" in lines or body.startswith("0,1,2"):
        return None
    are_integers = not ("." in body or "e" in body or "E" in body)
    try:
        if len(body) > 1024:
            return np.loadtxt(lines, np.int64 if are_integers else float, delimiter=",", ndmin=2)
        number: Any = int if are_integers else float
        return np.array([list(map(number, line.split(","))) for line in lines], number)
    except (ValueError, OverflowError):
        return None


def _separator(body: str, names: Sequence[str], text: bool) -> str:
    """Return the separator: a comma, unless another parts `names` or the last line's numbers."""
    first, last = body.lstrip().partition("\n")[0], body.rstrip().rpartition("\n")[2]
    for separator in _OTHER_SEPARATORS:
        if separator in first and match(first.replace('"', "").split(separator), names):
            return separator
        cells = [re.sub(r'[,"\s]', "", cell) for cell in last.split(separator)]
        if len(cells) > 1 and not text and all(map(_is_number, cells)):
            if re.search(r"\d,\d", body) and not all(map(_is_number, last.split(","))):
                raise ServingError(
                    f"the CSV has {separator!r} between its fields and commas in its numbers; "
                    "expected commas between the fields, and decimal points"
                )
            return "," if "," in last else separator
    return ","


def is_numbering(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a row is pandas' header 0, 1, 2, as it is above an index or above floats."""
    indexed = first[0] == ""
    if first[indexed:] != [str(n) for n in range(len(first) - indexed)] or len(first) < 2:
        return False
    if indexed:
        return all(_INTEGER.fullmatch(row[0]) for row in rest)
    return len(first) > 2 and not any(_INTEGER.fullmatch(cell) for row in rest for cell in row)


def _is_number(cell: str) -> bool:
    return not cell.strip() or _NUMBER.fullmatch(cell) is not None


def _folded(name: str) -> str:
    return name.strip().casefold()


def _no_values(line: int) -> ServingError:
    return ServingError(
        f"line {line} of the CSV has no values; leave it out, or write `nan` for missing ones"
    )

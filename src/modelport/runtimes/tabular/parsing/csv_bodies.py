"""Parse a table model's CSV with pandas, once `content.csv_layout` has found its header."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from modelport.content import column_names, csv_arrays, csv_layout
from modelport.content.csv_layout import MISSING, Layout
from modelport.core.errors import ServingError
from modelport.core.tensor import Array
from modelport.runtimes.tabular.parsing.table import Source, Table, objects, of_array
from modelport.runtimes.tabular.schema import Feature, Schema

_SHORT = 512  # characters of rows that are split before pandas has begun, which takes it 1 ms
_DECIMAL = re.compile(r"\s*[-+]?\d*([.,])\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_ZERO_PADDED = re.compile(r"(?<![\w.:-])0\d+(?![\w.:-])")
_MAY_BE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")


class FilePart(NamedTuple):
    """Where a body lies in the file that `modelport score` reads."""

    kept: Sequence[str] = ()
    rows_before: int = 0
    lines_before: int = 0
    layout: Layout | None = None


def read(text: str, schema: Schema, part: FilePart) -> Table:
    may_have_names = part.layout or (schema.is_named and text.startswith(tuple(schema.names)))
    matrix = None if may_have_names or not schema.is_numeric else csv_arrays.read_plain(text)
    if matrix is not None and matrix.shape[1] == len(schema.features):  # which needs no pandas
        if len(matrix) > 1 and set(matrix[0].tolist()) == set(range(matrix.shape[1])):
            csv_layout.find(text, schema.description)  # it raises if that may be a header
        return of_array(matrix, matrix.shape[1])
    return _Reader(text, schema, part).read()


class _Reader:
    def __init__(self, text: str, schema: Schema, part: FilePart) -> None:
        self._schema = schema
        self._layout = layout = part.layout or csv_layout.find(text, schema.description)
        stream = io.StringIO(text, newline="")
        above = sum(map(len, islice(stream, layout.lines_above)))
        self._text = self._as_sent = text[above:]
        self._first_line = part.lines_before + layout.lines_above
        self._table = Table((), layout.header, Source.CSV, rows_before=part.rows_before)
        self._table.line_of = lambda row: self._rows()[row][0]
        self._features = _features_by_position(schema, layout, part.kept)

    def read(self) -> Table:
        if "\0" in self._text:
            line = self._first_line + self._text.partition("\0")[0].count("\n") + 1
            raise ServingError(f"line {line} of the CSV has a zero byte; expected text")
        is_typed = all(f.type != "any" for f in self._features if f and f.required)
        if len(self._text) <= _SHORT and self._layout.separator == "," and is_typed:
            records = [fields for _, fields in self._rows()]
            self._table.columns = list(map(objects, zip(*records)))
            return self._table
        columns = self._parse()
        # pandas pads a short row, so an empty last field calls for a look at each record.
        if columns is None or any(x != x or not str(x).strip() for x in _ends(columns[-1])):
            columns = self._parse_record_by_record()
        if self._layout.separator != "," and self._decimal_mark() == ",":
            columns = self._parse(decimal=",") or columns
        self._check_leading_zeros()
        self._table.columns = columns
        return self._table

    def _check_leading_zeros(self) -> None:
        """A user's own step does not say whether it was fitted on `007` or on 7."""
        known = set(map(id, self._schema.features))
        untyped = {
            at: feature
            for at, feature in enumerate(self._features)
            if id(feature) in known and feature and feature.required and not feature.categories
            if feature.type == "any"
        }
        if not untyped or not _ZERO_PADDED.search(self._text):
            return
        columns = self._parse(as_text=True) or []
        for at, feature in untyped.items():
            padded = [row for row, cell in enumerate(columns[at]) if _ZERO_PADDED.fullmatch(cell)]
            if padded and all(map(csv_layout.is_number, columns[at])):
                expected = (
                    "no leading zero, since the model does not say whether this column holds text "
                    "or numbers; send JSON or Parquet, which have types"
                )
                raise self._table.error(padded[0], feature.name, columns[at][padded[0]], expected)

    def _parse(self, decimal: str = ".", as_text: bool = False) -> list[Array] | None:
        """The columns, or None unless all rows have the header's number of fields."""
        import pandas as pd

        layout = self._layout
        inferred = [] if as_text else self._numeric_positions()
        try:
            frame = pd.read_csv(
                io.StringIO(self._text, newline=""),
                sep=layout.separator,
                header=None,
                dtype=dict.fromkeys(set(range(layout.width)) - set(inferred), object),
                na_values=dict.fromkeys(inferred, MISSING),
                keep_default_na=False,
                decimal=decimal,
                float_precision="round_trip",
                skipinitialspace=layout.has_spaces,
                skip_blank_lines=False,
                low_memory=False,
            )
        except (ValueError, IndexError, OverflowError):
            return None
        return [c.to_numpy() for _, c in frame.items()] if frame.shape[1] == layout.width else None

    def _parse_record_by_record(self) -> list[Array]:
        rows, text = self._rows(), io.StringIO()
        writer = csv.writer(text, delimiter=self._layout.separator, quoting=csv.QUOTE_ALL)
        writer.writerows(fields for _, fields in rows)
        self._text = text.getvalue()
        if (columns := self._parse()) is None:
            raise ServingError("the body is not valid CSV")
        return columns

    def _rows(self) -> list[csv_layout.Record]:
        """The records that are data, each with its line and all its fields."""
        layout, empty = self._layout, None
        rows: list[csv_layout.Record] = []
        for line, fields in csv_layout.records(self._as_sent, layout, self._first_line):
            label = f"row {self._table.rows_before + len(rows) + 1} (line {line})"
            if csv_layout.is_blank(fields):
                if self._schema.takes_empty_row and csv_layout.is_a_row(fields, layout):
                    empty = empty or _empty_row(label)
                    if len(fields) > 1 or fields == [""]:  # pandas writes `""` for one such field
                        raise empty
                continue
            if empty:  # blank lines at the very end are never rows
                raise empty
            if len(fields) < layout.width or not csv_layout.is_blank(fields[layout.width :]):
                where = "its header" if layout.header else "the first row"
                raise ServingError(
                    f"{label} has {len(fields)} fields; expected {layout.width}, as in {where}"
                )
            rows.append((line, fields[: layout.width]))
        if not rows:
            raise ServingError("the CSV has a header, and no rows")
        return rows

    def _numeric_positions(self) -> list[int]:
        """The columns whose type pandas infers. The others stay as they were written."""
        return [
            at
            for at, feature in enumerate(self._features)
            if feature and feature.required and _may_be_numbers(feature)
        ]

    def _decimal_mark(self) -> str:
        """`1.500` between semicolons and `1,500` between tabs need another number to decide."""
        columns = self._parse(as_text=True) or []
        marks, certain = set(), set()
        doubtful: dict[str, tuple[int, int]] = {}
        for at in self._numeric_positions():
            for row, cell in enumerate(columns[at]):
                if number := _DECIMAL.fullmatch(cell):
                    marks.add(number[1])
                    if _MAY_BE_THOUSANDS.fullmatch(cell):
                        doubtful.setdefault(number[1], (row, at))
                    else:
                        certain.add(number[1])
        default = "," if self._layout.separator == ";" else "."
        for mark, (row, at) in doubtful.items():
            if certain != {mark} and (mark != default or (certain and mark not in certain)):
                name = (self._features[at] or Feature("")).name
                expected = (
                    f"a number whose `{mark}` is not ambiguous: it may be a decimal mark or stand "
                    "between thousands. Write it with no thousands mark, or with one more decimal"
                )
                raise self._table.error(row, name, columns[at][row], expected)
        return "," if "," in marks else "."


def _features_by_position(
    schema: Schema, layout: Layout, kept: Sequence[str]
) -> list[Feature | None]:
    """The feature that each column is. The model does not use a column that has None."""
    header = layout.header
    features: list[Feature | None] = [None] * layout.width
    if schema.is_open:
        features = [Feature(name) for name in header or map(str, range(layout.width))]
    if header is not None and schema.is_named:
        indices = column_names.positions(header, schema.names)
    elif schema.is_open:
        indices = []
    else:
        indices = [*unnamed_positions(header or [""] * layout.width, len(schema.features), kept)]
    for at, feature in zip(indices, schema.features):
        if at is not None:
            features[at] = feature
    return features


def unnamed_positions(header: Sequence[str], width: int, kept: Sequence[str]) -> list[int]:
    """The columns for a model whose features have no names: all but an index and kept ones."""
    indices = list(range(len(header)))
    if len(indices) > width and header[0] == "" and any(header):
        del indices[0]
    if len(indices) > width:
        left_out = set(column_names.positions(header, kept))
        indices = [at for at in indices if at not in left_out]
    return indices


def _may_be_numbers(feature: Feature) -> bool:
    if feature.type == "any":
        return not feature.has_numeric_words and not feature.missing_words
    return feature.shown_type in csv_layout.NUMERIC_TYPES and not feature.has_long_integers


def _ends(column: Array) -> Any:
    """Enough of a column's values to find an empty one."""
    return column if column.dtype == object else column[column != column][:1]


def _empty_row(label: str) -> ServingError:
    return ServingError(
        f"{label} has no value in any column, and the model takes missing values, so it may be "
        "data or an empty row; leave it out, or write `NA` in its fields"
    )

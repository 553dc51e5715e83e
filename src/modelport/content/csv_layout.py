"""Find the separator and the header of a table model's CSV, by the model's own features."""

from __future__ import annotations

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from modelport.content import csv_arrays
from modelport.content.column_names import folded
from modelport.core.errors import ServingError

SAMPLE = 1 << 20  # characters that `find` looks at
# How pandas, R and spreadsheets write a missing value.
MISSING = frozenset(
    {"", "#N/A", "#NA", "<NA>", "N/A", "NA", "NULL", "NaN", "NaT", "None", "n/a", "nan", "null"}
)
NUMERIC_TYPES = ("number", "integer", "boolean", "category code")

_SEPARATORS = ",;\t|"
_FIRST_RECORDS = 12
_SEP_LINE = re.compile(r'"?sep=([^\r\n"])"?[^\w\r\n]*(\r\n?|\n)', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)|true|false", re.I)

csv.field_size_limit(2**31 - 1)  # a body's size is limited already, and pandas has no such limit

Record = tuple[int, list[str]]  # the line that it ends on, and its fields


class Layout(NamedTuple):
    """Where a CSV's rows are, and how their fields are separated."""

    separator: str
    header: list[str] | None
    lines_above: int  # of the first row: a `sep=` line, titles and the header
    width: int
    has_spaces: bool  # whether a space follows each separator


def find(text: str, schema: Mapping[str, Any], kept: Sequence[str] = ()) -> Layout:
    """Return a CSV's layout by a table model's trait. `kept` names more columns in its header."""
    text, separators, skipped = text[:SAMPLE], _SEPARATORS, 0
    if declared := _SEP_LINE.match(text):
        text, separators, skipped = text[declared.end() :], declared[1], 1
    finder = _Finder(schema, kept)
    first = {s: _first_records(text, s) for s in separators if s in text or s == separators[0]}
    separator = max(first, key=lambda each: finder.evidence(first[each]))
    records = first[separator]
    if not records:
        next(csv_arrays.numbered_rows(text.strip(), separator), None)  # it raises for a broken one
        raise ServingError("the CSV has no rows")
    at = finder.header_position(records)
    end, fields = records[at or 0]
    has_spaces = len(fields) > 1 and all(field[:1] in " " for field in fields[1:])
    if has_spaces and at is None and finder.has_spaced_category(fields):
        has_spaces = False
    if has_spaces:
        end, fields = _first_records(text, separator, has_spaces)[at or 0]
    if at is None:
        return Layout(separator, None, skipped, finder.width_of(fields), has_spaces)
    header = _without_empty_end(fields)
    return Layout(separator, header, skipped + end, len(header), has_spaces)


def records(lines: str | Iterable[str], layout: Layout, lines_before: int) -> Iterator[Record]:
    """The records in some lines of text, blank ones too."""
    return csv_arrays.numbered_rows(lines, layout.separator, layout.has_spaces, lines_before)


def is_blank(fields: Sequence[str]) -> bool:
    return not "".join(fields).strip()


def is_a_row(fields: Sequence[str], layout: Layout) -> bool:
    """Whether a record may be data. A blank line may be, only where rows have one field."""
    return not is_blank(fields) or len(fields) > 1 or layout.width == 1


class _Finder:
    def __init__(self, schema: Mapping[str, Any], kept: Sequence[str]) -> None:
        self._features = features = schema["features"]
        self._is_open: bool = schema["open"]
        self._numeric = [not self._is_open and f["type"] in NUMERIC_TYPES for f in features]
        self._is_text = not self._is_open and [f["type"] for f in features] == ["text"]
        names = [f["name"] for f in features] if schema["named"] else []
        self._known = {folded(name) for name in (*names, *kept)}

    def evidence(self, records: list[Record]) -> tuple[int, bool, int]:
        """How well a separator fits: by the known names, by the last row, and by its fields."""
        if not records:
            return -1, False, 0
        names = max(self._count_names(fields) for _, fields in records)
        last = _without_empty_end(records[-1][1])
        if self._is_text:  # whose separators are part of the text
            return names, False, 0
        if self._is_open:
            return names, len(last) > 1 and all(map(is_number, last)), len(last)
        return names, self._fits(records[-1][1]), len(last)

    def header_position(self, records: list[Record]) -> int | None:
        counts = [self._count_names(fields) for _, fields in records]
        at = counts.index(max(counts))
        if counts[at] and not (any(self._numeric) and self._is_data(records[at][1], counts[at])):
            above = [line for line, fields in records[:at] if self._fits(fields)]
            if above and counts[at] == len(self._known):
                raise ServingError(
                    f"line {above[0]} of the CSV may be a row or a title, since the header is "
                    f"below it in line {records[at][0]}; begin with the header"
                )
            return None if above else at
        rows = [fields for _, fields in records]
        if len(rows) > 1 and not rows[0][0] and csv_arrays.is_numbering(rows[0], rows[1:]):
            return 0
        if _may_be_numbering(rows[0], rows[1:]):
            raise ServingError(
                "line 1 of the CSV is 0, 1, 2 and so on, which may be a row or pandas' "
                "header; leave the header out, or write the row with decimal points"
            )
        at = next((n for n, row in enumerate(rows) if not self._is_title(row, rows[-1])), 0)
        if self._is_unknown_header(rows[at], rows[at + 1 :]):
            return at
        if self._has_no_category(rows[at]) and not all(map(self._has_no_category, rows[at:])):
            raise ServingError(
                f"line {records[at][0]} of the CSV has none of the model's categories or column "
                "names, so it may be a header or a row; leave a header out, or give it the "
                "model's names, or begin with another row"
            )
        return None

    def has_spaced_category(self, fields: list[str]) -> bool:
        """Whether the space at the start of a field belongs to a category."""
        pairs = zip(fields[1:], self._features[1:])
        return any(field in feature.get("categories", ()) for field, feature in pairs)

    def width_of(self, first_row: list[str]) -> int:
        """Count a row's fields. Empty ones past the last feature are only trailing separators."""
        if self._is_open:
            return len(first_row)
        return max(len(_without_empty_end(first_row)), min(len(first_row), len(self._numeric)))

    def _count_names(self, fields: list[str]) -> int:
        return len(self._known & {folded(field.strip(' "')) for field in fields})

    def _is_data(self, fields: list[str], names: int) -> bool:
        """Whether it is a row although a value equals a feature's name, as `male` may."""
        is_mostly_names = names == len(self._known) or names > max(1, len(self._known) // 2)
        return not is_mostly_names and self._fits(fields)

    def _has_no_category(self, fields: list[str]) -> bool:
        """For a model of categories alone: whether all fields are words that it does not know."""
        if self._is_open or len(fields) != len(self._features) or any(map(is_number, fields)):
            return False
        return all(
            0 < feature.get("category_count", 0) <= len(feature["categories"])
            and field.strip() not in (str(value).strip() for value in feature["categories"])
            for field, feature in zip(fields, self._features)
        )

    def _fits(self, fields: list[str]) -> bool:
        """Whether it can be a row with the model's own columns."""
        return self.width_of(fields) == len(self._numeric) and all(
            is_number(field) for field, numeric in zip(fields, self._numeric) if numeric
        )

    def _is_title(self, fields: list[str], last_row: list[str]) -> bool:
        filled = _without_empty_end(fields)
        return len(filled) == 1 < len(last_row) and not is_number(filled[0])

    def _is_unknown_header(self, fields: list[str], below: list[list[str]]) -> bool:
        """Whether it has only words, and one of them stands above a column of numbers."""
        if self._is_text or any(is_number(field) for field in fields if field.strip()):
            return False
        columns = zip(fields, zip(*below))
        return any(
            name.strip() and not is_blank(column) and all(map(is_number, column))
            for name, column in columns
        )


def _first_records(text: str, separator: str, has_spaces: bool = False) -> list[Record]:
    """Those that are not blank. A broken one ends them, and is reported when the rows are read."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=has_spaces)
    first: list[Record] = []
    with contextlib.suppress(csv.Error):
        for fields in islice((each for each in reader if not is_blank(each)), _FIRST_RECORDS):
            first.append((reader.line_num, fields))
    return first


def _may_be_numbering(first: list[str], below: list[list[str]]) -> bool:
    """Whether it may be the header that pandas writes for columns with no names."""
    if len(first) < 2 or not below or set(first) != set(map(str, range(len(first)))):
        return False
    are_other = [not cell.strip().lstrip("-").isdigit() for row in below for cell in row]
    return any(are_other) if len(first) > 2 else first[0] == "0" and all(are_other)


def _without_empty_end(fields: list[str]) -> list[str]:
    end = len(fields)
    while end and not fields[end - 1].strip():
        end -= 1
    return fields[:end]


def is_number(field: str) -> bool:
    text = field.strip(' "')
    return text in MISSING or _NUMBER.fullmatch(text) is not None

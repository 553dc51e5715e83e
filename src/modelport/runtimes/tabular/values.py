"""Give one column of a request the type that its feature was fitted on."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, Callable

import numpy as np

from modelport.content.csv_layout import MISSING
from modelport.core.errors import ServingError, clip, listing
from modelport.core.tensor import Array
from modelport.runtimes.tabular.parsing.table import Source, Table, objects
from modelport.runtimes.tabular.schema import Feature, is_missing, plain

_INTEGER = re.compile(r"[-+]?\d{1,40}", re.ASCII)
_FLOAT = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.ASCII)
_WITH_COMMA = re.compile(r"[-+]?[\d.]+,[\d,.]+", re.ASCII)
_WHOLE_DECIMAL = re.compile(r"([-+]?\d+)[.,]0+", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
_MISSING_TEXTS = {
    Source.VALUES: frozenset(),
    Source.TENSORS: frozenset({"", "nan", "None", "<NA>", "NaT"}),
    Source.CSV: MISSING,
}
# As milliseconds since 1970, these are after March 1973; as seconds, they are past the year 5000.
_MILLISECONDS = 1e11, 1e14


def convert(column: Array, feature: Feature, table: Table, is_date: bool = False) -> Array:
    """Convert a column, a pandas category to its codes. `is_date` is the client's own mark."""
    converter = _Converter(feature, table)
    if feature.type == "datetime" or (is_date and feature.type == "any"):
        column = converter.dates(column)
    elif feature.type == "text":
        column = converter.texts(column)
    elif feature.type == "any":
        column = converter.as_sent(column)
    else:
        column = converter.numbers(column)
    if feature.is_coded and feature.type != "any":
        return converter.codes(column)
    return column if feature.dtype is None else converter.cast(column)


def expected_category(feature: Feature) -> str:
    return "one of " + clip(listing(str(plain(value)) for value in [*feature.codes][:40]), 300)


class _Converter:
    def __init__(self, feature: Feature, table: Table) -> None:
        self._feature = feature
        self._table = table

    def numbers(self, column: Array) -> Array:
        if column.dtype.kind not in "biuf":
            values = column.tolist() if column.dtype == object else list(column)
            if not set(map(type, values)) <= {int, float, bool}:
                values = [self._number(row, value) for row, value in enumerate(values)]
            if self._feature.has_long_integers:  # which a float beside them would round
                return objects(values)
            column = np.array(values)
            if column.dtype == object:  # an integer has over 64 bits
                column = np.array([float(str(value)) for value in values])
        if self._feature.type == "number" and column.dtype != np.float32:
            return column.astype(float, copy=False)
        if self._feature.type == "boolean" and ((column == 0) | (column == 1)).all():
            return column.astype(bool)
        return column

    def texts(self, column: Array) -> Array:
        known = self._feature.codes
        return objects(
            [
                value if type(value) is str and value in known else self._text(row, value)
                for row, value in enumerate(column.tolist())
            ]
        )

    def dates(self, column: Array) -> Array:
        """Read ISO 8601, or the milliseconds that pandas' `to_json` writes by default."""
        import pandas as pd

        if column.dtype.kind == "M":
            return column
        values = [None if _is_blank(value) else value for value in column.tolist()]
        present = [(row, value) for row, value in enumerate(values) if value is not None]
        if present and all(type(value) in (int, float) for _, value in present):
            row, largest = max(present, key=lambda pair: abs(pair[1]))
            if not _MILLISECONDS[0] <= abs(largest) < _MILLISECONDS[1]:
                raise self._error(row, largest, "a date in ISO 8601, since its unit is unclear")
            return np.asarray(pd.to_datetime(values, unit="ms"))
        if len({str(getattr(value, "tzinfo", None)) for _, value in present} - {"None"}) == 1:
            with contextlib.suppress(ValueError, TypeError):  # Parquet's, which keep their zone
                return np.asarray(pd.to_datetime(values))
        texts = [value if value is None else str(value).strip() for value in values]
        try:
            return np.asarray(pd.to_datetime(texts, format="ISO8601"))
        except ValueError:
            each = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        for row, value in present:
            if each[row] is pd.NaT:
                raise self._error(row, value, "a date in ISO 8601, such as 2024-01-31")
        raise ServingError(
            f"the dates in column `{clip(self._feature.name)}` differ in their UTC offsets; "
            "send them with one offset, or as Parquet, which keeps their time zone"
        )

    def as_sent(self, column: Array) -> Array:
        """Give values for a user's own step the type that pandas would."""
        if column.dtype != object:
            return column
        values = column.tolist()
        if self._feature.categories:
            values = [self._known_form(row, value) for row, value in enumerate(values)]
        values = [self._feature.missing if is_missing(value) else value for value in values]
        types = set(map(type, values))
        if self._feature.has_numeric_words and types == {int, float}:
            return objects(values)  # or a missing value would turn the category 20 into 20.0
        if types == {bool} or types <= {int, float}:
            return np.array(values)
        return objects(values)

    def codes(self, column: Array) -> Array:
        feature, codes = self._feature, np.full(len(column), math.nan)
        for row, value in enumerate(column if column.dtype.kind == "M" else column.tolist()):
            code = feature.codes.get(value)
            if code is None and feature.has_float32_categories:
                code = feature.codes.get(float(np.float32(value)))
            if code is None and not is_missing(value):
                code = self._code_of_unknown(row, value)
            if code is not None:
                codes[row] = code
        return codes

    def cast(self, column: Array) -> Array:
        dtype = np.dtype(self._feature.dtype)
        if dtype.kind == "O":
            if column.dtype.kind == "M":
                import pandas as pd

                column = pd.Series(column).astype(object).to_numpy()
            missing = self._feature.missing
            return objects([missing if is_missing(value) else value for value in column.tolist()])
        with np.errstate(all="ignore"):
            narrow = column.astype(dtype)
        return narrow if dtype.kind == "f" or (narrow == column).all() else column

    def _number(self, row: int, value: Any) -> Any:
        if is_missing(value):
            return math.nan
        if isinstance(value, (int, float, np.number, np.bool_)):
            return value
        text = str(value).strip(' \t"') if not isinstance(value, (list, dict)) else "a list"
        if isinstance(value, str) and self._feature.aliases.get(value, -1) >= 0:
            return self._feature.aliases[value]
        if text in MISSING:
            return math.nan
        if _FLOAT.fullmatch(text):
            return int(text) if _INTEGER.fullmatch(text) else float(text)
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        expected = "true or false" if self._feature.type == "boolean" else "a number"
        if _WITH_COMMA.fullmatch(text):
            expected += " with no thousands mark; here `,` may be that or a decimal mark"
        raise self._error(row, value, expected)

    def _text(self, row: int, value: Any) -> Any:
        feature = self._feature
        if is_missing(value):
            return feature.missing
        if feature.is_hashed and self._table.source is Source.CSV and not feature.words:
            value = _BOOLEANS.get(value.lower(), value)
        if isinstance(value, str) and feature.knows and self._table.source is Source.CSV:
            return self._hashed_category(row, value, feature.knows)
        if isinstance(value, str):
            return self._category(value) if feature.categories else value
        is_whole = isinstance(value, float) and value.is_integer()
        if is_whole or (feature.is_hashed and isinstance(value, bool)):  # True is CatBoost's "1"
            value = int(value)
        if isinstance(value, int) and (feature.is_hashed or str(value) in feature.codes):
            return str(value)
        raise self._error(row, value, expected_category(feature) if feature.codes else "text")

    def _hashed_category(self, row: int, value: str, knows: Callable[[str], bool]) -> str:
        """pandas writes the integer 20 as `20.0` once its column has a missing value."""
        if not (integer := _WHOLE_DECIMAL.fullmatch(value)):
            return value
        for spelling in (value, value.replace(",", "."), integer[1]):
            if knows(spelling):
                return spelling
        raise self._error(
            row,
            value,
            f"`{integer[1]}` for an integer, since CatBoost takes no float as a category",
        )

    def _known_form(self, row: int, value: Any) -> Any:
        """A value for a user's own step, in the form that a later step has seen, if one has."""
        feature = self._feature
        if isinstance(value, (dict, list)):
            raise self._error(row, value, expected_category(feature))
        if type(value) is int and str(value) not in feature.codes and f"{value}.0" in feature.codes:
            return float(value)
        if isinstance(value, str) and value not in feature.codes:
            category = feature.spellings.get(value)
            if not isinstance(category, (str, int, float, type(None))):  # such as an Interval
                return category
        return self._category(value)

    def _category(self, value: Any) -> Any:
        """Return a value's category. In a CSV or a tensor, `NA` is missing unless it is one."""
        feature, source = self._feature, self._table.source
        if not isinstance(value, str) or value in feature.codes:
            return value
        text = value.strip()
        if source is Source.CSV:
            for spelling in (text, text.replace(",", ".") if feature.has_numeric_words else text):
                if spelling in feature.spellings:
                    return feature.spellings[spelling]
        is_word = feature.type == "any" and text in feature.missing_words  # a step may lower it
        return feature.missing if text in _MISSING_TEXTS[source] and not is_word else value

    def _code_of_unknown(self, row: int, value: Any) -> int | None:
        """LightGBM takes an unknown category for a missing value, and XGBoost rejects it."""
        feature = self._feature
        if feature.takes_unknown:
            return None
        data = str(value).encode(errors="replace")
        alike = [
            (code, start)
            for code, (length, start) in feature.damaged.items()
            if length == len(str(value)) and data.startswith(start)
        ]
        if len(alike) == 1 and alike[0][1]:
            return alike[0][0]
        expected = expected_category(feature)
        if alike:
            expected += (
                ". XGBoost has cut off the column's last categories, as it does where any has a "
                "letter outside ASCII; fit it on ASCII names, or behind an encoder"
            )
        raise self._error(row, value, expected)

    def _error(self, row: int, value: object, expected: str) -> ServingError:
        return self._table.error(row, self._feature.name, value, expected)


def _is_blank(value: Any) -> bool:
    return is_missing(value) or (isinstance(value, str) and value.strip() in MISSING)

"""A table as a request has it, before its columns get the model's types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Callable

import numpy as np

from modelport.core.errors import ServingError, clip
from modelport.core.tensor import Array


class Source(Enum):
    """The encoding that a table came in, which says how it writes a missing value."""

    VALUES = auto()  # JSON and Parquet, which have null
    TENSORS = auto()  # as what `str` gives for None and NaN, or as an empty text
    CSV = auto()


@dataclass
class Table:
    """Columns of equal length. Each holds numbers, booleans, dates or Python objects."""

    columns: Sequence[Array]
    names: Sequence[str] | None = None
    source: Source = Source.VALUES
    array: Array | None = None  # all of it, if it came as one array of any rank
    is_ordered: bool = True  # False for JSON's objects, whose keys have no order
    dates: frozenset[str] = frozenset()  # the columns that the client has marked as dates
    is_mlflow: bool = False  # it came in one of the bodies that only MLflow's clients send
    rows_before: int = 0  # in the file that it is a part of
    line_of: Callable[[int], int] | None = None  # of a row, in a text body

    def label(self, row: int) -> str:
        """A row's name in a message. Rows count from 1, without any header."""
        line = f" (line {self.line_of(row)})" if self.line_of else ""
        return f"row {self.rows_before + row + 1}{line}"

    def error(self, row: int, column: str, value: object, expected: str) -> ServingError:
        return ServingError(
            f"{self.label(row)} has `{clip(value)}` in column `{clip(column)}`; expected {expected}"
        )


def of_array(array: Array, width: int | None, source: Source = Source.VALUES) -> Table:
    """A flat array is one row, unless the model has a single feature. `width` may be unknown."""
    if not array.size:
        raise ServingError("the table has no rows")
    if width is None:
        return Table((), source=source, array=array)
    if array.ndim < 2 and width == 1:
        array = array.reshape(-1, 1)
    elif array.ndim == 1:
        array = array[np.newaxis]
    if array.ndim != 2:
        raise ServingError(f"the table has shape {list(array.shape)}; expected [-1, {width}]")
    return Table(array.T, source=source, array=array)  # type: ignore[arg-type]


def objects(values: Sequence[Any]) -> Array:
    """A flat array, even where the values are lists."""
    return np.fromiter(values, object, len(values))

"""Turn a library's error about a table into one that names the row and the column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import numpy as np

from modelport.core import causes
from modelport.core.errors import ServingError, SetupError, clip, listing, summary
from modelport.runtimes.arrays import is_mismatch
from modelport.runtimes.tabular import samples, values
from modelport.runtimes.tabular.parsing.table import Table
from modelport.runtimes.tabular.rows import Rows
from modelport.runtimes.tabular.schema import Form, Schema, is_missing

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def no_such_method(name: str, methods: Sequence[str]) -> SetupError:
    return SetupError(f"its settings ask for `{clip(name)}`, and the model has {listing(methods)}")


def misfit(rows: Rows, table: Table, schema: Schema) -> ServingError | None:
    """Why a model has raised, where the table shows that, whatever the exception was."""
    if schema.form in (Form.TEXTS, Form.SERIES):
        for row, text in enumerate(rows.columns[0]):
            if is_missing(text):
                return ServingError(f"{table.label(row)} has no value; expected a text")
    if not (schema.is_open and schema.features):
        return None
    names = clip(listing(schema.names), 300)
    if rows.array is not None:
        return ServingError(
            f"the model lists no order for its columns, so it needs their names, such as {names}; "
            "send records, or a CSV with a header"
        )
    others = [feature.name for feature in rows.features if feature.name not in schema.names]
    has_all = len(rows.features) - len(others) == len(schema.features)
    if others and has_all and not schema.takes_other_columns:
        return ServingError(
            f"the table has {clip(listing(others), 300)}, and the model takes only {names}"
        )
    return None


def is_about_the_input(error: Exception, schema: Schema, discloses_exceptions: bool) -> bool:
    """Whether the input caused it. Estimators raise ValueError for a missing or unknown value."""
    if isinstance(error, ServingError) or causes.lacked_memory(error) or not discloses_exceptions:
        return False
    if isinstance(error, ValueError) or type(error).__name__ == "CatBoostError":
        return True
    if schema.is_open and set(samples.missed_columns(error)) & set(schema.names):
        return True
    return not schema.is_numeric and is_mismatch(error)


def explain(
    error: Exception,
    rows: Rows,
    table: Table,
    schema: Schema,
    predict: Callable[[Rows], object] | None,
) -> ServingError:
    """Return the client's error. With `predict`, the first bad row is found by bisection."""
    if missed := samples.missed_columns(error):
        return ServingError(f"the table lacks {clip(listing(missed), 300)}")
    row = 0 if len(rows) == 1 else None
    if row is None and predict is not None:
        row = _first_rejected_row(rows, predict)
    cause = clip(summary(error).partition("\n")[0].removeprefix("ValueError: "), 500)
    if row is None or (schema.is_open and rows.array is not None):
        return ServingError(cause)
    return ServingError(f"{table.label(row)}{_suspects(rows[row : row + 1], schema)}: {cause}")


def _first_rejected_row(rows: Rows, predict: Callable[[Rows], object]) -> int | None:
    def is_rejected(start: int, end: int) -> bool:
        try:
            predict(rows[start:end])
        except Exception:
            return True
        return False

    start, end = 0, len(rows)
    while end - start > 1:
        middle = (start + end) // 2
        start, end = (start, middle) if is_rejected(start, middle) else (middle, end)
    return start if is_rejected(start, end) else None


def _suspects(row: Rows, schema: Schema) -> str:
    """The values in one row that a model may reject."""
    features = row.features or schema.features
    cells = [c[0] for c in row.columns] if row.array is None else list(np.ravel(row.array))
    used = [(f, value) for f, value in zip(features, cells) if f.required]
    for feature, value in used:
        is_strict = not (feature.takes_unknown or feature.is_coded or is_missing(value))
        if is_strict and not isinstance(value, (list, dict)) and value not in feature.codes:
            expected = values.expected_category(feature)
            return f" has `{clip(value)}` in column `{clip(feature.name)}`, and not {expected}"
    if names := [f.name for f, value in used if is_missing(value)]:
        return f" has no value in column {clip(listing(names), 200)}"
    floats = ((f.name, value) for f, value in used if isinstance(value, (float, np.floating)))
    if names := [name for name, value in floats if abs(float(value)) > _FLOAT32_MAX]:
        return f" has a very large value in column {clip(listing(names), 200)}"
    return ""

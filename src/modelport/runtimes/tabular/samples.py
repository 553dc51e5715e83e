"""Made-up rows that fit a model's schema, and what a model shows of itself when it gets them."""

from __future__ import annotations

import itertools
import math
import re
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from modelport.core.tensor import Array
from modelport.runtimes.batches import Arrays
from modelport.runtimes.tabular import rows
from modelport.runtimes.tabular.model import TableModel
from modelport.runtimes.tabular.parsing.table import Table, objects
from modelport.runtimes.tabular.schema import INPUT, Feature, Form, Schema

_DATE = "2024-01-15"
_TEXTS = ("a good film", "a bad one", "good")
_OTHER = {"another column": 1}
_SEARCH_SECONDS = 5.0
_MAX_CHANGED = 4  # columns that one trial gives a text or a date
_MAX_FOUND = 64  # names of columns that a model's errors may show


def example(model: TableModel) -> tuple[dict[str, Any], Arrays] | None:
    """A row that the model takes, and its outputs. None if it takes no made-up row.

    Only a user's own step knows which of its columns are dates. If the model rejects numbers and
    text there and takes dates, that becomes the column's type in the schema.
    """
    if model.runs_users_code and model.estimator is not None:
        _find_whether_it_takes_a_series(model)
    if model.schema.is_open:
        _find_column_names(model)
    schema = model.schema
    row = {feature.name: _typical_value(feature) for feature in schema.features}
    if schema.is_open and row:  # scikit-learn names an unknown column before it looks at values
        outcome = _try(model, row | _OTHER)
        schema.takes_other_columns = not (
            isinstance(outcome, ValueError) and all(name in str(outcome) for name in _OTHER)
        )
    open_types = [f for f in schema.features if f.type == "any" and f.required and not f.categories]
    deadline = time.monotonic() + _SEARCH_SECONDS
    for changes in _trials(open_types):
        dates = [feature for feature, is_date in changes if is_date]
        trial = row | {feature.name: _DATE for feature, _ in changes}
        outcome = _try(model, trial, {feature.name for feature in dates})
        if not isinstance(outcome, Exception):
            for feature in dates:
                feature.type = "datetime"
            if schema.is_open and trial and isinstance(_try(model, trial | _OTHER), Exception):
                schema.takes_other_columns = False
            return trial, outcome
        if time.monotonic() > deadline:
            break
    return None


def takes_empty_row(model: TableModel) -> bool:
    """Whether it predicts for a row with no values. To a text vectorizer, that is an empty text."""
    is_text = model.schema.form in (Form.TEXTS, Form.SERIES)
    row = dict.fromkeys(model.schema.names, "" if is_text else None)
    return not isinstance(_try(model, row), Exception)


def from_numbers(matrix: Array, schema: Schema) -> rows.Rows:
    """Rows in which each value depends only on the number in its place, for a probe."""
    if schema.is_numeric:
        return rows.Rows(matrix)
    columns = [_values(column, feature) for column, feature in zip(matrix.T, schema.features)]
    return rows.of_table(Table(columns), schema)


def _values(numbers: Array, feature: Feature) -> Array:
    choices: Sequence[Any] = list(feature.codes)
    if feature.type == "text" and not choices:
        words = feature.words or ["a", "b", "c"]
        choices = [" ".join(words[at : at + 3]) for at in range(len(words))]
    elif feature.type in ("datetime", "boolean") and not choices:
        choices = [_DATE, "2025-06-30"] if feature.type == "datetime" else [False, True]
    if not choices:
        return numbers
    picks = [None if math.isnan(x) else choices[int(abs(x) * 997) % len(choices)] for x in numbers]
    return objects(picks)


def _typical_value(feature: Feature) -> Any:
    if feature.codes:
        return next(iter(feature.codes))
    return {"text": "a", "datetime": _DATE, "boolean": True}.get(feature.type, 1)


def _trials(features: list[Feature]) -> Iterator[list[tuple[Feature, bool]]]:
    """Which features get a date, each as text or not. The fewest changes and dates come first."""
    for count in range(_MAX_CHANGED + 1):
        for chosen in itertools.combinations(features, count):
            for are_dates in sorted(itertools.product((False, True), repeat=count), key=sum):
                yield list(zip(chosen, are_dates))


def _try(model: TableModel, row: dict[str, Any], dates: Any = ()) -> Arrays | Exception:
    schema = model.schema
    names = list(row) if schema.is_named else None
    table = Table([objects([value]) for value in row.values()], names, dates=frozenset(dates))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data = rows.as_input(rows.of_table(table, schema), schema)
            return model.predict(data, model.outputs)
    except Exception as error:
        return error


def _find_whether_it_takes_a_series(model: TableModel) -> None:
    """A user's step in a text pipeline may have been fitted on a Series, and not on a table.

    Given a table, it would fail, or take the column's name for the one text.
    """
    schema = model.schema
    is_unknown = schema.is_open and schema.form is Form.FRAME and not schema.features
    if not (is_unknown or schema.form is Form.TEXTS):
        return
    series = Schema([Feature(INPUT, "text")] if is_unknown else schema.features, False, Form.SERIES)

    def predicts_each_text(candidate: Schema) -> bool:
        table = Table([objects(_TEXTS)], [INPUT])
        try:
            data = rows.as_input(rows.of_table(table, candidate), candidate)
            outputs = model.predict(data, model.outputs)
        except Exception:
            return False
        return all(array.shape[:1] == (len(_TEXTS),) for array in outputs.values())

    if not predicts_each_text(schema) and predicts_each_text(series):
        model.schema = series


def _find_column_names(model: TableModel) -> None:
    """Learn an open model's columns from pandas' errors, which name each one that it misses."""
    for _ in range(_MAX_FOUND):
        schema = model.schema
        row = {feature.name: _typical_value(feature) for feature in schema.features}
        dated = row | {f.name: _DATE for f in schema.features if not f.categories}
        outcomes = _try(model, row or {"": 1}), _try(model, dated), _try(model, dated, dated)
        names = [name for each in outcomes for name in missed_columns(each) if name not in row]
        if not names or not isinstance(outcomes[0], Exception):
            return
        added = [Feature(name) for name in dict.fromkeys(names)]
        model.schema = replace(schema, features=[*added, *schema.features])


def missed_columns(error: object) -> list[str]:
    """The names of the columns whose absence made pandas raise this error."""
    if isinstance(error, AttributeError):
        return re.findall(r"^'DataFrame' object has no attribute '(.+)'$", str(error))
    if not (isinstance(error, KeyError) and error.args and isinstance(error.args[0], str)):
        return []
    listed = re.search(r"\[('.*')\](?:, dtype.*are in the| not in index| not found)", error.args[0])
    return re.findall(r"'([^']*)'", listed[1]) if listed else [error.args[0]]

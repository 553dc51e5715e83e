"""A request's rows in the model's own columns and types, and the library's input made of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.content import column_names
from modelport.core.errors import ServingError, clip, listing
from modelport.core.tensor import Array
from modelport.runtimes.tabular import values
from modelport.runtimes.tabular.parsing.table import Table
from modelport.runtimes.tabular.schema import Feature, Form, Schema, is_missing, unnamed


@dataclass
class Rows:
    """A request's rows: either one array, or a column for each of the `features`."""

    array: Array | None = None
    columns: Sequence[Array] = ()
    features: Sequence[Feature] = ()

    def __len__(self) -> int:
        return len(self.columns[0] if self.array is None else np.atleast_1d(self.array))

    def __getitem__(self, part: slice) -> Rows:
        if self.array is not None:
            return Rows(np.atleast_1d(self.array)[part])
        return Rows(None, [column[part] for column in self.columns], self.features)

    @property
    def batch_key(self) -> Hashable:
        """The types that merged rows must share, so that no request changes another's values."""
        if self.array is not None:
            return self.array.dtype, self.array.shape[1:]
        return tuple([(f.name, column.dtype) for f, column in zip(self.features, self.columns)])


def merge(parts: Sequence[Rows]) -> Rows:
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.array is not None:
        return Rows(np.concatenate([part.array for part in parts]))
    columns = zip(*(part.columns for part in parts))
    return Rows(None, [np.concatenate(pieces) for pieces in columns], first.features)


def of_table(table: Table, schema: Schema) -> Rows:
    if schema.is_open:
        return _of_open_table(table, schema)
    features, array = schema.features, table.array
    indices = _positions(table, schema)
    if array is not None and (codes := _as_matrix(array, schema)) is not None:
        return Rows(codes)
    count = len(table.columns[0])
    if not count:
        raise ServingError("the table has no rows")
    columns = []
    for feature, at in zip(features, indices):
        if not feature.required:
            columns.append(np.zeros(count))
        elif at is None:
            columns.append(values.convert(np.full(count, None), feature, table))
        elif feature.lacks_names and table.names is not None:
            raise ServingError(
                f"`{clip(feature.name)}` is a category, and XGBoost before 3.1 has stored only its "
                "codes; send a matrix with the codes and no names, or fit the model again"
            )
        else:
            is_date = table.names is not None and table.names[at] in table.dates
            columns.append(values.convert(table.columns[at], feature, table, is_date))
    if schema.is_numeric:
        return Rows(np.array(columns).T.copy())
    return Rows(None, columns, features)


def as_input(rows: Rows, schema: Schema) -> Any:
    """What the model's `predict` takes."""
    if rows.array is not None and (schema.form is Form.MATRIX or schema.is_open):
        return rows.array
    if schema.form is Form.TEXTS:
        return rows.columns[0]
    if schema.form is Form.SERIES:
        import pandas as pd

        return pd.Series(rows.columns[0])
    if schema.form is Form.RECORDS:
        names = [feature.name for feature in rows.features]
        records = (zip(names, row) for row in zip(*(c.tolist() for c in rows.columns)))
        return [{k: value for k, value in pairs if not is_missing(value)} for pairs in records]
    if schema.form is Form.MATRIX:
        are_numbers = all(column.dtype.kind in "biuf" for column in rows.columns)
        columns = rows.columns if are_numbers else [c.astype(object) for c in rows.columns]
        return np.stack(columns, axis=1)
    return _frame(rows, schema)


def _frame(rows: Rows, schema: Schema) -> Any:
    import pandas as pd

    features = rows.features or schema.features
    names = [f.name for f in features] if schema.is_named else range(len(features))
    if rows.array is not None and not any(feature.is_coded for feature in features):
        return pd.DataFrame(rows.array, columns=names)
    columns: Any = rows.columns if rows.array is None else rows.array.T
    return pd.DataFrame(dict(zip(names, map(_series, columns, features))), copy=False)


def _series(column: Array, feature: Feature) -> Any:
    import pandas as pd

    if feature.is_coded and feature.type != "any":
        codes = np.where(np.isnan(column), -1, column).astype(int)
        return pd.Categorical.from_codes(codes, feature.categories)
    if feature.is_coded:  # behind a user's step, which may have been given a category too
        present = [value for value in column.tolist() if not is_missing(value)]
        others = [value for value in present if not _is_among(value, feature)]
        if not others or all(isinstance(v, str) for v in (*others, *feature.categories)):
            return pd.Categorical(column, [*feature.categories, *dict.fromkeys(others)])
    keeps_objects = feature.type not in ("any", "datetime") or feature.missing is None
    keeps_objects |= feature.has_numeric_words
    if column.dtype == object and (keeps_objects or feature.dtype is object):
        return pd.Series(column, dtype=object, copy=False)
    return column.tolist() if column.dtype == object else column  # pandas infers a list's type


def _is_among(value: Any, feature: Feature) -> bool:
    return isinstance(value, Hashable) and value in feature.codes


def _as_matrix(array: Array, schema: Schema) -> Array | None:
    """A matrix of numbers that the model takes as it is.

    Where every category is a word, a number can only be its code, as in the libraries' own arrays.
    """
    if array.dtype == object and not schema.is_numeric:
        if not any(f.is_coded for f in schema.features):
            return None
        if not set(map(type, array.flat)) <= {int, float, type(None)}:
            return None
    elif array.dtype.kind not in "biuf":
        return None
    if schema.is_numeric or all(
        (f.is_plain_number or f.aliases)
        or (f.type == "text" and f.is_coded and not f.has_numeric_words)
        for f in schema.features
    ):
        return array if array.dtype in (np.float32, np.float64) else array.astype(float)
    return None


def _positions(table: Table, schema: Schema) -> Sequence[int | None]:
    """For each feature, which of the table's columns it is."""
    names, width = table.names, len(schema.features)
    if names is not None and schema.is_named:
        indices = column_names.positions(names, schema.names)
        lacking = (f for f, at in zip(schema.features, indices) if at is None)
        absent = [f.name for f in lacking if f.required and not f.is_optional]
        if not absent and len(table.columns):
            return indices
        if list(names) != unnamed(width):  # which is what pandas calls columns with no names
            raise ServingError(
                f"the table lacks {clip(listing(absent), 300)}; "
                f"its columns are {clip(listing(names), 300)}"
            )
    if len(table.columns) != width:
        shape = [len(table.columns[0]) if len(table.columns) else 0, len(table.columns)]
        which = f": {clip(listing(schema.names), 300)}" if schema.is_named else ""
        if names is not None:
            which = ", and the model has no names for its features to choose columns by"
        raise ServingError(f"the table has shape {shape}; expected [-1, {width}]{which}")
    if names is None or table.is_ordered or width == 1:
        return range(width)
    for prefix in ("", "Column_", "f", "x"):
        numbered = [f"{prefix}{at}" for at in range(width)]
        # scikit-learn forgets integer names, so those in another order may have been fitted so.
        if set(numbered) == set(names) and (prefix or list(names) in (numbered, sorted(numbered))):
            return column_names.positions(names, numbered)
    raise ServingError(
        "the model has no names for its features, and the keys of a JSON object have no order; "
        "send each row as an array, or pandas' `split` form"
    )


def _of_open_table(table: Table, schema: Schema) -> Rows:
    """The model gets the request's own columns. Those that it is known to use keep its order."""
    if table.array is not None:
        array = table.array
        if array.dtype == object and not any(isinstance(x, (str, dict)) for x in array.flat):
            array = values.convert(array.ravel(), Feature("input", "number"), table)
        return Rows(array.reshape(table.array.shape))
    if not len(table.columns) or not len(table.columns[0]):
        raise ServingError("the table has no rows")
    if table.names is None:
        return Rows(np.stack(list(table.columns), axis=1))
    features = [Feature(name) for name in table.names]
    order = list(range(len(features)))
    indices = column_names.positions(table.names, schema.names)
    known = [(at, f) for at, f in zip(indices, schema.features) if at is not None]
    for slot, (at, feature) in zip(sorted(at for at, _ in known), known):
        features[at], order[slot] = feature, at
    columns = [
        values.convert(table.columns[at], features[at], table, table.names[at] in table.dates)
        for at in order
    ]
    return Rows(None, columns, [features[at] for at in order])

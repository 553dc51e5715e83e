"""Join an MLflow signature with what the model itself says of its features."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from modelport.content import column_names
from modelport.runtimes.tabular.schema import Feature, Form, Schema

# For each of MLflow's types: ours, and the numpy type that MLflow gives such a column.
_TYPES: dict[str, tuple[str, Any]] = {
    "boolean": ("boolean", None),
    "integer": ("integer", np.int32),
    "long": ("integer", None),
    "float": ("number", np.float32),
    "double": ("number", None),
    "string": ("text", None),
    "datetime": ("datetime", None),
}


def apply(schema: Schema, inputs: list[dict[str, Any]]) -> Schema:
    """The signature has the columns' names and types. Only the model knows their categories."""
    if not inputs or any(column.get("type") == "tensor" for column in inputs):
        return schema
    is_named = all("name" in column for column in inputs)
    declared = [_feature(str(column.get("name", at)), column) for at, column in enumerate(inputs)]
    names = [feature.name for feature in declared]
    if schema.is_open:
        indices = column_names.positions(schema.names, names)
        hints = [Feature("") if at is None else schema.features[at] for at in indices]
        form = schema.form if is_named or schema.form is Form.RECORDS else Form.MATRIX
        features = list(map(_joined, hints, declared))
        return Schema(features, is_named, form, has_column_inputs=is_named)
    if schema.is_named and is_named:
        indices = column_names.positions(names, schema.names)
    elif len(declared) == len(schema.features):
        indices = list(range(len(declared)))
    else:
        return schema
    features = [
        known if at is None else _joined(known, declared[at], keeps_name=schema.is_named > is_named)
        for known, at in zip(schema.features, indices)
    ]
    if schema.form is Form.FRAME and schema.is_named:  # which the model looks its columns up in
        features = [replace(new, name=known.name) for new, known in zip(features, schema.features)]
    is_named = is_named or schema.is_named
    has_column_inputs = schema.has_column_inputs or (is_named and not schema.is_numeric)
    return Schema(features, is_named, schema.form, has_column_inputs=has_column_inputs)


def _feature(name: str, column: dict[str, Any]) -> Feature:
    ours, dtype = _TYPES.get(column.get("type", ""), ("any", None))
    return Feature(name, ours, dtype=dtype, is_optional=not column.get("required", True))


def _joined(known: Feature, declared: Feature, keeps_name: bool = False) -> Feature:
    """What the model knows of a column counts first."""
    joined = replace(known, name=known.name if keeps_name else declared.name)
    joined.is_optional = declared.is_optional
    if known.type == "any" and known.required:
        joined.type, joined.dtype = declared.type, declared.dtype
        joined.is_coded, joined.categories = False, []
        joined.words = [value for value in known.categories if isinstance(value, str)][:1]
    elif known.type == "number" and declared.dtype is np.float32 and not known.categories:
        joined.dtype = np.float32
    return joined

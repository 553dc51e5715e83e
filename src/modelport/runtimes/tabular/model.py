"""The interface between the table runtime and a library's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.content import column_names, nested
from modelport.core.tensor import Array
from modelport.runtimes.batches import Arrays
from modelport.runtimes.tabular.schema import Feature, Schema


class TableModel(ABC):
    """A loaded model. Each of its outputs is named after the method that gives it."""

    schema: Schema
    outputs: tuple[str, ...] = ("predict",)
    classes: Sequence[Any] = ()
    datatype = "FP64"  # of its matrix, in metadata
    runs_users_code = False
    absent_is_missing = False  # whether a value that a sparse matrix leaves out is not a zero
    xgboost: dict[str, Any] | None = None  # what SageMaker's form of response depends on
    estimator: Any = None  # the Python object, if it may hold code that mixes rows

    @abstractmethod
    def predict(self, data: Any, wanted: Sequence[str]) -> Arrays:
        """Compute at least the `wanted` outputs. `data` has the form that the schema names."""


def booster_schema(features: list[Feature]) -> Schema:
    """Return a booster's schema: a matrix with codes for categories, so it needs no pandas."""
    is_named = not column_names.are_numbering([feature.name for feature in features])
    is_mixed = any(f.type != "number" or f.categories or f.aliases for f in features)
    return Schema(features, is_named, has_column_inputs=is_named and is_mixed)


def as_array(result: Any) -> Array:
    """A library's result as a dense array, with numbers in a numeric type."""
    if hasattr(result, "toarray"):
        result = result.toarray()
    if isinstance(result, list) and result and nested.as_array(result[0]).ndim == 2:
        return np.hstack(result)  # `predict_proba` of several targets: their classes side by side
    array = nested.as_array(result)
    if array.dtype == object and all(isinstance(x, (int, float, np.number)) for x in array.flat):
        return np.array(array.tolist())
    return array

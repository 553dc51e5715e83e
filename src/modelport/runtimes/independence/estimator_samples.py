"""Numbers for a probe on which an estimator's predictions differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtimes.batches import Arrays

_MOST = 64  # values for each column
_EXAMPLES = ("support_vectors_", "cluster_centers_", "centroids_", "_fit_X", "theta_", "means_")


class Samples:
    """A `probe.Adjust` that puts what an estimator remembers of its data into a matrix."""

    def __init__(self, model: Any, width: int) -> None:
        self._random = np.random.default_rng(0)
        self._required: dict[int, Sequence[Any]] = {}  # by column: the only numbers that it takes
        self._typical: dict[int, Sequence[Any]] = {}
        self._collect(model, range(width))

    def __call__(self, batch: Arrays) -> Arrays:
        """Half of the rows get typical numbers, and the rest keep their made-up ones."""
        (matrix,) = batch.values()
        rows = np.arange(len(matrix)) % 4 < 2
        for at, values in self._typical.items():
            matrix[rows, at] = np.resize(values, len(matrix))[rows]
        for at, values in self._required.items():
            matrix[:, at] = self._random.choice(values, len(matrix))
        return batch

    def _collect(self, step: Any, places: Sequence[int]) -> None:
        """`places` says which of the model's columns the step is given."""
        name = type(step).__name__
        if hasattr(step, "steps"):
            kept = [inner for _, inner in step.steps if type(inner).__name__ != "SimpleImputer"]
            for inner in kept[:1]:
                self._collect(inner, places)
        elif name == "ColumnTransformer":
            for key, inner, _ in step.transformers_:
                self._collect(inner, [places[i] for i in step._transformer_to_input_indices[key]])
        elif name == "FeatureUnion":
            for _, inner in step.transformer_list:
                self._collect(inner, places)
        elif hasattr(step, "best_estimator_"):
            self._collect(step.best_estimator_, places)
        elif hasattr(step, "named_estimators_"):
            for inner in step.estimators_:
                self._collect(inner, places)
        elif name == "CategoricalNB":
            self._required.update(zip(places, map(range, step.n_categories_)))
        elif name.endswith("Scaler"):
            scaled = self._random.normal(0.25, 1, (_MOST, len(places)))
            self._typical.update(zip(places, step.inverse_transform(scaled).T))
        else:
            for rows in (vars(step).get(key) for key in _EXAMPLES if hasattr(step, "__dict__")):
                if isinstance(rows, np.ndarray) and rows.ndim == 2 and len(rows):
                    picked = rows[self._random.integers(0, len(rows), _MOST)]
                    picked[0] = rows[:_MOST].mean(axis=0)  # support vectors are all at an edge
                    self._typical.update(zip(places, picked.T))

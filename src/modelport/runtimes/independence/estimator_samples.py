"""Values for a probe that an estimator takes, and on which its predictions differ."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from modelport.core.tensor import Array
from modelport.runtimes.batches import Arrays

_MOST = 64  # values for each column
_EXAMPLES = ("support_vectors_", "cluster_centers_", "centroids_", "_fit_X", "theta_", "means_")


class Samples:
    """Puts what an estimator remembers of its training data into made-up batches."""

    def __init__(self, model: Any, columns: Sequence[str]) -> None:
        self._columns = columns
        self._random = np.random.default_rng(0)
        self._required: dict[int, Sequence[Any]] = {}  # by column: categories, or words
        self._typical: dict[int, Sequence[Any]] = {}
        self._collect(model, range(int(getattr(model, "n_features_in_", 1))))

    def __call__(self, batch: Arrays) -> Arrays:
        """Half of the rows get typical numbers, and the rest keep their made-up ones."""
        if any(isinstance(values[0], str) for values in self._required.values()):
            batch = {k: v.astype(object) if v.ndim == 2 else v for k, v in batch.items()}
        for at, values in self._typical.items():
            column = self._column(batch, at)
            rows = np.arange(len(column)) % 4 < 2
            column[rows] = np.resize(values, len(column))[rows]
        for at, values in self._required.items():
            column = self._column(batch, at)
            column[:] = [values[n] for n in self._random.integers(0, len(values), len(column))]
        return batch

    def _column(self, batch: Arrays, at: int) -> Array:
        first = next(iter(batch.values()))
        if len(batch) > 1:
            return batch[self._columns[at]]
        return first if first.ndim == 1 else first[:, at]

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
        elif hasattr(step, "categories_"):
            for at, values in zip(places, step.categories_):
                self._required[at] = [x for x in values[:_MOST] if x is not None and x == x] or [0]
        elif name == "CategoricalNB":
            self._required.update(zip(places, map(range, step.n_categories_)))
        elif getattr(step, "_preprocessor", None) is not None:  # of HistGradientBoosting
            self._collect(step._preprocessor, places)
        elif hasattr(step, "build_analyzer") and hasattr(step, "vocabulary_"):
            words = list(islice(step.vocabulary_, _MOST))
            self._required[places[0]] = [" ".join(words[n : n + 3]) for n in range(len(words))]
        elif name.endswith("Scaler"):
            scaled = self._random.normal(0.25, 1, (_MOST, len(places)))
            self._typical.update(zip(places, step.inverse_transform(scaled).T))
        else:
            for rows in (vars(step).get(key) for key in _EXAMPLES if hasattr(step, "__dict__")):
                if isinstance(rows, np.ndarray) and rows.ndim == 2 and len(rows):
                    picked = rows[self._random.integers(0, len(rows), _MOST)]
                    picked[0] = rows[:_MOST].mean(axis=0)  # support vectors are all at an edge
                    self._typical.update(zip(places, picked.T))

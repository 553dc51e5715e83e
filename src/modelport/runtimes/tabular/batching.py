"""Decide whether requests to a table model may be merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from modelport.core.spec import Signature, TensorSpec
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import estimator_classes, probe, tree_samples, verdict
from modelport.runtimes.tabular import rows, samples
from modelport.runtimes.tabular.model import TableModel
from modelport.runtimes.tabular.schema import INPUT

ROW_WISE = "a file of trees holds no code, and scores each row by itself"
_NARROW = 4096  # values in a row of an output
_MAX_VALUES = 64  # values for each column
_EXAMPLES = ("support_vectors_", "cluster_centers_", "centroids_", "_fit_X", "theta_", "means_")


def decide(model: TableModel, signature: Signature, trial: bool) -> Signature:
    """Return the signature with a verdict. `trial` is that of the LaunchConfig."""
    if model.estimator is None:
        return replace(signature, rows_independent=True, batching_reason=ROW_WISE)
    if not trial:
        return signature
    classes = partial(estimator_classes.check, model.estimator)
    return verdict.decide(signature, "its classes show", classes, partial(_probe, model, signature))


def _probe(model: TableModel, signature: Signature) -> None:
    import joblib

    schema, width = model.schema, len(model.schema.features)
    if schema.is_open:
        raise verdict.UnprovenError("it does not list its columns, so it cannot be probed")

    def predict(batch: Arrays, wanted: Sequence[str]) -> Arrays:
        made_up = samples.from_numbers(batch[INPUT], schema)
        return model.predict(rows.as_input(made_up, schema), model.outputs)

    # Trees need many rows before their outputs differ, and a vectorizer's rows are wide.
    is_narrow = all(math.prod((t.dims or ())[1:]) <= _NARROW for t in signature.outputs or ())
    inputs = [TensorSpec(INPUT, "FP64", (-1, width))]
    typical = _TypicalValues(model.estimator, width)
    # A forest's threads add their trees up in any order, which changes the last bit.
    with joblib.parallel_backend("sequential"):
        try:
            probe.check(predict, inputs, (32, 512) if is_narrow else (2,), typical)
        except verdict.ConstantError:
            if not is_narrow:
                raise
            leaves = tree_samples.estimator_leaves(model.estimator, width)
            spread = tree_samples.TreeSamples({INPUT: leaves})
            probe.check(predict, inputs, (tree_samples.ROWS,), lambda batch: typical(spread(batch)))


class _TypicalValues:
    """A `probe.Adjust` that puts what an estimator remembers of its data into a matrix."""

    def __init__(self, model: Any, width: int) -> None:
        self._random = np.random.default_rng(0)
        self._required: dict[int, Sequence[Any]] = {}  # by column: the only numbers that it takes
        self._typical: dict[int, Sequence[Any]] = {}
        self._collect(model, range(width))

    def __call__(self, batch: Arrays) -> Arrays:
        """Give half of the rows typical numbers. The rest keep their made-up ones."""
        (matrix,) = batch.values()
        chosen = np.arange(len(matrix)) % 4 < 2
        for at, values in self._typical.items():
            matrix[chosen, at] = np.resize(values, len(matrix))[chosen]
        for at, values in self._required.items():
            matrix[:, at] = self._random.choice(values, len(matrix))
        return batch

    def _collect(self, step: Any, columns: Sequence[int]) -> None:
        """Note the values that a step remembers. `columns` are those of the model that it gets."""
        name = type(step).__name__
        if hasattr(step, "steps"):
            kept = [inner for _, inner in step.steps if type(inner).__name__ != "SimpleImputer"]
            for inner in kept[:1]:
                self._collect(inner, columns)
        elif name == "ColumnTransformer":
            for key, inner, _ in step.transformers_:
                self._collect(inner, [columns[i] for i in step._transformer_to_input_indices[key]])
        elif name == "FeatureUnion":
            for _, inner in step.transformer_list:
                self._collect(inner, columns)
        elif hasattr(step, "best_estimator_"):
            self._collect(step.best_estimator_, columns)
        elif hasattr(step, "named_estimators_"):
            for inner in step.estimators_:
                self._collect(inner, columns)
        elif name == "CategoricalNB":
            self._required.update(zip(columns, map(range, step.n_categories_)))
        elif name.endswith("Scaler"):
            scaled = self._random.normal(0.25, 1, (_MAX_VALUES, len(columns)))
            self._typical.update(zip(columns, step.inverse_transform(scaled).T))
        else:
            for examples in (vars(step).get(key) for key in _EXAMPLES if hasattr(step, "__dict__")):
                if isinstance(examples, np.ndarray) and examples.ndim == 2 and len(examples):
                    picked = examples[self._random.integers(0, len(examples), _MAX_VALUES)]
                    picked[0] = examples[:_MAX_VALUES].mean(0)  # support vectors are all at an edge
                    self._typical.update(zip(columns, picked.T))

"""scikit-learn estimators and whatever shares their interface, from joblib or pickle files."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import joblib
import numpy as np

from modelport.core import nested
from modelport.core.contract import Host, Launch
from modelport.core.errors import ServingError, SetupError
from modelport.core.spec import Signature, TensorSpec
from modelport.core.tensor import Array, datatype_of
from modelport.runtimes import pickles
from modelport.runtimes.arrays import ArrayRuntime, decode_text
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import estimator_classes, probe, tree_samples, verdict
from modelport.runtimes.independence.estimator_samples import Samples
from modelport.runtimes.support import feature_names, reading
from modelport.runtimes.trees import INPUT, feature_matrix, xgboost_traits

_NARROW = 4096  # values in a row of an output


class EstimatorRuntime(ArrayRuntime):
    """Each output is named after the method that gives it."""

    def __init__(self, launch: Launch, host: Host) -> None:
        sys.path.append(os.path.dirname(launch.path))  # the user's own transformers
        with reading(launch.path, "a joblib or pickle file"):
            model, self.runs_users_code = pickles.load(launch.path)
        self._model = model
        self._methods = [name for name in ("predict", "predict_proba") if hasattr(model, name)]
        if not self._methods and not hasattr(model, "transform"):
            raise SetupError(
                f"{launch.path} holds a {type(model).__name__}; "
                "expected an estimator with a `predict` or `transform` method"
            )
        self._methods = self._methods or ["transform"]
        self._columns = [str(name) for name in getattr(model, "feature_names_in_", ())]
        self._table: Any = None
        if self._columns:
            import pandas as pd

            self._table = pd.DataFrame
        self._traits = {}
        if type(model).__module__ == "xgboost.core":  # a pickled Booster wants a DMatrix
            self._model.predict = partial(model.inplace_predict, validate_features=False)
            self._traits = xgboost_traits(model)
        self._imputed: list[str] = []
        self._inputs = self._describe_inputs()
        self._precision: type | None = None
        if self._inputs[0].datatype == "FP64":
            self._precision = self._only_precision()

    def signature(self, trial: bool) -> Signature:
        outputs = {name: TensorSpec(name) for name in self._methods}
        with contextlib.suppress(Exception):  # a made-up row may be refused
            row = {tensor.name: _example(tensor) for tensor in self._inputs}
            for name, array in self.predict(row, ()).items():
                outputs[name] = TensorSpec(name, datatype_of(array.dtype), (-1, *array.shape[1:]))
        signature = Signature(self._inputs, tuple(outputs.values()), traits=self._traits)
        if not trial:
            return signature
        classes = partial(estimator_classes.check, self._model)
        return verdict.decide(
            signature, "its classes show", classes, partial(self._probe, signature)
        )

    def _probe(self, signature: Signature) -> None:
        # Trees need many rows before their outputs differ, and a vectorizer's rows are wide.
        width = max(math.prod((t.dims or ())[1:]) for t in signature.outputs or ())
        counts = (32, 512) if width <= _NARROW else (2,)
        samples = Samples(self._model, self._columns)
        # A forest's threads add their trees up in any order, which changes the last bit.
        with joblib.parallel_backend("sequential"):
            try:
                probe.check(self.predict, self._inputs, counts, samples)
            except verdict.ConstantError:
                if width > _NARROW:
                    raise
                first, leaves = self._inputs[0], {}
                if first.dims and len(first.dims) == 2:
                    leaves[first.name] = tree_samples.estimator_leaves(self._model, first.dims[1])
                spread = tree_samples.TreeSamples(leaves)
                rows = (tree_samples.ROWS,)
                probe.check(self.predict, self._inputs, rows, lambda batch: samples(spread(batch)))

    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        arrays = {k: decode_text(k, v) if v.dtype == object else v for k, v in inputs.items()}
        if self._inputs[0].name != INPUT or len(self._inputs) > 1:
            if len({len(array) for array in arrays.values()}) > 1:
                raise ServingError("the inputs are columns of one table, but differ in length")
            for name in self._imputed:  # a text tensor has no NaN, and an empty one stands for it
                arrays[name] = np.where(arrays[name] == "", np.nan, arrays[name])
            features = self._table({name: arrays[name] for name in self._columns})
        else:
            features = np.asarray(arrays[INPUT], self._precision)
            if self._columns:
                features = self._table(features, columns=self._columns)
        try:
            return {
                name: _dense(getattr(self._model, name)(features))
                for name in wanted or self._methods
            }
        except ValueError as error:  # how estimators refuse a NaN or an unknown category
            raise ServingError(str(error)) from None

    def _only_precision(self) -> type | None:
        """Some estimators, KMeans among them, take only the float type that they were fitted on."""
        taken = []
        for kind in (np.float32, np.float64):
            with contextlib.suppress(Exception):
                self.predict({INPUT: _example(self._inputs[0]).astype(kind)}, ())
                taken.append(kind)
        return taken[0] if len(taken) == 1 else None

    def _describe_inputs(self) -> tuple[TensorSpec, ...]:
        first = self._model
        while getattr(first, "steps", None):
            first = first.steps[0][1]
        if hasattr(first, "build_analyzer"):  # a text vectorizer
            return (TensorSpec(INPUT, "BYTES", (-1,)),)
        encodes = hasattr(first, "transformers_") or hasattr(first, "categories_")
        if encodes and self._columns:  # columns may differ in type, so each is an input
            words = _text_columns(first, self._columns)
            self._imputed = [name for name, imputed in words.items() if imputed]
            return tuple(
                TensorSpec(c, "BYTES" if c in words else None, (-1,)) for c in self._columns
            )
        width = getattr(self._model, "n_features_in_", None)
        for method in ("num_features", "num_feature"):  # a Booster of XGBoost, of LightGBM
            if hasattr(self._model, method):
                width = getattr(self._model, method)()
        if width is None:
            return (TensorSpec(INPUT),)
        return (
            TensorSpec(INPUT, None, (-1, int(width)))
            if encodes
            else feature_matrix(int(width), "FP64", feature_names(self._model)),
        )


def _text_columns(step: Any, columns: Sequence[Any]) -> dict[Any, bool]:
    """Those that were fitted as text, and whether each has an imputer in front of its encoder.

    Read as a number, a code such as 01234 would be an unknown category.
    """
    if hasattr(step, "steps"):
        real = [inner for _, inner in step.steps if type(inner).__name__ != "SimpleImputer"]
        imputed = real[:1] != [step.steps[0][1]]
        return dict.fromkeys(_text_columns(real[0], columns) if real else (), imputed)
    if hasattr(step, "transformers_"):
        found: dict[Any, bool] = {}
        for _, inner, chosen in step.transformers_:
            own = [chosen] if isinstance(chosen, str) else getattr(inner, "feature_names_in_", ())
            found |= _text_columns(inner, list(own))
        return found
    if hasattr(step, "build_analyzer"):
        return dict.fromkeys(columns, False)
    pairs = zip(columns, getattr(step, "categories_", ()))
    return {
        name: False for name, values in pairs if any(isinstance(value, str) for value in values)
    }


def _example(tensor: TensorSpec) -> Array:
    shape = tuple(abs(dim) for dim in tensor.dims or ())
    return np.full(shape, b"a", object) if tensor.datatype == "BYTES" else np.ones(shape)


def _dense(result: Any) -> Array:
    if hasattr(result, "toarray"):
        result = result.toarray()
    if isinstance(result, list) and result and nested.as_array(result[0]).ndim == 2:
        return np.hstack(result)  # `predict_proba` of several targets: their classes side by side
    return nested.as_array(result)

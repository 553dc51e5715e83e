"""A scikit-learn estimator, or any object that shares its interface, as a table model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.core.errors import SetupError
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import estimator_classes
from modelport.runtimes.independence.verdict import UnprovenError
from modelport.runtimes.tabular import direct
from modelport.runtimes.tabular.features import booster_features, estimator_features
from modelport.runtimes.tabular.model import TableModel, as_array, booster_schema
from modelport.runtimes.tabular.schema import Form

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")


class EstimatorModel(TableModel):
    """An estimator. A pipeline's steps run once, and only its last step runs for each output."""

    def __init__(self, model: Any, threads: int, more_outputs: Sequence[str] = ()) -> None:
        """It has `more_outputs` beside the usual ones, if it has such methods."""
        methods = [name for name in ("predict", "predict_proba") if hasattr(model, name)]
        others = more_outputs if methods else ["transform"]
        self.outputs = tuple(dict.fromkeys([*methods, *(n for n in others if hasattr(model, n))]))
        if not self.outputs:
            raise SetupError(
                f"it holds a {type(model).__name__}; "
                "expected an estimator with a `predict` or `transform` method"
            )
        self.estimator = model
        *self._transformers, self._last = _unwrapped(model)
        library = type(self._last).__module__.partition(".")[0]
        self.absent_is_missing = library == "xgboost"
        self._options = _options(library, threads)
        self._precision: Any = None
        self._direct = direct.for_estimator(self._last, threads)
        if library in booster_features.LIBRARIES and not self._transformers:
            self.schema = booster_schema(booster_features.read(self._last))
        else:
            self.schema = estimator_features.read(model)
        with contextlib.suppress(Exception):  # a user's own object may do anything when it is asked
            self.classes = self._last.classes_.tolist()
        # A matrix in the model's own order is what a frame with its names would become.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        if self.schema.is_numeric and _holds_only_known_classes(model):
            self._prefer_a_matrix()

    def predict(self, data: Any, wanted: Sequence[str]) -> Arrays:
        if self._precision is not None:
            data = data.astype(self._precision)
        for transformer in self._transformers:
            data = transformer.transform(data)
        outputs = self._direct(data) if self._direct is not None else None
        if outputs is not None and all(name in outputs for name in wanted):
            return outputs
        return {name: as_array(getattr(self._last, name)(data, **self._options)) for name in wanted}

    def _prefer_a_matrix(self) -> None:
        """Some estimators, KMeans among them, take only the float type that they were fitted on."""
        taken = []
        for dtype in (np.float32, np.float64):
            with contextlib.suppress(Exception):
                self.predict(np.ones((1, len(self.schema.features)), dtype), self.outputs)
                taken.append(dtype)
        if taken:
            self.schema.form = Form.MATRIX
        self._precision = taken[0] if len(taken) == 1 else None


def _unwrapped(model: Any) -> list[Any]:
    """The steps that a prediction passes in turn, where scikit-learn's own classes join them."""
    if type(model).__module__.startswith("sklearn."):
        if type(model).__name__ in _SEARCHES and hasattr(model, "best_estimator_"):
            return _unwrapped(model.best_estimator_)
        if type(model).__name__ == "Pipeline":
            *before, last = [step for _, step in model.steps]
            if not (last is None or isinstance(last, str)):
                real = [step for step in before if not (step is None or isinstance(step, str))]
                return [*real, *_unwrapped(last)]
    return [model]


def _options(library: str, threads: int) -> dict[str, Any]:
    """The schema has put the columns in order, so XGBoost need not ask for their names."""
    options: dict[str, dict[str, Any]] = {
        "xgboost": {"validate_features": False},
        "lightgbm": {"num_threads": threads},
        "catboost": {"thread_count": threads},
    }
    return options.get(library, {})


def _holds_only_known_classes(model: Any) -> bool:
    try:
        estimator_classes.check(model)
    except UnprovenError:
        return False
    return True

"""Predict with an estimator's fitted trees, without its wrapper (benchmark `tables`).

For one row the wrapper takes many times as long as the trees, and it walks them again for each
output. Only exact classes are treated so, and only if that gives the library's own bits at load.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from modelport.core.tensor import Array
from modelport.runtimes import forests
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import tree_samples

Predict = Callable[[Array], Arrays]

_MANY_ROWS = 4096  # from which a forest's own threads are worth their cost
_MAX_DENSE = 1 << 20  # values of a sparse matrix that is made dense


class DirectPredictor:
    """A fast `predict` for all outputs. It gives None for input that the library should check."""

    def __init__(
        self, model: Any, predict: Predict, dtypes: Sequence[type], is_forest: bool
    ) -> None:
        """The library reads the first of `dtypes`, unless the input has one of the others."""
        self._predict = predict
        self._dtypes = dtypes
        self._width = int(model.n_features_in_)
        self._is_forest = is_forest
        self._names = list(getattr(model, "feature_names_in_", ()))
        self._has_threads = is_forest and model.n_jobs not in (None, 1)
        self.takes_nan = True

    def __call__(self, data: Any) -> Arrays | None:
        if type(data) is not np.ndarray and (data := self._as_array(data)) is None:
            return None
        if data.shape[1:] != (self._width,) or data.dtype.kind != "f" or not len(data):
            return None
        if self._has_threads and len(data) > _MANY_ROWS:
            return None
        with np.errstate(over="ignore"):
            data = data if data.dtype in self._dtypes else data.astype(self._dtypes[0])
        is_valid = np.isfinite(data).all() or (self.takes_nan and not np.isinf(data).any())
        return self._predict(data) if is_valid else None

    def _as_array(self, data: Any) -> Array | None:
        """What a pipeline's earlier steps may give. Only to a forest is an absent value a zero."""
        array = None
        if self._is_forest and hasattr(data, "nnz") and np.prod(data.shape) <= _MAX_DENSE:
            array = data.toarray() if np.isfinite(data.data).all() else None
        elif type(data).__name__ == "DataFrame" and list(data.columns) == self._names:
            array = data.to_numpy() if all(dtype.kind == "f" for dtype in data.dtypes) else None
        return array


def for_estimator(model: Any, threads: int) -> DirectPredictor | None:
    cls = type(model)
    make = _MAKERS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")
    if make is None:
        return None
    with contextlib.suppress(Exception), warnings.catch_warnings():  # the library then does it all
        warnings.simplefilter("ignore")
        predictor = make(model, threads)
        rows = _sample_rows(model)
        if _agrees(predictor, model, rows):
            rows[::2, ::2] = rows[1::4, 1::2] = np.nan
            predictor.takes_nan = _agrees(predictor, model, rows)
            return predictor
    return None


def _sample_rows(model: Any) -> Array:
    width, random = int(model.n_features_in_), np.random.default_rng(0)
    spread = random.normal(size=(16, width)) * 10.0 ** random.integers(-1, 4, (16, 1))
    return np.vstack([spread.round(), spread, tree_samples.estimator_leaves(model, width)])


def _agrees(predictor: DirectPredictor, model: Any, rows: Array) -> bool:
    import joblib

    options = {"validate_features": False} if hasattr(model, "get_booster") else {}
    try:
        with joblib.parallel_backend("sequential"):  # threads would add the trees in any order
            outputs = predictor(rows) or {}
            expected = {name: getattr(model, name)(rows, **options) for name in outputs}
    except ValueError:  # as for NaN, which some reject
        return False
    return bool(outputs) and all(
        np.array_equal(array, expected[name]) and array.dtype == expected[name].dtype
        for name, array in outputs.items()
    )


def _classified(model: Any, probabilities: Array) -> Arrays:
    labels = model.classes_.take(probabilities.argmax(axis=1))
    return {"predict": labels, "predict_proba": probabilities}


def _forest(model: Any, threads: int) -> DirectPredictor:
    first, *others = [estimator.tree_.predict for estimator in model.estimators_]
    is_classifier = hasattr(model, "classes_")

    def predict(rows: Array) -> Arrays:
        total = first(rows)
        for tree in others:
            total += tree(rows)
        total /= len(others) + 1
        return _classified(model, total) if is_classifier else {"predict": total[:, 0]}

    return DirectPredictor(model, predict, [np.float32], is_forest=True)


def _lightgbm(model: Any, threads: int) -> DirectPredictor:
    booster = model.booster_
    options = {k: v for k, v in model.get_params().items() if k.startswith("pred")}
    if options:
        raise ValueError("it has parameters of its own for predictions")

    def predict(rows: Array) -> Arrays:
        scores = booster.predict(rows, num_threads=forests.threads_for(len(rows), threads))
        if not hasattr(model, "predict_proba"):
            return {"predict": scores}
        return _classified(model, np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores)

    return DirectPredictor(model, predict, [np.float64, np.float32], is_forest=False)


def _xgboost(model: Any, threads: int) -> DirectPredictor:
    booster = model.get_booster()
    best = booster.attr("best_iteration")
    rounds = 0, 0 if best is None else int(best) + 1
    classes = getattr(model, "classes_", None)
    if classes is not None and model.objective not in ("binary:logistic", "multi:softprob"):
        raise ValueError("its scores are no probabilities")

    choose_threads = forests.xgboost_threads(booster, threads)

    def predict(rows: Array) -> Arrays:
        choose_threads(len(rows))
        scores = booster.inplace_predict(
            rows, iteration_range=rounds, missing=model.missing, validate_features=False
        )
        if classes is None:
            return {"predict": scores}
        if scores.ndim > 1:
            return {"predict": scores.argmax(axis=1), "predict_proba": scores}
        both = np.stack([1 - scores, scores], axis=1)
        return {"predict": (scores > 0.5).astype(int), "predict_proba": both}

    return DirectPredictor(model, predict, [np.float64, np.float32], is_forest=False)


_MAKERS: dict[str, Callable[[Any, int], DirectPredictor]] = {
    **dict.fromkeys(("sklearn.RandomForestClassifier", "sklearn.ExtraTreesClassifier"), _forest),
    **dict.fromkeys(("sklearn.RandomForestRegressor", "sklearn.ExtraTreesRegressor"), _forest),
    **dict.fromkeys(("lightgbm.LGBMClassifier", "lightgbm.LGBMRegressor"), _lightgbm),
    **dict.fromkeys(("xgboost.XGBClassifier", "xgboost.XGBRegressor"), _xgboost),
}

"""Open a file of XGBoost, LightGBM or Treelite, and predict from a matrix with it."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

from modelport.content import text
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.tensor import Array
from modelport.runtimes import xgboost_legacy
from modelport.runtimes.support import reading

_ROWS_FOR_THREADS = 128


@dataclass
class Forest:
    """The trees of one file, whichever library reads it."""

    width: int
    predict: Callable[[Array], Array]  # what the framework's own `predict` gives
    scores: Callable[[Array], Array]  # the same, but never class numbers
    datatype: str = "FP64"  # in which it compares a value with a threshold
    on_gpu: bool = False
    booster: Any = None  # XGBoost's or LightGBM's own object
    xgboost: dict[str, Any] | None = None  # its objective and its number of classes
    # Shapley values: for each row and class, each feature's contribution and then the bias.
    contributions: Callable[[Array], Array] | None = None


def threads_for(rows: int, threads: int) -> int:
    """For a few rows, waking a second thread costs more than it saves (benchmark `tables`)."""
    return threads if rows >= _ROWS_FOR_THREADS else 1


def xgboost_threads(booster: Any, threads: int) -> Callable[[int], None]:
    """A function to call with the number of rows, since XGBoost's `predict` takes no threads."""
    current = 0

    def choose(rows: int) -> None:
        nonlocal current
        if current != threads_for(rows, threads):
            current = threads_for(rows, threads)
            booster.set_param("nthread", current)

    return choose


def load(launch: LaunchConfig) -> Forest:
    with reading(launch.path, f"a model of {launch.runtime}"):
        if folds := launch.extras.get("folds"):
            return _averaged(launch, folds.split("/"))
        return _LOADERS[launch.runtime](launch)


def warn_if_on_the_cpu(forest: Forest, launch: LaunchConfig, host: Host) -> None:
    if launch.kind == "GPU" and not forest.on_gpu:
        message = f"running on the CPU: this {launch.runtime} cannot predict on a GPU"
        host.log(logging.WARNING, message)


def _xgboost(launch: LaunchConfig) -> Forest:
    import xgboost

    data = Path(launch.path).read_bytes()
    if data[:1] == b"\x80" and data[2:].startswith(b"cxgboost"):
        data = xgboost_legacy.unpickled(data)
    if text.start(data).startswith("{") and text.start(data)[1:].lstrip().startswith('"'):
        # XGBoost knows JSON by its first two bytes, which an editor may have changed.
        data = ("{" + text.decode(data).lstrip()[1:].lstrip()).encode()
    if not data.startswith(b"{"):
        return _old_xgboost(data, launch.threads)
    booster: Any = xgboost.Booster({"nthread": launch.threads})
    booster.load_model(bytearray(data))
    return of_xgboost(booster, launch)


def of_xgboost(booster: Any, launch: LaunchConfig) -> Forest:
    """An estimator that stopped early predicts with the rounds up to its best, so its file does."""
    import xgboost

    gpu = launch.kind == "GPU" and bool(xgboost.build_info().get("USE_CUDA"))
    booster.set_param({"nthread": launch.threads, "device": f"cuda:{launch.gpu}" if gpu else "cpu"})
    learner = json.loads(booster.save_config())["learner"]
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    best = booster.attr("best_iteration")
    stops = best is not None and booster.attr("scikit_learn") and launch.bare and not is_linear
    options = {"iteration_range": (0, int(best) + 1 if stops else 0), "validate_features": False}

    choose_threads = xgboost_threads(booster, launch.threads)

    def predict(x: Array, margin: bool = False) -> Array:
        choose_threads(len(x))
        if is_linear or gpu:
            return np.asarray(booster.predict(xgboost.DMatrix(x), output_margin=margin, **options))
        kind = "margin" if margin else "value"
        return np.asarray(booster.inplace_predict(x, predict_type=kind, **options))

    def softmax(x: Array) -> Array:
        margins = predict(x, margin=True)
        powers: Array = np.exp(margins - margins.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers

    def contributions(x: Array) -> Array:
        return np.asarray(booster.predict(xgboost.DMatrix(x), pred_contribs=True, **options))

    objective, classes = learner["objective"]["name"], learner["learner_model_param"]["num_class"]
    scores = softmax if objective == "multi:softmax" else predict
    described = {"objective": objective, "classes": int(classes)}
    width = booster.num_features()
    return Forest(width, predict, scores, "FP32", gpu, booster, described, contributions)


def _old_xgboost(data: bytes, threads: int) -> Forest:
    model, objective, classes = xgboost_legacy.load(data)
    forest = _from_treelite(model, threads)

    def predict(x: Array) -> Array:
        scores = forest.scores(x)
        if objective == "multi:softmax" and scores.shape[1] > 1:
            return np.asarray(scores.argmax(axis=1), scores.dtype)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    described = {"objective": objective, "classes": classes}
    return replace(forest, predict=predict, xgboost=described)


def _averaged(launch: LaunchConfig, files: list[str]) -> Forest:
    """The folds of SageMaker's cross-validation. Where they give classes, they vote."""
    paths = [str(Path(launch.path).with_name(name)) for name in files]
    folds = [_xgboost(replace(launch, path=path)) for path in paths]
    objective = (folds[0].xgboost or {})["objective"]

    def predict(x: Array) -> Array:
        each = np.stack([fold.predict(x) for fold in folds])
        if objective not in ("multi:softmax", "binary:hinge"):
            return np.asarray(each.mean(axis=0))
        votes = [np.bincount(row).argmax() for row in each.T.astype(int)]
        return np.array(votes, each.dtype)

    return replace(folds[0], predict=predict)


def _lightgbm(launch: LaunchConfig) -> Forest:
    import lightgbm

    # Read as text: LightGBM finds its trees by byte counts, and aborts on a file with CRLF.
    source = text.decode(Path(launch.path).read_bytes()).replace("\r\n", "\n")
    if "\nend of trees" not in source:
        raise ValueError("it has no `end of trees` line, so it is cut short or of another kind")
    booster = lightgbm.Booster(model_str=source)

    def predict(x: Array) -> Array:
        return np.asarray(booster.predict(x, num_threads=threads_for(len(x), launch.threads)))

    def contributions(x: Array) -> Array:
        return np.asarray(booster.predict(x, num_threads=launch.threads, pred_contrib=True))

    width = booster.num_feature()
    return Forest(width, predict, predict, booster=booster, contributions=contributions)


def _treelite_module() -> Any:
    import treelite

    return treelite


def _from_treelite(model: Any, threads: int) -> Forest:
    # Treelite refuses more threads than OpenMP's limit, and takes -1 for that limit. The server
    # sets the variable, unless its own environment already limits threads.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if threads >= (int(limit) if limit.isdecimal() else 1):
        threads = -1

    def predict(x: Array) -> Array:
        rows = np.ascontiguousarray(x, model.input_type)
        scores: Array = _treelite_module().gtil.predict(model, rows, nthread=threads)
        return scores.reshape(len(x), -1)

    datatype = "FP32" if model.input_type == "float32" else "FP64"
    return Forest(model.num_feature, predict, predict, datatype)


def _treelite(launch: LaunchConfig) -> Forest:
    return _from_treelite(_treelite_module().Model.deserialize(launch.path), launch.threads)


_LOADERS = {"xgboost": _xgboost, "lightgbm": _lightgbm, "treelite": _treelite}

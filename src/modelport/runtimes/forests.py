"""Open a file of XGBoost, LightGBM or Treelite, and predict from a matrix with it."""

from __future__ import annotations

import io
import json
import logging
import os
import pickle
import struct
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

from modelport.content import text
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.tensor import Array
from modelport.runtimes.support import reading

_ROWS_FOR_THREADS = 128
_SNAPSHOT = b"CONFIG-offset:"  # in a pickle from XGBoost 1.2: then a size, and the model
_PARAMETERS = 136  # bytes in front of the objective's name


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
    """Return the threads to use. For a few rows, a second costs time (benchmark `tables`)."""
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
    if launch.device_kind == "GPU" and not forest.on_gpu:
        message = f"running on the CPU: this {launch.runtime} cannot predict on a GPU"
        host.log(logging.WARNING, message)


def _xgboost(launch: LaunchConfig) -> Forest:
    import xgboost

    data = Path(launch.path).read_bytes()
    if data[:1] == b"\x80" and data[2:].startswith(b"cxgboost"):
        data = _unpickled(data)
    if text.start(data).startswith("{") and text.start(data)[1:].lstrip().startswith('"'):
        # XGBoost knows JSON by its first two bytes, which an editor may have changed.
        data = ("{" + text.decode(data).lstrip()[1:].lstrip()).encode()
    if not data.startswith(b"{"):
        return _old_xgboost(data, launch.threads)
    booster: Any = xgboost.Booster({"nthread": launch.threads})
    booster.load_model(bytearray(data))
    return of_xgboost(booster, launch)


def of_xgboost(booster: Any, launch: LaunchConfig) -> Forest:
    """Wrap a booster. The file of an estimator that stopped early predicts up to its best round."""
    import xgboost

    gpu = launch.device_kind == "GPU" and bool(xgboost.build_info().get("USE_CUDA"))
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
        output = "margin" if margin else "value"
        return np.asarray(booster.inplace_predict(x, predict_type=output, **options))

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
    model, objective, classes = _load_legacy(data)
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


def _from_treelite(model: Any, threads: int) -> Forest:
    from treelite import gtil

    # Treelite rejects more threads than OpenMP's limit, and takes -1 for that limit. The server
    # sets the variable, unless its own environment already limits threads.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if threads >= (int(limit) if limit.isdecimal() else 1):
        threads = -1

    def predict(x: Array) -> Array:
        rows = np.ascontiguousarray(x, model.input_type)
        scores: Array = gtil.predict(model, rows, nthread=threads)
        return scores.reshape(len(x), -1)

    datatype = "FP32" if model.input_type == "float32" else "FP64"
    return Forest(model.num_feature, predict, predict, datatype)


def _treelite(launch: LaunchConfig) -> Forest:
    import treelite

    return _from_treelite(treelite.Model.deserialize(launch.path), launch.threads)


_LOADERS = {"xgboost": _xgboost, "lightgbm": _lightgbm, "treelite": _treelite}


class _Shell:
    handle: bytes


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Shell if module == "xgboost.core" else super().find_class(module, name)


def _unpickled(data: bytes) -> bytes:
    """Return the model in a pickled Booster, in whichever format that XGBoost had."""
    handle = bytes(_Unpickler(io.BytesIO(data)).load().handle)
    if handle.startswith(b'{"'):
        return json.dumps(json.loads(handle)["Model"]).encode()
    if handle.startswith(b"{"):
        return bytes(pickle.loads(data).save_raw())
    if handle.startswith(_SNAPSHOT):
        (size,) = struct.unpack_from("<q", handle, len(_SNAPSHOT))
        return handle[len(_SNAPSHOT) + 8 :][:size]
    return handle


def _load_legacy(data: bytes) -> tuple[Any, str, int]:
    """Read the binary format of SageMaker's older jobs, which XGBoost itself no longer reads.

    Returns Treelite's model of it, its objective, and its number of classes.
    """
    import treelite

    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        model = treelite.frontend.load_xgboost_model_legacy_binary(file.name)
    data = data.removeprefix(b"binf")
    (classes,) = struct.unpack_from("<i", data, 8)
    (size,) = struct.unpack_from("<Q", data, _PARAMETERS)
    return model, data[_PARAMETERS + 8 :][:size].decode(), classes

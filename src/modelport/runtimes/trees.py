"""XGBoost, LightGBM and Treelite files: bare, or as models of Triton's `fil` backend."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

from modelport.core.contract import Host, Launch
from modelport.core.errors import SetupError
from modelport.core.spec import ModelSpec, Signature, TensorSpec, fits
from modelport.core.tensor import Array, Shape, datatype_of
from modelport.runtimes import xgboost_legacy
from modelport.runtimes.arrays import ArrayRuntime
from modelport.runtimes.batches import Arrays
from modelport.runtimes.support import Options, feature_names, reading

INPUT = "input"
_SHAP = "treeshap_output"
_ROW_WISE = "a file of trees holds no code, and scores each row by itself"


def feature_matrix(width: int, datatype: str, columns: tuple[str, ...]) -> TensorSpec:
    """These frameworks take any numbers, so callers need not convert theirs."""
    others = tuple(name for name in ("FP32", "FP64", "INT32", "INT64") if name != datatype)
    return TensorSpec(INPUT, datatype, (-1, width), also=others, columns=columns)


def xgboost_traits(booster: Any) -> dict[str, Any]:
    """What SageMaker's answers depend on."""
    learner = json.loads(booster.save_config())["learner"]
    return _traits(learner["objective"]["name"], int(learner["learner_model_param"]["num_class"]))


def _traits(objective: str, classes: int) -> dict[str, Any]:
    return {"xgboost": {"objective": objective, "classes": classes}}


@dataclass
class Forest:
    width: int
    predict: Callable[[Array], Array]  # what the framework's own `predict` gives
    scores: Callable[[Array], Array]  # the same, but never class numbers
    on_gpu: bool = False
    columns: tuple[str, ...] = ()
    traits: dict[str, Any] = field(default_factory=dict)
    # Shapley values: for each row and class, each feature's contribution and then the bias.
    contributions: Callable[[Array], Array] | None = None


class TreeRuntime(ArrayRuntime):
    def __init__(self, launch: Launch, host: Host) -> None:
        self._bare = launch.bare
        self._configured = any(output["dims"] for output in launch.config["output"])
        self._explains = any(output["name"] == _SHAP for output in launch.config["output"])
        self._shap_dims: Shape = ()
        given = Options(launch, host)
        given.text("model_type")  # the server chose the runtime by it
        self._classifier = given.flag("is_classifier", False) | given.flag("output_class", False)
        self._probabilities = given.flag("predict_proba", False)
        self._threshold = given.number("threshold", 0.5)
        threads = max(given.integer("cpu_nthread", 0), 0) or launch.threads
        given.warn_of_the_rest()
        with reading(launch.path, f"a model of {launch.runtime}"):
            folds = launch.extras.get("folds")
            self._forest = (
                _averaged(launch, threads, folds.split("/"))
                if folds
                else _LOADERS[launch.runtime](launch, threads)
            )
        if launch.kind == "GPU" and not self._forest.on_gpu:
            host.log(
                logging.WARNING,
                f"running on the CPU: this {launch.runtime} cannot predict on a GPU",
            )
        self._example = np.zeros((1, self._forest.width), np.float32)
        self._both_classes = False
        if self._explains and self._forest.contributions is None:
            raise SetupError(
                f"`{_SHAP}` is not supported for a Treelite checkpoint or XGBoost's old binary "
                "format; save the model as XGBoost's JSON or UBJSON, or as LightGBM's text"
            )

    def signature(self, trial: bool) -> Signature:
        if not self._bare:
            inputs = (TensorSpec("input__0", "FP32", (-1, self._forest.width)),)
            # A config may ask a binary classifier for one score or for two; `start` checks that.
            dims = None if self._configured else (-1, self._as_fil(self._example).shape[1])
            outputs = [TensorSpec("output__0", "FP32", dims)]
            outputs += [TensorSpec(_SHAP, "FP32")] if self._explains else []
            return Signature(inputs, tuple(outputs), True, batching_reason=_ROW_WISE)
        result = self._forest.predict(self._example)
        output = TensorSpec("predict", datatype_of(result.dtype), (-1, *result.shape[1:]))
        matrix = feature_matrix(self._forest.width, "FP32", self._forest.columns)
        return Signature(
            (matrix,), (output,), True, traits=self._forest.traits, batching_reason=_ROW_WISE
        )

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        if self._bare or not spec.outputs:
            return
        if self._explains:
            self._shap_dims = self._fit_shap_dims(spec.shape_of(spec.outputs[_SHAP]) or ())
        dims = spec.outputs["output__0"].dims if "output__0" in spec.outputs else None
        self._both_classes = dims is not None and dims[-1:] == (2,)
        width = self._as_fil(self._example).shape[1]
        if dims and dims[-1] not in (-1, width):
            raise SetupError(
                f"its config gives `output__0` dims {list(dims)}, but with these `is_classifier` "
                f"and `predict_proba` parameters it returns {width} a row"
            )

    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        if self._bare:
            return {"predict": self._forest.predict(inputs[INPUT])}
        features = inputs["input__0"]
        outputs = {"output__0": self._as_fil(features)}
        if self._explains and (not wanted or _SHAP in wanted):
            outputs[_SHAP] = self._shap(features).reshape(len(features), *self._shap_dims)
        return outputs

    def _shap(self, features: Array) -> Array:
        assert self._forest.contributions is not None
        return self._forest.contributions(features).astype(np.float32)

    def _fit_shap_dims(self, shape: Shape) -> Shape:
        """The dims of a row. A config may give the classes a dimension, or have them flat."""
        size, width = self._shap(self._example).size, self._forest.width + 1
        own = (size,) if len(shape) == 2 else (size // width, width)
        if not fits(own, shape[1:]):
            expected = [width] if size == width else [size // width, width]
            raise SetupError(
                f"its config gives `{_SHAP}` dims {list(shape[1:])}; expected {expected}, "
                "for each feature and the bias"
            )
        return own

    def _as_fil(self, features: Array) -> Array:
        scores = self._forest.scores(features).reshape(len(features), -1)
        binary = scores.shape[1] == 1
        if self._classifier and not self._probabilities:
            scores = scores > self._threshold if binary else scores.argmax(axis=1, keepdims=True)
        elif self._classifier and binary and self._both_classes:
            scores = np.hstack([1 - scores, scores])
        return scores.astype(np.float32)


def _xgboost(launch: Launch, threads: int) -> Forest:
    import xgboost

    data = Path(launch.path).read_bytes()
    if data[:1] == b"\x80" and data[2:].startswith(b"cxgboost"):
        data = xgboost_legacy.unpickled(data)
    encoding = json.detect_encoding(data)
    if encoding == "utf-8-sig" or data[:2] == b"\xff\xfe":  # JSON that an editor has saved
        data = data.decode(encoding).encode()
    if not data.lstrip().startswith(b"{"):
        return _old_xgboost(data, threads)
    if data.lstrip()[1:].lstrip().startswith(b'"'):  # XGBoost knows JSON by its first two bytes
        data = b"{" + data.lstrip()[1:].lstrip()
    booster: Any = xgboost.Booster({"nthread": threads})
    booster.load_model(bytearray(data))
    gpu = launch.kind == "GPU" and bool(xgboost.build_info().get("USE_CUDA"))
    booster.set_param({"nthread": threads, "device": f"cuda:{launch.gpu}" if gpu else "cpu"})
    learner = json.loads(booster.save_config())["learner"]
    in_place = learner["gradient_booster"]["name"] != "gblinear" and not gpu

    def predict(x: Array, margin: bool = False) -> Array:
        if in_place:
            kind = "margin" if margin else "value"
            return np.asarray(
                booster.inplace_predict(x, predict_type=kind, validate_features=False)
            )
        matrix = xgboost.DMatrix(x)
        return np.asarray(booster.predict(matrix, output_margin=margin, validate_features=False))

    def softmax(x: Array) -> Array:
        margins = predict(x, margin=True)
        powers: Array = np.exp(margins - margins.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers

    def contributions(x: Array) -> Array:
        matrix = xgboost.DMatrix(x)
        return np.asarray(booster.predict(matrix, pred_contribs=True, validate_features=False))

    gives_classes = learner["objective"]["name"] == "multi:softmax"
    scores, names = softmax if gives_classes else predict, feature_names(booster)
    traits = xgboost_traits(booster)
    return Forest(booster.num_features(), predict, scores, gpu, names, traits, contributions)


def _old_xgboost(data: bytes, threads: int) -> Forest:
    model, objective, classes = xgboost_legacy.load(data)
    forest = _from_treelite(model, threads)

    def predict(x: Array) -> Array:
        scores = forest.scores(x)
        if objective == "multi:softmax" and scores.shape[1] > 1:
            return np.asarray(scores.argmax(axis=1), scores.dtype)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    return replace(forest, predict=predict, traits=_traits(objective, classes))


def _averaged(launch: Launch, threads: int, files: list[str]) -> Forest:
    """The folds of SageMaker's cross-validation. Where they give classes, they vote."""
    paths = [str(Path(launch.path).with_name(name)) for name in files]
    folds = [_xgboost(replace(launch, path=path), threads) for path in paths]
    objective = folds[0].traits["xgboost"]["objective"]

    def predict(x: Array) -> Array:
        each = np.stack([fold.predict(x) for fold in folds])
        if objective not in ("multi:softmax", "binary:hinge"):
            return np.asarray(each.mean(axis=0))
        votes = [np.bincount(row).argmax() for row in each.T.astype(int)]
        return np.array(votes, each.dtype)

    return replace(folds[0], predict=predict)


def _lightgbm(launch: Launch, threads: int) -> Forest:
    import lightgbm

    # Read as text: LightGBM finds its trees by byte counts, and aborts on a file with CRLF.
    data = Path(launch.path).read_bytes()
    text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    if "\nend of trees" not in text:
        raise ValueError("it has no `end of trees` line, so it is cut short or of another kind")
    booster = lightgbm.Booster(model_str=text)

    def predict(x: Array) -> Array:
        return np.asarray(booster.predict(x, num_threads=threads))

    def contributions(x: Array) -> Array:
        return np.asarray(booster.predict(x, num_threads=threads, pred_contrib=True))

    width, names = booster.num_feature(), feature_names(booster)
    return Forest(width, predict, predict, columns=names, contributions=contributions)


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
        scores: Array = _treelite_module().gtil.predict(
            model, x.astype(np.float32), nthread=threads
        )
        return scores.reshape(len(x), -1)

    return Forest(model.num_feature, predict, predict)


def _treelite(launch: Launch, threads: int) -> Forest:
    return _from_treelite(_treelite_module().Model.deserialize(launch.path), threads)


_LOADERS = {"xgboost": _xgboost, "lightgbm": _lightgbm, "treelite": _treelite}

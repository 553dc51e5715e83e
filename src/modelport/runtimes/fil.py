"""XGBoost, LightGBM and Treelite files as models of Triton's `fil` backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modelport.core.errors import SetupError
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.core.spec import ModelSpec, Signature, TensorSpec, fits
from modelport.core.tensor import Array, Shape
from modelport.runtimes import forests
from modelport.runtimes.arrays import ArrayRuntime
from modelport.runtimes.batches import Arrays
from modelport.runtimes.support import Options
from modelport.runtimes.tabular.batching import ROW_WISE
from modelport.runtimes.tabular.runtime import TableRuntime

_SHAP = "treeshap_output"


def open_forest(launch: LaunchConfig, host: Host) -> Runtime:
    """Open a file of trees: as a `fil` model in a repository, and otherwise as a table model."""
    return TableRuntime(launch, host) if launch.bare else FilRuntime(launch, host)


class FilRuntime(ArrayRuntime):
    """A forest as that backend runs it: on one matrix of float32, with all of the file's trees."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        self._configured = any(output["dims"] for output in launch.config["output"])
        self._explains = any(output["name"] == _SHAP for output in launch.config["output"])
        self._shap_dims: Shape = ()
        options = Options(launch, host)
        options.text("model_type")  # the server chose the runtime by it
        self._classifier = options.flag("is_classifier") | options.flag("output_class")
        self._probabilities = options.flag("predict_proba")
        self._threshold = options.number("threshold", 0.5)
        threads = max(options.integer("cpu_nthread", 0), 0) or launch.threads
        options.warn_of_the_rest()
        self._forest = forests.load(replace(launch, threads=threads))
        forests.warn_if_on_the_cpu(self._forest, launch, host)
        self._example = np.zeros((1, self._forest.width), np.float32)
        self._both_classes = False
        if self._explains and self._forest.contributions is None:
            raise SetupError(
                f"`{_SHAP}` is not supported for a Treelite checkpoint or XGBoost's old binary "
                "format; save the model as XGBoost's JSON or UBJSON, or as LightGBM's text"
            )

    def signature(self, trial: bool) -> Signature:
        inputs = (TensorSpec("input__0", "FP32", (-1, self._forest.width)),)
        # A config may ask a binary classifier for one score or for two; `start` checks that.
        dims = None if self._configured else (-1, self._as_fil(self._example).shape[1])
        outputs = [TensorSpec("output__0", "FP32", dims)]
        outputs += [TensorSpec(_SHAP, "FP32")] if self._explains else []
        return Signature(inputs, tuple(outputs), True, batching_reason=ROW_WISE)

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        if not spec.outputs:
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
        dims = (size,) if len(shape) == 2 else (size // width, width)
        if not fits(dims, shape[1:]):
            expected = [width] if size == width else [size // width, width]
            raise SetupError(
                f"its config gives `{_SHAP}` dims {list(shape[1:])}; expected {expected}, "
                "for each feature and the bias"
            )
        return dims

    def _as_fil(self, features: Array) -> Array:
        scores = self._forest.scores(features).reshape(len(features), -1)
        binary = scores.shape[1] == 1
        if self._classifier and not self._probabilities:
            scores = scores > self._threshold if binary else scores.argmax(axis=1, keepdims=True)
        elif self._classifier and binary and self._both_classes:
            scores = np.hstack([1 - scores, scores])
        return scores.astype(np.float32)

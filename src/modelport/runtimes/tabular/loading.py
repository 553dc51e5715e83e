"""Open a table model's file with its own library."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.core.errors import SetupError, clip, listing
from modelport.core.runtime import Host, LaunchConfig
from modelport.runtimes import forests
from modelport.runtimes.batches import Arrays
from modelport.runtimes.forests import Forest
from modelport.runtimes.support import reading
from modelport.runtimes.tabular.features import booster_features
from modelport.runtimes.tabular.model import TableModel, booster_schema
from modelport.runtimes.tabular.schema import Feature, unnamed


def load(launch: LaunchConfig, host: Host) -> TableModel:
    if launch.runtime == "catboost":
        with reading(launch.path, "a model of catboost"):
            model = _estimator(_catboost(launch), launch)
        model.estimator = None  # the file holds no code
        return model
    if launch.runtime in ("sklearn", "skops"):
        return _python_object(launch)
    forest = forests.load(launch)
    forests.warn_if_on_the_cpu(forest, launch, host)
    if launch.runtime == "xgboost" and (name := _xgboost_class(launch, forest)):
        import xgboost

        estimator = getattr(xgboost, name)()
        with reading(launch.path, f"an {name}"):
            estimator.load_model(bytearray(forest.booster.save_raw()))
        model = _estimator(estimator, launch)
        model.estimator = None
        return model
    return ForestFile(forest)


def _python_object(launch: LaunchConfig) -> TableModel:
    from modelport.runtimes.tabular import pickles

    sys.path.append(os.path.dirname(launch.path))  # the user's own transformers
    if code := launch.extras.get("code"):
        sys.path.insert(0, code)
    if launch.runtime == "skops":
        with reading(launch.path, "a skops file"):
            loaded, runs_users_code = _skops(launch.path, launch.extras["trusted_types"])
    else:
        with reading(launch.path, "a joblib or pickle file"):
            loaded, runs_users_code = pickles.load(launch.path)
    model: TableModel
    if type(loaded).__module__ == "xgboost.core":
        model = ForestFile(forests.of_xgboost(loaded, launch))
    else:
        model = _estimator(loaded, launch)
    model.runs_users_code = runs_users_code
    return model


def _estimator(loaded: Any, launch: LaunchConfig) -> TableModel:
    from modelport.runtimes.tabular.estimators import EstimatorModel

    if type(loaded).__module__ == "xgboost.sklearn":
        loaded.get_booster().set_param("nthread", launch.threads)
    more = ["transform", launch.extras["default_output"]] if "mlserver" in launch.extras else []
    try:
        return EstimatorModel(loaded, launch.threads, more)
    except SetupError as error:
        raise SetupError(f"{launch.path}: {error}") from None


def _skops(path: str, allowed: list[str]) -> tuple[Any, bool]:
    """The object, and whether it holds a type that may be a user's code."""
    import skops.io

    from modelport.runtimes.tabular import pickles

    untrusted = skops.io.get_untrusted_types(file=path)
    if rejected := [name for name in untrusted if name not in allowed]:
        flags = " ".join(f"--skops-trust {name}" for name in rejected)
        raise SetupError(
            f"{path} holds {clip(listing(rejected), 600)}, which skops does not trust; "
            f"if you do, pass {clip(flags, 1000)}"
        )
    is_users = any(pickles.is_users_code(*name.rsplit(".", 1)) for name in untrusted)
    return skops.io.load(path, trusted=untrusted), is_users


def _catboost(launch: LaunchConfig) -> Any:
    """As the class that fitted it, which decides whether `predict` gives labels."""
    import catboost

    model = catboost.CatBoost().load_model(launch.path)
    name = launch.extras.get("estimator_class") or (
        "CatBoostClassifier" if len(model.classes_) else "CatBoostRegressor"
    )
    return getattr(catboost, name)().load_model(launch.path)


def _xgboost_class(launch: LaunchConfig, forest: forests.Forest) -> str:
    """The estimator that MLflow or MLServer would load the file as, if any."""
    if forest.booster is None:
        return ""
    if name := launch.extras.get("estimator_class", "").rpartition(".")[2]:
        return "" if name == "Booster" else str(name)
    if "mlserver" not in launch.extras or "mlflow_inputs" in launch.extras:
        return ""
    classes = {"classifier": "XGBClassifier", "ranker": "XGBRanker"}
    return classes.get(estimator_type(forest.booster), "XGBRegressor")


class ForestFile(TableModel):
    """A booster's own file. That of an XGBClassifier has `predict_proba` too."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        if forest.booster is None:
            features = [Feature(name, "number") for name in unnamed(forest.width)]
        else:
            features = booster_features.read(forest.booster)
        self.schema = booster_schema(features)
        self.datatype = forest.datatype
        self.xgboost = forest.xgboost
        self.absent_is_missing = forest.xgboost is not None
        if forest.xgboost is not None and estimator_type(forest.booster) == "classifier":
            self.outputs = ("predict", "predict_proba")
            self.classes = range(forest.xgboost["classes"] or 2)

    def predict(self, data: Any, wanted: Sequence[str]) -> Arrays:
        outputs = {"predict": self._forest.predict(data)}
        if "predict_proba" in wanted:
            gives_scores = self._forest.scores is self._forest.predict
            scores = outputs["predict"] if gives_scores else self._forest.scores(data)
            both = np.stack([1 - scores, scores], axis=1) if scores.ndim == 1 else scores
            outputs["predict_proba"] = both
        return outputs


def estimator_type(booster: Any) -> str:
    """`classifier`, `regressor` or `ranker` if one of XGBoost's estimators saved the file."""
    saved = booster is not None and booster.attr("scikit_learn")
    described = json.loads(saved) if saved else {}
    return str(described.get("_estimator_type", ""))

"""A file of XGBoost, LightGBM or Treelite as a table model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtimes.batches import Arrays
from modelport.runtimes.forests import Forest
from modelport.runtimes.tabular.features import booster_features
from modelport.runtimes.tabular.model import TableModel, booster_schema
from modelport.runtimes.tabular.schema import Feature, unnamed


class ForestFile(TableModel):
    """Its `predict` is the booster's. A file of an XGBClassifier has `predict_proba` too."""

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

"""Read a scikit-learn estimator's features, by following each column to the step that uses it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Optional

import numpy as np

from modelport.content import column_names
from modelport.runtimes.tabular.features import booster_features
from modelport.runtimes.tabular.schema import INPUT, Feature, Form, Schema, is_missing, unnamed

# For each column that a step is given: the model's own column that it still is, or None.
Columns = Sequence[Optional[int]]

# Estimators that pass their input on as it is, and the attribute that has its receivers.
_WRAPPERS = {
    **dict.fromkeys(("VotingClassifier", "StackingClassifier"), "estimators_"),
    **dict.fromkeys(("VotingRegressor", "StackingRegressor"), "estimators_"),
    **dict.fromkeys(("OneVsRestClassifier", "OneVsOneClassifier"), "estimators_"),
    **dict.fromkeys(("MultiOutputClassifier", "MultiOutputRegressor"), "estimators_"),
    **dict.fromkeys(("TunedThresholdClassifierCV", "SelfTrainingClassifier"), "estimator_"),
    **dict.fromkeys(("FrozenEstimator", "_CalibratedClassifier"), "estimator"),
    "FixedThresholdClassifier": "estimator_",
    "CalibratedClassifierCV": "calibrated_classifiers_",
    "TransformedTargetRegressor": "regressor_",
}
_INDIFFERENT = ("DummyClassifier", "DummyRegressor", "_ConstantPredictor", "MissingIndicator")


def read(model: Any) -> Schema:
    first = _first_step(model)
    if hasattr(first, "build_analyzer"):
        return Schema([_text(INPUT, first)], is_named=False, form=Form.TEXTS)
    if type(first).__name__ == "DictVectorizer":
        return Schema(_of_dict_vectorizer(first), True, Form.RECORDS, is_open=True)
    names = _names(model)
    if names is None:
        hints = list(_hints(model).values())
        return Schema(hints, is_named=True, form=Form.FRAME, is_open=True)
    walk = _Walk(names)
    walk.use_as_it_is(walk.visit(model, range(len(names))))
    features = walk.features()
    is_named = not column_names.are_numbering(names) or hasattr(first, "feature_names_in_")
    form = Form.FRAME if is_named or any(f.is_coded for f in features) else Form.MATRIX
    by_column = walk.picks_columns or any(f.type not in ("number", "any") for f in features)
    return Schema(features, is_named, form, has_column_inputs=is_named and by_column)


def _first_step(model: Any) -> Any:
    while True:
        inner = _steps(model) or _receivers(model)
        if not inner:
            return model
        model = inner[0]


def _steps(model: Any) -> list[Any]:
    """The steps of a pipeline that a prediction passes; imbalanced-learn's samplers are none."""
    is_pipeline = any(cls.__name__ == "Pipeline" for cls in type(model).__mro__)
    steps = [step for _, step in getattr(model, "steps", ())] if is_pipeline else []
    return [s for s in steps if not (s is None or isinstance(s, str) or hasattr(s, "fit_resample"))]


def _receivers(model: Any) -> list[Any]:
    if "best_estimator_" in getattr(model, "__dict__", ()):
        return [model.best_estimator_]
    if not _is_sklearn(model):
        return []
    if type(model).__name__ == "FeatureUnion":
        return [step for _, step in model.transformer_list if not _is(step, "drop")]
    inner = getattr(model, _WRAPPERS.get(type(model).__name__, ""), [])
    return inner if isinstance(inner, list) else [inner]


def _names(model: Any) -> list[str] | None:
    """Return the names of its columns. None if it has not even kept their number."""
    for source in (model, _first_step(model)):
        if booster_features.library_of(_first_step(source)):
            return [feature.name for feature in booster_features.read(_first_step(source))]
        if (names := getattr(source, "feature_names_in_", None)) is not None:
            return [str(name) for name in names]
    width = getattr(model, "n_features_in_", 0) or getattr(_first_step(model), "n_features_in_", 0)
    return unnamed(int(width)) if width else None


class _Walk:
    """What the steps of one model show of its columns."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._uses: list[list[Feature]] = [[] for _ in names]
        self._imputed: dict[int, Any] = {}  # by column: the value that its imputer fills in for
        self.picks_columns = False

    def features(self) -> list[Feature]:
        features = []
        for at, (name, uses) in enumerate(zip(self._names, self._uses)):
            feature = replace(max(uses, key=_knowledge, default=Feature("", required=False)))
            if at in self._imputed and feature.missing is not None:
                feature.missing = self._imputed[at]
            feature.name = name
            features.append(feature)
        return features

    def visit(self, step: Any, columns: Columns) -> Columns:
        """Note how a step uses its columns. Returns those that it gives out unchanged."""
        name = type(step).__name__
        if _is(step, "drop") or all(column is None for column in columns):
            return ()
        if _is(step, "passthrough") or (name == "FunctionTransformer" and step.func is None):
            return columns
        if steps := _steps(step):
            return self._visit_pipeline(steps, columns)
        if receivers := _receivers(step):
            for receiver in receivers:
                self.use_as_it_is(self.visit(receiver, columns))
        elif booster_features.library_of(step):
            self._use(columns, booster_features.read(step))
        elif _is_opaque(step):
            self._visit_users_step([step], columns)
        elif hasattr(step, "transformers_"):
            return self._visit_column_transformer(step, columns)
        elif name == "SimpleImputer":
            return self._visit_imputer(step, columns)
        elif name.startswith("Bagging"):
            for member, chosen in zip(step.estimators_, step.estimators_features_):
                self.visit(member, [columns[at] for at in chosen])
        else:
            self.picks_columns |= hasattr(step, "categories_")
            self._use(columns, _features_of_step(step, len(columns)))
        return ()

    def use_as_it_is(self, columns: Columns) -> None:
        self._use(columns, [Feature("") for _ in columns])

    def _use(self, columns: Columns, features: list[Feature]) -> None:
        for column, feature in zip(columns, features):
            if column is not None:
                self._uses[column].append(feature)

    def _visit_pipeline(self, steps: list[Any], columns: Columns) -> Columns:
        for at, step in enumerate(steps):
            if _is_opaque(step):
                self._visit_users_step(steps[at:], columns)
                return ()
            columns = self.visit(step, columns)
        return columns

    def _visit_users_step(self, steps: list[Any], columns: Columns) -> None:
        """Note what later steps have seen only as hints, since a user's step may do anything."""
        hints = {name: hint for step in steps[::-1] for name, hint in _hints(step).items()}
        names = [self._names[at] if at is not None else "" for at in columns]
        if not hints and steps[1:] and len(following := read(steps[1]).features) == len(names):
            hints = {name: _as_hint(feature) for name, feature in zip(names, following)}
        self._use(columns, [hints.get(name) or Feature("") for name in names])

    def _visit_column_transformer(self, step: Any, columns: Columns) -> Columns:
        self.picks_columns = True
        spans = step.output_indices_
        outputs: list[int | None] = [None] * max(span.stop for span in spans.values())
        for key, inner, _ in step.transformers_:
            indices = step._transformer_to_input_indices[key]
            unchanged = self.visit(inner, [columns[i] for i in indices])
            for at, column in zip(range(spans[key].start, spans[key].stop), unchanged):
                outputs[at] = column
        return outputs

    def _visit_imputer(self, step: Any, columns: Columns) -> Columns:
        """Visit an imputer, which by default drops a column that had no value at all."""
        outputs = []
        for column, filler in zip(columns, step.statistics_):
            if column is not None and is_missing(step.missing_values):
                self._imputed.setdefault(column, step.missing_values)
            if step.statistics_.dtype.kind == "f" or step._fit_dtype.kind != "O":
                self._use([column], [Feature("", "number")])
            elif isinstance(filler, str) and step.strategy != "constant":
                self._use([column], [Feature("", "text")])
            else:
                self._use([column], [Feature("", required=False)])
            if step.keep_empty_features or not is_missing(filler):
                outputs.append(column)
        return outputs


def _knowledge(feature: Feature) -> tuple[bool, ...]:
    """Rank a use of a column. The one that says the most decides the column's type."""
    is_known = feature.type != "any"
    return (
        is_known and feature.is_coded,
        is_known and bool(feature.categories),
        feature.type not in ("any", "number"),
        feature.required,
        not is_known,  # a user's step may tell 1 from 1.0
    )


def _features_of_step(step: Any, width: int) -> list[Feature]:
    """Return the features of one of scikit-learn's own steps that holds no other."""
    if hasattr(step, "build_analyzer"):
        return [_text("", step)]
    if type(step).__name__ in _INDIFFERENT:
        return [Feature("") for _ in range(width)]
    if isinstance(getattr(step, "categories_", None), list):
        return [_encoded(step, values) for values in step.categories_]
    features = [Feature("", "number") for _ in range(width)]
    if getattr(step, "_preprocessor", None) is not None:  # of HistGradientBoosting
        encoder = step._preprocessor.named_transformers_["encoder"]
        for at, values in zip(np.flatnonzero(step.is_categorical_), encoder.categories_):
            features[at] = _encoded(encoder, values)
    return features


def _encoded(encoder: Any, values: Any) -> Feature:
    feature = Feature("", takes_unknown=getattr(encoder, "handle_unknown", "") != "error")
    feature.learn_categories(list(values) if values.dtype.kind in "OM" else values.tolist())
    if feature.type in ("number", "integer", "boolean", "datetime") and values.dtype == object:
        feature.dtype = object  # or the encoder would look for NaN among objects, and fail
    elif values.dtype == np.float32:
        feature.dtype = np.float32  # in which 0.1 is another category than in float64
    return feature


def _text(name: str, vectorizer: Any) -> Feature:
    words = list(islice(getattr(vectorizer, "vocabulary_", ()), 64)) or ["a", "good", "film"]
    return Feature(name, "text", words=[str(word) for word in words])


def _of_dict_vectorizer(step: Any) -> list[Feature]:
    features: dict[str, Feature] = {}
    for name, has_value, value in (str(n).partition(step.separator) for n in step.feature_names_):
        features.setdefault(name, Feature(name)).categories += [value] if has_value else []
    return list(features.values())


def _hints(model: Any) -> dict[str, Feature]:
    """By name: the columns that the fitted steps inside it have seen. Earlier steps count first."""
    hints: dict[str, Feature] = {}
    for step in _fitted_parts(model, set()):
        for feature in read(step).features:
            if not hints.setdefault(feature.name, _as_hint(feature)).categories:
                hints[feature.name] = _as_hint(feature)
    return hints


def _fitted_parts(item: Any, seen: set[int]) -> Iterator[Any]:
    """The libraries' own steps that were fitted on named columns, also inside a user's class."""
    if id(item) in seen or isinstance(item, type):
        return
    seen.add(id(item))
    if inner := _steps(item) or _receivers(item):
        parts = inner
    elif _is_sklearn(item) or booster_features.library_of(item):
        is_booster = bool(booster_features.library_of(item)) and _is_fitted_booster(item)
        if is_booster or (hasattr(item, "feature_names_in_") and not _is_opaque(item)):
            yield item
        return
    elif isinstance(item, (dict, list, tuple)):
        parts = list(islice(item.values() if isinstance(item, dict) else item, 1000))
    elif hasattr(item, "transform") or hasattr(item, "predict"):
        parts = list(getattr(item, "__dict__", {}).values())
    else:
        return
    for part in parts:
        yield from _fitted_parts(part, seen)


def _is_fitted_booster(model: Any) -> bool:
    for method in ("is_fitted", "__sklearn_is_fitted__"):
        if hasattr(model, method):
            return bool(getattr(model, method)())
    return type(model).__name__ == "Booster"


def _as_hint(feature: Feature) -> Feature:
    hint = Feature(feature.name, categories=feature.categories)
    return replace(hint, missing=feature.missing, is_coded=feature.is_coded)


def _is_opaque(step: Any) -> bool:
    """Whether it is a user's own step, or one of a library that we cannot look into."""
    if type(step).__name__ == "FunctionTransformer":
        return not isinstance(step.func, (np.ufunc, type(None)))
    is_known = _is_sklearn(step) or booster_features.library_of(step)
    return not (is_known or isinstance(step, str) or _steps(step) or _receivers(step))


def _is_sklearn(step: Any) -> bool:
    return type(step).__module__.startswith("sklearn.")


def _is(step: Any, word: str) -> bool:
    return isinstance(step, str) and step == word

"""Tell from the classes of an estimator, and of everything inside it, that rows are independent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from modelport.runtimes.independence.verdict import UnprovenError

# Packages of scikit-learn, in which every estimator predicts or transforms each row by itself.
_PACKAGES = """
    calibration compose cross_decomposition discriminant_analysis ensemble feature_selection
    gaussian_process isotonic kernel_approximation kernel_ridge linear_model mixture model_selection
    multiclass multioutput naive_bayes pipeline preprocessing random_projection svm tree frozen
""".split()  # noqa: SIM905
# Those that do so in its other packages. NMF and IterativeImputer are among those that do not.
_CLASSES = """
    BisectingKMeans KMeans MiniBatchKMeans FactorAnalysis FastICA IncrementalPCA KernelPCA PCA
    TruncatedSVD LatentDirichletAllocation CountVectorizer HashingVectorizer TfidfTransformer
    TfidfVectorizer KNNImputer MissingIndicator SimpleImputer KNeighborsClassifier
    KNeighborsRegressor LocalOutlierFactor NearestCentroid RadiusNeighborsClassifier
    RadiusNeighborsRegressor MLPClassifier MLPRegressor DummyClassifier DummyRegressor
    EllipticEnvelope
""".split()  # noqa: SIM905
# These hold only their own trees, and may have a user's function that only training calls.
_FORESTS = (
    "xgboost.core.Booster",
    "xgboost.sklearn.XGB",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBM",
    "catboost.core.CatBoost",
    "sklearn.ensemble._hist_gradient_boosting.gradient_boosting.",
)
# Attributes that only fitting uses.
_FITTING = frozenset(
    """
    cv cv_results_ param_grid param_distributions refit score_func scorer_ scoring memory
    importance_getter transformers _columns feature_names_out dtype best_params_ _kmeans_single
    """.split()  # noqa: SIM905
)
_DATA = (str, bytes, int, float, type(None), np.generic, slice, range)
_DATA_LIBRARIES = ("numpy", "scipy", "pandas", "re")


def check(model: Any) -> None:
    """Raise UnprovenError if it holds any step or function that is not known to be row-wise.

    A user's subclass counts as unknown, since it may override anything.
    """
    pending, seen = [model], set()
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            parts = list(_parts(item))
            if others := {cls for cls in set(map(type, parts)) if not issubclass(cls, _DATA)}:
                pending += [part for part in parts if type(part) in others]


def _parts(item: Any) -> Iterable[Any]:
    """What the item holds that may take part in a prediction."""
    cls = type(item)
    name = f"{cls.__module__}.{cls.__name__}"
    if isinstance(item, dict):
        return item.values()
    if cls in (list, tuple, set, frozenset):
        return list(item)
    if cls is np.ndarray:
        return item.flat if item.dtype == object else ()
    if cls is type and issubclass(item, _DATA):
        return ()
    if name.startswith(_FORESTS) or (cls is np.ufunc and item.signature is None):
        return ()
    library, _, inside = cls.__module__.partition(".")
    if library in _DATA_LIBRARIES and (library == "scipy" or not callable(item)):
        return ()
    if library != "sklearn":
        raise _unknown(item)
    if not (hasattr(item, "fit") and hasattr(item, "get_params")):  # a tree's nodes, a kernel
        return getattr(item, "__dict__", {}).values()
    if inside.partition(".")[0] not in _PACKAGES and cls.__name__ not in _CLASSES:
        raise _unknown(item)
    if cls.__name__ == "FunctionTransformer" and not isinstance(item.func, (np.ufunc, type(None))):
        raise _unknown(item.func)
    return [value for key, value in vars(item).items() if key not in _FITTING]


def _unknown(item: Any) -> UnprovenError:
    name = getattr(item, "__name__", type(item).__name__)
    return UnprovenError(f"it uses `{name}`, which is not known to keep rows independent")

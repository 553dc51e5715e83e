"""Imported by a fork server where scikit-learn models come and go in numbers.

Each worker would otherwise do all this itself, in its own time and memory (benchmark `on_demand`).
"""

import importlib
import io

import joblib
import numpy as np

_PACKAGES = """
    cluster compose decomposition ensemble feature_extraction.text feature_selection impute
    linear_model model_selection multiclass naive_bayes neighbors neural_network pipeline
    preprocessing svm tree
"""


def _preload() -> None:
    packages = {name: importlib.import_module(f"sklearn.{name}") for name in _PACKAGES.split()}
    # The first prediction fills many caches. A tree starts no thread, so forking stays safe.
    rows, file = np.eye(2), io.BytesIO()
    joblib.dump(packages["tree"].DecisionTreeRegressor().fit(rows, rows[0]), file)
    file.seek(0)
    joblib.load(file).predict(rows)


_preload()

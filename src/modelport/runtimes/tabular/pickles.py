"""Load a joblib or pickle file, and tell whether it holds any code of a user's."""

from __future__ import annotations

import sys
from typing import Any

import joblib

# The frameworks, and the libraries whose containers and values their models hold.
_LIBRARIES = frozenset(
    """
    sklearn xgboost lightgbm catboost _catboost numpy scipy pandas pyarrow joblib dateutil pytz
    builtins __builtin__ copyreg copy_reg _codecs collections datetime decimal functools pathlib re
    zoneinfo _loss
    """.split()  # noqa: SIM905
)
_RUN_ANY_CODE = ("eval", "exec", "compile", "__import__")


def load(path: str) -> tuple[Any, bool]:
    """Return the object, and whether the file names a class or function of any other library."""
    names: set[tuple[str, str]] = set()

    # joblib reads an array of objects with an unpickler of its own, which only this hook sees too.
    def hook(event: str, arguments: Any) -> None:
        if event == "pickle.find_class":
            names.add(arguments)

    sys.addaudithook(hook)
    model = joblib.load(path)
    return model, any(is_users_code(module, name) for module, name in list(names))


def is_users_code(module: str, name: str) -> bool:
    return module.partition(".")[0] not in _LIBRARIES or name in _RUN_ANY_CODE

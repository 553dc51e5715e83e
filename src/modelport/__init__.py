"""modelport: one model server for the models and clients that you already have.

The names here are public, as are the `modelport` command, its routes, and the plain model class.
Every submodule is private. Each name is imported when it is first used, since workers import this
file too, and the command's `--help` should not wait for the engine.
"""

import importlib
from typing import TYPE_CHECKING

from modelport import compiled as _compiled_form

if TYPE_CHECKING:
    from modelport.api.errors import (
        AlreadyExistsError,
        CancelledError,
        DeadlineExceededError,
        Error,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        UnavailableError,
        UnsupportedError,
    )
    from modelport.api.server import Server
    from modelport.api.streams import Stream
    from modelport.api.values import BatchProperties, InstanceKind, Result, TransactionProperties

_IS_COMPILED = _compiled_form.install()

__version__ = "0.1.0"
__all__ = [
    "AlreadyExistsError",
    "BatchProperties",
    "CancelledError",
    "DeadlineExceededError",
    "Error",
    "InstanceKind",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "Result",
    "Server",
    "Stream",
    "TransactionProperties",
    "UnavailableError",
    "UnsupportedError",
    "__version__",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    default = "errors" if name.endswith("Error") else "values"
    module = {"Server": "server", "Stream": "streams"}.get(name, default)
    return getattr(importlib.import_module(f"{__name__}.api.{module}"), name)


def __dir__() -> list[str]:
    return __all__

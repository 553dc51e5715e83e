"""Find the function or class that an archive names as its handler."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from modelport.compat.ts import torch_handler
from modelport.compat.ts.utils.util import list_classes_from_module
from modelport.core.errors import SetupError, listing
from modelport.runtimes import user_code

_BUILT_IN = ("image_classifier", "image_segmenter", "object_detector", "text_classifier")


def load(handler: str, folder: Path, context: Any) -> Callable[[Any, Any], Any]:
    """Import and initialize a handler, `MODULE` or `MODULE:FUNCTION`, and return what to call."""
    location, _, function = handler.partition(":")
    module = _import(location, folder)
    entry = getattr(module, function or "handle", None)
    if callable(entry) and not isinstance(entry, type):
        user_code.resolve(entry(None, context))
        return entry  # type: ignore[no-any-return]
    instance = (entry or _handler_class(module, function))()
    handle: Callable[[Any, Any], Any] = instance.handle  # as in TorchServe, before `initialize`
    if hasattr(instance, "initialize"):
        user_code.resolve(instance.initialize(context))
    return handle


def is_built_in(handle: Callable[[Any, Any], Any]) -> bool:
    """Whether what `load` gave belongs to one of our own handlers, and not to a subclass."""
    handler = getattr(handle, "__self__", None)
    return type(handler).__module__.startswith(torch_handler.__name__ + ".")


def _import(location: str, folder: Path) -> ModuleType:
    """Import from the archive, else from beside the path that was given, else from `sys.path`."""
    directory, _, name = location.removesuffix(".py").rpartition("/")
    for path in (folder / f"{name}.py", folder / directory / f"{name}.py"):
        if path.is_file():
            return user_code.import_file(path, first=True)
    built_in = f"ts.torch_handler.{name}"
    try:
        if name not in _BUILT_IN and importlib.util.find_spec(name):
            return importlib.import_module(name)
        return importlib.import_module(built_in)
    except ModuleNotFoundError as error:
        if name in _BUILT_IN and error.name == built_in:
            raise SetupError(str(error)) from None
        if error.name not in (built_in, name.partition(".")[0], built_in.rpartition(".")[0]):
            raise
    raise SetupError(
        f"its handler `{location}` is not in the archive, nor on PYTHONPATH; "
        f"the built-in ones are {listing(_BUILT_IN[:3])}"
    )


def _handler_class(module: ModuleType, function: str) -> Any:
    """TorchServe takes a module's only class. Here helpers and base classes may stand beside it."""
    able = [cls for cls in list_classes_from_module(module) if hasattr(cls, "handle")]
    last = [cls for cls in able if not any(cls in other.__mro__[1:] for other in able)]
    if len(last) == 1:
        return last[0]
    file = os.path.basename(module.__file__ or module.__name__)
    if last:
        names = listing(cls.__name__ for cls in last)
        raise SetupError(
            f"{file} has the handlers {names}; name one, as `{file}:{last[0].__name__}`"
        )
    raise SetupError(
        f"{file} has neither a function `{function or 'handle'}` nor a class with a method `handle`"
    )


def enter(folder: Path, hidden_variables: str) -> None:
    """Make the process what a handler finds under TorchServe."""
    for name in list(os.environ) if hidden_variables else ():
        if re.fullmatch(hidden_variables, name):
            del os.environ[name]
    os.chdir(folder)
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(folder)])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    user_code.never_cache(folder)
    sys.path.insert(0, str(folder))
    logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")

"""Import a user's Python file, and run its coroutines."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Awaitable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


def import_file(path: Path) -> ModuleType:
    """The module takes the file's stem, as pickles expect, unless another module has that name."""
    name = path.stem
    if not name.isidentifier() or name in sys.modules or importlib.util.find_spec(name):
        name = "modelport_model"
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def resolve(result: Any) -> Any:
    """What a user's function gave, awaited if need be."""
    return schedule(result).result() if inspect.isawaitable(result) else result


def schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    import asyncio

    async def wait() -> Any:
        try:
            return await awaitable
        except (
            SystemExit,
            asyncio.CancelledError,
        ) as error:  # either would end more than this call
            raise RuntimeError(repr(error)) from error

    return asyncio.run_coroutine_threadsafe(wait(), _loop())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for the worker's life, which runs a model's own tasks between requests too."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="model-loop", daemon=True).start()
    return loop

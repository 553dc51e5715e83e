"""Import a user's Python file, and run its coroutines."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
import threading
from collections.abc import Awaitable, Generator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


_INSTALLED = re.compile(r"/lib(64)?/python3[.0-9t]*(/|$)")  # an environment inside the folder


class _FreshLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def never_cache(folder: Path) -> None:
    """Compile the Python files under `folder` at each import.

    Python trusts cached bytecode while a file's size and second of change stay the same, so a
    reload could otherwise run the old code.
    """
    finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(path: str) -> Any:
        if not Path(path).is_relative_to(folder) or _INSTALLED.search(path):
            raise ImportError(path)
        return finder(path)

    sys.path_hooks.insert(0, hook)


def import_file(path: Path, first: bool = False) -> ModuleType:
    """Import a file under its stem, as pickles expect, unless another module has that name.

    With `first`, the modules beside it come before those that are installed.
    """
    name = path.stem
    is_free = name.isidentifier() and name not in sys.modules
    if not is_free or (not first and importlib.util.find_spec(name)):
        name = "modelport_model"
    never_cache(path.parent)
    sys.path.insert(0 if first else len(sys.path), str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path, loader=_FreshLoader(name, str(path)))
    assert spec
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def resolve(result: Any) -> Any:
    """What a user's function gave, awaited if need be."""
    return schedule(result).result() if inspect.isawaitable(result) else result


def items(generator: Any) -> Generator[Any, None, None]:
    """A generator's items, whether it is async or not. Closing this closes it."""
    if not inspect.isasyncgen(generator):
        yield from generator
        return
    try:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield resolve(generator.__anext__())
    finally:
        resolve(generator.aclose())


def schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    import asyncio

    async def wait() -> Any:
        try:
            return await awaitable
        except (SystemExit, asyncio.CancelledError) as error:  # each would end more than this call
            raise RuntimeError(repr(error)) from error

    return asyncio.run_coroutine_threadsafe(wait(), _loop())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for the worker's life, which runs a model's own tasks between requests too."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="model-loop", daemon=True).start()
    return loop

"""Have Python read a model's edited files from copies of what they were when it loaded.

Every path stays the same, so whatever the model writes goes to its own folder.
"""

from __future__ import annotations

import builtins
import importlib.util
import io
import os
import sys
import tokenize
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Callable, Optional

CopyOf = Callable[[Any], Optional[str]]  # the copy to read in the place of a file, if there is one


def install(paths: Collection[str], copy_of: CopyOf) -> None:
    """Redirect `open` and imports, for the rest of this process's life."""
    real_open, real_get_data = io.open, SourceFileLoader.get_data
    real_get_code = SourceFileLoader.get_code

    def restoring_open(file: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
        copy = copy_of(file) if set(mode).isdisjoint("wax+") else None
        return real_open(copy or file, mode, *more, **named)

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        return real_get_data(loader, copy_of(path) or path)

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """Cached bytecode belongs to the edited source, and is neither read nor written."""
        if copy_of(loader.path) is None:
            return real_get_code(loader, name)
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

    for owner, name, replacement in (
        (builtins, "open", restoring_open),
        (io, "open", restoring_open),
        (tokenize, "_builtin_open", restoring_open),  # for tracebacks and `inspect.getsource`
        (SourceFileLoader, "get_data", get_data),
        (SourceFileLoader, "get_code", get_code),
    ):
        setattr(owner, name, replacement)
    sys.meta_path.append(_DeletedModules(paths, copy_of))


class _DeletedModules:
    """The import system's last finder, for modules that only their copies are left of."""

    def __init__(self, paths: Collection[str], copy_of: CopyOf) -> None:
        self._paths = paths
        self._copy_of = copy_of

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        for folder in sys.path if path is None else path:
            stem = os.path.join(folder, name.rpartition(".")[2])
            for source in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if self._copy_of(source):
                    return importlib.util.spec_from_file_location(name, source)
            if any(path.startswith(stem + os.sep) for path in self._paths):
                package = ModuleSpec(name, None, is_package=True)  # it had no `__init__.py`
                package.submodule_search_locations = [stem]
                return package
        return None

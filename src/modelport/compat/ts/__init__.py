"""What handlers import from TorchServe. `provide` gives it the name `ts`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

__version__ = "0.12.0"  # the TorchServe that it stands in for

_NEED_TORCHTEXT = ("ts.torch_handler.text_classifier", "ts.torch_handler.text_handler")


class _Alias:
    """A finder of `ts.X` as our own module `X`, so that each class exists once under both names."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.partition(".")[0] != "ts":
            return None
        if name in _NEED_TORCHTEXT:
            raise ModuleNotFoundError(
                f"`{name}` needs torchtext, which is discontinued; tokenize in a handler of your "
                "own, as a subclass of BaseHandler",
                name=name,
            )
        if importlib.util.find_spec(__name__ + name[2:]) is None:
            raise ModuleNotFoundError(f"modelport's `ts` package has no `{name}`", name=name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(__name__ + module.__name__[2:])


def provide() -> None:
    """Make `ts` importable, ahead of an installed TorchServe, and in spawned processes too."""
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Alias())
        sys.path.insert(0, str(Path(__file__).parents[1] / "spawned"))

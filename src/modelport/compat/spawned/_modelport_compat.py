"""Reach `modelport.compat` from a process that a model spawned. Its Python may lack modelport."""

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType


def load(name: str) -> ModuleType:
    if "modelport" not in sys.modules:
        runpy.run_path(str(Path(__file__).parents[2] / "worker" / "boot.py"))["provide_package"]()
    return importlib.import_module(f"modelport.compat.{name}")

"""What a process that a model spawns finds under this name. Its Python may lack modelport."""

import importlib
import runpy
import sys
from pathlib import Path

if "modelport" not in sys.modules:
    runpy.run_path(str(Path(__file__).parents[2] / "worker" / "boot.py"))["provide_package"]()
sys.modules[__name__] = importlib.import_module("modelport.compat.triton_python_backend_utils")

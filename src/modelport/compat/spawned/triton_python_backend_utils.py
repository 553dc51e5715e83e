"""What a process that a model spawns finds under this name."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("_modelport_compat").load(__name__)

"""What a process that a handler spawns finds under this name."""

import importlib
import sys

package = importlib.import_module("_modelport_compat").load("ts")
package.provide()
sys.modules[__name__] = package

"""The version of TorchServe that this package stands in for."""

from modelport.compat.ts import __version__

__all__ = ["__version__"]

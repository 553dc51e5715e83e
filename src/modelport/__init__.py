"""modelport: one model server for the models and clients that you already have.

Every submodule is private. The public surface is the `modelport` command, its routes, and the
plain model class described in docs/python-models.md.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"

"""Plain Python classes with `load` and `predict`; see docs/python-models.md."""

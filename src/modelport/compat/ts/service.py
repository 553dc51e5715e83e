"""Older handlers import the exception from here."""

from modelport.compat.ts.utils.util import PredictionException

__all__ = ["PredictionException"]

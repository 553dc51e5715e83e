"""Older handlers import the exception from here."""

from __future__ import annotations

from modelport.compat.ts.utils.util import PredictionException

__all__ = ["PredictionException"]

"""Nested lists as arrays, in memory that follows their size.

numpy pads every text in an array to the longest, so one long text among thousands of short ones
would take a gigabyte. Texts are therefore kept as objects.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from modelport.core.tensor import Array

_MAX_DEPTH = 64  # of an array in numpy
# Padded texts may take this many characters, or this many times their own.
_SMALL, _MAX_GROWTH = 1 << 20, 8


def as_array(value: Any) -> Array:
    """As `np.asarray`, but lists that hold any text give an array of objects.

    Raises ValueError if the lists differ in length or depth.
    """
    if isinstance(value, np.ndarray) or not _holds_text(value):
        return np.asarray(value)
    array = np.array(value, dtype=object)
    if any(issubclass(cls, (list, tuple, np.ndarray)) for cls in set(map(type, array.flat))):
        raise ValueError("the lists differ in length or depth")
    return array


def is_text(array: Array) -> bool:
    """Whether it is an array of objects that numpy, left to itself, would have made text."""
    types = set(map(type, array.flat)) if array.dtype == object else set()
    scalars = all(issubclass(cls, (str, bytes, int, float, np.generic)) for cls in types)
    return scalars and any(issubclass(cls, (str, bytes)) for cls in types)


def padded(array: Array) -> Array | None:
    """An array that `is_text` in numpy's own text type, or None if that would be far larger."""
    lengths = [len(item) if isinstance(item, (str, bytes)) else 32 for item in array.flat]
    if len(lengths) * max(lengths) > max(_SMALL, _MAX_GROWTH * sum(lengths)):
        return None
    return np.array(array.tolist())


def _holds_text(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, (list, tuple)):
                below += () if _are_numbers(item) else item
            elif isinstance(item, (str, bytes)) or (
                isinstance(item, np.ndarray) and item.dtype.kind in "SU"
            ):
                return True
        if not below:
            break
        level = below
    return False


def _are_numbers(items: Any) -> bool:
    """Whether all are numbers. Adding them up is five times as fast as checking each type."""
    if items and type(items[0]) in (int, float):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return type(sum(items)) in (int, float)
    return False

"""Booleans, sizes and durations, as people write them."""

from __future__ import annotations

import re

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(i?b?)|b?)")
_SECONDS = re.compile(r"([0-9]{1,18}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?")
_LONGEST = 1e9
_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def boolean(text: str) -> bool | None:
    """By Triton's spellings. Each parser here returns None for text that it cannot read."""
    return _BOOLEANS.get(text.strip().lower())


def size(text: str) -> int | None:
    """`GB` is a power of ten. `GiB` is one of two, and so is `G`, as it is to Docker."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        return None
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def seconds(text: str) -> float | None:
    match = _SECONDS.fullmatch(text.strip().lower())
    return min(float(match[0]), _LONGEST) if match else None

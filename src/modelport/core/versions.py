"""A model's version as a request gives it: a number, or for MLServer's models any text."""

from __future__ import annotations

from typing import Union

Version = Union[int, str]


def parse(text: str) -> Version:
    """A number only where that is written the same, since `01` and `1` may be two versions."""
    return int(text) if is_number(text) and (text == "0" or text[0] != "0") else text


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 18

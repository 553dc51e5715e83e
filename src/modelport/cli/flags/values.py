"""The parsers of flags' values."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from math import inf

from modelport.core import units


def not_off(text: str) -> bool:
    return units.boolean(text) is not False


def boolean(text: str) -> bool:
    if (value := units.boolean(text)) is None:
        raise ArgumentTypeError(f"expected true or false, not {text!r}")
    return value


def integer(min_value: int, max_value: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[0-9]+", text) and min_value <= int(text) <= (max_value or inf)):
            span = f"from {min_value} to {max_value}" if max_value else f"of {min_value} or more"
            raise ArgumentTypeError(f"expected a whole number {span}, not {text!r}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    if (value := units.seconds(text)) is None:
        raise ArgumentTypeError(f"expected a number of seconds, not {text!r}")
    return value


def duration(text: str) -> float:
    """Parse `50ms` or `2s` into seconds. A bare number is seconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?(us|ms|s|m)?", text.strip().lower())
    if not match or not float(match[1]):
        raise ArgumentTypeError(f"expected a time such as 50ms or 2s, not {text!r}")
    return float(match[1]) * {"us": 1e-6, "ms": 1e-3, "m": 60}.get(match[2], 1)


def port_range(text: str) -> str:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= 65535:
        raise ArgumentTypeError(f"expected ports as FIRST-LAST, not {text!r}")
    return text


def device(text: str) -> str:
    name = text.lower().replace("cuda", "gpu")
    if not re.fullmatch(r"auto|cpu|gpu(:[0-9]{1,4})?", name):
        raise ArgumentTypeError(f"expected auto, cpu, gpu or gpu:N, not {text!r}")
    return name


def level(text: str) -> int:
    """Parse a verbosity. Triton takes a boolean here too."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else int(not_off(text))

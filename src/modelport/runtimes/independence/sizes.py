"""Symbolic sizes of dimensions: products of unknowns, one of which is the number of rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Union

from modelport.runtimes.independence.verdict import DependentError

_ROWS = "rows"
_NUMBERS = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    """`factor` times each unknown to its power.

    A dimension that holds the rows may have been merged with others. `outer` is then the size of
    those that lie outside the rows in memory, as time does when [time, rows] is flattened.
    """

    factor: Fraction
    powers: frozenset[tuple[str, int]]
    outer: Size = 1

    # A transformer's graph asks for these thousands of times, and a Fraction is slow to hash.
    @cached_property
    def power_of_rows(self) -> int:
        return dict(self.powers).get(_ROWS, 0)

    def __hash__(self) -> int:
        return hash(self.powers)


Size = Union[int, Symbolic]


def _symbol(name: str) -> Symbolic:
    return Symbolic(Fraction(1), frozenset({(name, 1)}))


ROWS = _symbol(_ROWS)


def unknown() -> Symbolic:
    """A new number that does not depend on the batch. It may be negative."""
    return _symbol(f"number {next(_NUMBERS)}")


def length() -> Symbolic:
    """A new size of a dimension, which does not depend on the batch."""
    return _symbol(f"length {next(_NUMBERS)}")


@lru_cache(maxsize=4096)
def derived_length(*key: Hashable) -> Symbolic:
    """A `length` that is the same wherever it has the same derivation."""
    return length()


def power_of_rows(size: Size) -> int:
    return 0 if isinstance(size, int) else size.power_of_rows


def has_rows(size: Size) -> bool:
    return power_of_rows(size) != 0


def without_rows(size: Size) -> Size:
    """Return the size, or raise if it depends on the number of rows."""
    if has_rows(size):
        raise DependentError("computes with the number of rows")
    return size


def is_whole(size: Size) -> bool:
    """Whether it is an integer whatever its unknowns are."""
    if isinstance(size, int):
        return True
    return size.factor.denominator == 1 and all(power > 0 for _, power in size.powers)


def as_number(size: Size) -> Size:
    """A dimension's size, without its layout."""
    return size if isinstance(size, int) else replace(size, outer=1)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = _combine(result, size, 1)
    return result


def quotient(a: Size, b: Size) -> Size:
    """The exact quotient, which may not be whole."""
    return _combine(a, b, -1)


def compute(operation: str, a: Size, b: Size) -> Size:
    """The integer result of `add`, `sub`, `mul`, `div` or `eq`."""
    if operation == "mul":
        return product([a, b])
    if operation == "div" and is_whole(exact := quotient(a, b)):
        return exact
    if operation in ("add", "sub") and b == 0:
        return a
    if operation == "eq" and a == b:
        return 1
    if isinstance(a, int) and isinstance(b, int) and (operation != "div" or min(a, b) > 0):
        return {"add": a + b, "sub": a - b, "div": a // (b or 1), "eq": 0}[operation]
    if operation == "eq" and isinstance(b, int) and b < 0 and _is_never_negative(a):
        return 0  # as exporters look for a -1 in the shape that `expand` is given
    without_rows(a)
    without_rows(b)
    if operation != "sub" and _is_never_negative(a) and _is_never_negative(b):
        return derived_length(operation, a, b)
    return unknown()


def _is_never_negative(size: Size) -> bool:
    if isinstance(size, int):
        return size >= 0
    return size.factor >= 0 and not any(name.startswith("number") for name, _ in size.powers)


@lru_cache(maxsize=4096, typed=True)
def _combine(a: Size, b: Size, sign: int) -> Size:
    if isinstance(a, int) and isinstance(b, int) and sign > 0:
        return a * b
    factor, powers = Fraction(1), Counter[str]()
    for size, exponent in ((a, 1), (b, sign)):
        factor *= (Fraction(size) if isinstance(size, int) else size.factor) ** exponent
        for name, power in () if isinstance(size, int) else size.powers:
            powers[name] += power * exponent
    left = frozenset(item for item in powers.items() if item[1] and factor)
    return Symbolic(factor, left) if left or factor.denominator != 1 else int(factor)

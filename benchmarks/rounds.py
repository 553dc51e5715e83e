"""Measure two sides in turns, and report their ratio."""

from collections.abc import Callable
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def in_turns(ours: Callable[[], T], theirs: Callable[[], T], rounds: int) -> list[tuple[T, T]]:
    """Who goes first alternates, so that a machine's drift falls on both alike."""
    return [(ours(), theirs()) if n % 2 else (theirs(), ours())[::-1] for n in range(rounds)]


def report(name: str, unit: str, pairs: list[tuple[float, float]], peer: str) -> float:
    """A ratio above 1 always means that modelport is better."""
    ratios = [a / b if unit.endswith("/s") else b / a for a, b in pairs]
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    print(
        f"{name:10} {unit:11} modelport {ours:<9.5g} {peer} {theirs:<9.5g} "
        f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return median(ratios)

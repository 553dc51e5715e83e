"""Match the names of a table's columns to the names of a model's features."""

from __future__ import annotations

from collections.abc import Sequence

from modelport.core.errors import ServingError, clip


def folded(name: str) -> str:
    """A name without its case and outer spaces. LightGBM stores inner spaces as underscores."""
    return "_".join(name.split()).casefold()


def positions(columns: Sequence[str], features: Sequence[str]) -> list[int | None]:
    """For each feature, the position of its column, or None. An exact name counts first."""
    exact: dict[str, list[int]] = {}
    for at, name in enumerate(columns):
        exact.setdefault(name, []).append(at)
    similar: dict[str, list[int]] = {}
    if not all(name in exact for name in features):
        taken = set(features)
        for at, name in enumerate(columns):
            if name not in taken:
                similar.setdefault(folded(name), []).append(at)
    matches: list[int | None] = []
    for name in features:
        candidates = exact.get(name) or similar.pop(folded(name), [])
        if len(candidates) > 1:
            numbers = " and ".join(str(at + 1) for at in candidates[:2])
            raise ServingError(f"columns {numbers} are both named `{clip(name)}`; expected one")
        matches.append(candidates[0] if candidates else None)
    return matches


def are_numbering(names: Sequence[str]) -> bool:
    """Whether they are the names that the libraries give to unnamed columns, in order."""
    return any(
        all(name == f"{prefix}{at}" for at, name in enumerate(names))
        for prefix in ("", "Column_", "f", "x")
    )

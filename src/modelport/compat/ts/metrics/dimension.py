"""A label of a metric."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(unsafe_hash=True)
class Dimension:
    """One label of a sample, with its value."""

    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    def to_dict(self) -> dict[str, Any]:
        return {"Name": self.name, "Value": self.value}

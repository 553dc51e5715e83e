"""The long name of each unit."""

from __future__ import annotations

NAMES: dict[str | None, str] = {
    "ms": "Milliseconds", "s": "Seconds",
    "B": "Bytes", "kB": "Kilobytes", "MB": "Megabytes", "GB": "Gigabytes",
    "count": "Count", "percent": "Percent", "": "unit", None: "unit",
}  # fmt: skip


class Units:
    """The long names, where TorchServe has them."""

    units = NAMES

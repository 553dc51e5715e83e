"""Snapshots: config.properties with a `model_snapshot`, under `logs/config`.

They are in TorchServe's own format, so either server opens the other's. Ours also state their
version.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import msgspec

from modelport.core.errors import SetupError, clip
from modelport.formats.storage import durable
from modelport.torchserve import properties
from modelport.torchserve.config import SavedVersion
from modelport.torchserve.properties import Property

_VERSION_KEY, _VERSION = "modelport_snapshot_version", "1"
_UNSET = ("", -1)
_NAME = re.compile(r"([0-9]{17})-.*\.cfg")


def log_folder(variable: str = "LOG_LOCATION") -> Path:
    return Path(os.environ.get(variable) or "logs").absolute()


def latest() -> Path | None:
    with contextlib.suppress(OSError):
        paths = [p for p in (log_folder() / "config").iterdir() if _NAME.fullmatch(p.name)]
        return max((path for path in paths if path.stat().st_size), default=None)
    return None


def check_version(values: Mapping[str, Property]) -> None:
    if (value := values.get(_VERSION_KEY)) and value.text.strip() != _VERSION:
        raise SetupError(
            f"{value.origin}: this snapshot has version {clip(value.text)}, and needs a later "
            f"modelport; this one reads version {_VERSION}"
        )


def save(
    occasion: str, values: Mapping[str, Property], models: Mapping[str, Mapping[str, SavedVersion]]
) -> None:
    """Write a snapshot atomically, to sort after all others. Blocks, and raises OSError."""
    folder, last = log_folder() / "config", latest()
    folder.mkdir(parents=True, exist_ok=True)
    now = int(datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3])
    name = f"{max(now, int(last.name[:17]) + 1 if last else 0)}-{occasion}.cfg"
    snapshot = {
        "name": name,
        "modelCount": sum(map(len, models.values())),
        "created": int(time.time() * 1000),
        "models": {
            model: {
                version: {k: v for k, v in msgspec.to_builtins(saved).items() if v not in _UNSET}
                for version, saved in versions.items()
            }
            for model, versions in models.items()
        },
    }
    # `$$` in a model's name would be read back as a variable.
    text = json.dumps(snapshot, indent=2).replace("$", "\\u0024")
    texts = {key: value.text for key, value in values.items()}
    # TorchServe takes every file in the folder for a snapshot, so the draft lies beside it.
    durable.write_text(
        folder / name,
        properties.write(texts | {"model_snapshot": text, _VERSION_KEY: _VERSION}),
        folder.parent if os.access(folder.parent, os.W_OK) and not folder.is_mount() else folder,
    )

"""What a load call may put in place of a model's own config and files."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelport.content.text import unmarked
from modelport.core.errors import ServingError, clip
from modelport.formats.config import schema
from modelport.formats.config.schema import Message
from modelport.formats.storage import cache

_FILE = "file:"


@dataclass(frozen=True)
class Override:
    """The config, files or version that a load call gives. It is false if it gives none."""

    config: Message | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)  # by their paths in the model's folder
    version: int | None = None  # serve exactly this one, whatever the policy says

    def __bool__(self) -> bool:
        return self.config is not None or self.version is not None

    def write_files(self, name: str) -> tuple[Path, cache.Lease]:
        def fill(entry: Path) -> None:
            for relative, content in self.files.items():
                path = entry / name / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

        lease = cache.entry("uploads", uuid.uuid4().hex, fill)
        return lease.folder / name, lease


def parse(name: str, parameters: Mapping[str, object]) -> Override:
    """Read the parameters of Triton's load call: `config` as JSON, and `file:PATH` as bytes."""
    config, files = None, {}
    for key, value in parameters.items():
        if key == "config" and isinstance(value, str | None):
            config = _config(value) if value and value.strip() else None
        elif key.startswith(_FILE) and isinstance(value, bytes):
            files[_inside(key.removeprefix(_FILE), "a file's path")] = value
        else:
            raise ServingError(
                f"a load call cannot take `{clip(key)}` as {type(value).__name__}; "
                "expected `config` with JSON text, or `file:PATH` with bytes"
            )
    if files and config is None:
        raise ServingError("`file:` parameters need a `config` parameter too")
    if files and "/" in _inside(name, "a model's name"):
        raise ServingError(f"`{clip(name)}` cannot be a model's name")
    for path in files:
        if clash := next((str(up) for up in Path(path).parents if str(up) in files), None):
            raise ServingError(f"`{clip(clash)}` is given as a file, and as a folder")
    return Override(config, files)


def _config(text: str) -> Message:
    try:
        tree = json.loads(unmarked(text))
        if not isinstance(tree, dict):
            raise ValueError("expected a JSON object")
        return schema.from_json(tree)
    except (ValueError, RecursionError) as error:
        raise ServingError(f"the `config` parameter is not valid: {clip(error, 300)}") from None


def _inside(path: str, what: str) -> str:
    parts = path.split("/")
    too_long = any(len(part.encode(errors="replace")) > 255 for part in parts)
    if not path.isprintable() or too_long or {"", ".", ".."} & {*parts}:
        raise ServingError(
            f"`{clip(path)}` cannot be {what}; expected one that stays inside the model's folder"
        )
    return path

"""Read the text, JSON and YAML files that people write, and say where one is broken."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from modelport.content.text import decode
from modelport.core.errors import SetupError, clip

T = TypeVar("T")


def read_text(path: Path) -> str:
    """Read a file in the encoding of its byte-order mark. Bytes that are not UTF-8 pass through."""
    try:
        text = decode(path.read_bytes(), "surrogateescape")
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not a text file: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_of(path: Path) -> str:
    """Read a file, replacing bytes that are not UTF-8, which as a rule are in a comment."""
    return re.sub("[\udc80-\udcff]", "\ufffd", read_text(path))


def read_json(path: Path) -> Any:
    return parse_json(text_of(path), path)


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = " ".join(text[max(0, error.pos - 25) : error.pos + 15].split())
        raise SetupError(f"{where} is not valid JSON: {error.msg}, near `{near}`") from None
    except (RecursionError, ValueError) as error:
        raise SetupError(f"{where} is not valid JSON: {clip(error)}") from None


def parse_yaml(text: str, path: Path) -> dict[Any, Any]:
    import yaml

    try:
        value = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        line = f":{mark.line + 1}" if mark else ""
        raise SetupError(f"{path}{line} is not valid YAML: {problem or clip(error)}") from None
    if not isinstance(value, dict | None):
        raise SetupError(f"{path} is not a mapping; expected lines of `key: value`")
    return value or {}


def convert(value: object, expected: type[T], where: object) -> T:
    """Convert a document to the `expected` type. A number or a boolean may be written as text."""
    try:
        return msgspec.convert(value, expected, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where} is not valid: {error}") from None

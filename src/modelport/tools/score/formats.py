"""The kinds of file that `score` reads and writes."""

import importlib.util
from enum import Enum, auto
from pathlib import Path

from modelport.core import extras
from modelport.core.errors import SetupError, listing


class Format(Enum):
    """A kind of file, which its name tells."""

    CSV = auto()
    JSON_LINES = auto()
    PARQUET = auto()


_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), Format.CSV),
    **dict.fromkeys((".jsonl", ".ndjson"), Format.JSON_LINES),
    **dict.fromkeys((".parquet", ".pq"), Format.PARQUET),
}


def format_of(path: Path) -> Format:
    file_format = _BY_SUFFIX.get(path.suffix.lower())
    if file_format is None:
        raise SetupError(f"{path} has no known ending; expected {listing(_BY_SUFFIX)}")
    if file_format is Format.PARQUET and not importlib.util.find_spec("pyarrow"):
        command = extras.command(extras.OF_PACKAGE["pyarrow"])
        raise SetupError(f"{path} needs pyarrow, which is not installed; run {command}")
    return file_format

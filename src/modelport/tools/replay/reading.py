"""The requests of a recording's file, one at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from modelport.codecs import recording
from modelport.codecs.recording import Recorded
from modelport.content import text
from modelport.core.errors import SetupError
from modelport.system.terminal import plain


def requests(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, Recorded]]:
    """Each with its line. Raises SetupError.

    One that a user wrote needs no first line, and recordings may be joined end to end.
    """
    try:
        with path.open("rb") as file:
            for number, line in enumerate(text.reader(file, errors="surrogateescape"), 1):
                if found := _read(
                    line if line[:1] == "{" else text.unmarked(line), f"{path}:{number}", warn
                ):
                    yield number, found
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not a text file") from None


def _read(line: str, where: str, warn: Callable[[str], None]) -> Recorded | None:
    if not line.strip():
        return None
    if len(line) < 256 and (version := recording.version_of(line)) is not None:
        if version != recording.VERSION:
            hint = "upgrade modelport" if isinstance(version, int) else "expected a number"
            raise SetupError(f"{where}: its format is {plain(json.dumps(version))}; {hint}")
        return None
    try:
        return recording.read(line)
    except UnicodeError:
        raise SetupError(f"{where} is not UTF-8; give such a body as `body_base64`") from None
    except ValueError as error:
        if "truncated" in str(error) and line.startswith('{"path":"') and '"time":' in line[:2048]:
            warn(f"{where} was cut short while it was recorded, and is left out")
            return None
        raise SetupError(f"{where} is no request: {plain(str(error))}") from None

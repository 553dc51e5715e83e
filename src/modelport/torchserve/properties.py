"""Java's .properties format. `javaproperties` is slow to import, so each function imports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from modelport.core.errors import SetupError
from modelport.formats.documents import read_text


class Property(NamedTuple):
    """A setting's text, and where it was set."""

    text: str
    origin: str  # `path:line`, or the name of a flag or a variable


def read(path: Path) -> dict[str, Property]:
    """Return the file's properties by key. Raises SetupError, with the line at fault."""
    import javaproperties

    properties, line = {}, 1
    try:
        for element in javaproperties.parse(read_text(path)):
            if isinstance(element, javaproperties.KeyValue):
                properties[element.key] = Property(element.value, f"{path}:{line}")
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError:
        raise SetupError(
            f"{path}:{line}: `\\u` needs four hexadecimal digits; a backslash is `\\\\`"
        ) from None
    return properties


def write(values: Mapping[str, str]) -> str:
    """Return a file's text in ASCII, which reads the same in any encoding that Java may assume."""
    import javaproperties

    return javaproperties.dumps(values, timestamp=False)

"""Text for a terminal, and reports in files."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.system.terminal import plain


def error_message(body: str | bytes) -> str:
    """The sentence in an error's body, in any of the dialects."""
    with contextlib.suppress(ValueError, AttributeError, KeyError, RecursionError):
        fields = json.loads(body)
        error = fields.get("error") or fields["message"]
        body = str(error["message"] if isinstance(error, dict) else error)
    return plain(body, 1000)


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:#.3g}".rstrip(".")


def row(cells: Sequence[str], headings: Sequence[str]) -> str:
    """Rows are printed as they come, so the headings alone set the widths."""
    return "  ".join(c.rjust(max(len(h), 7)) for c, h in zip(cells, headings, strict=True))


def check_writable(name: str, flag: str) -> None:
    """Check a report's file before the work, so that its result is not lost."""
    if name != "-":
        path = Path(name)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"{flag}: {name} cannot be written")


def write(name: str, text: str) -> None:
    """`-` is standard output."""
    try:
        if name == "-":
            sys.stdout.write(text)
        else:
            Path(name).write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise SetupError(f"{name} cannot be written: {error.strerror}") from None

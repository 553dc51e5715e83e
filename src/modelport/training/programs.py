"""Find what is to be run."""

import logging
import os
import shutil
import sys
from pathlib import Path

from modelport.content import text
from modelport.core.errors import SetupError, clip, listing

log = logging.getLogger(__name__)


def find(name: str, remedy: str) -> str:
    """Find a program on PATH, else beside Python, else where daemons are."""
    places = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable), "/usr/sbin"]
    if path := shutil.which(name, path=os.pathsep.join(places)):
        return name if shutil.which(name) and name != "sshd" else path  # sshd insists on a path
    raise SetupError(f"`{name}` is not on PATH; {remedy}")


def check_file(folder: Path, name: str, what: str) -> None:
    if not os.path.isfile(folder / name):
        there = sorted(os.listdir(folder)) if folder.is_dir() else []
        raise SetupError(
            f"the {what} `{name}` is not in {folder}, which has {clip(listing(there), 300)}"
        )


def relative(name: str) -> str:
    """Spell a file's name so that it cannot be taken for a flag."""
    return f"./{name}" if name.startswith("-") else name


def executable(folder: Path, name: str, scratch: Path) -> list[str]:
    """Return a script's command. It needs no execute bit, and may have been saved on Windows."""
    path, word = folder / name, os.path.join(".", name)
    with path.open("rb") as file:
        start = file.read(1024)
    if b"\0" in start:
        if not os.access(path, os.X_OK):
            path.chmod(path.stat().st_mode | 0o111)
        return [word]
    first = text.decode(start, "surrogateescape").partition("\n")[0]
    if first.endswith("\r") or text.encoding_of(start) != "utf-8":
        word = str(scratch / path.name)
        source = text.decode(path.read_bytes(), "surrogateescape").replace("\r\n", "\n")
        Path(word).write_bytes(source.encode(errors="surrogateescape"))
        log.info("%s was saved on Windows, so a copy with plain line ends runs", name)
    named = first[2:].strip().split(None, 1) if first.startswith("#!") else []
    return [*(named or ["/bin/sh"]), word]

"""Unpack an archive into the cache. No member can land outside its folder."""

import zlib
from pathlib import Path

from modelport.core.errors import SetupError
from modelport.formats import store

_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")


def stem(path: Path) -> str | None:
    """The name without its suffix, if that is an archive's."""
    name = path.name
    return next((name[: -len(s)] for s in _SUFFIXES if name.lower().endswith(s)), None)


def unpacked(path: Path, identity: str, links_out: bool = False) -> store.Hold:
    """The entry holds one folder, named after the archive.

    A newer archive of the same `identity` takes the older one's place. With `links_out`, a symbolic
    link may point anywhere, as a virtual environment's `python` does.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    return store.entry(
        f"unpacked-{store.digest(identity)}",
        store.digest((path.name, status.st_size, status.st_mtime_ns)),
        lambda folder: _extract(path, folder / (stem(path) or "files"), links_out),
    )


def _extract(path: Path, folder: Path, links_out: bool) -> None:
    import lzma
    import tarfile
    import zipfile

    folder.mkdir()
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for member in zipped.infolist():
                    made = Path(zipped.extract(member, folder))  # which drops `..` and a first `/`
                    if member.external_attr >> 16 & 0o100:
                        made.chmod(0o755)
        elif not hasattr(tarfile, "data_filter"):
            raise SetupError(f"unpacking {path.name} safely needs Python 3.11.4 or later")
        else:
            with tarfile.open(path) as tarred:
                tarred.extractall(folder, filter="tar" if links_out else "data")
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise SetupError(f"{path.name} cannot be unpacked: {reason}") from None
    except OSError as error:
        if error.errno is not None:  # the disk's, and not gzip's
            raise
        raise SetupError(f"{path.name} cannot be unpacked: {error}") from None

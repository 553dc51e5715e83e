"""Find the archive that a `url` stands for, and download it if the operator allows that."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from modelport.core.errors import SetupError, clip
from modelport.formats import files
from modelport.formats.storage import archives, cache
from modelport.formats.storage.remote import signatures
from modelport.formats.storage.remote.mirror import Mirror
from modelport.formats.torchserve.errors import NamedError
from modelport.formats.triton import repository

_S3_HOST = re.compile(r"(.+)\.s3[.-]?[a-z0-9-]*\.amazonaws\.com")
_SOURCE = "user.modelport.source.v1"  # a download's extended attribute: a digest of its URL


class Located(NamedTuple):
    """An archive on this machine's disk."""

    path: Path
    downloaded: bool = False  # if so, it is deleted with its model


def file_name(url: str) -> str:
    path = unquote(url.partition("?")[0].partition("#")[0]) if "://" in url else url
    return path.rstrip("/").rpartition("/")[2]


def default_name(url: str) -> str:
    path = Path(file_name(url))
    return re.sub(r"\W", "_", archives.stem(path) or path.stem)


class ModelStore:
    """A folder of archives, and the URLs that may add to it. It blocks, and raises NamedError."""

    def __init__(self, folder: Path, allowed: Sequence[re.Pattern[str]], noun: str) -> None:
        """`noun` is `Model` or `Workflow`."""
        self.folder = folder
        self._allowed = allowed
        self._noun = noun

    def names(self) -> list[str]:
        """Return the names of all entries that may be a model."""
        return sorted(
            path.name
            for path in self.folder.iterdir()
            if repository.may_hold_a_model(path.name)
            if path.is_dir() or path.name.endswith((".mar", ".model", ".tar.gz"))
        )

    def holds(self, name: str) -> bool:
        return bool(name) and "\0" not in name and os.path.exists(self.folder / name)

    def locate(self, url: str, by_operator: bool, signed: bool = False) -> Located:
        """Find or download an archive. The operator's may be anywhere; S3's may be `signed`."""
        if not url:
            raise self._not_found("empty url")
        if not by_operator and ".." in unquote(url.partition("?")[0]):
            raise self._not_found(f"Relative path is not allowed in url: {clip(url, 200)}")
        if "://" not in url:
            return Located(self._path(url, by_operator))
        shown = re.sub(r"(?<=://)[^/@]*@", "", url.partition("?")[0])
        if not (by_operator or self._allows(url)):
            raise self._not_found(f"Given URL {clip(shown, 200)} does not match any allowed URL(s)")
        try:
            return self._fetch(url, by_operator, signed)
        except (SetupError, ValueError) as error:
            message = f"Failed to download archive from: {clip(shown, 200)}: {error}"
            raise NamedError("DownloadArchive", message) from None

    def _path(self, url: str, by_operator: bool) -> Path:
        anywhere = by_operator or self._allows(f"file://{os.path.abspath(url)}")
        if url.startswith("/") and anywhere and "\0" not in url and os.path.exists(url):
            return Path(url)
        for name in (url.lstrip("/"), file_name(url)):
            if self.holds(name) and Path(name).parts:
                return self.folder / name
        if by_operator and os.path.exists(url):
            return Path(url).absolute()
        where = "at" if self._noun == "Model" else "in workflow store"
        raise self._not_found(f"{self._noun} not found {where}: {clip(url, 200)}")

    def _fetch(self, url: str, by_operator: bool, signed: bool) -> Located:
        parts, name = urlsplit(url), file_name(url)
        if parts.scheme == "file":
            if not os.path.exists(unquote(parts.path)):
                raise SetupError("there is no such file")
            return Located(Path(unquote(parts.path)))
        if not (name and repository.may_hold_a_model(name)):
            raise SetupError("it does not end in a file's name")
        if self.holds(name) and not by_operator:
            raise NamedError("InternalServer", f"{self._noun} file already exists {name}")
        url, path = parts.scheme + url[len(parts.scheme) :], self.folder / name  # in lower case
        source = _digest(url)
        if self.holds(name):  # from an earlier start
            with contextlib.suppress(OSError):  # or else the operator put it there
                if os.getxattr(path, _SOURCE) != source:
                    raise SetupError(
                        f"the store's {name} was downloaded from another URL; remove or rename it"
                    )
            return Located(path)
        if signed and (bucket := _S3_HOST.fullmatch(parts.hostname or "")):
            url = f"s3://{bucket[1]}{unquote(parts.path)}"
        Mirror(url).save(path)
        with contextlib.suppress(OSError):  # not every file system has them
            os.setxattr(path, _SOURCE, source)
        return Located(path, downloaded=True)

    def _allows(self, url: str) -> bool:
        return any(pattern.fullmatch(url) for pattern in self._allowed)

    def _not_found(self, message: str) -> NamedError:
        return NamedError(f"{self._noun}NotFound", message)


def _digest(url: str) -> bytes:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return cache.digest((host, parts.path, signatures.unsigned(parts.query))).encode()


def is_plain_file(path: Path) -> bool:
    """Whether it is a model file that is no archive, such as ONNX's."""
    return (files.has_a_models_name(path) or path.suffix == ".py") and path.suffix != ".mar"

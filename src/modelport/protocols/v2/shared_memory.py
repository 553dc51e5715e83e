"""The regions of system shared memory that clients have registered."""

import os
import stat
from dataclasses import dataclass
from io import FileIO
from typing import Any

from modelport.core.errors import Code, ServingError, clip
from modelport.core.tensor import Tensor

_FOLDER = "/dev/shm"  # where Linux's shm_open keeps its objects
_MAX_REGIONS = 10_000  # each holds a descriptor


@dataclass(frozen=True)
class _Region:
    """A registered region. Its file closes with the last request that uses it."""

    name: str
    key: str
    offset: int
    size: int
    file: FileIO

    def __del__(self) -> None:
        self.file.close()


@dataclass(frozen=True)
class _Window:
    """A part of a region. It maps nothing, since a mapping that its owner shrank would crash us."""

    region: _Region
    offset: int
    size: int

    def read(self) -> bytes:
        pieces, at, end = [], self.offset, self.offset + self.size
        while at < end:
            pieces.append(os.pread(self.region.file.fileno(), end - at, at))
            at += len(pieces[-1])
            if not pieces[-1]:
                raise ServingError(f"shared memory region `{clip(self.region.name)}` has shrunk")
        return b"".join(pieces)

    def write(self, tensor: Tensor) -> None:
        rest, at = memoryview(tensor.data), self.offset
        if len(rest) > self.size:
            message = f"has {len(rest)} bytes, and its shared memory has {self.size}"
            raise ServingError(f"output `{tensor.name}` {message}")
        try:
            while rest:
                written = os.pwrite(self.region.file.fileno(), rest, at)
                rest, at = rest[written:], at + written
        except OSError as error:
            message = f"output `{tensor.name}` cannot be written to shared memory: {error.strerror}"
            raise ServingError(message, Code.INTERNAL) from None


class SharedMemoryRegions:
    """The regions of one server, by name. The methods raise ServingError."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, _Region] = {}

    def register(self, name: str, key: str, offset: int, size: int) -> None:
        self._check_allowed()
        if not name:
            raise ServingError("a shared memory region needs a name")
        if name in self._regions:
            message = f"shared memory region `{clip(name)}` is registered already"
            raise ServingError(message, Code.ALREADY_EXISTS)
        if len(self._regions) >= _MAX_REGIONS:
            message = f"there are {_MAX_REGIONS} shared memory regions already; unregister some"
            raise ServingError(message, Code.UNAVAILABLE)
        region = _Region(name, key, offset, size, _open(key))
        status = os.fstat(region.file.fileno())
        if not stat.S_ISREG(status.st_mode) or offset + size > status.st_size:
            raise ServingError(
                f"shared memory `{clip(key)}` has {status.st_size} bytes; "
                f"expected at least {offset + size}, the offset and the size"
            )
        self._regions[name] = region

    def unregister(self, name: str) -> None:
        """Drop a region, or all if `name` is empty. Clients begin so, even while this is off."""
        if name:
            self._regions.pop(name, None)
        else:
            self._regions.clear()

    def status(self, name: str) -> list[dict[str, Any]]:
        return [
            {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.size}
            for r in ([self._find(name)] if name else self._regions.values())
        ]

    def locate(self, name: str, offset: int, size: int) -> _Window:
        region = self._find(name)
        if offset + size > region.size:
            raise ServingError(
                f"shared memory region `{clip(name)}` has {region.size} bytes; "
                f"expected at least {offset + size}, the offset and the size"
            )
        return _Window(region, region.offset + offset, size)

    def _find(self, name: str) -> _Region:
        self._check_allowed()
        if name not in self._regions:
            raise ServingError(f"there is no shared memory region `{clip(name)}`", Code.NOT_FOUND)
        return self._regions[name]

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise ServingError(
                "shared memory is off, since it lets clients read and write any of this user's "
                "regions; start the server with --allow-client-shm=true"
            )


def _open(key: str) -> FileIO:
    name = key.lstrip("/")
    if "/" in name or name in ("", ".", "..") or not name.isprintable():
        raise ServingError(f"the key is `{clip(key)}`; expected a name such as /input_data")
    try:
        return FileIO(os.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
    except OSError as error:
        raise ServingError(
            f"shared memory `{clip(key)}` cannot be opened: {error.strerror}"
        ) from None

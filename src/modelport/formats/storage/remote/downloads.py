"""Tell a file from what a web server may send in its place: an error page, or only its start."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from modelport.content import text
from modelport.formats.storage import archives

_BINARY = (".onnx", ".ort", ".joblib", ".safetensors", ".mar", ".pt", ".pth", ".pt2")
_NEVER_MARKUP = re.compile(
    r"\.(py|json|pbtxt|yaml|bin|data|onnx_data|war|pkl|pickle|sav|ubj|bst|xgb|tl|model)$"
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def is_error_page(path: Path, name: str) -> bool:
    """Whether the download at `path` is text that a file called `name` cannot be."""
    with path.open("rb") as file:
        data = file.read(1024)
    head = text.start(data)
    if _CONTROL.search(data) or head.startswith("version https://git-lfs"):
        return False
    named = Path(name.lower())
    if named.suffix in _BINARY or archives.stem(named):
        return head.startswith(("<", "{")) or " " in head
    return head.startswith("<") and bool(_NEVER_MARKUP.search(named.name))


def shows_its_end(name: str) -> bool:
    """Whether `is_cut_short` finds every cut in a file of this name."""
    return _test_for(name) is not None


def is_cut_short(path: Path, name: str) -> bool:
    """Whether a download that came with no length ends before its format says."""
    with path.open("rb") as file:
        is_complete = _test_for(name) or _by_first_bytes
        return not is_complete(file)


def _test_for(name: str) -> Callable[[BinaryIO], bool] | None:
    named = Path(name.lower())
    if named.suffix in (".zip", ".mar", ".war", ".pt2"):
        return _zip
    if archives.stem(named):
        return _tar
    return {".onnx": _onnx, ".safetensors": _safetensors, ".json": _json}.get(named.suffix)


def _by_first_bytes(file: BinaryIO) -> bool:
    head = file.read(16)
    if head.startswith(b"PK\x03\x04"):
        return _zip(file)
    if head.startswith((b"tree\nversion=", b"tree\r\nversion=")):  # LightGBM
        return any(line.startswith(b"end of trees") for line in file)
    # A pickle ends with a dot. The old format of torch.save has its tensors after that.
    if re.match(rb"\x80[\x02-\x05](?!\x8a)", head):
        file.seek(-1, os.SEEK_END)
        return file.read() == b"."
    return True


def _zip(file: BinaryIO) -> bool:
    import zipfile

    return zipfile.is_zipfile(file)


def _tar(file: BinaryIO) -> bool:
    """Look for the end marker: `tarfile` takes a cut between members or in a header for the end."""
    import lzma
    import tarfile
    import zlib

    try:
        with tarfile.open(fileobj=file) as tarred:
            tarred.getmembers()
            assert tarred.fileobj
            tarred.fileobj.seek(tarred.offset)
            return tarred.fileobj.read(1 << 20).startswith(bytes(tarfile.BLOCKSIZE))
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        return False


def _json(file: BinaryIO) -> bool:
    try:
        json.load(file)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Extra data")  # JSON lines
    return True


def _safetensors(file: BinaryIO) -> bool:
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, size, 100_000_000)))
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
        return bool(8 + length + max(ends, default=0) <= size)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _onnx(file: BinaryIO) -> bool:
    """The fields of its ModelProto end where the file does, and include the graph and opsets."""

    def varint() -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = file.read(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    size, fields = os.fstat(file.fileno()).st_size, set()
    try:
        while file.tell() < size:
            field, wire_type = divmod(varint(), 8)
            value = varint()
            if wire_type not in (0, 2):
                return False
            if wire_type == 2:
                file.seek(min(value, size), os.SEEK_CUR)
            fields.add(field)
    except IndexError:
        return False
    return file.tell() == size and {7, 8} <= fields

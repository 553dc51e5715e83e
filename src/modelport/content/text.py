"""Turn bytes into text. Every file and body that people write is decoded here."""

from __future__ import annotations

import io
import json
from typing import BinaryIO, TextIO


def encoding_of(data: bytes, declared: str = "") -> str:
    """UTF-8, UTF-16 or UTF-32, by the first bytes. A byte-order mark outranks a `declared` one.

    Decoding with it leaves that mark out.
    """
    detected = json.detect_encoding(data)
    return detected if detected in ("utf-8-sig", "utf-16", "utf-32") else declared or detected


def decode(data: bytes, errors: str = "strict") -> str:
    return data.decode(encoding_of(data), errors)


def unmarked(text: str) -> str:
    """Without any byte-order mark, such as joining two files leaves in the middle."""
    return text.replace("\ufeff", "")


def start(data: bytes) -> str:
    """The first characters after any spaces, to tell what kind of content the bytes are."""
    return decode(data[:4096], "replace").lstrip()


def reader(file: BinaryIO, declared: str = "", errors: str = "strict") -> TextIO:
    """A stream of text with its line endings as they are."""
    buffered = file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)  # type: ignore[type-var]
    encoding = encoding_of(buffered.peek(4)[:4], declared)
    return io.TextIOWrapper(buffered, encoding, errors, newline="")

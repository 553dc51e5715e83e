"""Read the structure of an ONNX file, without touching its weights.

A model's environment need have neither `onnx` nor `protobuf`, and both would copy all the weights.
So this reads protobuf's wire format itself. The numbers are those of the fields in `onnx.proto`.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

INTEGER_TYPES = {6: "<i4", 7: "<i8", 9: "?"}  # by TensorProto.DataType


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the signed number at that offset, and the offset after it."""
    number = shift = 0
    while True:
        byte, at = data[at], at + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number - (number >> 63 << 64), at
        shift += 7


def _fields(data: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, with an integer or a view of its bytes."""
    at = 0
    while at < len(data):
        key, number = data[at], data[at + 1]
        wire = key & 7
        if key | number < 0x80 and wire in (0, 2):  # most are a byte each
            at += 2
        else:
            key, at = _varint(data, at)
            number, at = _varint(data, at) if wire in (0, 2) else ({1: 8, 5: 4}[wire], at)
        yield key >> 3, data[at : at + number] if wire else number
        at += number if wire else 0


class Message:
    """A protobuf message. It is parsed on first use, since a forest's attributes are large."""

    __slots__ = ("_data", "_parsed")

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._parsed: dict[int, list[Any]] | None = None

    def _parse(self, limit: int | None = None) -> dict[int, list[Any]]:
        values: dict[int, list[Any]] = {}
        for number, value in islice(_fields(self._data), limit):
            values.setdefault(number, []).append(value)
        self._parsed = values
        return values

    def first_text(self, field: int) -> str:
        """Read no further than that field."""
        for number, value in _fields(self._data):
            if number == field:
                return str(value, "utf-8")
        return ""

    def head(self, count: int) -> Message:
        """The message with only its first fields. Packed numbers are one field."""
        head = Message(self._data)
        head._parse(count)
        return head

    def blobs(self, field: int) -> list[Any]:
        return (self._parsed or self._parse()).get(field, [])

    def texts(self, field: int) -> list[str]:
        return [str(value, "utf-8") for value in self.blobs(field)]

    def text(self, field: int) -> str:
        blobs = self.blobs(field)
        return str(blobs[-1], "utf-8") if blobs else ""

    def messages(self, field: int) -> list[Message]:
        return [Message(value) for value in self.blobs(field)]

    def integers(self, field: int) -> list[int]:
        """Packed or not."""
        numbers = []
        for value in self.blobs(field):
            if isinstance(value, int):
                numbers.append(value)
                continue
            at = 0
            while at < len(value):
                number, at = _varint(value, at)
                numbers.append(number)
        return numbers

    def floats(self, field: int) -> list[float]:
        return [x for blob in self.blobs(field) for (x,) in struct.iter_unpack("<f", blob)]


class Constant:
    """A TensorProto. Its elements are None where they are in another file."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.name = message.text(8)
        self.dims = tuple(message.integers(1))
        (self._type,) = message.integers(2)

    def integers(self) -> list[int] | None:
        if self._type not in INTEGER_TYPES or self._message.blobs(13):
            return None
        if raw := self._message.blobs(9):
            return list(map(int, np.frombuffer(raw[-1], INTEGER_TYPES[self._type])))
        return self._message.integers(7 if self._type == 7 else 5)

    def floats(self) -> list[float] | None:
        if self._type != 1 or self._message.blobs(13):
            return None
        return self._message.floats(9) or self._message.floats(4)

    def float_array(self, folder: Path) -> Any:
        """Return a view of 32-bit floats that are stored as bytes, here or in a `folder`."""
        place = {entry.text(1): entry.text(2) for entry in self._message.messages(13)}
        if self._type == 1 and place:
            offset, count = int(place.get("offset", 0)), math.prod(self.dims)
            return np.memmap(folder / place["location"], "<f4", "r", offset, count)
        raw = self._message.blobs(9)
        return np.frombuffer(raw[-1], "<f4") if self._type == 1 and raw else None


class Node:
    """A NodeProto. Its `op_type` begins with its domain, unless that is the standard one."""

    def __init__(self, message: Message) -> None:
        self.inputs, self.outputs = message.texts(1), message.texts(2)
        domain, name = message.text(7), message.text(4)
        self.op_type = name if domain in ("", "ai.onnx") else f"{domain}.{name}"
        self.attributes = {item.first_text(1): item for item in message.messages(5)}

    def integer(self, name: str, default: int) -> int:
        return [0, *self.attributes[name].integers(3)][-1] if name in self.attributes else default

    def integers(self, name: str) -> list[int]:
        return self.attributes[name].integers(8) if name in self.attributes else []

    def text(self, name: str, default: str) -> str:
        return self.attributes[name].text(4) if name in self.attributes else default

    def tensor(self, name: str) -> Constant:
        (message,) = self.attributes[name].messages(5)
        return Constant(message)

    def graph(self, name: str) -> Graph:
        (message,) = self.attributes[name].messages(6)
        return Graph(message)


class Graph:
    """A GraphProto."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.outputs = [item.text(1) for item in message.messages(12)]

    @cached_property
    def nodes(self) -> list[Node]:
        return [Node(item) for item in self._message.messages(1)]

    @cached_property
    def constants(self) -> list[Constant]:
        return [Constant(item) for item in self._message.messages(5)]

    def scalars(self) -> set[str]:
        """The inputs and outputs that have a shape, and no dimensions in it."""
        return {
            item.text(1)
            for item in (*self._message.messages(11), *self._message.messages(12))
            for declared in item.messages(2)
            for tensor in declared.messages(1)
            for shape in tensor.messages(2)
            if not shape.blobs(1)
        }


def read(path: str) -> tuple[Graph, int]:
    """Return the model's graph, and its version of the standard operators.

    Raises ValueError or LookupError for another format, such as `.ort`.
    """
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        model = Message(memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)))
    (graph,) = model.messages(7)
    if any(function.text(10) in ("", "ai.onnx") for function in model.messages(25)):
        raise ValueError("it defines standard operators anew")
    versions = [s.integers(2)[-1] for s in model.messages(8) if s.text(1) in ("", "ai.onnx")]
    return Graph(graph), min(versions, default=0)

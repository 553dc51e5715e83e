"""From a request to the row that a handler is given."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

from modelport.compat.ts.context import RequestProcessor
from modelport.content import media_types, multipart
from modelport.core import payload
from modelport.core.errors import ServingError
from modelport.core.messages import Request
from modelport.core.tensor import Tensor, bf16_to_float, to_array

_LENGTH = 4  # before the bytes of a BYTES element


class Call(RequestProcessor):
    """One request on its way through the handler."""

    __slots__ = ("_types", "held", "id", "parameters", "row", "source")

    def __init__(self, source: Request, id: str, decode: bool) -> None:
        """`decode` says whether JSON and text are, by their Content-Type."""
        self.source, self.id, self.parameters = source, id, source.parameters or {}
        self.response, self.status, self.phrase = {}, 200, None
        self.held = b""  # the pieces so far, for a client that takes no stream
        self.row: dict[str, Any] = {}
        self._types: dict[str, str] = {}
        for tensor in source.inputs:
            self._take(tensor, decode)

    def __getattr__(self, name: str) -> Any:
        """`request` has the headers, and is made only for a handler that reads them."""
        if name != "request":
            raise AttributeError(name)
        headers: dict[str, Any] = {part: {"content-type": k} for part, k in self._types.items()}
        headers.update(item for item in self.parameters.items() if item[0][:1] != ":")
        self.request = headers
        return headers

    def _take(self, tensor: Tensor, decode: bool) -> None:
        name = tensor.name
        data: Any = tensor.data
        if tensor.datatype != "BYTES" or (tensor.shape != (1,) and set(tensor.shape) - {1}):
            array = to_array(tensor)
            self.row[name] = (bf16_to_float(array) if tensor.datatype == "BF16" else array).tolist()
        elif name == payload.BODY:
            del data[:_LENGTH]
            header = self.parameters.get("Content-Type") or _content_type(self.parameters)
            parts = multipart.read(bytes(data), str(header)) if _read_type(header)[2] else ()
            for part in parts:
                self._add(part.name, part.content_type, bytearray(part.data), decode)
            if not parts:
                self._add(name, header, data, decode)
            return
        else:
            self._add(name.removeprefix(payload.RAW), "", data[_LENGTH:], False)
        if len(self.source.inputs) == 1 and name[:1] != payload.RAW and name != "data":
            self.row[payload.BODY] = self.row[name]  # a client with tensors names them as it likes

    def _add(self, name: str, header: object, data: bytearray, decode: bool) -> None:
        """As in TorchServe, a type's letter case counts, and what cannot be decoded stays bytes."""
        value: Any = data
        media_type, charset, _ = _read_type(header)
        try:
            if decode and media_type == media_types.JSON:
                value = json.loads(media_types.text(data, charset) if charset else data)
            elif decode and media_type.startswith("text"):
                value = media_types.text(data, charset or "utf-8")
        except (ServingError, ValueError, RecursionError):
            pass
        self.row[name], self._types[name] = value, media_type


def _content_type(headers: dict[str, Any]) -> Any:
    return next((value for name, value in headers.items() if name.lower() == "content-type"), "")


@lru_cache(maxsize=256)
def _read_type(header: object) -> tuple[str, str, bool]:
    """The type as it was sent, its charset, and whether it is a form's."""
    parsed = media_types.parse(str(header))
    is_form = parsed.name in (multipart.URLENCODED, multipart.MULTIPART)
    return str(header).partition(";")[0], parsed.charset, is_form

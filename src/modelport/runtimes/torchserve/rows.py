"""From a request to the row that a handler is given, and from its result to bytes."""

from __future__ import annotations

import io
import json
import sys
from typing import Any

from modelport.compat.ts.context import RequestProcessor
from modelport.core import forms, media, payload
from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request
from modelport.core.tensor import Tensor, bf16_to_float, to_array

_JSON = json.JSONEncoder(indent=2)
_LENGTH = 4  # before the bytes of a BYTES element


class Call(RequestProcessor):
    """One request on its way through the handler. `request` has its headers."""

    __slots__ = ("held", "id", "instances", "live", "row", "source")

    def __init__(self, source: Request, id: str, decode: bool) -> None:
        """`decode` says whether JSON and text are, by their Content-Type."""
        headers: dict[str, Any] = dict(source.parameters or {})
        super().__init__(headers)
        self.source, self.id = source, id
        self.live = headers.pop(payload.STREAM, False)
        self.instances = headers.pop(payload.INSTANCES, False)
        self.held = b""  # the pieces so far, for a caller that takes no stream
        self.row: dict[str, Any] = {}
        for tensor in source.inputs:
            self._take(tensor, decode)
        if len(source.inputs) == 1 and source.inputs[0].name[:1] != payload.RAW:
            name = source.inputs[0].name  # a caller with tensors names them as it likes
            if name not in (payload.BODY, "data"):
                self.row[payload.BODY] = self.row[name]

    def _take(self, tensor: Tensor, decode: bool) -> None:
        name, data = tensor.name, tensor.data
        if tensor.datatype != "BYTES" or (tensor.shape != (1,) and set(tensor.shape) - {1}):
            array = to_array(tensor)
            self.row[name] = (bf16_to_float(array) if tensor.datatype == "BF16" else array).tolist()
            return
        assert isinstance(data, bytearray)
        del data[:_LENGTH]
        if name != payload.BODY:
            self._add(name.removeprefix(payload.RAW), "", data, False)
            return
        header = _content_type(self.request)
        parts = forms.read(bytes(data), header) if "form" in header.lower() else ()
        for part in parts:
            self._add(part.name, part.kind, bytearray(part.data), decode)
        if not parts:
            self._add(name, header, data, decode)

    def _add(self, name: str, header: str, data: bytearray, decode: bool) -> None:
        """As in TorchServe, a type's letter case counts, and what cannot be decoded stays bytes."""
        value: Any = data
        kind, _, more = header.partition(";")
        charset = media.parse(header).charset if more else ""
        try:
            if decode and kind == media.JSON:
                value = json.loads(media.text(data, charset) if charset else data)
            elif decode and kind.startswith("text"):
                value = media.text(data, charset or "utf-8")
        except (ServingError, ValueError, RecursionError):
            pass
        self.row[name] = value
        self.request.setdefault(name, {"content-type": kind})


def _content_type(headers: dict[str, Any]) -> str:
    found = headers.get("Content-Type")
    if found is None:
        found = next((v for k, v in headers.items() if k.lower() == "content-type"), "")
    return str(found)


def to_bytes(result: Any) -> bytes | bytearray:
    """Text and bytes as they are, a tensor as `torch.save` writes it, and the rest as JSON."""
    if isinstance(result, (bytes, bytearray)):
        return result
    if isinstance(result, str):
        return result.encode(errors="replace")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(result, torch.Tensor):
        saved = io.BytesIO()
        # A row of a batch is a view, and would bring the other callers' rows along.
        torch.save(result.clone(), saved)
        return saved.getvalue()
    try:
        return _JSON.encode(result).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ServingError(f"Unsupported model output data type: {error}", Code.UNKNOWN) from None

"""Read a ModelInferRequest without protobuf, once one of the same layout was read with it.

A layout is all of a message but its id and its tensors' data. Clients send few of them, so each is
decoded and checked once (benchmark `w2`). Any other message is left to `grpc_messages`.
"""

from typing import Final

from modelport.codecs.v2 import grpc_messages
from modelport.codecs.v2.grpc_messages import ID, RAW_INPUT, varint
from modelport.core.messages import Request
from modelport.core.tensor import Buffer, Shape, Tensor
from modelport.core.versions import Version

_MAX_LAYOUTS: Final = 1024
_MAX_SIZE: Final = 2048  # of a layout


class _Input:
    def __init__(self, tensor: Tensor) -> None:
        self.name, self.datatype = tensor.name, tensor.datatype
        self.shape: Shape = tensor.shape
        self.size = len(tensor.data)
        self.prefix = bytes([RAW_INPUT]) + varint(self.size)  # in front of its data


class Layout:
    """The model that a request names, and its inputs and outputs."""

    def __init__(self, model: str, version: Version | None, request: Request) -> None:
        self.model, self.version = model, version
        self.inputs = [_Input(tensor) for tensor in request.inputs]
        self.outputs = request.outputs
        self.size = sum([len(each.prefix) + each.size for each in self.inputs])


class Layouts:
    """The layouts of the requests that were decoded lately."""

    def __init__(self) -> None:
        self._known: dict[bytes, Layout] = {}

    def read(self, data: Buffer) -> tuple[Layout, Request] | None:
        """Return the request if its layout is known, and its data fits that exactly."""
        key, id, at = _split(data)
        layout = self._known.get(key)
        if layout is None or at + layout.size != len(data) or not id.isascii():
            return None
        tensors = []
        for each in layout.inputs:
            start = at + len(each.prefix)
            if data[at:start] != each.prefix:
                return None
            at = start + each.size
            tensors.append(Tensor(each.name, each.datatype, each.shape, data[start:at]))
        return layout, Request(tensors, id.decode(), None, layout.outputs)

    def add(self, parsed: grpc_messages.Parsed, request: Request) -> None:
        """Remember the layout of a valid request, if it has no parameters and no strings."""
        message, raw, data = parsed
        if message.parameters or len(raw) != len(request.inputs):
            return
        if any(tensor.datatype == "BYTES" for tensor in request.inputs):
            return
        if any(item.parameters for item in (*message.inputs, *message.outputs)):
            return
        layout = Layout(
            message.model_name, grpc_messages.version_of(message.model_version), request
        )
        key, _, at = _split(data)
        # With any field after the data, or a length in another form, the sizes would not add up.
        if key and at + layout.size == len(data):
            if len(self._known) >= _MAX_LAYOUTS:
                self._known.clear()
            self._known[key] = layout


def _split(data: Buffer) -> tuple[bytes, bytes, int]:
    """Return a message's layout, its id, and where its raw data begins. The layout may be empty."""
    head = data if isinstance(data, bytes) else bytes(data[:_MAX_SIZE])
    at = id_at = id_start = id_end = 0
    while at + 2 < min(len(head), _MAX_SIZE) and head[at] != RAW_INPUT:
        tag, size, start = head[at], head[at + 1], at + 2
        if size > 127:
            size, start = size - 128 + (head[start] << 7), start + 1
        if tag > RAW_INPUT or tag & 7 != 2 or size >= _MAX_SIZE or (tag == ID and id_end):
            return b"", b"", 0
        if tag == ID:
            id_at, id_start, id_end = at, start, start + size
        at = start + size
    if at >= min(len(head), _MAX_SIZE):
        return b"", b"", 0
    if not id_end:
        return head[:at], b"", at
    return head[:id_at] + head[id_end:at], head[id_start:id_end], at

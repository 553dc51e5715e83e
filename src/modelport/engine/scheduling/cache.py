"""The response cache: one store for all models, which evicts the least recently used."""

import hashlib
from collections import OrderedDict

from modelport.core.messages import Request, Response
from modelport.core.tensor import Tensor

Key = tuple[object, bytes]

_OVERHEAD = 256  # bytes that an entry and each of its tensors are taken to need, beside their data
_SCHEDULING = ("priority", "timeout")


class ResponseCache:
    """Responses by their model and request, up to `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Key, tuple[Response, int]] = OrderedDict()
        self.bytes = 0

    @staticmethod
    def key(owner: object, request: Request) -> Key | None:
        """All that can change a response. None for a step of a sequence, which is never cached."""
        parameters = request.parameters or {}
        if parameters.get("sequence_id"):
            return None
        inputs = sorted(request.inputs, key=lambda tensor: tensor.name)
        outline = (
            [(t.name, t.datatype, t.shape, len(t.data)) for t in inputs],
            sorted(item for item in parameters.items() if item[0] not in _SCHEDULING),
            sorted(request.outputs),
        )
        digest = hashlib.sha256(ascii(outline).encode())
        for tensor in inputs:
            digest.update(tensor.data)
        return owner, digest.digest()

    def get(self, key: Key) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return _copy(self._entries[key][0])

    def put(self, key: Key, response: Response) -> None:
        size = _OVERHEAD + sum(_OVERHEAD + len(tensor.data) for tensor in response.outputs or ())
        size += len(repr(response.parameters))
        if size > self._capacity or key in self._entries:
            return
        self._entries[key] = _copy(response), size
        self.bytes += size
        while self.bytes > self._capacity:
            self.bytes -= self._entries.popitem(last=False)[1][1]


def _copy(response: Response) -> Response:
    """Only the data is shared, and that cannot be changed."""
    outputs = [Tensor(t.name, t.datatype, t.shape, bytes(t.data)) for t in response.outputs or ()]
    return Response(outputs, response.parameters and dict(response.parameters))

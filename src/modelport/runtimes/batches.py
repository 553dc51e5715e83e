"""Join a batch's requests into arrays, and split a model's arrays into responses."""

from __future__ import annotations

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.tensor import Array, Tensor, from_array, to_array

Arrays = dict[str, Array]


def join(requests: list[Request]) -> Arrays:
    """The requests' inputs, one request's rows after another's."""
    if len(requests) == 1:
        return {tensor.name: to_array(tensor) for tensor in requests[0].inputs}
    columns: dict[str, list[Tensor]] = {}
    for request in requests:
        for tensor in request.inputs:
            columns.setdefault(tensor.name, []).append(tensor)
    arrays = {}
    for name, tensors in columns.items():
        shape = (sum([t.shape[0] for t in tensors]), *tensors[0].shape[1:])
        data = bytearray().join([t.data for t in tensors])
        arrays[name] = to_array(Tensor(name, tensors[0].datatype, shape, data))
    return arrays


def split(outputs: Arrays, requests: list[Request], batched: bool) -> list[Response]:
    """Give each request its own rows of each output."""
    if not batched or not requests[0].inputs:
        tensors = [from_array(name, array) for name, array in outputs.items()]
        return [Response(tensors) for _ in requests]
    counts = [request.inputs[0].shape[0] for request in requests]
    for name, array in outputs.items():
        if array.shape[:1] != (sum(counts),):
            raise ServingError(
                f"output `{name}` has shape {list(array.shape)}; a model that batches must "
                f"return one row for each of the {sum(counts)} that it was given",
                Code.INTERNAL,
            )
    rows: list[list[Tensor]] = [[] for _ in counts]
    for name, array in outputs.items():
        for at, tensor in enumerate(_split_rows(name, array, counts)):
            rows[at].append(tensor)
    return [Response(tensors) for tensors in rows]


def _split_rows(name: str, array: Array, counts: list[int]) -> list[Tensor]:
    """Convert an output once, and cut its buffer. Strings differ in size, so each is converted."""
    tensors, at = [], 0
    if len(counts) == 1 or array.dtype.kind in "OSUT" or not array.size:
        for count in counts:
            tensors.append(from_array(name, array[at : at + count]))
            at += count
        return tensors
    whole = from_array(name, array)
    data, rest = whole.data, whole.shape[1:]
    row_size = len(data) // whole.shape[0]
    for count in counts:
        end = at + count * row_size
        tensors.append(Tensor(name, whole.datatype, (count, *rest), data[at:end]))
        at = end
    return tensors

"""Requests and responses as the plain values of a frame's body.

A batch is packed by columns. Neighbours whose tensors have the same names, datatypes and shapes
form a group, which describes each tensor once and joins its data into one buffer (benchmark `w1`).
A large tensor is not joined: it is added to the frame's `buffers`, and named by its index there.
"""

from __future__ import annotations

from typing import Any

from modelport.core.errors import Code, Reason, ServingError
from modelport.core.messages import Request, Response
from modelport.core.tensor import Buffer, Shape, Tensor, same_layout
from modelport.ipc.shared_memory import LARGE


def pack_requests(requests: list[Request], buffers: list[Buffer], gives: bool = False) -> Any:
    """Pack requests. If it `gives` them, the reader may write into those that own their inputs."""
    keys, rare, inputs = [], {}, []
    for position, request in enumerate(requests):
        keys.append(request.key)
        inputs.append(request.inputs)
        if request.id or request.parameters is not None or request.outputs:
            rare[position] = request.id, request.parameters, request.outputs
    owned = [gives and request.owns_inputs for request in requests]
    return keys, rare, _pack_tensors(inputs, buffers, owned)


def unpack_requests(packed: Any, buffers: list[Buffer]) -> list[Request]:
    keys: list[int] = packed[0]
    rare: dict[int, Any] = packed[1]
    requests = []
    for position, inputs in enumerate(_unpack_tensors(packed[2], buffers)):
        requests.append(Request(inputs, "", None, (), keys[position]))
    for position, fields in rare.items():
        request = requests[position]
        request.id, request.parameters, request.outputs = fields
    return requests


def pack_responses(responses: list[Response | None], buffers: list[Buffer]) -> Any:
    rare: dict[int, Any] = {}  # all but a final response with outputs and nothing else
    outputs: list[list[Tensor]] = []
    for position, response in enumerate(responses):
        if response is None:
            rare[position] = None
            outputs.append([])
            continue
        tensors, error = response.outputs, response.error
        outputs.append(tensors or [])
        if tensors is None or error or response.parameters is not None or not response.final:
            failure = error and _pack_error(error)
            rare[position] = tensors is not None, response.parameters, failure, response.final
    return rare, _pack_tensors(outputs, buffers, [False] * len(outputs))


def unpack_responses(packed: Any, buffers: list[Buffer]) -> list[Response | None]:
    rare: dict[int, Any] = packed[0]
    outputs = _unpack_tensors(packed[1], buffers)
    responses: list[Response | None] = [Response(tensors) for tensors in outputs]
    for position, fields in rare.items():
        if fields is None:
            responses[position] = None
        else:
            has_outputs, parameters, failure, final = fields
            tensors = outputs[position] if has_outputs else None
            error = failure and _unpack_error(failure)
            responses[position] = Response(tensors, parameters, error, final)
    return responses


def pack_response(response: Response, buffers: list[Buffer]) -> Any:
    return pack_responses([response], buffers)


def unpack_response(packed: Any, buffers: list[Buffer]) -> Response:
    response = unpack_responses(packed, buffers)[0]
    assert response is not None
    return response


def _pack_tensors(rows: list[list[Tensor]], buffers: list[Buffer], owned: list[bool]) -> list[Any]:
    """Return each group's count of rows, and its columns."""
    groups: list[Any] = []
    start = 0
    while start < len(rows):
        first, end = rows[start], start + 1
        while end < len(rows) and _is_alike(first, rows[end]):
            end += 1
        columns = []
        for index, tensor in enumerate(first):
            parts = [rows[at][index].data for at in range(start, end)]
            data: object
            if len(tensor.data) < LARGE:
                data = b"".join(parts)
            else:
                data = len(buffers)
                for at, part in enumerate(parts):
                    buffers.append(part if owned[start + at] else memoryview(part).toreadonly())
            columns.append((tensor.name, tensor.datatype, tensor.shape, data))
        groups.append((end - start, columns))
        start = end
    return groups


def _is_alike(first: list[Tensor], second: list[Tensor]) -> bool:
    """Strings of the same shape may differ in size."""
    if not same_layout(first, second):
        return False
    return all(len(one.data) == len(second[index].data) for index, one in enumerate(first))


def _unpack_tensors(groups: list[Any], buffers: list[Buffer]) -> list[list[Tensor]]:
    """Each tensor gets a buffer of its own, so a model may keep or change it."""
    rows: list[list[Tensor]] = []
    for group in groups:
        count: int = group[0]
        start = len(rows)
        for _ in range(count):
            rows.append([])
        for column in group[1]:
            name: str = column[0]
            datatype: str = column[1]
            shape: Shape = column[2]
            data = column[3]
            if isinstance(data, bytes):
                size = len(data) // count
                for at in range(count):
                    part = bytearray(data[at * size : (at + 1) * size])
                    rows[start + at].append(Tensor(name, datatype, shape, part))
            else:
                for at in range(count):
                    rows[start + at].append(Tensor(name, datatype, shape, buffers[data + at]))
    return rows


def _pack_error(error: ServingError) -> tuple[Any, ...]:
    numbers = int(error.code), error.status, error.retry_after, int(error.reason)
    return error.detail, error.model, numbers, error.withheld


def _unpack_error(packed: tuple[Any, ...]) -> ServingError:
    detail, model, (code, status, retry_after, reason), withheld = packed
    error = ServingError(detail, Code(code), status, retry_after, Reason(reason))
    error.withheld = withheld
    return error.about(model) if model else error

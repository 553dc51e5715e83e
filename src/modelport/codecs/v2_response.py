"""Write the body of a v2 inference response."""

import json
from functools import lru_cache

import numpy as np
import orjson

from modelport.codecs import json_data
from modelport.codecs.v2_request import Wishes
from modelport.core.errors import ServingError
from modelport.core.messages import Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import BF16, Buffer, Shape, Tensor, bf16_to_float, pack_strings, to_array


def encode(
    response: Response, request_id: str, wishes: Wishes, spec: ModelSpec
) -> tuple[bytes, int | None]:
    """The body, and the size of its JSON part if binary tensors follow that."""
    described = []
    binary: list[Buffer] = []
    for tensor in response.outputs or ():
        if tensor.name in wishes.classes:
            tensor = classify(tensor, wishes.classes[tensor.name], spec)  # noqa: PLW2901
        head = _tensor_head(tensor.name, tensor.datatype, tensor.shape)
        if wishes.binary.get(tensor.name, wishes.all_binary):
            described.append(b'%b"parameters":{"binary_data_size":%d}}' % (head, len(tensor.data)))
            binary.append(tensor.data)
        else:
            described.append(b'%b"data":%b}' % (head, json_data.encode(tensor)))
    start = _model_head(spec.name, spec.version)
    if request_id:
        start += b'"id":%b,' % orjson.dumps(request_id)
    if response.parameters:
        start += b'"parameters":%b,' % json.dumps(response.parameters).encode()
    text = b'%b"outputs":[%b]}' % (start, b",".join(described))
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


# The same few heads are written for every request (benchmark `w1`).
@lru_cache(maxsize=1024)
def _model_head(name: str, version: int) -> bytes:
    return b'{"model_name":%b,"model_version":"%d",' % (json.dumps(name).encode(), version)


@lru_cache(maxsize=1024)
def _tensor_head(name: str, datatype: str, shape: Shape) -> bytes:
    fields = {"name": name, "datatype": datatype, "shape": shape}
    return json.dumps(fields, separators=(",", ":")).encode()[:-1] + b","


def classify(tensor: Tensor, count: int, spec: ModelSpec) -> Tensor:
    """Each row's `count` highest values, as `value:index` or `value:index:label`."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise ServingError(
            f"output `{tensor.name}` is {tensor.datatype}; classification expects numbers"
        )
    array = to_array(tensor)
    array = bf16_to_float(array) if array.dtype == BF16 else array
    # A bare file that is not batched still has rows, if it has a matrix of scores.
    has_rows = array.ndim > 0 if spec.batched else spec.bare and array.ndim > 1
    rows = (
        array.reshape(len(array), array.size // max(1, len(array)))
        if has_rows
        else array.reshape(1, -1)
    )
    is_float = array.dtype.kind == "f"
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[
        :, : min(count, rows.size)
    ]
    declared = (spec.outputs or {}).get(tensor.name)
    labels = declared.labels if declared else ()
    items = []
    for row, indexes in zip(rows, best.tolist(), strict=True):
        for index in indexes:
            text = f"{row[index]:f}:{index}" if is_float else f"{row[index]}:{index}"
            if index < len(labels) and labels[index]:
                text += f":{labels[index]}"
            items.append(text.encode(errors="surrogateescape"))
    return Tensor(
        tensor.name, "BYTES", best.shape if has_rows else best.shape[1:], pack_strings(items)
    )

"""Read the body of a v2 inference request: JSON, JSON with binary tensors, or raw bytes."""

import math
import struct
from typing import Any

import msgspec

from modelport.codecs import json_data, v2_envelope
from modelport.core.errors import ServingError, clip, listing
from modelport.core.messages import Parameters, Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES, MAX_RANK, Buffer, Shape, Tensor, check_size, pack_strings


class Wishes:
    """How the caller wants its outputs."""

    __slots__ = ("all_binary", "binary", "classes")

    def __init__(self, all_binary: bool = False) -> None:
        self.all_binary = all_binary
        self.binary: dict[str, bool] = {}
        self.classes: dict[str, int] = {}


PLAIN_JSON = Wishes()

_RESERVED_TYPES: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
}


def decode(body: bytes, json_size: int | None, spec: ModelSpec) -> tuple[Request, Wishes]:
    """`json_size` is the Inference-Header-Content-Length header: where binary data starts."""
    parsed: v2_envelope.Envelope | v2_envelope.NumbersEnvelope | None = None
    if json_size is None and len(body) < v2_envelope.LARGE:
        # Small and plainly right, in two library calls (benchmark `w1`). Else it is read again.
        try:
            parsed, tensors = v2_envelope.parse_numbers(body), []
            for item in parsed.inputs:
                data = json_data.packer(item.datatype, item.shape)(*item.data)
                tensors.append(Tensor(item.name, item.datatype, item.shape, data))
        except (
            msgspec.DecodeError,
            struct.error,
            ArithmeticError,
            KeyError,
            ValueError,
            RecursionError,
        ):
            parsed = None
    if parsed is None:
        if json_size == 0:
            return Request([_raw_tensor(body, spec)]), Wishes(all_binary=True)
        if json_size is not None and json_size > len(body):
            raise ServingError(
                f"Inference-Header-Content-Length is {json_size}, but the body has only "
                f"{len(body)} bytes"
            )
        parsed = v2_envelope.parse(body[:json_size])
        tensors = _tensors(parsed.inputs, memoryview(body)[json_size:] if json_size else None)
    request = Request(tensors, parsed.id or "")
    if not parsed.parameters and not parsed.outputs:
        return request, PLAIN_JSON

    given = parsed.parameters or {}
    wishes = Wishes(_typed(given, "binary_data_output", bool, "the request") or False)
    request.parameters = check_parameters(
        {k: v for k, v in given.items() if k != "binary_data_output"}
    )
    request.outputs = tuple(dict.fromkeys(output.name for output in parsed.outputs or ()))
    for output in parsed.outputs or ():
        if output.parameters:
            _read_wish(output.name, output.parameters, wishes)
    return request, wishes


def check_parameters(given: dict[str, Any]) -> Parameters:
    for name, value in given.items():
        allowed = _RESERVED_TYPES.get(name, (str, int, float, bool))
        if type(value) not in allowed:
            expected = " or ".join(kind.__name__ for kind in allowed)
            raise ServingError(
                f"parameter `{clip(name)}` is {json_data.show(value)}; expected {expected}"
            )
        if name.startswith("triton_"):
            raise ServingError(
                f"parameter `{clip(name)}` has a reserved name; expected no `triton_` in front"
            )
    return given


def _tensors(inputs: list[v2_envelope.Input], binary: memoryview | None) -> list[Tensor]:
    tensors, used = [], 0
    for item in inputs:
        name, datatype, shape = item.name, item.datatype, item.shape
        if datatype not in DTYPES:
            raise ServingError(
                f"input `{clip(name)}` has datatype `{clip(datatype)}`; "
                f"expected one of {', '.join(DTYPES)}"
            )
        if shape and (min(shape) < 1 or len(shape) > MAX_RANK or max(shape) > 1 << 40):
            _check_odd_shape(name, shape)
        size = _binary_size(item) if item.parameters else None
        data: Buffer
        if size is not None:
            if binary is None:
                raise ServingError(
                    f"input `{clip(name)}` is binary, but the header "
                    "Inference-Header-Content-Length is missing"
                )
            data = binary[used : used + size]
            if len(data) < size:
                raise ServingError(
                    f"input `{clip(name)}` has {len(data)} bytes left in the body; "
                    f"expected {size}, its binary_data_size"
                )
            used += size
            check_size(Tensor(name, datatype, shape, data))
        elif item.data is None:
            raise ServingError(
                f"input `{clip(name)}` has no data; expected `data`, or the parameter "
                "`binary_data_size`"
            )
        else:
            data = json_data.decode(name, datatype, shape, item.data)
        tensors.append(Tensor(name, datatype, shape, data))
    if binary is not None and used < len(binary):
        names = listing(clip(item.name) for item in inputs)
        raise ServingError(
            f"the body has {len(binary)} bytes of binary data; "
            f"expected {used}, by the sizes of inputs {names}"
        )
    return tensors


def _check_odd_shape(name: str, shape: Shape) -> None:
    if len(shape) > MAX_RANK or min(shape) < 0 or math.prod(size or 1 for size in shape) > 1 << 40:
        raise ServingError(
            f"input `{clip(name)}` has shape {clip(list(shape))}; expected at most {MAX_RANK} "
            "sizes, none negative, that match its data"
        )


def _binary_size(item: v2_envelope.Input) -> int | None:
    given, what = item.parameters or {}, f"input `{clip(item.name)}`"
    _refuse_shared_memory(given, what)
    size: int | None = _typed(given, "binary_data_size", int, what)
    if size is not None and item.data is not None:
        raise ServingError(f"{what} has both `data` and `binary_data_size`; expected one of them")
    return size


def _read_wish(name: str, given: dict[str, Any], wishes: Wishes) -> None:
    what = f"output `{clip(name)}`"
    _refuse_shared_memory(given, what)
    if (binary := _typed(given, "binary_data", bool, what)) is not None:
        wishes.binary[name] = binary
    if classes := _typed(given, "classification", int, what):
        wishes.classes[name] = classes


def _refuse_shared_memory(given: dict[str, Any], what: str) -> None:
    if "shared_memory_region" in given:
        raise ServingError(
            f"{what} names a shared memory region, which is not supported; use binary data"
        )


def _typed(given: dict[str, Any], key: str, kind: type[int], what: str) -> Any:
    value: Any = given.get(key)
    if value is not None and (type(value) is not kind or value < 0):
        expected = "true or false" if kind is bool else "an integer of 0 or more"
        raise ServingError(f"{what} has `{key}` {json_data.show(value)}; expected {expected}")
    return value


def _raw_tensor(body: bytes, spec: ModelSpec) -> Tensor:
    """The whole body is one row of the model's only input."""
    inputs = list((spec.inputs or {}).values())
    if len(inputs) != 1:
        raise ServingError(
            "a raw binary request needs a model with one input; "
            f"it has {listing(spec.inputs or ())}"
        )
    name, datatype, dims = inputs[0].name, inputs[0].datatype, inputs[0].dims
    if datatype is None or dims is None or dims.count(-1) > 1:
        raise ServingError(
            f"the type and shape of input `{name}` cannot be told from raw bytes; "
            "send a JSON header"
        )
    fixed = math.prod(size for size in dims if size != -1)
    free = 1 if datatype == "BYTES" else len(body) // max(1, fixed * DTYPES[datatype].itemsize)
    shape = (1,) * spec.batched + tuple(free if size == -1 else size for size in dims)
    tensor = Tensor(name, datatype, shape, pack_strings([body]) if datatype == "BYTES" else body)
    check_size(tensor)
    return tensor

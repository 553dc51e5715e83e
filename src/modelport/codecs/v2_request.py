"""Read the body of a v2 inference request: JSON, JSON with binary tensors, or raw bytes."""

import json
import math
import re
from typing import Any, Generic, TypeVar

import msgspec

from modelport.codecs import json_data
from modelport.core.errors import ServingError, clip, listing
from modelport.core.messages import Parameters, Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES, MAX_RANK, Buffer, Shape, Tensor, check_size, pack_strings

Data = TypeVar("Data")
_ABSENT: Any = msgspec.Raw()


class _Input(msgspec.Struct, Generic[Data], gc=False):
    name: str
    shape: tuple[int, ...]
    datatype: str
    data: Data = _ABSENT
    parameters: dict[str, Any] | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class _Body(msgspec.Struct, Generic[Data], gc=False):
    inputs: list[_Input[Data]]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[_Output] | None = None


class Wishes:
    """How the caller wants its outputs."""

    __slots__ = ("all_binary", "binary", "classes")

    def __init__(self, all_binary: bool = False) -> None:
        self.all_binary = all_binary
        self.binary: dict[str, bool] = {}
        self.classes: dict[str, int] = {}


PLAIN_JSON = Wishes()

_decode_body = msgspec.json.Decoder(_Body[msgspec.Raw]).decode
_RESERVED_TYPES: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
}


def decode(body: bytes, json_size: int | None, spec: ModelSpec) -> tuple[Request, Wishes]:
    """`json_size` is the Inference-Header-Content-Length header: where binary data starts."""
    if json_size is None:
        head, rest = body, None
    elif json_size == 0:
        return Request([_raw_tensor(body, spec)]), Wishes(all_binary=True)
    elif json_size <= len(body):
        head, rest = body[:json_size], memoryview(body)[json_size:]
    else:
        raise ServingError(
            f"Inference-Header-Content-Length is {json_size}, but the body has only {len(body)} "
            "bytes"
        )
    try:
        try:
            parsed = _decode_body(head)
        except (msgspec.DecodeError, UnicodeDecodeError):
            parsed = _decode_leniently(head)
        request = Request(_tensors(parsed.inputs, rest), parsed.id or "")
    except RecursionError:
        raise ServingError("the body's JSON is nested too deeply") from None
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


def parse_json(text: bytes) -> Any:
    """The standard library's parser, which also takes `NaN`, `Infinity` and a byte-order mark."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ServingError("the body's JSON is nested too deeply") from None
    except ValueError as error:
        problem = str(error) if text.strip() else "it is empty"
        raise ServingError(f"the body is not valid JSON: {problem}") from None


def check_parameters(given: dict[str, Any]) -> Parameters:
    for name, value in given.items():
        allowed = _RESERVED_TYPES.get(name, (str, int, float, bool))
        if type(value) not in allowed:
            expected = " or ".join(kind.__name__ for kind in allowed)
            raise ServingError(
                f"parameter `{clip(name)}` is {clip(json.dumps(value))}; expected {expected}"
            )
        if name.startswith("triton_"):
            raise ServingError(
                f"parameter `{clip(name)}` has a reserved name; expected no `triton_` in front"
            )
    return given


def _decode_leniently(text: bytes) -> _Body[Any]:
    tree = parse_json(text)
    try:
        parsed = msgspec.convert(tree, _Body[Any])
        for word in (
            parsed.id or "",
            *(item.name for item in (*parsed.inputs, *(parsed.outputs or ()))),
        ):
            word.encode()
    except UnicodeEncodeError:
        raise ServingError(
            "a name or the id has half a surrogate pair; expected Unicode text"
        ) from None
    except msgspec.ValidationError as error:
        where = re.search(r"\$\.inputs\[(\d+)\]", str(error))
        item = tree["inputs"][int(where[1])] if where else None
        what = (
            f"input `{clip(item['name'])}`"
            if isinstance(item, dict) and "name" in item
            else "the request"
        )
        raise ServingError(f"{what} is not as the v2 protocol expects: {error}") from None
    return parsed


def _tensors(inputs: list[_Input[Any]], binary: memoryview | None) -> list[Tensor]:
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
        elif item.data is _ABSENT:
            raise ServingError(
                f"input `{clip(name)}` has no data; expected `data`, or the parameter "
                "`binary_data_size`"
            )
        elif type(item.data) is msgspec.Raw:
            data = json_data.decode(name, datatype, shape, item.data)
        else:
            data = json_data.from_values(name, datatype, shape, item.data)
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


def _binary_size(item: _Input[Any]) -> int | None:
    given, what = item.parameters or {}, f"input `{clip(item.name)}`"
    _refuse_shared_memory(given, what)
    size: int | None = _typed(given, "binary_data_size", int, what)
    if size is not None and item.data is not _ABSENT:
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
        raise ServingError(f"{what} has `{key}` {clip(json.dumps(value))}; expected {expected}")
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

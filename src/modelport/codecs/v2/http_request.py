"""Read the body of a v2 inference request: JSON, JSON with binary tensors, or raw bytes."""

import math
from typing import Any, Final

import msgspec

from modelport.codecs.v2 import envelope, json_data, mlserver, plain_request, table_inputs
from modelport.codecs.v2.parameters import (
    DEFAULT_OUTPUT_OPTIONS,
    MANY_ELEMENTS,
    Locate,
    OutputOptions,
    TooCostlyError,
    check_input,
    check_parameters,
    shared_input,
    typed,
)
from modelport.content.body_limits import BodyLimits, check_depth
from modelport.core import mlserver_terms, payload
from modelport.core.errors import ServingError, clip, listing
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import (
    DTYPES,
    MAX_RANK,
    Buffer,
    Shape,
    Tensor,
    check_elements,
    check_size,
    pack_strings,
)

_read_plain_request: Final[Any] = plain_request.read
_NO_OPTIONS: Final = envelope.Options()
_MAX_LIMIT: Final = 1 << 60  # which fits in C's integers
_MAX_INLINE_JSON: Final = 4 << 20  # bytes of numbers that take some 15 ms
_EXTENSIONS = ("binary_data_output", "binary_data", "classification", "shared_memory_region")


def decode(
    body: Buffer,
    json_size: int | None,
    spec: ModelSpec,
    locate: Locate,
    limits: BodyLimits,
    may_block: bool = False,
) -> tuple[Request, OutputOptions]:
    """Return the request. Unless it is `may_block`, a costly one raises TooCostlyError.

    `json_size` is the Inference-Header-Content-Length header: where binary data starts.
    """
    is_mlservers = spec.traits.mlserver
    is_custom = is_mlservers and spec.traits.mlserver_class is not None
    # Table models and MLServer's read more from an input's parameters than its size.
    is_table = spec.traits.table is not None
    may_be_plain = not (is_custom if json_size is None else is_mlservers or is_table)
    is_inline = may_block or (json_size or len(body)) <= _MAX_INLINE_JSON
    with_parameters: list[envelope.Input] = []
    parsed: envelope.Options
    if may_be_plain and is_inline and (plain := _read_plain(body, json_size, limits)) is not None:
        tensors, parsed = plain
    else:
        if json_size == 0:
            return Request([_raw_tensor(body, spec)]), OutputOptions(all_binary=True)
        if json_size is not None and json_size > len(body):
            raise ServingError(
                f"the JSON is said to take {json_size} bytes, "
                f"but the body has only {len(body)} bytes"
            )
        if not is_inline:
            raise TooCostlyError
        text = bytes(body[:json_size])
        check_depth(text, limits.json_depth)
        parsed = envelope.parse(text)
        if is_custom and json_size is None and _is_all_json(parsed):
            return _as_it_came(text, parsed, limits), DEFAULT_OUTPUT_OPTIONS
        for entry in parsed.inputs:
            if is_mlservers:
                entry.shape = table_inputs.resolve_shape(entry.shape, entry.data)
            name, datatype, shape = entry.name, entry.datatype, entry.shape
            check_input(name, datatype, shape, limits.tensor_elements)
        if not may_block and _is_costly(parsed.inputs, len(body)):
            raise TooCostlyError
        binary = memoryview(body)[json_size:] if json_size else None
        tensors = _tensors(parsed.inputs, binary, locate, is_table)
        if is_table or is_mlservers:
            with_parameters = [each for each in parsed.inputs if each.parameters]
            if parsed.parameters:  # MLServer's clients write those that are unset as null
                parsed.parameters = {k: v for k, v in parsed.parameters.items() if v is not None}
    request, options = Request(tensors, parsed.id or ""), DEFAULT_OUTPUT_OPTIONS
    if parsed.parameters or parsed.outputs:
        parameters = parsed.parameters or {}
        all_binary = typed(parameters, "binary_data_output", bool, "the request")
        options = OutputOptions(all_binary or False)
        others = {k: v for k, v in parameters.items() if k != "binary_data_output"}
        request.parameters = check_parameters(others)
        request.outputs = tuple(dict.fromkeys(output.name for output in parsed.outputs or ()))
        for output in parsed.outputs or ():
            if output.parameters:
                options.read(output.name, output.parameters, locate)
    for each in with_parameters:
        table_inputs.add_content_type(request, each.name, each.parameters or {})
    if is_mlservers:
        inputs = {i.name: {"parameters": i.parameters} for i in with_parameters}
        outputs = {o.name: {"parameters": o.parameters or {}} for o in parsed.outputs or ()}
        mlserver.finish_request(request, spec, inputs, outputs)
    return request, options


def _read_plain(
    body: Buffer, json_size: int | None, limits: BodyLimits
) -> tuple[list[Tensor], envelope.Options] | None:
    """Return the inputs and other fields of the usual request, or None for the general reader."""
    depth, elements = min(limits.json_depth, _MAX_LIMIT), min(limits.tensor_elements, _MAX_LIMIT)
    found = _read_plain_request(body, -1 if json_size is None else json_size, depth, elements)
    if found is None:
        return None
    inputs: list[tuple[str, str, Shape, Buffer]] = found[0]
    others: bytes = found[1]
    tensors = [Tensor(name, datatype, shape, data) for name, datatype, shape, data in inputs]
    if not others:
        return tensors, _NO_OPTIONS
    check_depth(others, depth)
    try:
        return tensors, envelope.parse_options(others)
    except (ValueError, RuntimeError, msgspec.DecodeError):
        return None


def _is_all_json(parsed: envelope.Envelope) -> bool:
    """Whether it uses none of Triton's extensions for its tensors."""
    asked = [parsed.parameters, *(output.parameters for output in parsed.outputs or ())]
    return all(item.data is not None for item in parsed.inputs) and not any(
        parameters.get(name) for parameters in asked if parameters for name in _EXTENSIONS
    )


def _as_it_came(text: bytes, parsed: envelope.Envelope, limits: BodyLimits) -> Request:
    """Pass the body on to a user's `MLModel`, whose data may be any JSON of any shape."""
    for item in parsed.inputs:
        check_elements(item.name, tuple(map(abs, item.shape[:MAX_RANK])), limits.tensor_elements)
    return Request(payload.wrap(text), parsed.id or "", {mlserver_terms.JSON_BODY: True})


def _is_costly(inputs: list[envelope.Input], size: int) -> bool:
    """Whether it is costly to decode: strings, and booleans in JSON, are read one by one."""
    slow = (i for i in inputs if i.datatype == "BYTES" or (i.datatype == "BOOL" and i.data))
    return min(size, sum(math.prod(item.shape) for item in slow)) > MANY_ELEMENTS


def _tensors(
    inputs: list[envelope.Input], binary: memoryview | None, locate: Locate, takes_nulls: bool
) -> list[Tensor]:
    tensors, used = [], 0
    for item in inputs:
        name, datatype, shape = item.name, item.datatype, item.shape
        size = _binary_size(item) if item.parameters else None
        if item.parameters and (
            shared := shared_input(name, datatype, shape, item.parameters, locate)
        ):
            if size is not None or item.data is not None:
                raise ServingError(f"input `{clip(name)}` has data beside its shared memory")
            tensors.append(shared)
            continue
        data: Buffer
        if size is not None:
            if binary is None:
                raise ServingError(
                    f"input `{clip(name)}` is binary, but the header "
                    "Inference-Header-Content-Length is missing, "
                    "or on SageMaker the `json-header-size` of Content-Type"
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
        elif takes_nulls:
            tensors.append(table_inputs.decode(name, datatype, shape, item.data))
            continue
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


def _binary_size(item: envelope.Input) -> int | None:
    what = f"input `{clip(item.name)}`"
    size: int | None = typed(item.parameters or {}, "binary_data_size", int, what)
    if size is not None and item.data is not None:
        raise ServingError(f"{what} has both `data` and `binary_data_size`; expected one of them")
    return size


def _raw_tensor(body: Buffer, spec: ModelSpec) -> Tensor:
    """Read the body as one row of the model's only input."""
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
    shape = tuple(free if size == -1 else size for size in ((1, *dims) if spec.batched else dims))
    tensor = Tensor(
        name, datatype, shape, pack_strings([bytes(body)]) if datatype == "BYTES" else body
    )
    check_size(tensor)
    return tensor

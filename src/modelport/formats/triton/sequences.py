"""A config's `sequence_batching`: its strategy, control inputs and implicit state."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.core.errors import ServingError
from modelport.core.spec import Batching, ModelSpec, TensorSpec, fits
from modelport.core.tensor import DTYPES, Tensor, from_array, zeros
from modelport.formats.artifact import Artifact
from modelport.formats.config import schema
from modelport.formats.config.config_file import ConfigFile
from modelport.formats.config.schema import Message
from modelport.formats.triton import batching, tensor_file

_IDLE_MICROSECONDS = 1_000_000  # Triton's default
_START, _READY, _END, _ID = range(4)  # Control.Kind
_FLAG_FIELDS = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")

Flag = tuple[Tensor, Tensor]  # a control input for false, and for true


@dataclass(frozen=True)
class SequenceSettings:
    """A config's `sequence_batching`, in the form that the sequence scheduler uses."""

    slots: int  # sequences that one instance holds at a time
    direct: bool  # whether a sequence keeps its own row of the batch
    batching: Batching
    min_ready: int  # if direct, a batch with fewer steps waits for `batching.delay_ns`
    idle_ns: int
    iterative: bool
    start_is_implied: bool  # as in TorchServe, an id that is not known begins a sequence
    start: Flag | None
    ready: Flag | None
    end: Flag | None
    id_input: TensorSpec | None  # with its whole shape
    states: dict[str, Tensor]  # by the output that holds the next value: the first input


def inner_tensors(
    config: Message, origin: ConfigFile
) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    """The inputs that the server adds, and the outputs that it keeps."""
    inputs, outputs = {}, {}
    for name, control in _controls(config, origin).values():
        inputs[name] = TensorSpec(name, _control_type(name, control, origin), (1,))
    for state in config.sequence_batching.state:
        datatype, dims = schema.datatype_name(state.data_type), tuple(state.dims)
        if not (state.input_name and state.output_name and datatype and dims):
            raise origin.error(
                "a `state` needs `input_name`, `output_name`, `data_type` and `dims`", "state"
            )
        if state.input_name in inputs or state.output_name in outputs:
            raise origin.error(f"state `{state.input_name}` uses a name twice", state.input_name)
        inputs[state.input_name] = TensorSpec(state.input_name, datatype, dims)
        outputs[state.output_name] = TensorSpec(state.output_name, datatype, dims)
    return inputs, outputs


def fill_defaults(config: Message) -> None:
    """Fill in the defaults, as Triton shows them."""
    if config.HasField("sequence_batching"):
        settings = config.sequence_batching
        if not settings.max_sequence_idle_microseconds:
            settings.max_sequence_idle_microseconds = _IDLE_MICROSECONDS
        if settings.HasField("oldest"):
            batching.preferred_sizes(settings.oldest, config.max_batch_size)


def read(artifact: Artifact, spec: ModelSpec) -> SequenceSettings | None:
    if "sequence_batching" not in spec.config:
        return None
    config = schema.from_json(spec.config)
    settings, rows = config.sequence_batching, max(1, config.max_batch_size)
    direct = not settings.HasField("oldest")
    strategy = settings.direct if direct else settings.oldest
    if not 0 <= settings.direct.minimum_slot_utilization <= 1:
        raise artifact.config_file.error(
            "`minimum_slot_utilization` must be from 0 to 1", "minimum_slot_utilization"
        )
    shape = (1, 1) if spec.batched else (1,)
    controls = _controls(config, artifact.config_file)

    def flag(kind: int) -> Flag | None:
        if kind not in controls:
            return None
        name, control = controls[kind]
        field = next(field for field in _FLAG_FIELDS if getattr(control, field))
        dtype = DTYPES[_FLAG_FIELDS[field]]
        false, true = (from_array(name, np.full(shape, x, dtype)) for x in getattr(control, field))
        return false, true

    id_input = None
    if _ID in controls:
        name, control = controls[_ID]
        id_input = TensorSpec(name, schema.datatype_name(control.data_type), shape)
    return SequenceSettings(
        slots=rows if direct else max(0, strategy.max_candidate_sequences) or rows,
        direct=direct,
        batching=Batching(
            rows,
            () if direct else batching.preferred_sizes(strategy, config.max_batch_size),
            strategy.max_queue_delay_microseconds * 1000,
            ordered=settings.oldest.preserve_ordering,
        ),
        # The share is a 32-bit float, so 0.3 is a little more than that.
        min_ready=math.ceil(settings.direct.minimum_slot_utilization * rows - 1e-4),
        idle_ns=settings.max_sequence_idle_microseconds * 1000,
        iterative=settings.iterative_sequence,
        start_is_implied=spec.payload,
        start=flag(_START),
        ready=flag(_READY),
        end=flag(_END),
        id_input=id_input,
        states={s.output_name: _first_value(s, artifact, spec.batched) for s in settings.state},
    )


def _controls(config: Message, origin: ConfigFile) -> dict[int, tuple[str, Any]]:
    controls: dict[int, tuple[str, Any]] = {}
    for entry in config.sequence_batching.control_input:
        taken = [name for name, _ in controls.values()]
        if not entry.name or entry.name in taken or len(entry.control) != 1:
            raise origin.error(
                "each `control_input` needs a `name` of its own, and one `control`",
                "control_input",
                entry.name,
            )
        (control,) = entry.control
        if control.kind in controls:
            raise origin.error(
                f"controls `{controls[control.kind][0]}` and `{entry.name}` are of the same `kind`",
                entry.name,
            )
        controls[control.kind] = entry.name, control
    return controls


def _control_type(name: str, control: Message, origin: ConfigFile) -> str:
    if control.kind == _ID:
        datatype = schema.datatype_name(control.data_type)
        if datatype not in _ID_TYPES:
            raise origin.error(
                f"control `{name}` needs a `data_type`: TYPE_UINT64, TYPE_INT64, TYPE_UINT32, "
                "TYPE_INT32 or TYPE_STRING",
                name,
            )
        return datatype
    fields = [field for field in _FLAG_FIELDS if getattr(control, field)]
    if len(fields) != 1 or len(getattr(control, fields[0])) != 2:
        raise origin.error(
            f"control `{name}` needs two values, in one of {', '.join(_FLAG_FIELDS)}", name
        )
    return _FLAG_FIELDS[fields[0]]


def _first_value(state: Message, artifact: Artifact, batched: bool) -> Tensor:
    """Return a state's first value: zeros, unless a file gives it. Triton would leave it unset."""
    name, datatype = state.input_name, schema.datatype_name(state.data_type) or ""
    lead = (1,) * batched
    if not state.initial_state:
        return zeros(name, datatype, (*lead, *map(abs, state.dims)))
    initial, dims = state.initial_state[0], tuple(state.initial_state[0].dims)
    try:
        if len(state.initial_state) > 1 or initial.data_type != state.data_type:
            raise ServingError("there must be just one, of the state's `data_type`")
        if min(dims, default=0) < 0 or not fits(dims, tuple(state.dims)):
            raise ServingError(
                f"its `dims` are {list(dims)}; expected {list(state.dims)}, with no -1"
            )
        if not initial.data_file:
            return zeros(name, datatype, (*lead, *dims))
        path = artifact.beside("initial_state", initial.data_file)
        return tensor_file.read(path, name, datatype, (*lead, *dims))
    except ServingError as error:
        raise artifact.config_file.error(
            f"the `initial_state` of `{name}`: {error}", name, "initial_state"
        ) from None

"""The tensors that the server adds to a sequence's steps."""

import numpy as np

from modelport.core.errors import ServingError, clip
from modelport.core.tensor import DTYPES, Tensor, from_array, zeros
from modelport.formats.triton.sequences import SequenceSettings

SequenceId = int | str


def check_id(rules: SequenceSettings, id: SequenceId) -> None:
    """Raise unless the model's control input can hold it."""
    datatype = rules.id_input.datatype if rules.id_input else None
    if isinstance(id, str):
        fits, expected = datatype in (None, "BYTES"), "a number"
    elif datatype == "BYTES":
        fits, expected = False, "a string"
    else:
        maximum = int(np.iinfo(DTYPES[datatype or "UINT64"]).max)
        fits, expected = 0 < id <= maximum, f"1 to {maximum}"
    if not fits:
        raise ServingError(f"`sequence_id` is {clip(repr(id))}; expected {expected}")


def controls(
    rules: SequenceSettings, id: SequenceId | None, start: bool, end: bool
) -> list[Tensor]:
    """Return a step's control tensors. An `id` of None is for an empty row of a batch."""
    flags = ((rules.start, start), (rules.end, end), (rules.ready, id is not None))
    tensors = [flag[value] for flag, value in flags if flag is not None]
    if rules.id_input is not None:
        name, datatype, shape = rules.id_input.name, rules.id_input.datatype, rules.id_input.dims
        assert datatype
        assert shape
        tensors.append(
            zeros(name, datatype, shape)
            if id is None
            else from_array(name, np.full(shape, id, DTYPES[datatype]))
        )
    return tensors


def first(rules: SequenceSettings) -> list[Tensor]:
    """What a sequence's first step is given, for a warm-up."""
    as_text = rules.id_input is not None and rules.id_input.datatype == "BYTES"
    return [*controls(rules, "1" if as_text else 1, start=True, end=False), *rules.states.values()]


def filler(rules: SequenceSettings, like: list[Tensor]) -> list[Tensor]:
    """The inputs of a row that holds no step: zeros, in the shapes of a step beside it."""
    flags = controls(rules, None, start=False, end=False)
    names = {tensor.name for tensor in flags}
    return [*(zeros(t.name, t.datatype, t.shape) for t in like if t.name not in names), *flags]

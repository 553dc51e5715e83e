"""Find out by trial whether a model's rows may be batched."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from modelport.core.spec import TensorSpec
from modelport.core.tensor import BF16, DTYPES, Array, bf16_to_float, float_to_bf16
from modelport.runtimes.arrays import ArrayRuntime
from modelport.runtimes.batches import Arrays

_FREE_SIZES = (8, 224)  # tried in turn for dimensions that the model leaves free
_MOST_ELEMENTS = 1 << 22
_TOLERANCE = 1e-3  # of an output's largest value; kernels round differently at other batch sizes


def rows_independent(runtime: ArrayRuntime, inputs: Sequence[TensorSpec]) -> bool | None:
    """Run made-up rows apart and together. None if the model will not run on made-up rows.

    A free first dimension need not be a batch: it may be time, or the model may normalise or
    quantise across it. Merging callers' requests would then change their answers.
    """
    free = any(-1 in (tensor.dims or ())[1:] for tensor in inputs)
    for size in _FREE_SIZES if free else _FREE_SIZES[:1]:
        random = np.random.default_rng(0)
        try:
            parts = [
                {tensor.name: _made_up(tensor, rows, size, random) for tensor in inputs}
                for rows in (1, 2)
            ]
            whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            apart = [runtime.predict(part, ()) for part in parts]
        except Exception:
            continue
        try:
            return _agree(apart, runtime.predict(whole, ()))
        except Exception:
            return False
    return None


def _made_up(tensor: TensorSpec, rows: int, size: int, random: np.random.Generator) -> Array:
    if not tensor.dims or tensor.datatype is None:
        raise ValueError("the input is open")
    shape = (rows, *(size if dim == -1 else dim for dim in tensor.dims[1:]))
    if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
        raise ValueError("the input is too large for a trial")
    dtype = DTYPES[tensor.datatype]
    if tensor.datatype == "BYTES":
        return random.choice(np.array([b"a", b"the", b"0"], dtype=object), shape)
    if dtype.kind in "biu":  # 0 and 1 are valid as token ids, masks and segment ids
        return random.integers(0, 2, shape).astype(dtype)
    values = random.random(shape) * rows
    return float_to_bf16(values) if dtype == BF16 else values.astype(dtype)


def _agree(apart: list[Arrays], together: Arrays) -> bool:
    for name in together:
        found = together[name]
        expected = np.concatenate([part[name] for part in apart])
        if expected.shape != found.shape or len(found) != 3:
            return False
        if found.dtype == BF16:
            expected, found = bf16_to_float(expected), bf16_to_float(found)
        if found.dtype.kind == "f":
            scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            if not np.allclose(found, expected, rtol=0, atol=scale * _TOLERANCE, equal_nan=True):
                return False
        elif not np.array_equal(found, expected):
            return False
    return True

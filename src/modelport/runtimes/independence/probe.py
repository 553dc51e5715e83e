"""Run made-up batches, to see whether a row's outputs change with the other rows."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Callable

import numpy as np

from modelport.core.spec import TensorSpec
from modelport.core.tensor import BF16, DTYPES, Array, float_to_bf16
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence.verdict import ConstantError, DependentError, UnprovenError

Predict = Callable[[Arrays, Sequence[str]], Arrays]
# Given a batch of made-up rows, it returns one with values that the model is known to take.
Adjust = Callable[[Arrays], Arrays]

_FREE_SIZES = (8, 224)  # tried in turn for dimensions that the model leaves free
_CONSTANT = "its outputs were constant in a probe, which proves nothing"
_MAX_ELEMENTS = 1 << 22
_WORDS = np.array([b"a", b"the", b"0", b"a good film", b"not bad at all"], dtype=object)
# Styles of made-up rows. The first that the model takes is used, from each list.
_FIRST = ("holes", "plain")  # a held row with a missing value may be filled from its neighbours
_LARGE = ("large", "positive", "plain")
_MISSING = ("nan", "positive", "plain")


def check(
    predict: Predict,
    inputs: Sequence[TensorSpec],
    counts: Sequence[int] = (2, 16),
    adjust: Adjust = dict,
) -> None:
    """Raise UnprovenError unless held rows keep their bits while the other rows vary widely.

    The batch's shape is held too, since kernels round differently at other sizes. Each of `counts`
    is a number of rows, and the next is tried only if the outputs were constant.
    """
    free = any(-1 in (tensor.dims or ())[1:] for tensor in inputs)
    problem = UnprovenError("it rejects made-up inputs, so it cannot be probed")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for size in _FREE_SIZES if free else _FREE_SIZES[:1]:
            for count in counts:
                varies = _Probe(predict, inputs, (count, size), adjust).run()
                if varies:
                    return
                if varies is None:
                    break
                problem = ConstantError(_CONSTANT)
    raise problem


def bounded(batch: Arrays) -> Arrays:
    """An `Adjust` for PyTorch on a GPU, where an index out of range is a fatal error."""
    return {
        name: np.nan_to_num(array) % 2 if array.dtype.kind in "iuf" else array
        for name, array in batch.items()
    }


class _Probe:
    """The batches of one shape. `sizes` has the number of rows, and that of any free dimension."""

    def __init__(
        self, predict: Predict, inputs: Sequence[TensorSpec], sizes: tuple[int, int], adjust: Adjust
    ) -> None:
        self._predict, self._inputs, self._adjust = predict, inputs, adjust
        self._count, self._size = sizes
        self._random = np.random.default_rng(0)

    def run(self) -> bool | None:
        """Return whether the outputs varied at all, or None if the model would not run."""
        everything = np.ones(self._count, bool)
        first = self._try(_FIRST if self._count > 2 else _FIRST[1:], {}, everything)
        if first is None:
            return None
        base, expected = first
        odd = np.arange(self._count) % 2 == 1
        seen: set[tuple[bytes, ...]] = set()
        for styles, varied in ((_LARGE, odd), (_MISSING, ~odd)):
            outcome = self._try(styles, base, varied)
            if outcome is None:
                return None
            before, after = self._rows(expected), self._rows(outcome[1])
            if any(a != b for a, b, changed in zip(before, after, varied) if not changed):
                raise DependentError("in a probe, a row's outputs changed with the other rows")
            seen.update(before, after)
        return len(seen) > 1

    def _try(
        self, styles: Sequence[str], base: Arrays, varied: Array
    ) -> tuple[Arrays, Arrays] | None:
        """Return a batch whose `varied` rows are new, and its outputs."""
        for style in styles:
            try:
                batch = self._adjust({t.name: self._made_up(t, style) for t in self._inputs})
                for name, array in base.items():
                    batch[name][~varied] = array[~varied]
                return batch, self._predict({k: v.copy() for k, v in batch.items()}, ())
            except Exception:  # a model may reject NaN, or an id past its vocabulary
                continue
        return None

    def _rows(self, outputs: Mapping[str, Array]) -> list[tuple[bytes, ...]]:
        """The bits of each row."""
        if any(array.shape[:1] != (self._count,) for array in outputs.values()):
            raise DependentError("in a probe, an output did not have one row for each row")
        return [
            tuple(
                repr(array[at : at + 1].tolist()).encode()
                if array.dtype == object
                else array[at : at + 1].tobytes()
                for array in outputs.values()
            )
            for at in range(self._count)
        ]

    def _made_up(self, tensor: TensorSpec, style: str) -> Array:
        if not tensor.dims:
            raise ValueError("the input has no shape")
        shape = (self._count, *(self._size if dim == -1 else dim for dim in tensor.dims[1:]))
        if math.prod(shape) > _MAX_ELEMENTS:
            raise ValueError("the input is too large for a probe")
        random, dtype = self._random, DTYPES[tensor.datatype or "FP64"]
        if dtype.kind == "O":
            return random.choice(_WORDS, shape)
        if dtype.kind in "biu":  # 0 and 1 are valid as token ids, masks and segment ids
            binary = dtype.kind == "b" or "mask" in tensor.name or "type" in tensor.name
            limit = 2 if binary else {"large": 30000, "nan": 1000, "positive": 50}.get(style, 2)
            return random.integers(0, limit, shape).astype(dtype)
        values: Array = random.random(shape, np.float32)
        if style == "nan":
            values[random.random(shape, np.float32) < 0.5] = np.nan
            values.reshape(self._count, -1)[:, 0] = np.nan
        elif style == "holes":
            values[6::8] = values[7::8] = np.nan
        elif style != "plain":
            values = 10 ** (values * random.uniform(1, 6, (self._count, *[1] * len(shape[1:]))))
            values *= random.choice([-1, 1, 1], shape) if style == "large" else 1
        return float_to_bf16(values) if dtype == BF16 else values.astype(dtype)

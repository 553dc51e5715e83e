"""Follow the dimension of rows through the kinds of operator that all graph formats share.

Each function takes the `Value`s of an operator's inputs and returns that of its output. It raises
UnprovenError if the promise of `Value` might not hold for the output. Its message continues a
sentence that begins with the operator's name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from modelport.core.tensor import Array
from modelport.runtimes.independence import sizes
from modelport.runtimes.independence.sizes import ROWS, Size, Symbolic, has_rows
from modelport.runtimes.independence.verdict import DependentError, UnprovenError

MAX_ITEMS = 16  # of an integer vector whose elements are tracked
_END = 2**31 - 1  # a slice that ends here or later runs to the end


class Offsets(NamedTuple):
    """Integers that are `stride` times their row's position, plus a number in `range(span)`."""

    stride: Size
    span: Size


POSITIONS = Offsets(1, 1)


@dataclass(frozen=True)
class Value:
    """What is known of a tensor in a graph.

    If one of its `dims` has the rows, each row's part along that dimension depends on that row's
    inputs alone: not on other rows, their number, or the row's position. Otherwise nothing in it
    depends on the batch. The two exceptions are `items` and `offsets`, and `data` checks both.
    """

    dims: tuple[Size, ...]
    items: tuple[Size, ...] | None = None  # the elements of a small tensor of integers, flat
    offsets: Offsets | None = None  # where it was made by `arange`

    def __post_init__(self) -> None:
        if [sizes.power_of_rows(size) for size in self.dims if has_rows(size)] not in ([], [1]):
            raise DependentError("pairs every row with every other")

    @property
    def axis(self) -> int | None:
        """The dimension that has the rows."""
        return next((at for at, size in enumerate(self.dims) if has_rows(size)), None)

    @property
    def positions(self) -> bool:
        """Whether its elements depend on their row's position in the batch."""
        return self.offsets is not None and self.offsets.stride != 0

    def index(self, axis: int) -> int:
        """An axis, which may count from the end, as an index into `dims`."""
        return range(len(self.dims))[axis]


def attempt(name: str, rule: Callable[[], Any]) -> Any:
    """Return the rule's result, or its UnprovenError, which counts only if an output needs it."""
    try:
        return rule()
    except UnprovenError as error:
        return type(error)(f"its operator `{name}` {error}")
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return UnprovenError(f"its operator `{name}` has a form that modelport cannot analyse")


def unknown_operator(*_: object) -> Any:
    raise UnprovenError("is not known to keep rows independent")


def check_output(value: object) -> None:
    """Raise unless it has the rows, in their order, as its first dimension.

    A reshape such as `view(-1, 784)` of an input with free sizes may leave a fraction of the rows.
    `reshape` keeps that size to the end, where `batches.split` compares it with the rows.
    """
    if isinstance(value, UnprovenError):
        raise value
    if not isinstance(value, Value) or value.axis != 0 or value.positions:
        raise DependentError("an output does not have the rows as its first dimension")
    if value.dims[0] != ROWS and sizes.is_whole(value.dims[0]):
        raise DependentError("an output does not have one row for each row of the inputs")


def vector(items: Iterable[Size]) -> Value:
    numbers = tuple(map(sizes.as_number, items))
    return Value((len(numbers),), numbers)


def arange(end: Size) -> Value:
    return Value((end,), offsets=POSITIONS if has_rows(end) else Offsets(0, end))


def data(value: Value) -> Value:
    """The value, for an operator that computes with its elements."""
    if value.positions:
        raise UnprovenError("uses the positions of the rows")
    for item in value.items or ():
        sizes.without_rows(item)
    return value if value.items is None and value.offsets is None else Value(value.dims)


def shared(*values: Value | None) -> None:
    """Raise unless these are the same for all rows, as weights are."""
    if any(value is not None and data(value).axis is not None for value in values):
        raise UnprovenError("takes weights or settings that depend on the inputs")


def integers(value: Value) -> tuple[Size, ...]:
    """The elements of a scalar or vector that gives an operator its sizes."""
    if value.items is not None:
        return value.items
    shared(value)
    return tuple(sizes.unknown() for _ in range(constant(sizes.product(value.dims))))


def constant(size: Size) -> int:
    if not isinstance(size, int):
        raise UnprovenError("has an axis or a count that is known only at run time")
    return size


def along(value: Value, axes: Iterable[int]) -> Value:
    """An operator that mixes elements along `axes` and keeps the shape, as softmax does."""
    if value.axis in [value.index(axis) for axis in axes]:
        raise DependentError("computes across rows")
    return data(value)


def resize(value: Value, changes: Mapping[int, Size]) -> Value:
    """As `along`, where those axes get new sizes."""
    dims = list(along(value, changes).dims)
    for axis, size in changes.items():
        dims[axis] = sizes.without_rows(size)
    return Value(tuple(dims))


def reduce(value: Value, axes: Sequence[int] | None, keep: bool) -> Value:
    """A reduction along `axes`, or with none along all."""
    chosen = [value.index(axis) for axis in axes or range(len(value.dims))]
    dims = resize(value, dict.fromkeys(chosen, 1)).dims
    return Value(tuple(size for at, size in enumerate(dims) if keep or at not in chosen))


def per_row(value: Value, rest: Iterable[Size], *weights: Value | None) -> Value:
    """An operator that maps each item of the first dimension to one of the shape `rest`."""
    shared(*weights)
    return Value((along(value, range(1, len(value.dims))).dims[0], *rest))


def broadcast(*values: Value) -> Value:
    """An elementwise operator."""
    rank = max(len(value.dims) for value in values)
    padded = [(1,) * (rank - len(value.dims)) + data(value).dims for value in values]
    return Value(tuple(_common({size for size in each if size != 1}) for each in zip(*padded)))


def _common(candidates: set[Size]) -> Size:
    if len(candidates) <= 1:
        return next(iter(candidates), 1)
    if any(map(has_rows, candidates)):
        raise UnprovenError("aligns the rows with another dimension")
    known = [size for size in candidates if isinstance(size, int)]
    return known[0] if known else sizes.derived_length(frozenset(candidates))


def arithmetic(operation: str, a: Value, b: Value) -> Value:
    """As `broadcast`, and with the elements where both are known. See `sizes.compute`."""
    for x, y in ((a, b), (b, a)):  # exporters write `x[arange(rows), i]` as one flat index
        offsets = None
        if operation == "mul" and x.offsets == POSITIONS and y.items and len(y.items) == 1:
            offsets = Offsets(sizes.without_rows(y.items[0]), 1)
        elif operation == "add" and x.offsets and x.offsets.span == 1 and y.offsets:
            offsets = None if y.positions else Offsets(x.offsets.stride, y.offsets.span)
        elif operation == "add" and x.offsets and y.items == (0,):
            offsets = x.offsets
        if offsets is not None:
            return replace(broadcast(Value(x.dims), y), offsets=offsets)
    if a.items is None or b.items is None:
        return broadcast(a, b)
    compute = np.frompyfunc(partial(sizes.compute, operation), 2, 1)
    return _of_elements(compute(_elements(a), _elements(b)))


def rearranged(value: Value, dims: Sequence[Size]) -> Value:
    """The same elements in the same order, with other `dims`."""
    return replace(value, dims=tuple(dims))


def _elements(value: Value) -> Array:
    return np.array(value.items, dtype=object).reshape([constant(size) for size in value.dims])


def _of_elements(elements: Any) -> Value:
    array = np.asarray(elements, dtype=object)
    return Value(array.shape, tuple(array.flat))


def permute(value: Value, order: Sequence[int]) -> Value:
    if value.items is not None:
        return _of_elements(_elements(value).transpose(order))
    return rearranged(value, [value.dims[axis] for axis in order])


def unsqueeze(value: Value, axes: Sequence[int]) -> Value:
    dims, indices = list(value.dims), range(len(value.dims) + len(axes))
    for at in sorted(indices[axis] for axis in axes):
        dims.insert(at, 1)
    return rearranged(value, dims)


def squeeze(value: Value, axes: Sequence[int]) -> Value:
    chosen = [value.index(axis) for axis in axes]
    if value.axis in chosen:
        raise DependentError("drops the dimension of rows where there is one row")
    return rearranged(value, [size for at, size in enumerate(value.dims) if at not in chosen])


def flatten(value: Value, *edges: int) -> Value:
    """Merge the dimensions between each pair of neighbouring `edges`."""
    return reshape(value, [sizes.product(value.dims[a:b]) for a, b in zip(edges, edges[1:])])


def reshape(value: Value, target: Sequence[Size]) -> Value:
    """A reshape, in which a size of -1 stands for what the others leave."""
    dims = [sizes.as_number(size) for size in target]
    if -1 in dims:
        rest = sizes.quotient(sizes.product(value.dims), sizes.product(d for d in dims if d != -1))
        dims[dims.index(-1)] = rest if has_rows(rest) or sizes.is_whole(rest) else sizes.length()
    source, axis = value.axis, Value(tuple(dims)).axis
    if source is None and axis is None:
        return rearranged(value, dims)
    if source is None or axis is None:
        raise UnprovenError("reshapes to a fixed number of rows")
    before, after = value.dims[source], dims[axis]
    assert isinstance(before, Symbolic)
    assert isinstance(after, Symbolic)
    outside = sizes.product([*value.dims[:source], before.outer])
    outer = sizes.quotient(outside, sizes.product(dims[:axis]))
    if not sizes.is_whole(before):  # see `check_output`
        intact = outer == 1 and after == before
    else:
        divides = sizes.is_whole(outer) and sizes.is_whole(sizes.quotient(after, outer))
        intact = outer == 1 or divides
    if not intact:
        raise UnprovenError("reshapes across rows")
    dims[axis] = replace(after, outer=outer)
    return rearranged(value, dims)


def concat(values: Sequence[Value], axis: int) -> Value:
    if all(value.items is not None for value in values):
        return _of_elements(np.concatenate([_elements(value) for value in values], axis))
    total: Size = 0
    for value in values:
        total = sizes.compute("add", along(value, [axis]).dims[axis], total)
    return resize(broadcast(*(resize(value, {axis: 1}) for value in values)), {axis: total})


def cut(value: Value, axis: int, start: Size, end: Size, step: Size) -> Value:
    """A slice, by Python's rules."""
    size = value.dims[axis]
    if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= _END)):
        return value
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        if value.items is not None:
            return _of_elements(_elements(value).take(range(constant(size))[start:end:step], axis))
        if isinstance(size, int):
            return resize(value, {axis: len(range(size)[start:end:step])})
    bounds = map(sizes.without_rows, (start, end, step))
    return resize(value, {axis: sizes.derived_length("slice", size, *bounds)})


def take(value: Value, axis: int, indices: Value) -> Value:
    """Replace an axis with the dimensions of `indices`, as a lookup of embeddings does."""
    if value.items is not None and indices.items is not None:
        return _of_elements(_elements(value).take(_elements(indices).astype(int), axis))
    dims, at = value.dims, value.index(axis)
    stride, span = indices.offsets or (0, 0)
    in_own_row = stride != 0 and span in (1, stride) and dims[at] == sizes.product([ROWS, stride])
    if in_own_row and indices.dims[:1] == (ROWS,):
        value, indices = data(value), Value(indices.dims)
    else:
        along(value, [axis])
    return Value((*dims[:at], *data(indices).dims, *dims[at + 1 :]))


def take_along(value: Value, axis: int, indices: Value) -> Value:
    """Each index picks from the elements at its own position in the other dimensions."""
    at = along(value, [axis]).axis
    if at is not None and value.dims[at] != indices.dims[at]:
        raise UnprovenError("picks from other rows")
    if at is None and indices.axis not in (None, value.index(axis)):
        raise DependentError("uses the positions of the rows")
    return data(indices)


def matmul(a: Value, b: Value) -> Value:
    left, right = along(a, [-1]).dims, along(b, [-min(2, len(b.dims))]).dims
    batch = broadcast(Value(left[:-2]), Value(right[:-2])).dims
    return Value((*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ())))


def windows(size: Size, kernel: Size, stride: int, padding: int, dilation: int) -> Size:
    """The size of a dimension after a convolution or pooling. `padding` is that of both ends."""
    if isinstance(size, int) and isinstance(kernel, int):
        return (size + padding - dilation * (kernel - 1) - 1) // stride + 1
    return sizes.derived_length("windows", size, kernel, stride, padding, dilation)


def unit_axes(value: Value, axes: Sequence[int] | None) -> list[int]:
    """Those of `axes`, or of all, that a squeeze drops. With one row, that includes the rows."""
    chosen = range(len(value.dims)) if axes is None else axes
    return [at for at in chosen if has_rows(value.dims[at]) or constant(value.dims[at]) == 1]


def pad(value: Value, widths: Mapping[int, tuple[Size, Size]]) -> Value:
    changes = {
        axis: sizes.compute("add", value.dims[axis], sizes.compute("add", *ends))
        for axis, ends in widths.items()
        if ends != (0, 0) and along(value, [axis])
    }
    return resize(value, changes)


def tile(value: Value, counts: Sequence[Size]) -> Value:
    dims = list(unsqueeze(data(value), range(len(counts) - len(value.dims))).dims)
    for at, count in enumerate(counts, len(dims) - len(counts)):
        if count != 1 and (has_rows(dims[at]) or (has_rows(count) and dims[at] != 1)):
            raise UnprovenError("repeats along the rows")
        dims[at] = dims[at] if count == 1 else sizes.product([dims[at], count])
    return Value(tuple(dims))


def einsum(equation: str, values: Sequence[Value]) -> Value:
    """Only with an explicit output, and with no ellipsis."""
    terms, result = equation.replace(" ", "").split("->")
    by_letter: dict[str, set[Size]] = {}
    for term, value in zip(terms.split(","), values):
        if "." in term or len(set(term)) != len(value.dims):
            raise ValueError(equation)
        along(value, [at for at, letter in enumerate(term) if letter not in result])
        for letter, size in zip(term, value.dims):
            by_letter.setdefault(letter, set()).add(size)
    return Value(tuple(_common(by_letter[letter] - {1}) for letter in result))

"""Follow the rows through a scripted TorchScript graph, which has branches, loops and lists.

The graph is interpreted with the module's own attributes, so no weights are copied. Every node that
would run must be understood, whether or not an output needs it, since any may change some state.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable

from modelport.runtimes.independence import sizes, torch_graphs, tracking
from modelport.runtimes.independence.aten_rules import leaves
from modelport.runtimes.independence.sizes import Symbolic
from modelport.runtimes.independence.tracking import Value
from modelport.runtimes.independence.verdict import UnprovenError

_RANKS = range(1, 6)
_MAX_NODES = 100_000  # that are interpreted for one rank
_UNDECIDED = object()  # a bool that depends on an input's later dimensions, and on nothing else
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "pow")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "sqrt": lambda x: x**0.5,
    "__contains__": operator.contains,
    "__range_length": lambda *bounds: len(range(*bounds)),
    "__derive_index": lambda at, start, step: start + at * step,
    "Bool": bool,
    "Float": float,
    "Int": int,
}
# These move or count their arguments, and do not compute with them.
_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "prim::unchecked_cast": lambda x: x,
    "prim::Uninitialized": lambda: None,
    "prim::TupleIndex": lambda items, at: items[at],
    "prim::device": lambda x: Value(()),
    "prim::dtype": lambda x: sizes.unknown(),
    "aten::__getitem__": lambda items, at: items[at],
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": lambda x: x if x is _UNDECIDED else not x,
    "aten::dim": lambda x: len(x.dims),
    "aten::len": lambda x: sizes.as_number(x.dims[0]) if isinstance(x, Value) else len(x),
    "aten::list_with_default": lambda items, _: items,
    "aten::warn": lambda *_: None,
}


class _LocalList(list[Any]):
    """A list that this call has made, so that appending to it keeps no state."""


class _RaisesError(UnprovenError):
    """The model raises for every input of this rank."""


def independent_ranks(module: Any) -> list[int]:
    """The ranks of its one input for which each output row depends only on that row.

    Raises UnprovenError if there are none.
    """
    if module._forward_hooks or module._forward_pre_hooks:  # its graph has only those of its parts
        raise UnprovenError("it has a hook around `forward`")
    graph, ranks, failures = module.inlined_graph, [], []
    for rank in _RANKS:
        tensor = Value((sizes.ROWS, *(sizes.length() for _ in range(rank - 1))))
        interpreter = _Interpreter()
        try:
            torch_graphs.check_outputs(interpreter.run(graph, [module, tensor]))
            ranks.append(rank)
        except UnprovenError as error:
            failures.append((not isinstance(error, _RaisesError), interpreter.count, rank, error))
    if not ranks:
        raise max(failures)[-1]  # the rank that got furthest is likely the one that it is made for
    return ranks


class _Interpreter:
    def __init__(self) -> None:
        self.count = 0  # of the nodes so far
        self._values: dict[int, Any] = {}

    def run(self, block: Any, inputs: Iterable[Any] = ()) -> list[Any]:
        """Return the outputs of a graph, or of a block in it."""
        self._assign(block.inputs(), inputs)
        self._step()
        for node in block.nodes():
            self._step()
            self._assign(node.outputs(), self._run_node(node, self._read(node.inputs())))
        return self._read(block.outputs())

    def _step(self) -> None:
        self.count += 1
        if self.count > _MAX_NODES:
            raise UnprovenError("its graph is too long to follow")

    def _assign(self, names: Iterable[Any], values: Iterable[Any]) -> None:
        self._values.update(zip([name.unique() for name in names], values))

    def _read(self, names: Iterable[Any]) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _run_node(self, node: Any, inputs: list[Any]) -> list[Any]:
        kind = node.kind()
        if kind == "prim::If":
            return self._branch(node, inputs[0])
        if kind == "prim::Loop":
            return self._loop(node, *inputs)
        if kind == "prim::RaiseException":
            raise _RaisesError("it rejects an input of any usual number of dimensions")
        if kind == "prim::SetAttr":
            raise UnprovenError("it changes its own state as it runs")
        if kind == "aten::Bool" and isinstance(inputs[0], Value):
            raise UnprovenError("it branches on the values of a tensor")
        name = kind.partition("::")[2]
        rule = _rule(node, name, inputs)
        result = tracking.attempt(name, rule) if rule else torch_graphs.run_jit_node(node, inputs)
        if isinstance(result, UnprovenError):
            raise result
        if node.outputsSize() <= 1 and not kind.endswith("Unpack"):
            return [result]
        if len(result) != node.outputsSize():
            raise _RaisesError(f"its operator `{name}` has a form that modelport cannot analyse")
        return list(result)

    def _branch(self, node: Any, condition: Any) -> list[Any]:
        blocks = list(node.blocks())
        if isinstance(condition, bool):
            return self.run(blocks[0 if condition else 1])
        if condition is _UNDECIDED:
            for one, other in (blocks, blocks[::-1]):
                if _raises(one) and _changes_nothing(one):  # a check of the input's shape
                    return self.run(other)
            types = {str(item.type()) for item in node.outputs()}
            if types <= {"bool"} and all(map(_changes_nothing, blocks)):  # `and`, `or`
                return [_UNDECIDED for _ in zip(*map(self.run, blocks))]
        raise UnprovenError("it branches on the sizes of its input")

    def _loop(self, node: Any, limit: Any, condition: Any, *carried: Any) -> list[Any]:
        (body,), values, at = node.blocks(), list(carried), 0
        while isinstance(limit, int) and isinstance(condition, bool):
            if not condition or at >= limit:
                return values
            condition, *values = self.run(body, [at, *values])
            at += 1
        raise UnprovenError("it has a loop whose length depends on its input")


def _rule(node: Any, name: str, inputs: list[Any]) -> Callable[[], Any] | None:
    """How to compute an operator that a traced graph would not have; None for any other."""
    kind, first = node.kind(), inputs[0] if inputs else None
    types = [str(item.type()) for item in (*node.inputs(), *node.outputs())]
    if kind in ("aten::__is__", "aten::__isnot__") and not any(x is None for x in inputs):
        return tracking.unknown_operator  # one Value may stand for a tensor and for its copy
    if kind in _STRUCTURAL and not types[0].startswith("Dict"):
        return partial(_STRUCTURAL[kind], *inputs)
    if any(value is _UNDECIDED for value in leaves(inputs)):
        raise UnprovenError("it branches on the sizes of its input")
    if kind == "prim::ListConstruct":
        return partial(_LocalList, inputs)
    if kind == "aten::append" and isinstance(first, _LocalList):
        return partial(operator.iadd, first, inputs[1:])
    if kind == "aten::slice" and isinstance(first, list):
        return lambda: _LocalList(first[slice(*inputs[1:])])
    if kind == "aten::add" and isinstance(first, list):
        return lambda: _LocalList([*first, *inputs[1]])
    if kind in ("aten::transpose_", "aten::t_", "aten::squeeze_"):  # the old sizes would be kept
        return tracking.unknown_operator
    if kind == f"aten::{name}" and name in _ON_NUMBERS and "Tensor" not in "".join(types):
        return partial(_compute, name, types[-1], inputs)
    return None


def _compute(name: str, result_type: str, inputs: list[Any]) -> Any:
    """An operator on numbers. A float that is not known is a Value with no dimensions."""
    unknowns = [x for x in leaves(inputs) if isinstance(x, (Symbolic, Value))]
    if not unknowns:
        return _ON_NUMBERS[name](*inputs)
    if all(isinstance(x, (int, Symbolic)) for x in inputs):
        if name in ("add", "sub", "mul", "floordiv"):
            return sizes.compute(name.removeprefix("floor"), *inputs)
        if name in ("eq", "ne") and inputs[0] == inputs[1]:
            return name == "eq"
    for x in unknowns:
        if isinstance(x, Symbolic):
            sizes.without_rows(x)
    return {"bool": _UNDECIDED, "int": sizes.unknown(), "float": Value(())}[result_type]


def _raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())


def _changes_nothing(block: Any) -> bool:
    """Whether it only computes with numbers and texts, and raises."""
    others = "Constant If GetAttr ListConstruct TupleConstruct RaiseException size format str"
    known = {*others.split(), *_ON_NUMBERS, *(kind.partition("::")[2] for kind in _STRUCTURAL)}
    return all(
        node.kind().startswith(("aten::", "prim::"))
        and node.kind()[6:] in known
        and "!" not in node.schema()  # which marks an argument that is written to
        and all(map(_changes_nothing, node.blocks()))
        for node in block.nodes()
    )

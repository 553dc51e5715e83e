"""Follow the rows through a `torch.export` graph or a traced TorchScript graph."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import torch

from modelport.runtimes.independence import aten_rules, sizes, tracking
from modelport.runtimes.independence.aten_rules import leaves
from modelport.runtimes.independence.tracking import Value
from modelport.runtimes.independence.verdict import UnprovenError

_INTEGER_OPERATORS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.floordiv: "div",
}
_CONTAINERS = ("prim::ListConstruct", "prim::TupleConstruct", "prim::DictConstruct")
_parse_schema = lru_cache(maxsize=None)(torch._C.parse_schema)


def check_exported(program: Any) -> None:
    """Raise UnprovenError unless each output row depends only on that row of the inputs."""
    signature = program.graph_signature
    if any(spec.kind.name != "USER_OUTPUT" for spec in signature.output_specs):
        raise UnprovenError("it changes its own state as it runs")
    examples = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"]
    are_inputs = [spec.kind.name == "USER_INPUT" for spec in signature.input_specs]
    tensors = [x for x in compress(examples, are_inputs) if isinstance(x, torch.Tensor)]
    row_symbols = {symbol for x in tensors for symbol in x.shape[0].node.expr.free_symbols}

    def size(dim: Any) -> sizes.Size:
        if isinstance(dim, int):
            return dim
        if dim.node.expr.free_symbols & row_symbols:
            raise UnprovenError("an input has the rows in a later dimension")
        return sizes.derived_length(str(dim))

    def value(x: Any, is_input: bool) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return Value((sizes.ROWS, *map(size, x.shape[1:])) if is_input else tuple(x.shape))

    check_outputs(_run_fx(program.graph_module, list(map(value, examples, are_inputs))))


def check_traced(module: Any, ranks: Sequence[int]) -> None:
    """As `check_exported`, for inputs of these ranks and of any sizes."""
    graph = module.inlined_graph
    inputs = [Value((sizes.ROWS, *(sizes.length() for _ in range(rank - 1)))) for rank in ranks]
    values = {item.unique(): value for item, value in zip(graph.inputs(), [module, *inputs])}
    for node in graph.nodes():
        result = run_jit_node(node, [values[item.unique()] for item in node.inputs()])
        outputs = [item.unique() for item in node.outputs()]
        unpacks = len(outputs) > 1 or node.kind().endswith("Unpack")
        for at, output in enumerate(outputs):
            values[output] = _item(result, at) if unpacks else result
    check_outputs([values[item.unique()] for item in graph.outputs()])


def check_outputs(outputs: Any) -> None:
    for value in leaves(outputs):
        if value is not None:
            tracking.check_output(value)


def run_jit_node(node: Any, inputs: list[Any]) -> Any:
    """Return the result of a TorchScript node that has no blocks, or its UnprovenError."""
    kind = node.kind()
    if kind == "prim::Constant":
        return _known(node.output().toIValue())
    if kind == "prim::GetAttr":
        return _known(getattr(inputs[0], node.s("name"), None))
    if kind in _CONTAINERS:
        return inputs[1::2] if kind == "prim::DictConstruct" else inputs
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return inputs[0]
    if not kind.startswith(("aten::", "prim::NumToTensor")) or node.schema() == "(no schema)":
        raise _unknown(kind)
    return _apply(_parse_schema(node.schema()), inputs, {})


def _run_fx(module: Any, inputs: Sequence[Any]) -> Any:
    values: dict[Any, Any] = {}
    remaining = iter(inputs)
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "get_attr":
            values[node] = _known(operator.attrgetter(node.target)(module))
        elif node.op == "output":
            return args[0]
        else:
            values[node] = _call_fx(node.target, args, kwargs)
    return None


def _call_fx(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(target, "__name__", str(target))
    if getattr(target, "namespace", "") == "aten":
        return _apply(target._schema, args, kwargs)
    if target is operator.getitem:
        return _item(*args)
    if name == "wrap_with_set_grad_enabled":  # a `torch.no_grad()` block
        return _run_fx(args[1], args[2:])
    if getattr(target, "__module__", "") != "_operator":
        raise _unknown(name)
    if target in _INTEGER_OPERATORS and all(isinstance(x, (int, sizes.Symbolic)) for x in args):
        return tracking.attempt(name, partial(sizes.compute, _INTEGER_OPERATORS[target], *args))
    return _unknown(name)  # most are comparisons, which only assertions use


def _apply(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return an operator's result, or its UnprovenError.

    An operator that writes in place also changes every view of its target. So its failure is
    raised at once, and it may only write rows into a tensor that has the same rows.
    """
    name = schema.name.partition("::")[2]
    arguments = {item.name: item.default_value for item in schema.arguments}
    arguments.update(zip(arguments, args))
    arguments.update(kwargs)
    first = next(iter(arguments.values()), None)
    in_place = schema.is_mutable and name != "detach_"
    plain = name.removesuffix("_") if schema.is_mutable else name
    rule = aten_rules.RULES.get(plain, tracking.unknown_operator)
    result = next((x for x in leaves(arguments) if isinstance(x, UnprovenError)), None)
    result = result or tracking.attempt(name, partial(rule, first, arguments))
    if in_place and isinstance(result, UnprovenError):
        raise result
    if in_place and not (plain != name and _has_same_rows(first, result)):
        raise UnprovenError(f"its operator `{name}` writes into a tensor that rows share")
    return result


def _has_same_rows(target: Any, result: Any) -> bool:
    if not (isinstance(target, Value) and isinstance(result, Value)) or target.positions:
        return False
    same_rank = len(target.dims) == len(result.dims)
    return same_rank and target.axis is not None and target.axis == result.axis


def _item(values: Any, at: int) -> Any:
    if isinstance(values, UnprovenError):
        return values
    return tracking.attempt("getitem", lambda: values[at])


def _known(value: Any) -> Any:
    """A constant or an attribute of the module."""
    if isinstance(value, (list, tuple)):
        return [_known(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    is_number = value.dim() == 0 and value.dtype == torch.int64
    return Value(tuple(value.shape), (int(value),) if is_number else None)


def _unknown(name: str) -> UnprovenError:
    error: UnprovenError = tracking.attempt(name, tracking.unknown_operator)
    return error

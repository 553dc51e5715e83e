"""Follow the rows through an ONNX graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from modelport.runtimes import onnx_file
from modelport.runtimes.independence import onnx_rules, sizes, tracking
from modelport.runtimes.independence.tracking import Value
from modelport.runtimes.independence.verdict import UnprovenError


def check(path: str, inputs: Mapping[str, Sequence[Any]], outputs: Sequence[str]) -> None:
    """Raise UnprovenError unless each row of the outputs depends on that row of the inputs alone.

    `inputs` has each one's shape as onnxruntime gives it: numbers, names, and None.
    """
    try:
        graph, version = onnx_file.read(path)
    except (ValueError, LookupError, TypeError, OSError):
        raise UnprovenError("its graph cannot be analysed; only the .onnx format can be") from None
    values: dict[str, Any] = {}
    row_names = {shape[0] for shape in inputs.values() if shape and isinstance(shape[0], str)}
    for name, shape in inputs.items():
        if not shape:
            raise UnprovenError(f"input `{name}` is a scalar, or declares no shape")
        if row_names & set(shape[1:]):
            raise UnprovenError(f"input `{name}` has the rows in a later dimension")
        values[name] = Value((sizes.ROWS, *map(_size, shape[1:])))
    values = _run(graph, values, version)
    for name in outputs:
        tracking.check_output(values.get(name))


def _size(dim: object) -> sizes.Size:
    if isinstance(dim, int) and dim >= 0:
        return dim
    return sizes.derived_length(dim) if isinstance(dim, str) and dim else sizes.length()


def _run(graph: onnx_file.Graph, bound: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return each tensor's Value, or the UnprovenError that it depends on."""
    values: dict[str, Any] = {item.name: onnx_rules.constant(item) for item in graph.constants}
    values.update(bound)
    floats = {item.name: item for item in graph.constants if item.name not in bound}

    def apply(node: onnx_file.Node) -> Any:
        inputs = [values[name] if name else None for name in node.inputs]
        if failures := [value for value in inputs if isinstance(value, UnprovenError)]:
            return failures[0]
        if node.op_type == "If":  # exporters write one for `squeeze`
            (condition,) = tracking.integers(values[node.inputs[0]])
            branch = node.graph("then_branch" if tracking.constant(condition) else "else_branch")
            outer = {k: v for k, v in values.items() if k not in {c.name for c in branch.constants}}
            inner = _run(branch, outer, version)
            return [inner[name] for name in branch.outputs]
        if node.op_type == "Constant" and "value" in node.attributes:
            floats[node.outputs[0]] = node.tensor("value")
        rule = onnx_rules.RULES.get(node.op_type, tracking.unknown_operator)
        return rule(onnx_rules.Call(node, inputs, version, floats))

    for node in graph.nodes:
        result = tracking.attempt(node.op_type, partial(apply, node))
        results = result if isinstance(result, list) else [result] * len(node.outputs)
        values.update(zip(node.outputs, results))
    return values

"""Programs saved with `torch.export.save`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelport.core.errors import ServingError
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import ModelSpec, Signature, TensorSpec
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import torch_graphs, verdict
from modelport.runtimes.pytorch import base
from modelport.runtimes.support import reading


class TorchExportRuntime(base.TorchRuntime):
    """An exported program, whose inputs, outputs and ranges are read from its graph."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        super().__init__(launch, host)
        with reading(launch.path, "a torch.export program"), open(launch.path, "rb") as file:
            program: Any = torch.export.load(file)
        if self.device.type == "cuda":
            from torch.export.passes import move_to_device_pass

            program = move_to_device_pass(program, self.device)
        self._program = program
        self._module = program.module()
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}

        def traced(specs: list[Any], role: str) -> list[tuple[str, Any]]:
            args = [spec.arg for spec in specs if spec.kind.name == role]
            return [(a.name, a.value if hasattr(a, "value") else values[a.name]) for a in args]

        # Arguments other than tensors were fixed at export; they are passed again as they were.
        self._arguments = dict(traced(program.graph_signature.input_specs, "USER_INPUT"))
        self._tensors = {k: v for k, v in self._arguments.items() if isinstance(v, torch.Tensor)}
        results = [v for _, v in traced(program.graph_signature.output_specs, "USER_OUTPUT")]
        self._results = base.name_leaves(pytree.tree_unflatten(results, program.call_spec.out_spec))
        self._input_names = {name: name for name in self._tensors}
        self._output_names: list[str] | None = None

    def signature(self, trial: bool) -> Signature:
        inputs = tuple(_describe(name, value) for name, value in self._tensors.items())
        outputs = tuple(_describe(name, value) for name, value in self._results.items())
        if not trial:
            return Signature(inputs, outputs)
        ranges = [
            self._program.range_constraints.get(v.shape[0].node.expr)
            for v in self._tensors.values()
            if v.dim() and not isinstance(v.shape[0], int)
        ]
        limits = [int(each.upper) for each in ranges if each is not None and each.upper < 2**31]
        return verdict.decide(
            Signature(inputs, outputs, max_rows=min(limits, default=0)),
            "its graph shows",
            partial(torch_graphs.check_exported, self._program),
            partial(self.probe_rows, inputs, min(limits, default=16)),
        )

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        names = list(self._tensors)
        self._input_names = base.match_inputs(list(spec.inputs or ()), names, names)
        self._output_names = list(spec.outputs or ())

    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        tensors = {self._input_names[k]: self.to_torch(k, v) for k, v in inputs.items()}
        flat = list({**self._arguments, **tensors}.values())
        args, kwargs = pytree.tree_unflatten(flat, self._program.call_spec.in_spec)
        try:
            with self.no_gradients():
                result = self._module(*args, **kwargs)
        except AssertionError as error:  # a guard on the sizes that the program was exported for
            raise ServingError(
                f"the inputs' shapes do not fit the exported program: {error}"
            ) from None
        return base.pick_outputs(result, self._output_names)


def _describe(name: str, value: Any) -> TensorSpec:
    if not isinstance(value, torch.Tensor):
        return TensorSpec(name)
    dims = tuple(dim if isinstance(dim, int) else -1 for dim in value.shape)
    return TensorSpec(name, base.datatype_of(value.dtype), dims)

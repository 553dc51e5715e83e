"""TorchScript files, scripted or traced."""

from __future__ import annotations

import contextlib
import logging
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from modelport.core.errors import ServingError
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import ModelSpec, Signature, TensorSpec, Traits
from modelport.core.tensor import DTYPES, Shape, datatype_of
from modelport.runtimes.batches import Arrays, split
from modelport.runtimes.independence import torch_graphs, torch_scripts, verdict
from modelport.runtimes.pytorch import base
from modelport.runtimes.support import reading

_SCALARS = {"int": "INT64", "float": "FP64", "bool": "BOOL", "str": "BYTES"}
_NO_SHAPES = "it declares no shapes, and takes something other than one tensor"


class TorchScriptRuntime(base.TorchRuntime):
    """A TorchScript module, which is called with the arguments of its `forward` by name."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        super().__init__(launch, host)
        self._path, self._bare = launch.path, launch.bare
        self._described_by_config = bool(launch.config["input"] and launch.config["output"])
        device = None if launch.device_kind == "MODEL" else self.device
        with reading(launch.path, "a TorchScript model"):
            self._module = _load(launch.path, device).eval()
            self._arguments = {arg.name: arg for arg in self._module.forward.schema.arguments[1:]}
        self._types = {name: str(arg.type) for name, arg in self._arguments.items()}
        self._takes_dict = list(self._types.values()) == ["Dict[str, Tensor]"]
        self._input_names = {name: name for name in self._arguments}
        self._output_names: list[str] | None = None
        self._agreed: set[tuple[str, int]] = set()  # datatypes and ranks that have passed a probe
        self._passes_probe = lru_cache(256)(self._probe)

    def signature(self, trial: bool) -> Signature:
        """A scripted model declares names only. A traced one also keeps its example's shapes."""
        if self._described_by_config:
            return Signature()
        if self._takes_dict:
            return Signature(None, self._declared_outputs(), batching_reason=_NO_SHAPES)
        examples = self._traced_examples()
        if examples:
            with contextlib.suppress(Exception):  # it may reject an example of zeros
                return self._signature_by_example(examples, trial)
        inputs = tuple(map(self._declared_input, self._arguments))
        signature = Signature(inputs, self._declared_outputs(), batching_reason=_NO_SHAPES)
        # In a repository, a model with no shapes gets its batches from its config alone.
        if not (trial and self._bare and list(self._types.values()) == ["Tensor"]):
            return signature
        ranks: list[int] = []
        signature = verdict.decide(
            signature, "", lambda: ranks.extend(torch_scripts.independent_ranks(self._module))
        )
        if not ranks:
            return signature
        proven = " or ".join(map(str, ranks))
        reason = (
            f"its graph shows that rows are independent for an input of {proven} "
            "dimensions, and a probe must agree before the first merge"
        )
        return replace(signature, traits=Traits(independent_ranks=ranks), batching_reason=reason)

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        if not self._takes_dict:
            required = [k for k, arg in self._arguments.items() if not arg.has_default_value()]
            names = list(spec.inputs or ())
            self._input_names = base.match_inputs(names, list(self._arguments), required)
        self._output_names = None if spec.outputs is None else list(spec.outputs)

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        """A scripted file takes any rank, and in some the first dimension is not one of rows."""
        is_scripted = self.spec.traits.independent_ranks is not None
        if len(requests) > 1 and is_scripted and not self._may_merge(requests[0]):
            return [response for request in requests for response in self.run([request])]
        return super().run(requests)

    def _split(self, outputs: Arrays, requests: list[Request]) -> list[Response]:
        unsplit = len(requests) == 1 and self.spec.traits.independent_ranks is not None
        return split(outputs, requests, self.spec.batched and not unsplit)

    def _may_merge(self, request: Request) -> bool:
        (tensor,) = request.inputs
        key = tensor.datatype, len(tensor.shape)
        is_due = key not in self._agreed and len(tensor.shape) in self.spec.traits.independent_ranks
        if is_due and self._passes_probe(tensor.name, tensor.datatype, tensor.shape[1:]):
            self._agreed.add(key)
        return key in self._agreed

    def _probe(self, name: str, datatype: str, dims: Shape) -> bool:
        """Probe a request's shape, since only a request shows which ones a scripted model takes."""
        try:
            with torch.jit.optimized_execution(False):  # see `_signature_by_example`
                self.probe_rows([TensorSpec(name, datatype, (-1, *dims))])
        except verdict.UnprovenError as error:
            shape = f"{datatype} {[-1, *dims]}"
            self._host.log(logging.INFO, f"requests of {shape} are not merged: {error}")
            return False
        return True

    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        values = {name: self.to_torch(name, array) for name, array in inputs.items()}
        with self.no_gradients():
            if self._takes_dict:
                result = self._module(values)
            else:
                named = {self._input_names[name]: value for name, value in values.items()}
                result = self._module(**{k: self._argument(k, v) for k, v in named.items()})
        return base.pick_outputs(result, self._output_names, by_position=True)

    def _argument(self, name: str, value: Any) -> Any:
        if self._types[name] not in _SCALARS:
            return value
        count = len(value) if isinstance(value, list) else value.numel()
        if count != 1:  # merged requests then run again, each alone
            raise ServingError(f"input `{name}` has {count} values; the model takes one")
        return value[0] if isinstance(value, list) else value.item()

    def _declared_input(self, name: str) -> TensorSpec:
        jit_type, optional = self._types[name], self._arguments[name].has_default_value()
        if jit_type in _SCALARS:
            return TensorSpec(name, _SCALARS[jit_type], (1,), optional=optional)
        if jit_type == "List[str]":
            return TensorSpec(name, "BYTES", (-1,), optional=optional)
        return TensorSpec(name, optional=optional)

    def _declared_outputs(self) -> tuple[TensorSpec, ...] | None:
        returns = self._module.forward.schema.returns[0].type
        plain_tuple = str(returns).startswith("Tuple[")
        types = [str(item) for item in (returns.elements() if plain_tuple else [returns])]
        if not set(types) <= {"Tensor", "List[str]", *_SCALARS}:
            return None
        return tuple(TensorSpec(f"OUTPUT__{i}") for i in range(len(types)))

    def _traced_examples(self) -> list[TensorSpec]:
        with zipfile.ZipFile(self._path) as archive:
            if not any(name.endswith("/traced_inputs.pkl") for name in archive.namelist()):
                return []
        with contextlib.suppress(Exception):
            # A module loaded with its shapes is specialised to them, so it is not the one we run.
            shaped = _load(self._path, torch.device("cpu"), _restore_shapes=True)
            types = [value.type() for value in shaped.graph.inputs()][1:]
            return [
                TensorSpec(name, base.datatype_of(jit_type.dtype()), tuple(jit_type.sizes()))
                for name, jit_type in zip(self._arguments, types)
            ]
        return []

    def _signature_by_example(self, examples: list[TensorSpec], trial: bool) -> Signature:
        """Types and ranks are the example's. Sizes stay free: most traces take others too."""
        zeros = {t.name: np.zeros(t.dims or (), DTYPES[t.datatype or ""]) for t in examples}
        outputs = tuple(
            TensorSpec(name, datatype_of(array.dtype), (-1,) * array.ndim)
            for name, array in self.predict(zeros, ()).items()
        )
        inputs = tuple(replace(t, dims=(-1,) * len(t.dims or ())) for t in examples)
        if not trial:
            return Signature(inputs, outputs)
        ranks = [len(t.dims or ()) for t in inputs]
        # The executor fuses kernels after a few runs, and they would then round differently.
        with torch.jit.optimized_execution(False):
            return verdict.decide(
                Signature(inputs, outputs),
                "its graph shows",
                partial(torch_graphs.check_traced, self._module, ranks),
                partial(self.probe_rows, examples),
            )


def _load(path: str, device: torch.device | None, **options: bool) -> Any:
    load: Any = torch.jit.load
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        return load(path, map_location=device, **options)

"""Ragged batches for runtimes that take arrays: a config's `batch_input` and `batch_output`."""

from __future__ import annotations

import math

import numpy as np

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request
from modelport.core.spec import ModelSpec
from modelport.core.tensor import DTYPES, Array, Shape, Tensor, from_array


class Ragged:
    """A config's ragged inputs, which reach the model flat, one request's after another's."""

    def __init__(self, spec: ModelSpec) -> None:
        self._inputs = spec.inputs or {}
        self._batch_inputs = spec.config["batch_input"]
        self._batch_outputs = spec.config["batch_output"]
        self._lead = int(spec.batched)

    @staticmethod
    def applies_to(spec: ModelSpec) -> bool:
        ragged = any(tensor.ragged for tensor in (spec.inputs or {}).values())
        return ragged or bool(spec.config.get("batch_input") or spec.config.get("batch_output"))

    def flatten(self, requests: list[Request]) -> list[Request]:
        def flat(t: Tensor) -> Tensor:
            if not self._inputs[t.name].ragged:
                return t
            return Tensor(t.name, t.datatype, (math.prod(t.shape),), t.data)

        return [Request([flat(tensor) for tensor in request.inputs]) for request in requests]

    def sizes(self, requests: list[Request]) -> dict[str, Array]:
        """The inputs that tell the model where each request's elements lie."""
        made = {}
        for entry in self._batch_inputs:
            values = self._describe(entry["kind"], _shapes(entry["source_input"][0], requests))
            dtype = DTYPES[entry["data_type"].removeprefix("TYPE_")]
            made.update({name: values.astype(dtype) for name in entry["target_name"]})
        return made

    def scatter(self, outputs: dict[str, Array], requests: list[Request]) -> list[list[Tensor]]:
        """Take out the outputs that have an input's shape, and give each request its part."""
        parts: list[list[Tensor]] = [[] for _ in requests]
        for entry in self._batch_outputs:
            source = entry["source_input"][0]
            shapes = _shapes(source, requests)
            ends = np.cumsum([math.prod(shape) for shape in shapes])
            for name in entry["target_name"]:
                if name not in outputs:
                    continue
                flat = outputs.pop(name).reshape(-1)
                if len(flat) != ends[-1]:
                    raise ServingError(
                        f"output `{name}` has {len(flat)} elements; its `batch_output` expects "
                        f"{ends[-1]}, as in input `{source}`",
                        Code.INTERNAL,
                    )
                for tensors, piece, shape in zip(parts, np.split(flat, ends[:-1]), shapes):
                    tensors.append(from_array(name, piece.reshape(shape)))
        return parts

    def _describe(self, kind: str, shapes: list[Shape]) -> Array:
        counts = [math.prod(shape) for shape in shapes]
        if kind == "BATCH_ELEMENT_COUNT":
            return np.array(counts)
        if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT":
            return np.cumsum(counts)
        if kind == "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO":
            return np.cumsum([0, *counts])
        if kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
            return np.zeros(max(counts))
        lead = self._lead
        items = np.array([shape[lead:] for shape in shapes for _ in range(math.prod(shape[:lead]))])
        return items if kind == "BATCH_ITEM_SHAPE" else items.reshape(-1)


def _shapes(name: str, requests: list[Request]) -> list[Shape]:
    shapes = [t.shape for request in requests for t in request.inputs if t.name == name]
    if len(shapes) != len(requests):
        raise ServingError(f"input `{name}` is missing, and the config takes its sizes from it")
    return shapes

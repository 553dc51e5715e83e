"""Move tensors between the client's view of a model and the model's own."""

from __future__ import annotations

import math

from modelport.core.errors import Code, ServingError
from modelport.core.messages import Request, Response
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Shape, Tensor


class Reshaper:
    """Applies a config's `reshape`, and drops the outputs that nobody asked for.

    As in Triton 2.51, an output's type and shape are otherwise passed on as the model made them,
    whatever the config says, and an output that the config does not name is left out.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._inputs = {
            t.name: (t.dims, t.reshape)
            for t in (spec.inputs or {}).values()
            if t.dims is not None and t.reshape is not None
        }
        self._outputs = {
            t.name: (t.reshape, t.dims)
            for t in (spec.outputs or {}).values()
            if t.dims is not None and t.reshape is not None
        }

    def incoming(self, requests: list[Request]) -> None:
        if self._inputs:
            for request in requests:
                self._reshape(request.inputs, self._inputs)

    def outgoing(self, request: Request, response: Response) -> None:
        """A response that cannot be shaped becomes an error."""
        if not response.outputs or (self._spec.payload and not request.outputs):
            return
        wanted = request.outputs or self._spec.outputs
        if wanted is not None:
            response.outputs = [t for t in response.outputs if t.name in wanted]
        if self._outputs:
            try:
                self._reshape(response.outputs, self._outputs)
            except ServingError as error:
                response.outputs, response.error = None, error.about(self._spec.name)

    def _reshape(self, tensors: list[Tensor], changes: dict[str, tuple[Shape, Shape]]) -> None:
        lead = int(self._spec.batched)
        for tensor in tensors:
            if tensor.name not in changes:
                continue
            source, target = changes[tensor.name]
            free = iter([n for n, dim in zip(tensor.shape[lead:], source) if dim == -1])
            shape = tensor.shape[:lead] + tuple(next(free, 1) if d == -1 else d for d in target)
            if math.prod(shape) != math.prod(tensor.shape):
                raise ServingError(
                    f"`{tensor.name}` has shape {list(tensor.shape)}; expected "
                    f"{[-1] * lead + list(source)}, to reshape it as the config says",
                    Code.INTERNAL,
                )
            tensor.shape = shape

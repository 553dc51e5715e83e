"""Keep a model's linear layers in oneDNN's own layout, in which a step on a CPU is quicker.

Otherwise each product lays its matrix out anew, which for a few rows is much of its time.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

_ROWS = 16  # that the layout is chosen for; it is the best for fewer too


class _Product:
    """The `forward` of one linear layer, which takes over that layer's weight."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._bias = layer, layer.bias
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, _ROWS)
        # Code may still ask for its shape and type. Any that computes with it fails the trial.
        layer.weight.data = layer.weight.new_full((), torch.nan).expand_as(layer.weight)
        layer.forward = self

    def __call__(self, rows: Any) -> Any:
        if not rows.numel():
            return rows.new_empty((*rows.shape[:-1], self._layer.out_features))
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")

    def undo(self) -> None:
        self._layer.weight.data = self._weight.to_dense()
        del self._layer.forward


def prepack(model: Any) -> None:
    """Change the layers that gain by it. A weight that is tied to another stays, to save memory."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (model.device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()):
        return
    uses = Counter(each.data_ptr() for _, each in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        is_plain = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
        if is_plain and layer.weight.dtype == torch.float32 and uses[layer.weight.data_ptr()] == 1:
            _Product(layer)


def undo(model: Any) -> None:
    for layer in model.modules():
        if isinstance(product := vars(layer).get("forward"), _Product):
            product.undo()

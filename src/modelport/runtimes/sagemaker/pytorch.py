"""The defaults of SageMaker's PyTorch container."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch

from modelport.core.errors import ServingError
from modelport.core.runtime import LaunchConfig
from modelport.runtimes.sagemaker.defaults import Defaults
from modelport.runtimes.support import reading


class Pytorch(Defaults):
    """The functions that load a TorchScript file, and give it tensors on the worker's device."""

    def __init__(self, launch: LaunchConfig) -> None:
        super().__init__(launch)
        self.device = claim_device(launch)

    def load(self, path: str) -> Any:
        with (
            reading(path, "TorchScript, as it must be where there is no `model_fn`"),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # that TorchScript is deprecated
            return torch.jit.load(path, map_location=self.device)

    def input_fn(self, body: Any, content_type: str) -> Any:
        array = self.read_floats(body, content_type)
        if not isinstance(array, np.ndarray):
            array = array.toarray()
        if array.dtype.kind not in "biufc":
            raise ServingError(f"the body is an array of {array.dtype}; expected numbers")
        return torch.from_numpy(array).to(self.device)

    def predict(self, data: Any, model: Any) -> Any:
        if isinstance(model, torch.nn.Module):
            model = model.to(self.device).eval()
        with torch.no_grad():
            return model(data.to(self.device) if hasattr(data, "to") else data)

    def output_fn(self, prediction: Any, accept: str) -> Any:
        """The container goes by way of a list, so its NPY responses are float64."""
        if isinstance(prediction, torch.Tensor):
            prediction = prediction.tolist()
        return super().output_fn(prediction, accept)


def claim_device(launch: LaunchConfig) -> Any:
    """Return the worker's device, and make it what a script's plain `cuda` means."""
    torch.seed()  # workers forked from one process would otherwise draw the same numbers
    if launch.device_kind != "GPU" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(launch.gpu)
    return torch.device("cuda", launch.gpu)

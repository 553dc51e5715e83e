"""What TorchScript and `torch.export` models share: settings, devices, tensors and names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from modelport.core.contract import Host, Launch
from modelport.core.errors import Code, ServingError, SetupError, listing
from modelport.core.spec import ModelSpec
from modelport.core.tensor import BF16, DATATYPES, Array
from modelport.runtimes.arrays import ArrayRuntime, decode_text
from modelport.runtimes.batches import Arrays
from modelport.runtimes.support import Options, on_gpu

_NUMBERED = re.compile(r".*__(\d+)")


class TorchRuntime(ArrayRuntime):
    def __init__(self, launch: Launch, host: Host) -> None:
        remedy = "this build of torch cannot use CUDA"
        gpu = on_gpu(launch, host, launch.kind == "GPU" and torch.cuda.is_available(), remedy)
        self.device = torch.device("cuda", launch.gpu) if gpu else torch.device("cpu")
        if gpu:
            torch.cuda.set_device(self.device)
        self._host = host
        self._copies = torch.cuda.Stream(self.device) if gpu else None
        torch.seed()  # workers forked from one template would otherwise draw the same numbers
        given = Options(launch, host)
        threads = given.integer("INTRA_OP_THREAD_COUNT", 0) or given.integer("NUM_THREADS", 0)
        torch.set_num_threads(threads or launch.threads)
        between = given.integer("INTER_OP_THREAD_COUNT", 0) or given.integer(
            "NUM_INTEROP_THREADS", 0
        )
        if between:
            torch.set_num_interop_threads(between)
        if given.flag("DISABLE_CUDNN", False):
            torch.backends.cudnn.enabled = False
        if given.flag("DISABLE_OPTIMIZED_EXECUTION", False):
            torch._C._set_graph_executor_optimize(False)
        self.no_gradients = (
            torch.inference_mode if given.flag("INFERENCE_MODE", True) else torch.no_grad
        )
        given.warn_of_the_rest()

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        if self._copies is not None:
            self.overlap_copies(self._host, self._upload)

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def to_torch(self, name: str, array: Array) -> Any:
        if not isinstance(array, np.ndarray):  # it is uploaded already
            return array
        if array.dtype == object:
            return decode_text(name, array).ravel().tolist()  # TorchScript's List[str]
        if array.dtype == BF16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        if self._copies is None:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def _upload(self, inputs: Arrays) -> Arrays:
        """On a stream of its own, beside the model's."""
        assert self._copies is not None
        with torch.cuda.device(self.device), torch.cuda.stream(self._copies):
            uploaded = {name: self.to_torch(name, array) for name, array in inputs.items()}
        self._copies.synchronize()
        for value in uploaded.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(torch.cuda.default_stream(self.device))
        return uploaded


def from_torch(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        array = np.atleast_1d(value)
        return np.array(value, dtype=object, ndmin=1) if array.dtype.kind == "U" else array
    value = value.detach().cpu()
    result: Array = (
        value.view(torch.int16).numpy().view(BF16)
        if value.dtype == torch.bfloat16
        else value.numpy()
    )
    return result


def datatype_of(dtype: torch.dtype) -> str:
    return DATATYPES[from_torch(torch.empty(0, dtype=dtype)).dtype]


def flatten(value: Any, name: str = "") -> list[tuple[str, Any]]:
    """A result's leaves in order, each with its key if it is the value of a dict."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        prefix = f"{name}." if name else ""
        return [leaf for key, item in value.items() for leaf in flatten(item, f"{prefix}{key}")]
    if isinstance(value, (tuple, list)) and not (value and isinstance(value[0], (str, int, float))):
        return [leaf for i, x in enumerate(value) for leaf in flatten(x, name and f"{name}.{i}")]
    return [] if value is None else [(name, value)]


def name_leaves(result: Any) -> dict[str, Any]:
    """Leaves with no key take Triton's names, `OUTPUT__0` and so on."""
    return {key or f"OUTPUT__{i}": leaf for i, (key, leaf) in enumerate(flatten(result))}


def match(configured: Sequence[str], own: Sequence[str]) -> dict[str, str]:
    """Map a config's tensor names to the model's, by the rules of Triton's PyTorch backend.

    The names are the model's own, or end in `__<position>`, or else count in the config's order.
    Raises IndexError, with the name, for one that has no counterpart.
    """
    if all(name in own for name in configured):
        return {name: name for name in configured}
    numbers = [_NUMBERED.fullmatch(name) for name in configured]
    places = [int(n[1]) for n in numbers if n] if all(numbers) else range(len(configured))
    for name, place in zip(configured, places):
        if place >= len(own):
            raise IndexError(name)
    return {name: own[place] for name, place in zip(configured, places)}


def match_inputs(
    configured: Sequence[str], own: Sequence[str], required: Sequence[str]
) -> dict[str, str]:
    try:
        names = match(configured, own)
    except IndexError as error:
        raise SetupError(f"its config has input `{error}`, but it takes {listing(own)}") from None
    missing = [name for name in required if name not in names.values()]
    if missing:
        raise SetupError(f"it takes input {listing(missing)}, which its config does not give")
    return names


def pick_outputs(result: Any, configured: Sequence[str] | None) -> dict[str, Array]:
    leaves = name_leaves(result)
    try:
        names = match(list(leaves) if configured is None else configured, list(leaves))
    except IndexError as error:
        message = f"its config has output `{error}`, but it returned only {listing(leaves)}"
        raise ServingError(message, Code.INTERNAL) from None
    return {name: from_torch(leaves[own]) for name, own in names.items()}

"""What TorchScript and `torch.export` models share: settings, devices, tensors and names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import Any, Union

import numpy as np
import torch

from modelport.content import nested
from modelport.core.errors import Code, ServingError, SetupError, listing
from modelport.core.runtime import Host, LaunchConfig
from modelport.core.spec import ModelSpec, TensorSpec
from modelport.core.tensor import BF16, DATATYPES, Array
from modelport.runtimes.arrays import ArrayRuntime, decode_text
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import probe
from modelport.runtimes.support import Options, on_gpu

_NUMBERED = re.compile(r".*__(\d+)")
Path = tuple[Union[int, str], ...]


class TorchRuntime(ArrayRuntime):
    """A PyTorch model's device and threads, as Triton's parameters set them."""

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        remedy = "this build of torch cannot use CUDA"
        gpu = on_gpu(
            launch, host, launch.device_kind == "GPU" and torch.cuda.is_available(), remedy
        )
        self.device = torch.device("cuda", launch.gpu) if gpu else torch.device("cpu")
        if gpu:
            torch.cuda.set_device(self.device)
        self._host = host
        self._copies = torch.cuda.Stream(self.device) if gpu else None
        torch.seed()  # workers forked from one process would otherwise draw the same numbers
        options = Options(launch, host)
        threads = options.integer("INTRA_OP_THREAD_COUNT", 0) or options.integer("NUM_THREADS", 0)
        torch.set_num_threads(threads or launch.threads)
        between = options.integer("INTER_OP_THREAD_COUNT", 0)
        if between := between or options.integer("NUM_INTEROP_THREADS", 0):
            torch.set_num_interop_threads(between)
        if options.flag("DISABLE_CUDNN", False):
            torch.backends.cudnn.enabled = False
        if options.flag("DISABLE_OPTIMIZED_EXECUTION", False):
            torch._C._set_graph_executor_optimize(False)
        inference_mode = options.flag("INFERENCE_MODE", True)
        self.no_gradients = torch.inference_mode if inference_mode else torch.no_grad
        options.warn_of_the_rest()

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        if self._copies is not None:
            self.overlap_copies(self._host, self._upload)

    def free_memory(self) -> None:
        torch.cuda.empty_cache()

    def probe_rows(self, inputs: Sequence[TensorSpec], max_rows: int = 16) -> None:
        """See `probe.check`."""
        adjust = probe.bounded if self.device.type == "cuda" else dict
        probe.check(self.predict, inputs, (2, min(16, max_rows)), adjust)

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
        return np.atleast_1d(nested.as_array(value))
    value = value.detach().cpu()
    is_bf16 = value.dtype == torch.bfloat16
    result: Array = value.view(torch.int16).numpy().view(BF16) if is_bf16 else value.numpy()
    return result


def datatype_of(dtype: torch.dtype) -> str:
    return DATATYPES[from_torch(torch.empty(0, dtype=dtype)).dtype]


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A result's tensors in order, each with the keys and positions that lead to it."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, tuple) or (isinstance(value, list) and not _is_one_output(value)):
        for at, item in enumerate(value):
            yield from _leaves(item, (*path, at))
    elif value is not None:
        yield path or (0,), value


def _is_one_output(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], (str, int, float))


def name_leaves(result: Any, by_position: bool = False) -> dict[str, Any]:
    """Name each of a result's tensors by its key in a dict, or else `OUTPUT__0` and so on.

    With `by_position`, the number is a position in the returned tuple, as Triton has it for
    TorchScript, and what is nested there is `OUTPUT__1.0` and so on. Without, it counts tensors.
    Keys that occur in several dicts get such a path in front.
    """
    leaves = list(_leaves(result))
    keys = [".".join(map(str, dropwhile(lambda p: isinstance(p, int), path))) for path, _ in leaves]
    counts, named = Counter(keys), {}
    for at, (key, (path, leaf)) in enumerate(zip(keys, leaves)):
        position = ".".join(map(str, path)) if key or by_position else at
        named[key if key and counts[key] == 1 else f"OUTPUT__{position}"] = leaf
    return named


def _positions(result: Any) -> list[str]:
    """The name that each item of a result has if it is one tensor."""
    if hasattr(result, "_fields") or isinstance(result, dict):
        return list(map(str, getattr(result, "_fields", result)))
    several = isinstance(result, tuple) or (isinstance(result, list) and not _is_one_output(result))
    return [f"OUTPUT__{at}" for at in range(len(result) if several else 1)]


def match(configured: Sequence[str], actual: Sequence[str]) -> dict[str, str]:
    """Map a config's tensor names to the model's, by the rules of Triton's PyTorch backend.

    The names are the model's own, or end in `__<position>`, or else count in the config's order.
    Raises IndexError, with the name, for one that has no counterpart.
    """
    if all(name in actual for name in configured):
        return {name: name for name in configured}
    numbers = [_NUMBERED.fullmatch(name) for name in configured]
    indices = [int(n[1]) for n in numbers if n] if all(numbers) else range(len(configured))
    for name, index in zip(configured, indices):
        if index >= len(actual):
            raise IndexError(name)
    return {name: actual[index] for name, index in zip(configured, indices)}


def match_inputs(
    configured: Sequence[str], actual: Sequence[str], required: Sequence[str]
) -> dict[str, str]:
    try:
        names = match(configured, actual)
    except IndexError as error:
        raise SetupError(
            f"its config has input `{error}`, but it takes {listing(actual)}"
        ) from None
    for name, argument in names.items():
        if name in actual and name != argument and not _NUMBERED.fullmatch(name):
            raise SetupError(
                f"its config's input `{name}` would be passed as `{argument}`, since the others "
                f"count by their order; name each input as `forward` does: {listing(actual)}"
            )
    missing = [name for name in required if name not in names.values()]
    if missing:
        raise SetupError(f"it takes input {listing(missing)}, which its config does not give")
    return names


def pick_outputs(
    result: Any, configured: Sequence[str] | None, by_position: bool = False
) -> dict[str, Array]:
    """The outputs that a spec names; all of them if it names none. See `name_leaves`."""
    leaves = name_leaves(result, by_position)
    if configured is None or all(name in leaves for name in configured):
        return {name: from_torch(leaves[name]) for name in configured or leaves}
    try:
        if any(name in leaves and not _NUMBERED.fullmatch(name) for name in configured):
            names = {name: name for name in configured}  # they are keys, and one is missing
        else:
            names = match(configured, _positions(result) if by_position else list(leaves))
        if missing := [name for name, leaf in names.items() if leaf not in leaves]:
            raise IndexError(missing[0])
    except IndexError as error:
        message = f"its config has output `{error}`, but it returned only {listing(leaves)}"
        raise ServingError(message, Code.INTERNAL) from None
    return {name: from_torch(leaves[leaf]) for name, leaf in names.items()}

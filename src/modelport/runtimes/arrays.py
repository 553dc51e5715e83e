"""The base of runtimes that take one set of arrays and give one: join, predict, split."""

from __future__ import annotations

import re
import time
import traceback
from abc import abstractmethod
from collections.abc import Sequence
from typing import Callable

import numpy as np

from modelport.core import causes
from modelport.core.errors import ServingError, summary
from modelport.core.messages import Request, Response
from modelport.core.runtime import Host, Runtime
from modelport.core.spec import ModelSpec
from modelport.core.tensor import Array
from modelport.runtimes.batches import Arrays, join, split
from modelport.runtimes.gpu_prefetch import Uploads
from modelport.runtimes.ragged import Ragged

# Frameworks raise one class of exception for everything, so its words are all that we have.
_MISMATCH = re.compile(r"shape|size|dimension|broadcast|dtype|scalar type|of type|out of range")
_EXHAUSTION = re.compile(r"memory|alloc|cuda error")
_LIBRARIES = frozenset(
    """
    modelport torch onnxruntime sklearn xgboost lightgbm catboost treelite numpy pandas scipy
    """.split()  # noqa: SIM905
)
# What torch says when a user's own line calls one of its operators with the wrong tensors.
_TORCH_MISMATCH = re.compile(
    r"shape '\[|shapes cannot be multiplied|size of tensor|sizes of tensors|dimension out of range"
    r"|dtype|scalar type|expected input|expected \dd|input type|size mismatch"
)
_REMEMBERED = 60  # seconds


class ArrayRuntime(Runtime):
    """A runtime that joins a batch's inputs, calls `predict` once, and splits the outputs."""

    spec: ModelSpec
    _uploads: Uploads[Arrays] | None = None
    _max_batch = 0  # requests that may run together, since more ran out of memory; 0 for any number
    _max_batch_until = 0.0

    def start(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._ragged = Ragged(spec) if Ragged.applies_to(spec) else None

    @abstractmethod
    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        """Compute at least the `wanted` outputs; all of them if that is empty."""

    def overlap_copies(self, host: Host, upload: Callable[[Arrays], Arrays]) -> None:
        """Copy each next batch to the GPU early. `predict` must also take what `upload` gives."""
        self._uploads = Uploads(host.upcoming, lambda requests: upload(self._join(requests)))

    def free_memory(self) -> None:
        """Release cached memory, after a batch has run out of it."""

    def run(self, requests: list[Request]) -> Sequence[Response | None]:
        """Run a batch, halving one that runs out of memory, and for a while others of its size.

        Where it has reached users' code, which must not run twice, only the later ones are.
        """
        if not (0 < self._max_batch < len(requests) and time.monotonic() < self._max_batch_until):
            try:
                return self._run(requests)
            except Exception as error:
                if len(requests) == 1 or not causes.lacked_memory(error):
                    raise
                self._max_batch = (len(requests) + 1) // 2
                self._max_batch_until = time.monotonic() + _REMEMBERED
                if self.runs_users_code:
                    raise
            self.free_memory()  # only here has the error let go of the model's tensors
        middle = (len(requests) + 1) // 2
        return [*self.run(requests[:middle]), *self.run(requests[middle:])]

    def _run(self, requests: list[Request]) -> Sequence[Response | None]:
        wanted: list[str] = []
        if all(request.outputs for request in requests):
            wanted = list({name: None for request in requests for name in request.outputs})
        uploaded = self._uploads and self._uploads.take(requests)
        try:
            outputs = self.predict(uploaded or self._join(requests), wanted)
        except ServingError:
            raise
        except Exception as error:
            if not self._is_client_error(error):
                raise
            came = [f"input `{t.name}` is {t.datatype} {list(t.shape)}" for t in requests[0].inputs]
            sent = ", ".join(came)
            raise ServingError(f"{sent}, and the model says: {summary(error)}") from error
        if self._ragged is None:
            return self._split(outputs, requests)
        scattered = self._ragged.scatter(outputs, requests)
        responses = split(outputs, requests, self.spec.batched)
        for response, tensors in zip(responses, scattered):
            response.outputs = [*(response.outputs or ()), *tensors]
        return responses

    def _split(self, outputs: Arrays, requests: list[Request]) -> list[Response]:
        return split(outputs, requests, self.spec.batched)

    def _join(self, requests: list[Request]) -> Arrays:
        if self._ragged is None:
            return join(requests)
        return {**join(self._ragged.flatten(requests)), **self._ragged.sizes(requests)}

    def _is_client_error(self, error: Exception) -> bool:
        """Whether the framework rejected a size or a type that the spec leaves free."""
        declared = self.spec.inputs
        free = declared is None or any(
            t.datatype is None or t.dims is None or -1 in t.dims for t in declared.values()
        )
        return free and is_mismatch(error)


def is_mismatch(error: Exception) -> bool:
    """Whether a framework's error is about the shapes or types that it was given."""
    text = summary(error).lower()
    if causes.is_from_cuda(error) or causes.is_fatal_to_cuda(error) or causes.lacked_memory(error):
        return False
    if (packages := packages_in_traceback(error)) and packages[-1] not in _LIBRARIES:
        return type(error) in (RuntimeError, IndexError) and bool(_TORCH_MISMATCH.search(text))
    return bool(_MISMATCH.search(text)) and not _EXHAUSTION.search(text)


def packages_in_traceback(error: Exception) -> list[str]:
    frames = traceback.walk_tb(error.__traceback__)
    return [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames]


def decode_text(name: str, array: Array) -> Array:
    """An array of `bytes` as an array of `str`."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise ServingError(f"input `{name}` is not UTF-8 text: {error}") from None
    return np.array(items, dtype=object).reshape(array.shape)

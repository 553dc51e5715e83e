"""Recognise the exceptions that concern a whole worker: a lack of memory, or a CUDA failure.

An exception may quote a client's input, so words count only where a framework itself puts them: in
its own exception classes, or at the start of a RuntimeError.
"""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator

from modelport.core.errors import Reason, ServingError, SetupError, summary

_MEMORY_CLASSES = ("OutOfMemoryError", "ResourceExhaustedError")  # of torch, CuPy and TensorFlow
_NO_MEMORY = re.compile(
    r"(CUDA|HIP|MPS backend)( error:| failure 2:)? out of memory|std::bad_alloc|RESOURCE_EXHAUSTED"
    r"|(CUDA error: |cuDNN error: )?(CUDNN|CUBLAS)_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|(\[enforce fail at [^]]*] [^:]*)?DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|Failed to allocate memory for requested buffer|Memory allocation error"
    r"|(Dst|Src) tensor is not initialized"
)
# No client's text is in the exception of a load, so there these words count wherever they stand.
_NO_MEMORY_TO_LOAD = re.compile(
    r"(?i:out.?of.?memory|(failed to|cannot|can't) allocate memory)|MemoryError|\bOOM\b|bad_alloc"
    r"|(Dst|Src) tensor is not initialized|(CUDNN|CUBLAS)_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|No space left on device"
)
# The errors after which, by CUDA's documentation, the process must be terminated and relaunched.
_FATAL_CUDA = re.compile(
    r"(CUDA error: |CUDA failure [0-9]+: |cudaError\w+: |CUDA_ERROR_\w+: )"
    r"(device-side assert triggered|an illegal (memory access|instruction) was encountered"
    r"|unspecified launch failure|misaligned address|hardware stack error|invalid program counter"
    r"|operation not supported on global/shared address space|uncorrectable ECC error"
    r"|the launch timed out and was terminated)"
)
_ANY_CUDA = re.compile(r"CUDA (error|failure|out of memory)|cuDNN error")
# These wrap the cause in text of their own.
_WRAPPING = ("onnxruntime", "xgboost", "cupy", "cupy_backends", "jax", "jaxlib", "tensorflow")


def lacked_memory(error: BaseException) -> bool:
    """Whether the exception, or one that led to it, is a failed allocation."""
    return any(
        isinstance(each, MemoryError)
        or (isinstance(each, (ServingError, SetupError)) and each.reason is Reason.OUT_OF_MEMORY)
        or type(each).__name__ in _MEMORY_CLASSES
        or (isinstance(each, OSError) and each.errno in (errno.ENOMEM, errno.ENOSPC))
        or _matches(each, _NO_MEMORY)
        for each in _chain(error)
    )


def reason_of_a_load(error: BaseException) -> Reason:
    """The reason for an exception that ended a model's load in its worker."""
    foreign = (each for each in _chain(error) if not isinstance(each, SetupError))
    lacked = lacked_memory(error) or any(_NO_MEMORY_TO_LOAD.search(summary(e)) for e in foreign)
    return Reason.OUT_OF_MEMORY if lacked else Reason.OTHER


def reason_of_a_message(message: str) -> Reason:
    """The reason for a framework's exception that a model caught, and returned as an error."""
    return Reason.OUT_OF_MEMORY if _NO_MEMORY.match(message) else Reason.OTHER


def is_from_cuda(error: BaseException) -> bool:
    return any(_matches(each, _ANY_CUDA) for each in _chain(error))


def is_fatal_to_cuda(error: BaseException) -> bool:
    """Whether every later CUDA call of this process will fail too."""
    return any(_matches(each, _FATAL_CUDA) for each in _chain(error))


def _matches(error: BaseException, pattern: re.Pattern[str]) -> bool:
    if type(error).__module__.partition(".")[0] in _WRAPPING:
        return bool(pattern.search(str(error)))
    if not isinstance(error, RuntimeError):
        return False
    text = str(error).strip()
    if text.startswith("The following operation failed in the TorchScript interpreter"):
        text = text.partition("\nRuntimeError: ")[2]
    return bool(pattern.match(text))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

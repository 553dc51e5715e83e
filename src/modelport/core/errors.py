"""The errors that cross module and process boundaries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from typing import Callable

_PATH = re.compile(r"""(?<![\w./-])/([^\s/'"`]+)/(?:[^\s/'"`]+/)*([^\s/'"`]*)""")
_QUOTED_PATH = re.compile(r"""(?<=['"`])/([^\n/'"`]+)/(?:[^\n/'"`]+/)*([^\n/'"`]*)(?=['"`])""")
# How XGBoost, Treelite, torch and onnxruntime begin a C++ stack, or name a line of their source.
_NATIVE_STACK = re.compile(
    r"\n\s*(?:Stack ?trace:|\[bt\] |Exception raised from |frame #[0-9]|C\+\+ CapturedTraceback)"
)
_SOURCE_LINE = re.compile(
    r"(?:\[[0-9:]{8}\] )?(?<![\w./-])[\w.-]{0,64}(?:/[\w.+-]{1,64}){1,24}\.(?:cc|cpp|cuh?|h|hpp)"
    r"""["']?:[0-9]+:? ?"""
)
_OUT_OF_MEMORY = re.compile(
    r"(?i:out.?of.?memory|(failed to|cannot|can't) allocate memory)|MemoryError|\bOOM\b|bad_alloc"
    r"|(Dst|Src) tensor is not initialized|(CUDNN|CUBLAS)_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)"
    r"|No space left on device|ended by signal 9\b"  # which is how the kernel reclaims memory
)


class Code(IntEnum):
    """Why a request failed. Values up to CANCELLED are those of Triton's error codes."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7
    TOO_LARGE = 8
    DEADLINE_EXCEEDED = 9
    UNAUTHENTICATED = 10
    FORBIDDEN = 11


class ServingError(Exception):
    """A request failed. The caller gets the message, so it holds no traceback and no path."""

    out_of_memory = False  # the model or its worker ran out of memory
    withheld = False  # the cause is only in the log, so the engine adds the request's id

    def __init__(
        self, message: str, code: Code = Code.INVALID_ARG, status: int = 0, retry_after: int = 0
    ) -> None:
        """`status` is for HTTP, where a convention has a finer one than the code's own.

        `retry_after` is in seconds, for a request that may succeed if it is sent again.
        """
        super().__init__(message)
        self.message = message
        self.code = code
        self.status = status
        self.retry_after = retry_after

    def about(self, model: str) -> ServingError:
        """The same error, naming the model."""
        return self.reworded(f"Model `{model}`: {self.message}")

    def reworded(self, message: str) -> ServingError:
        """The same error with another message."""
        error = ServingError(message, self.code, self.status, self.retry_after)
        error.out_of_memory, error.withheld = self.out_of_memory, self.withheld
        return error


class NotYetError(ServingError):
    """The request must wait, as for its model to load. `retry` takes a function to call when that
    is over, and returns one that withdraws it."""

    def __init__(
        self, message: str, retry: Callable[[Callable[[], None]], Callable[[], None]]
    ) -> None:
        super().__init__(message, Code.UNAVAILABLE)
        self.retry = retry

    def about(self, model: str) -> ServingError:
        return self


class SetupError(Exception):
    """The server or a model cannot start. The operator gets the message, and no traceback."""

    def __init__(self, message: str, public: str = "", listed: str = "") -> None:
        """A message that quotes an exception of users' code comes with texts for other readers.

        `public` is for inference clients, and `listed` for the repository index.
        """
        super().__init__(message)
        self.public = public or message
        self.listed = listed or self.public


def summary(error: BaseException) -> str:
    """An exception's type and message, without the stack or the paths that the message may hold."""
    text = str(error).strip()
    if "Traceback" in text and "\n" in text:  # TorchScript's has one, and ends with the cause
        return without_paths(_NATIVE_STACK.split(text)[0].strip().splitlines()[-1])
    text = without_paths(_SOURCE_LINE.sub("", _NATIVE_STACK.split(text)[0])).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def without_paths(text: str) -> str:
    """Only a file's own name stays. `/v2/models` is no path, unless this machine has a `/v2`."""
    for pattern in (_QUOTED_PATH, _PATH):
        text = pattern.sub(lambda found: found[2] if found[1] in _top_folders() else found[0], text)
    return text


@cache
def _top_folders() -> frozenset[str]:
    return frozenset(os.listdir("/"))


def is_out_of_memory(text: str) -> bool:
    """Whether the text of a failed load tells of a lack of memory.

    A request's error may quote the client's own words; see `core.causes` for those.
    """
    return bool(_OUT_OF_MEMORY.search(text))


def clip(value: object, limit: int = 80) -> str:
    """A caller's value, short enough to quote in a message."""
    text = str(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"

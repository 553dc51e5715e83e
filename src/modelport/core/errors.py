"""The errors that cross module and process boundaries."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Callable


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

    def __init__(self, message: str, code: Code = Code.INVALID_ARG) -> None:
        super().__init__(message)
        self.message = message
        self.code = code

    def about(self, model: str) -> ServingError:
        """The same error, naming the model."""
        return ServingError(f"Model `{model}`: {self.message}", self.code)


class NotYetError(ServingError):
    """The model is still loading. `retry` takes a function to call when that is over, and returns
    one that withdraws it."""

    def __init__(
        self, message: str, retry: Callable[[Callable[[], None]], Callable[[], None]]
    ) -> None:
        super().__init__(message, Code.UNAVAILABLE)
        self.retry = retry


class SetupError(Exception):
    """The server or a model cannot start. The operator gets the message, and no traceback."""


def summary(error: BaseException) -> str:
    """An exception's type and message, without a traceback that the message itself may hold."""
    text = str(error).strip()
    if "Traceback" in text and "\n" in text:  # TorchScript's does, and ends with the cause
        return text.splitlines()[-1]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def clip(value: object, limit: int = 80) -> str:
    """A caller's value, short enough to quote in a message."""
    text = str(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"

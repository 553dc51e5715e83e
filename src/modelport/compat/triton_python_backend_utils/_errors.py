"""Errors as a model sees them."""

from __future__ import annotations

from modelport.core.errors import Code


def as_text(value: object) -> str:
    """Return a string. Triton also takes `bytes`, and models pass on what a tensor holds."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class TritonModelException(Exception):  # noqa: N818
    """What this package raises in a model."""


class TritonError:
    """The error of a response, with its code."""

    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARG
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNSUPPORTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: object, code: Code = Code.INTERNAL) -> None:
        self._message = as_text(message)
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

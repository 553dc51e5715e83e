"""Errors as a model sees them."""

from __future__ import annotations

from modelport.core.errors import Code


def as_text(value: object) -> str:
    """Triton takes `bytes` wherever it takes a string, and models pass on what a tensor holds."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class TritonModelException(Exception):  # noqa: N818
    pass


class TritonError:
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

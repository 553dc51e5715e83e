"""Errors as a model sees them."""

from __future__ import annotations

from modelport.core.errors import Code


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
        self._message = (
            message.decode(errors="replace") if isinstance(message, bytes) else str(message)
        )
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code

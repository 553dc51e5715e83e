"""The exceptions by which a script chooses its response's status."""

from __future__ import annotations


class UnsupportedFormatError(Exception):
    """A media type that a script cannot read (a 415) or write (a 406)."""

    def __init__(self, content_type: str) -> None:
        self.message = f"Content type {content_type} is not supported"
        super().__init__(self.message)


class BaseInferenceToolkitError(Exception):
    """An error with the status and message that the client gets."""

    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(status_code, message, phrase)
        self.status_code = status_code
        self.message = message
        self.phrase = phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    """An error with a status, whose message and phrase have defaults."""

    def __init__(
        self, status_code: int, message: str | None = None, phrase: str | None = None
    ) -> None:
        text = message or "Invalid Request"
        super().__init__(status_code, text, phrase or text)


class PredictionException(BaseInferenceToolkitError):  # noqa: N818
    """The error of the Multi Model Server, which the Hugging Face container runs on."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(error_code, message, message)
        self.error_code = error_code


class ClientError(Exception):
    """The containers' error for a client's mistake."""


OF_TOOLKIT = {
    cls.__name__: cls
    for cls in (UnsupportedFormatError, BaseInferenceToolkitError, GenericInferenceToolkitError)
}
OF_CONTAINERS = {cls.__name__: cls for cls in (UnsupportedFormatError, ClientError)}

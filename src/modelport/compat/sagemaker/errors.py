"""The exceptions by which a script chooses its answer's status."""

from __future__ import annotations


class UnsupportedFormatError(Exception):
    """A 415 while the request is read, and a 406 while the answer is written."""

    def __init__(self, content_type: str) -> None:
        self.message = f"Content type {content_type} is not supported"
        super().__init__(self.message)


class BaseInferenceToolkitError(Exception):
    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(status_code, message, phrase)
        self.status_code = status_code
        self.message = message
        self.phrase = phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    def __init__(
        self, status_code: int, message: str | None = None, phrase: str | None = None
    ) -> None:
        text = message or "Invalid Request"
        super().__init__(status_code, text, phrase or text)


class PredictionException(BaseInferenceToolkitError):  # noqa: N818
    """Of the Multi Model Server, beneath the Hugging Face container."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(error_code, message, message)
        self.error_code = error_code


class ClientError(Exception):
    pass


OF_TOOLKIT = {
    kind.__name__: kind
    for kind in (UnsupportedFormatError, BaseInferenceToolkitError, GenericInferenceToolkitError)
}
OF_CONTAINERS = {kind.__name__: kind for kind in (UnsupportedFormatError, ClientError)}

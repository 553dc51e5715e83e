"""The exceptions of the Python API."""

from modelport.core.errors import Code, ServingError, SetupError


class Error(Exception):
    """The base of the API's errors. `code` names the failure, as Triton's error codes do."""

    code = "UNKNOWN"


class InternalError(Error):
    """The model raised, or its worker died."""

    code = "INTERNAL"


class NotFoundError(Error):
    """There is no such model or version among those that serve."""

    code = "NOT_FOUND"


class InvalidArgumentError(Error):
    """A request, an option or a model's files are wrong."""

    code = "INVALID_ARG"


class UnavailableError(Error):
    """The server cannot do it now, or in this mode."""

    code = "UNAVAILABLE"


class UnsupportedError(Error):
    """The model does not support the call, as with `infer` on a decoupled model."""

    code = "UNSUPPORTED"


class AlreadyExistsError(Error):
    """The model returned the code ALREADY_EXISTS."""

    code = "ALREADY_EXISTS"


class CancelledError(Error):
    """The request was cancelled."""

    code = "CANCELLED"


class DeadlineExceededError(Error):
    """The request's timeout, or the time limit of the model's call, has passed."""

    code = "DEADLINE_EXCEEDED"


_BY_CODE = {Code[error_class.code]: error_class for error_class in Error.__subclasses__()}


def translate(error: ServingError | SetupError) -> Error:
    code = error.code if isinstance(error, ServingError) else Code.INVALID_ARG
    return _BY_CODE.get(code, Error)(str(error))

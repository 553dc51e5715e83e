"""The exceptions of the Python API."""

from modelport.core.errors import Code, ServingError, SetupError


class Error(Exception):
    """`code` names the kind of failure, as Triton's error codes do."""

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
    code = "UNSUPPORTED"


class AlreadyExistsError(Error):
    code = "ALREADY_EXISTS"


class CancelledError(Error):
    code = "CANCELLED"


class DeadlineExceededError(Error):
    code = "DEADLINE_EXCEEDED"


_BY_CODE = {Code[kind.code]: kind for kind in Error.__subclasses__()}


def translate(error: ServingError | SetupError) -> Error:
    code = error.code if isinstance(error, ServingError) else Code.INVALID_ARG
    return _BY_CODE.get(code, Error)(str(error))

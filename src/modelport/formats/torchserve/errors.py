"""Errors under the names of TorchServe's exceptions, which its clients read."""

from modelport.core.errors import Code, ServingError, clip

_STATUSES = {
    "BadRequestException": (Code.INVALID_ARG, 400),
    "ConflictStatusException": (Code.ALREADY_EXISTS, 409),
    "DownloadArchiveException": (Code.INVALID_ARG, 400),
    "InternalServerException": (Code.INTERNAL, 500),
    "InvalidDAGException": (Code.INVALID_ARG, 400),
    "InvalidKeyException": (Code.FORBIDDEN, 400),
    "InvalidModelException": (Code.INVALID_ARG, 400),
    "InvalidModelVersionException": (Code.FORBIDDEN, 403),
    "InvalidWorkflowException": (Code.INVALID_ARG, 400),
    "MethodNotAllowedException": (Code.FORBIDDEN, 405),
    "ModelException": (Code.INVALID_ARG, 400),
    "ModelNotFoundException": (Code.NOT_FOUND, 404),
    "ModelVersionNotFoundException": (Code.NOT_FOUND, 404),
    "ServiceUnavailableException": (Code.UNAVAILABLE, 503),
    "WorkflowException": (Code.INTERNAL, 500),
    "WorkflowNotFoundException": (Code.NOT_FOUND, 404),
}


class NamedError(ServingError):
    """An error with a TorchServe exception's name, which is given without its `Exception`."""

    def __init__(self, name: str, message: object) -> None:
        self.exception_name = f"{name}Exception"
        super().__init__(str(message), *_STATUSES[self.exception_name])


def no_model(name: str) -> NamedError:
    return NamedError("ModelNotFound", f"Model not found: {clip(name)}")


def no_version(name: str, version: str) -> NamedError:
    message = f"Model version: {clip(version)} does not exist for model: {clip(name)}"
    return NamedError("ModelVersionNotFound", message)

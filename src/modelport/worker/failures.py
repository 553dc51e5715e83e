"""What follows from an exception in a model: the log's text, the client's, and the worker's end."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from typing import NoReturn

from modelport import compiled
from modelport.core import causes
from modelport.core.errors import Code, Reason, ServingError, SetupError, summary
from modelport.core.runtime_table import RUNTIMES

_OURS = (compiled.HERE + os.sep, "modelport/", "<frozen import")  # the second is a compiled frame


class ForkedError(RuntimeError):
    """A process that the model has forked tried to use the worker's channel."""

    def __init__(self) -> None:
        super().__init__("a process that the model has forked cannot talk to the server")


def log_entry(error: BaseException) -> tuple[int, str]:
    """The level and the text for the log. The text is empty for a client's mistake."""
    if not isinstance(error, ServingError):
        return logging.ERROR, format_traceback(error)
    if error.__cause__ is not None:
        return logging.WARNING, format_traceback(error.__cause__)
    is_fault = error.code == Code.INTERNAL or (error.code == Code.UNKNOWN and not error.status)
    return logging.ERROR, error.message if is_fault else ""


def for_clients(error: BaseException, discloses: bool, batch_size: int) -> ServingError:
    """The error that clients get. A ServingError is our own, and its message is meant for them.

    The exception of a batch may quote any of its requests, so none of them gets its message.
    """
    if not isinstance(error, ServingError):
        if discloses and batch_size <= 1:
            public = ServingError(summary(error), Code.INTERNAL)
        else:
            public = _withheld(error, batch_size, Code.INTERNAL, 0)
    elif batch_size > 1 and error.__cause__ and error.code == Code.INVALID_ARG:
        public = _withheld(error.__cause__, batch_size, Code.UNAVAILABLE, 1)
    else:
        public = error
    if causes.lacked_memory(error):
        public.reason = Reason.OUT_OF_MEMORY
    return public


def of_a_load(error: BaseException, runtime: str) -> tuple[str, str, str, int]:
    """The arguments of the SetupError for an exception that ended a load."""
    reason = int(causes.reason_of_a_load(error))
    if isinstance(error, SetupError):
        return str(error), "", "", reason
    public = f"it raised {type(error).__name__} while it loaded; the server's log has the details"
    listed = summary(error) if RUNTIMES[runtime].lists_exceptions else ""
    return summary(error), public, listed, reason


def cuda_is_lost() -> bool:
    """Whether CUDA has failed for good. A model may hide that, so the device itself is asked."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return False
    try:
        for device in range(cuda.device_count()):
            if cuda.memory_reserved(device):  # or else this would make a context there
                cuda.synchronize(device)
    except RuntimeError as error:
        return causes.is_fatal_to_cuda(error)
    return False


def exit_as_python_would(error: BaseException) -> NoReturn:
    """End a fork of the worker, whose exception has come up through the model's code to ours."""
    if isinstance(error, ServingError):
        error = error.__cause__ or error
    if not isinstance(error, SystemExit):
        print(format_traceback(error), file=sys.stderr)
    elif error.code is None or isinstance(error.code, int):
        os._exit(error.code or 0)
    else:
        print(error.code, file=sys.stderr)
    os._exit(1)


def format_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_filename.startswith(_OURS):
        frame = frame.tb_next
    lines = traceback.format_exception(type(error), error, frame or error.__traceback__)
    return "".join(lines).rstrip()


def _withheld(error: BaseException, batch_size: int, code: Code, retry_after: int) -> ServingError:
    message = f"it raised {type(error).__name__}"
    if batch_size > 1:
        message += f" on a batch of {batch_size} requests, of which another may be the cause"
    public = ServingError(message, code, retry_after=retry_after)
    public.withheld = True
    return public

"""The error that a client gets when a handler raises, at once or in a task."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from modelport.core.errors import Code, NotYetError, ServingError
from modelport.system.tasks import BackgroundTasks

log = logging.getLogger(__name__)


def public(error: BaseException) -> ServingError:
    """Return the error for the client. An unexpected one is logged, and not shown."""
    if isinstance(error, ServingError):
        return error
    if isinstance(error, NotYetError):  # from a handler that awaits, which cannot run again
        return ServingError(error.message, Code.UNAVAILABLE, retry_after=1)
    log.error("A request failed inside the server", exc_info=error)
    return ServingError("internal error; the server's log has the details", Code.INTERNAL)


class HandlerTasks(BackgroundTasks):
    """The tasks of handlers that await. Each runs to its end, even if its client disconnects."""

    def run(self, work: Coroutine[Any, Any, None], fail: Callable[[ServingError], None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                fail(ServingError("the server is stopping", Code.UNAVAILABLE))
            elif error := task.exception():
                fail(public(error))

        self.start(work).add_done_callback(done)

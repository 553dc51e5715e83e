"""When a request that has begun to run may run again. It has no clock and does no I/O."""

from collections import deque
from enum import Enum, auto
from typing import Final

_SECOND: Final = 10**9
_MAX_DEATHS: Final = 5
_WINDOW: Final = 60 * _SECOND
_ISOLATION: Final = 10 * _SECOND


class RetryState(Enum):
    """How a job runs next, and whether it may run again after that."""

    FIRST = auto()  # in a batch; it may run again
    FINAL = auto()  # in a batch; it may not
    ISOLATED = auto()  # alone; it may run again
    RETRIED = auto()  # alone, after a worker died on it; again only if its fork server dies
    LAST = auto()  # alone; it may not run again


class RetryEvent(Enum):
    """What can happen to a job. After each of the first three it is retried, if its state may."""

    BATCH_RAISED = auto()
    WORKER_DIED = auto()
    FORK_SERVER_DIED = auto()  # which ends all its workers at once, so no request is to blame
    ISOLATE = auto()  # the model's `RetryBudget` is used up
    BLAMED = auto()  # it was alone in a worker that timed out, or that died past that budget
    HAD_EFFECTS = auto()  # it has sent a partial response, or called another model


# A pair that is not here leaves the state as it is, and allows no retry.
TRANSITIONS: Final = {
    (RetryState.FIRST, RetryEvent.BATCH_RAISED): RetryState.ISOLATED,
    (RetryState.FIRST, RetryEvent.WORKER_DIED): RetryState.RETRIED,
    (RetryState.FIRST, RetryEvent.ISOLATE): RetryState.ISOLATED,
    (RetryState.FIRST, RetryEvent.BLAMED): RetryState.FINAL,
    (RetryState.FIRST, RetryEvent.HAD_EFFECTS): RetryState.FINAL,
    (RetryState.FINAL, RetryEvent.ISOLATE): RetryState.LAST,
    (RetryState.ISOLATED, RetryEvent.WORKER_DIED): RetryState.RETRIED,
    (RetryState.ISOLATED, RetryEvent.BLAMED): RetryState.LAST,
    (RetryState.ISOLATED, RetryEvent.HAD_EFFECTS): RetryState.LAST,
    (RetryState.RETRIED, RetryEvent.FORK_SERVER_DIED): RetryState.LAST,
    (RetryState.RETRIED, RetryEvent.HAD_EFFECTS): RetryState.LAST,
}


class RetryBudget:
    """A limit on how often a model's workers may die of requests that are being retried.

    A request that kills workers takes two: its batch's, and one more when it runs alone. Past the
    budget, requests run alone from the start. A death then shows its cause at once, so nothing
    needs a retry, and no other request is lost. That lasts until workers stop dying.
    """

    def __init__(self) -> None:
        self._deaths = deque[int](maxlen=_MAX_DEATHS)
        self.isolate_until = 0

    def note_death(self, of_a_retry: bool, now: int) -> bool:
        """Count a worker's death. Returns whether this one has used up the budget."""
        was_isolating = now < self.isolate_until
        if of_a_retry:
            self._deaths.append(now)
        spent = len(self._deaths) == _MAX_DEATHS and now - self._deaths[0] < _WINDOW
        if was_isolating or (spent and of_a_retry):
            self.isolate_until = now + _ISOLATION
        return not was_isolating and now < self.isolate_until

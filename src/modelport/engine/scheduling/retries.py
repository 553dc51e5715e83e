"""How often a model's workers may die of requests that run again. It has no clock."""

from collections import deque

_SECOND = 10**9
_MOST_DEATHS, _WITHIN = 5, 60 * _SECOND
_CALM = 10 * _SECOND


class RetryBudget:
    """A request that kills workers takes two: its batch's, and one more when it runs alone.

    Past the budget, requests run alone from the start. A death then names its culprit at once, so
    nothing needs a rerun, and no neighbour is lost. That lasts until workers stop dying.
    """

    def __init__(self) -> None:
        self._deaths = deque[int](maxlen=_MOST_DEATHS)
        self.isolate_until = 0

    def note_death(self, of_a_rerun: bool, now: int) -> bool:
        """Returns whether this one has used up the budget."""
        was_wary = now < self.isolate_until
        if of_a_rerun:
            self._deaths.append(now)
        spent = len(self._deaths) == _MOST_DEATHS and now - self._deaths[0] < _WITHIN
        if was_wary or (spent and of_a_rerun):
            self.isolate_until = now + _CALM
        return not was_wary and now < self.isolate_until

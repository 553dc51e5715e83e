"""The work that waits for a helper process: a queue for each model, served in turn."""

from collections import Counter, OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class Backlog(Generic[T]):
    """No model may occupy more than `share` helpers. It has no lock of its own."""

    def __init__(self, share: int) -> None:
        self._share = share
        self._queues = OrderedDict[str, dict[T, int]]()  # each task with its size
        self._running = Counter[str]()
        self._bytes = Counter[str]()

    def size(self, model: str) -> int:
        """The bytes that wait for this model."""
        return self._bytes[model]

    @property
    def helpers_wanted(self) -> int:
        tasks = self._running + Counter({model: len(q) for model, q in self._queues.items()})
        return sum(min(count, self._share) for count in tasks.values())

    def add(self, model: str, task: T, size: int) -> None:
        self._queues.setdefault(model, {})[task] = size
        self._bytes[model] += size

    def discard(self, model: str, task: T) -> None:
        if task in self._queues.get(model, ()):
            self._bytes[model] -= self._queues[model].pop(task)
            if not self._queues[model]:
                del self._queues[model], self._bytes[model]

    def take(self) -> tuple[str, T] | None:
        """The first task of the model that has waited longest for its turn. See `finish`."""
        model = next((name for name in self._queues if self._running[name] < self._share), None)
        if model is None:
            return None
        task = next(iter(self._queues[model]))
        self._queues.move_to_end(model)
        self.discard(model, task)
        self._running[model] += 1
        return model, task

    def finish(self, model: str) -> None:
        self._running -= Counter([model])

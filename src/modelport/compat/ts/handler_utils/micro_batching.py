"""Cut a batch into smaller ones, whose three steps overlap on threads."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from modelport.compat.ts.handler_utils.timer import run_steps

HANDLER_METHODS = ["preprocess", "inference", "postprocess"]


class MicroBatching:
    """A replacement for a handler's `handle`. `parallelism` has the threads of each step."""

    def __init__(
        self,
        parent_handler: Any,
        micro_batch_size: int = 1,
        parallelism: Mapping[str, int] | None = None,
    ) -> None:
        self.handler = parent_handler
        self.micro_batch_size = micro_batch_size
        self._parallelism: dict[str, int] = {}
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._running = threading.local()
        self.parallelism = dict(parallelism or {})

    @property
    def parallelism(self) -> dict[str, int]:
        return dict(self._parallelism)

    @parallelism.setter
    def parallelism(self, changes: dict[str, int]) -> None:
        if unknown := set(changes) - set(HANDLER_METHODS):
            raise ValueError(f"there is no step {sorted(unknown)}; expected {HANDLER_METHODS}")
        self._parallelism.update(changes)
        self.shutdown()
        for step in HANDLER_METHODS:
            self._pools[step] = ThreadPoolExecutor(max(1, self._parallelism.get(step, 1)), step)

    def shutdown(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown()

    def get_micro_batch_idx(self) -> int | None:
        """Return the index of the small batch that the calling thread works on."""
        return getattr(self._running, "index", None)

    def handle(self, data: list[Any]) -> list[Any]:
        size, last = self.micro_batch_size, []
        for index, start in enumerate(range(0, len(data), size)):
            earlier: Future[Any] = Future()
            earlier.set_result(data[start : start + size])
            for step in HANDLER_METHODS:
                earlier = self._pools[step].submit(self._step, step, index, earlier)
            last.append(earlier)
        wait(last)  # so that none still runs when a failure is reported
        return [result for future in last for result in future.result()]

    def __call__(self, data: list[Any], context: Any) -> Any:
        return run_steps(self.handler, data, context, self.handle)

    def _step(self, step: str, index: int, earlier: Future[Any]) -> Any:
        self._running.index = index
        return getattr(self.handler, step)(earlier.result())

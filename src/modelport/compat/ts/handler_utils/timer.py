"""Time the steps of a handler, if model-config.yaml has `handler: {profile: true}`."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any, Callable, TypeVar, cast

Step = TypeVar("Step", bound=Callable[..., Any])


def timed(func: Step) -> Step:
    """Report a step's duration as the metric `ts_handler_` and the step's name."""

    @functools.wraps(func)
    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        context = getattr(self, "context", None)
        settings = (getattr(context, "model_yaml_config", None) or {}).get("handler")
        if context is None or not (isinstance(settings, dict) and settings.get("profile")):
            return func(self, *arguments, **options)
        began = _now()
        result = func(self, *arguments, **options)
        context.metrics.add_time(f"ts_handler_{func.__name__}", (_now() - began) * 1000)
        return result

    return cast(Step, step)


def _now() -> float:
    """Return the time, once the GPU has finished its work."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

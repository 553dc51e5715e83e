"""Run and time a handler's steps. Each is timed if its YAML has `handler: {profile: true}`."""

from __future__ import annotations

import functools
import os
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


def run_steps(handler: Any, data: Any, context: Any, predict: Callable[[Any], Any]) -> Any:
    """All of `handle`, with `predict` for a request that is neither to describe nor to explain."""
    began, handler.context = time.perf_counter(), context
    if handler._is_describe():
        results = [handler.describe_handle()]
    elif os.environ.get("ENABLE_TORCH_PROFILER"):
        results = handler._infer_with_profiler(data)[0]
    elif handler._is_explain():
        results = handler.explain_handle(handler.preprocess(data), data)
    else:
        results = predict(data)
    context.metrics.add_time("HandlerTime", round((time.perf_counter() - began) * 1000, 2))
    return results


def _now() -> float:
    """Return the time, once the GPU has finished its work."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

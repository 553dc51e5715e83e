"""The `context` that a script's functions may take. It is TorchServe's, as in the containers."""

from __future__ import annotations

from typing import Any

import modelport
from modelport.compat.ts.context import Context
from modelport.compat.ts.metrics.metrics_store import MetricsStore
from modelport.core.runtime import Host, LaunchConfig


class Headers(dict[str, str]):
    """The names are as they were sent, and are found in any letter case."""

    def __missing__(self, key: str) -> str:
        for name, value in self.items():
            if name.lower() == key.lower():
                return value
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def make_context(launch: LaunchConfig, host: Host) -> Context:
    """One for the worker's life, since a script may keep the one that `model_fn` got."""
    context = Context(
        launch.name,
        launch.path,
        {"model": {"modelName": launch.name}},
        1,
        launch.gpu if launch.kind == "GPU" else None,
        modelport.__version__,
        metrics=MetricsStore(host, launch.name, {}),
        model_yaml_config={},
    )
    context.system_properties["server_name"] = "modelport"
    return context

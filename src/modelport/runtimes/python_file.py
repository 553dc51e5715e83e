"""Find the model in a `.py` file: Triton's class, or a plain one."""

from __future__ import annotations

from pathlib import Path

from modelport.core.errors import SetupError, listing
from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.runtimes import user_code
from modelport.runtimes.plain.chat import ChatRuntime
from modelport.runtimes.triton_python import TritonPythonRuntime, provide_backend_utils


def open_python_file(launch: LaunchConfig, host: Host) -> Runtime:
    provide_backend_utils(launch, host)
    module = user_code.import_file(Path(launch.path))
    if hasattr(module, "TritonPythonModel"):
        return TritonPythonRuntime(launch, host, module)
    classes = [
        value
        for value in dict.fromkeys(v for v in vars(module).values() if isinstance(v, type))
        if value.__module__ == module.__name__ and callable(getattr(value, "predict", None))
    ]
    classes = [c for c in classes if not any(c in other.__mro__[1:] for other in classes)]
    classes = [c for c in classes if hasattr(c, "load")] or classes
    if callable(getattr(getattr(module, "Model", None), "predict", None)) and len(classes) != 1:
        classes = [module.Model]
    if len(classes) != 1:
        raise SetupError(
            f"{launch.path} must define one class with a `predict` method, or name the one to "
            f"serve `Model`; found {listing(c.__name__ for c in classes)}"
        )
    return ChatRuntime(launch, host, classes[0])

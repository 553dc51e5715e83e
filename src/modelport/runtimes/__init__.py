"""One short module per framework or handler convention. Each is imported only when it is used."""

from __future__ import annotations

import importlib

from modelport.core.contract import Host, Launch, Runtime
from modelport.core.errors import SetupError

_CLASSES = {
    "onnx": "onnx.OnnxRuntime",
    "torchscript": "torchscript.TorchScriptRuntime",
    "torch_export": "torch_export.TorchExportRuntime",
    "sklearn": "estimators.EstimatorRuntime",
    "xgboost": "trees.TreeRuntime",
    "lightgbm": "trees.TreeRuntime",
    "treelite": "trees.TreeRuntime",
    "python": "plain.open_python_file",
    "triton_python": "triton_python.TritonPythonRuntime",
}
_EXTRAS = {
    "onnxruntime": "onnx",
    "torch": "torch",
    "sklearn": "sklearn",
    "joblib": "sklearn",
    "pandas": "sklearn",
    "xgboost": "xgboost",
    "lightgbm": "lightgbm",
    "treelite": "treelite",
}


def open_model(launch: Launch, host: Host) -> Runtime:
    module, _, name = _CLASSES[launch.runtime].partition(".")
    try:
        runtime: Runtime = getattr(importlib.import_module(f"{__name__}.{module}"), name)(
            launch, host
        )
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise SetupError(
            f"it needs {package}, which is not installed. "
            f"Install it with: pip install 'modelport[{_EXTRAS[package]}]'"
        ) from None
    return runtime

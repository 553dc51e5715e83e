"""One short module per framework or handler convention. Each is imported only when it is used."""

from __future__ import annotations

import importlib

from modelport.core.runtime import Host, LaunchConfig, Runtime
from modelport.runtimes.support import missing_extra

_CLASSES = {
    "onnx": "onnx.OnnxRuntime",
    "torchscript": "pytorch.torchscript.TorchScriptRuntime",
    "torch_export": "pytorch.export.TorchExportRuntime",
    **dict.fromkeys(("sklearn", "skops", "catboost"), "tabular.runtime.TableRuntime"),
    **dict.fromkeys(("xgboost", "lightgbm", "treelite"), "fil.open_forest"),
    "mlflow": "tabular.pyfunc.PyfuncRuntime",
    "python": "python_file.open_python_file",
    "triton_python": "triton_python.TritonPythonRuntime",
    "mlserver": "mlserver_model.MLModelRuntime",
    "generation": "language.generation.GenerationRuntime",
    "embedding": "language.embedding.EmbeddingRuntime",
    "sagemaker": "sagemaker.runtime.ScriptRuntime",
    "torchserve": "torchserve.runtime.HandlerRuntime",
}

_CONVENTIONS = ("sagemaker", "torchserve")  # a runtime's name may go on with a framework's


def open_model(launch: LaunchConfig, host: Host) -> Runtime:
    family = launch.runtime.partition("_")[0]
    kind = family if family in _CONVENTIONS else launch.runtime
    module, _, name = _CLASSES[kind].rpartition(".")
    try:
        runtime: Runtime = getattr(importlib.import_module(f"{__name__}.{module}"), name)(
            launch, host
        )
    except ModuleNotFoundError as error:
        if kind in _CONVENTIONS and (extra := missing_extra(error)):  # a script's own traceback
            host.report(error)
            raise extra from None
        raise missing_extra(error) or error from None
    return runtime

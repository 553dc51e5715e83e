"""What inference scripts import from SageMaker's containers. See `provide` for the real names."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from modelport.compat.sagemaker import containers, errors, hugging_face, toolkit, trees
from modelport.content import media_types

_TYPES = {
    "JSON": media_types.JSON,
    "CSV": media_types.CSV,
    "NPY": media_types.NPY,
    "NPZ": media_types.NPZ,
    "OCTET_STREAM": "application/octet-stream",
    "ANY": "*/*",
    "UTF8_TYPES": [media_types.JSON, media_types.CSV],
}
# A script often is the training script too, or a container's entry point, and imports these.
_ONLY_IMPORTED = {
    "sagemaker_containers": "entry_point",
    "sagemaker_containers.beta.framework": "entry_point modules server transformer",
    "sagemaker_inference": "default_handler_service model_server transformer",
    "sagemaker_xgboost_container": "callback checkpointing data_utils distributed",
}


def provide(model_dir: str, code_dir: str) -> None:
    """Make the packages importable, in front of any that are installed."""
    folders = {"model_dir": model_dir, "code_dir": code_dir, "base_dir": os.path.dirname(model_dir)}
    _install("sagemaker_inference.content_types", _TYPES)
    _install("sagemaker_inference.decoder", toolkit.DECODER)
    _install("sagemaker_inference.encoder", toolkit.ENCODER)
    _install("sagemaker_inference.utils", toolkit.UTILS)
    _install("sagemaker_inference.errors", errors.OF_TOOLKIT)
    _install("sagemaker_inference.environment", folders)
    _install("sagemaker_inference.logging", {"get_logger": toolkit.get_logger})
    _install(
        "sagemaker_inference.default_inference_handler",
        {"DefaultInferenceHandler": toolkit.DefaultInferenceHandler},
    )
    for name, members in {
        "content_types": _TYPES,
        "encoders": containers.ENCODERS,
        "errors": errors.OF_CONTAINERS,
        "worker": {"Response": containers.Response},
        "env": folders,
    }.items():
        _install(f"sagemaker_containers._{name}", members)
        _install(f"sagemaker_containers.beta.framework.{name}", members)
    _install("sagemaker_xgboost_container.encoder", trees.ENCODER)
    _install("sagemaker_huggingface_inference_toolkit.decoder_encoder", hugging_face.CODERS)
    _install("sagemaker_huggingface_inference_toolkit.content_types", _TYPES | hugging_face.TYPES)
    _install("mms.service", {"PredictionException": errors.PredictionException})
    for package, names in _ONLY_IMPORTED.items():
        for name in names.split():
            _install(f"{package}.{name}", {"__getattr__": partial(_absent, f"{package}.{name}")})


def _absent(module: str, name: str) -> type:
    """Something to import or to subclass, which says what it is once it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def fail(*_: object, **__: object) -> None:
        raise NotImplementedError(f"modelport has no `{module}.{name}` for serving")

    return type(name, (), {"__init__": fail})


def _install(name: str, members: Mapping[str, Any]) -> None:
    """The module, and the packages that lead to it."""
    if name not in sys.modules:
        sys.modules[name] = module = ModuleType(name)
        module.__path__ = []
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        parent, _, last = name.rpartition(".")
        if parent:
            _install(parent, {last: module})
    vars(sys.modules[name]).update(members)

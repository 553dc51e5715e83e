"""The handler that most others subclass: load a model, and run three steps."""

from __future__ import annotations

import importlib.util
import logging
import os
import tempfile
from abc import ABC
from typing import Any

import torch

from modelport.compat.ts.handler_utils.timer import run_steps, timed
from modelport.compat.ts.input_error import InputError
from modelport.compat.ts.utils.util import (
    check_valid_pt2_backend,
    list_classes_from_module,
    load_label_mapping,
)

logger = logging.getLogger(__name__)

PROFILER_AVAILABLE = PT2_AVAILABLE = PT230_AVAILABLE = True
XLA_AVAILABLE = IPEX_AVAILABLE = False
ONNX_AVAILABLE = importlib.util.find_spec("onnxruntime") is not None

if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
    torch.set_float32_matmul_precision("high")  # as TorchServe, or the results would differ


def setup_ort_session(model_pt_path: str, map_location: str | None, gpu: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    cuda = [("CUDAExecutionProvider", {"device_id": gpu})] if map_location == "cuda" else []
    return onnxruntime.InferenceSession(model_pt_path, options, [*cuda, "CPUExecutionProvider"])


class BaseHandler(ABC):  # noqa: B024
    """A handler that loads a PyTorch model, and runs `preprocess`, `inference`, `postprocess`."""

    # On the class, since many subclasses have an `__init__` that does not call this one.
    model: Any = None
    mapping: Any = None
    device: Any = None
    map_location: Any = None
    context: Any = None
    manifest: Any = None
    model_pt_path: Any = None
    initialized = False
    explain = False
    target = 0

    def __init__(self) -> None:
        self.profiler_args: dict[str, Any] = {}

    def initialize(self, context: Any) -> None:
        self.manifest = context.manifest
        self.model_yaml_config = getattr(context, "model_yaml_config", None) or {}
        folder, gpu = context.system_properties["model_dir"], context.system_properties["gpu_id"]
        self.map_location = "cuda" if gpu is not None and torch.cuda.is_available() else "cpu"
        self.device = torch.device(f"cuda:{gpu}" if self.map_location == "cuda" else "cpu")
        about = (self.manifest or {}).get("model", {})
        file = about.get("serializedFile")
        self.model_pt_path = os.path.join(folder, file) if file else None
        if about.get("modelFile"):
            self.model = self._load_pickled_model(folder, about["modelFile"], self.model_pt_path)
            self.model.to(self.device)
            self.model.eval()
        else:
            self.model = _load_serialized_model(self, self.model_pt_path or "")
        if (options := _compile_options(self.model_yaml_config.get("pt2"))) is not None:
            try:
                self.model = torch.compile(self.model, **options)
            except Exception as error:
                logger.warning("The model runs uncompiled, as torch.compile failed: %s", error)
            else:
                shown = ", ".join(f"{k} {v}" for k, v in options.items())
                logger.info("Compiled model with %s", shown)
        self.mapping = load_label_mapping(os.path.join(folder, "index_to_name.json"))
        self.initialized = True

    def handle(self, data: Any, context: Any) -> Any:
        return run_steps(
            self, data, context, lambda x: self.postprocess(self.inference(self.preprocess(x)))
        )

    @timed
    def preprocess(self, data: Any) -> Any:
        return torch.as_tensor(data, device=self.device)

    @timed
    def inference(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.model, "get_inputs") and not callable(self.model):
            return _run_session(self.model, data)
        with torch.inference_mode():
            return self.model(data.to(self.device), *args, **kwargs)

    @timed
    def postprocess(self, data: Any) -> Any:
        return data.tolist()

    def explain_handle(self, data_preprocess: Any, raw_data: Any) -> Any:
        row = raw_data[0] if isinstance(raw_data[0], dict) else {}
        if not hasattr(self, "get_insights"):
            raise InputError("the handler has no `get_insights`, and so cannot explain")
        raw = row.get("data") or row.get("body")
        return self.get_insights(data_preprocess, raw, row.get("target") or 0)

    def describe_handle(self) -> Any:
        return None

    def get_device(self) -> Any:
        return self.device

    # Subclasses call and override these too, so they keep TorchServe's names.

    def _is_explain(self) -> bool:
        header = self.context and self.context.get_request_header(0, "explain")
        self.explain = bool(header == "True")
        return self.explain

    def _is_describe(self) -> bool:
        return bool(self.context) and self.context.get_request_header(0, "describe") == "True"

    def _load_torchscript_model(self, model_pt_path: str) -> Any:
        return torch.jit.load(model_pt_path, map_location=self.device)

    def _load_pickled_model(self, model_dir: str, model_file: str, model_pt_path: Any) -> Any:
        if not os.path.isfile(os.path.join(model_dir, model_file)):
            raise FileNotFoundError(f"the archive lacks its model file, {model_file}")
        classes = list_classes_from_module(importlib.import_module(model_file.partition(".")[0]))
        if len(classes) != 1:
            names = [cls.__name__ for cls in classes]
            raise ValueError(f"{model_file} defines the classes {names}; expected just one")
        model = classes[0]()
        if model_pt_path:
            model.load_state_dict(torch.load(model_pt_path, map_location=self.device))
        return model

    def _use_torch_export_aot_compile(self) -> bool:
        pt2 = getattr(self, "model_yaml_config", {}).get("pt2")
        export = pt2.get("export") if isinstance(pt2, dict) else None
        return isinstance(export, dict) and export.get("aot_compile") is True

    def _load_torch_export_aot_compile(self, model_so_path: str) -> Any:
        if self.map_location == "cuda":
            torch.cuda.set_device(self.device)
        return importlib.import_module("torch._export").aot_load(model_so_path, self.map_location)

    def _infer_with_profiler(self, data: Any) -> tuple[Any, Any]:
        folder = os.path.join(tempfile.gettempdir(), "pytorch_profiler", self.context.model_name)
        options = {
            "on_trace_ready": torch.profiler.tensorboard_trace_handler(folder),
            **(getattr(self, "profiler_args", None) or {"record_shapes": True}),
        }
        steps = {"inference": self.inference, "postprocess": self.postprocess}
        if self._is_explain():
            steps = {"explain": lambda ready: self.explain_handle(ready, data)}  # type: ignore[dict-item]
        value = data
        with torch.profiler.profile(**options) as profile:
            for name, step in {"preprocess": self.preprocess, **steps}.items():
                with torch.profiler.record_function(name):
                    value = step(value)
        return value, profile


def _load_serialized_model(handler: BaseHandler, path: str) -> Any:
    if path.endswith(".pt"):
        model = handler._load_torchscript_model(path)
        model.eval()
        return model
    if path.endswith(".onnx"):
        return setup_ort_session(path, handler.map_location, handler.device.index or 0)
    if path.endswith(".so") and handler._use_torch_export_aot_compile():
        return handler._load_torch_export_aot_compile(path)
    raise RuntimeError(
        f"its serialized file is `{os.path.basename(path)}`; with no model file, expected "
        "TorchScript in a .pt, an .onnx, or a .so with `pt2: {export: {aot_compile: true}}`"
    )


def _run_session(session: Any, data: Any) -> Any:
    """Run an ONNX model. TorchServe leaves this to a subclass, so its own handlers cannot."""
    outputs = session.run(None, {session.get_inputs()[0].name: data.cpu().numpy()})
    return torch.from_numpy(outputs[0])


def _compile_options(pt2: Any) -> dict[str, Any] | None:
    """Read `pt2`: a backend's name, options, or those under `compile`. None if it is off."""
    if isinstance(pt2, str):
        pt2 = {"backend": pt2}
    if pt2 is None or (isinstance(pt2, dict) and "export" in pt2 and "compile" not in pt2):
        return None
    if not isinstance(pt2, dict) or not isinstance(pt2.get("compile", {}), dict):
        raise ValueError(f"`pt2` is {pt2!r}; expected `compile:` with `enable: true` under it")
    options = dict(pt2.get("compile", pt2))
    enabled = options.pop("enable", "compile" not in pt2)
    if enabled is not True or not check_valid_pt2_backend(options.get("backend", "inductor")):
        return None
    return options

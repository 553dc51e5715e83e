"""ONNX models, on ONNX Runtime."""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from modelport.core.errors import ServingError, SetupError
from modelport.core.runtime import Host, InputUse, LaunchConfig
from modelport.core.spec import ModelSpec, Signature, TensorSpec
from modelport.core.tensor import BF16, Array, Shape
from modelport.runtimes import onnx_file
from modelport.runtimes.arrays import ArrayRuntime, decode_text
from modelport.runtimes.batches import Arrays
from modelport.runtimes.independence import onnx_graph, probe, tree_samples, verdict
from modelport.runtimes.support import Options, on_gpu, reading

_DATATYPES = {
    **{f"tensor(int{n})": f"INT{n}" for n in (8, 16, 32, 64)},
    **{f"tensor(uint{n})": f"UINT{n}" for n in (8, 16, 32, 64)},
    "tensor(bool)": "BOOL",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(bfloat16)": "BF16",
    "tensor(string)": "BYTES",
}
_ONNX_BF16 = 16  # TensorProto.BFLOAT16
# Converters from scikit-learn give class scores as a list of dicts. We serve it as a matrix.
_SCORES = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")
# By Triton's `optimization.graph.level`.
_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_CUDA = "CUDAExecutionProvider"


class OnnxRuntime(ArrayRuntime):
    """An ONNX model in one session, on the CPU or a GPU."""

    input_use = InputUse.READS

    def __init__(self, launch: LaunchConfig, host: Host) -> None:
        providers: list[Any] = ["CPUExecutionProvider"]
        remedy = "this onnxruntime has no CUDA support; install onnxruntime-gpu in its place"
        gpu = on_gpu(launch, host, _CUDA in ort.get_available_providers(), remedy)
        if gpu:
            if hasattr(ort, "preload_dlls"):  # it then finds the CUDA libraries that pip brought
                ort.preload_dlls()
            providers.insert(0, (_CUDA, {"device_id": launch.gpu}))
        options = _session_options(launch, Options(launch, host))
        path = launch.path
        if os.path.isdir(path):  # Triton's layout for a model with its weights in other files
            path = os.path.join(path, "model.onnx")
        self._path = path
        with reading(path, "an ONNX model"):
            self._session = ort.InferenceSession(path, options, providers=providers)
        if gpu and _CUDA not in self._session.get_providers():  # it falls back by itself
            gpu = on_gpu(launch, host, False, "onnxruntime could not start CUDA")
        self._host, self._gpu = host, launch.gpu if gpu else None
        self._session.disable_fallback()
        self._inputs = [_describe(arg) for arg in self._session.get_inputs()]
        self._inputs += [
            replace(_describe(arg), optional=True)
            for arg in self._session.get_overridable_initializers()
            if not launch.bare and arg.name in {item["name"] for item in launch.config["input"]}
        ]
        self._outputs = []
        for arg in self._session.get_outputs():
            try:
                self._outputs.append(_describe(arg))
            except SetupError as error:
                host.log(logging.WARNING, f"an output is left out: {error}")
        if not self._outputs:
            raise SetupError("none of its outputs is a tensor")
        shapeless = any(t.dims is None for t in self._inputs + self._outputs)
        self._scalars = _scalars(path) if shapeless else set()
        self._scalar_shapes: dict[str, Shape] = {}  # that outputs with no dimensions are given
        if not launch.bare:  # Triton completes a scalar's config with `dims: [1]`
            tensors = (*launch.config["input"], *launch.config["output"])
            undescribed = self._scalars - {item["name"] for item in tensors if item["dims"]}
            for side in (self._inputs, self._outputs):
                side[:] = [replace(t, dims=(1,)) if t.name in undescribed else t for t in side]
        self._names = [tensor.name for tensor in self._outputs]
        self._text = [tensor.name for tensor in self._inputs if tensor.datatype == "BYTES"]
        self._bf16 = any(t.datatype == "BF16" for t in self._inputs + self._outputs)

    def signature(self, trial: bool) -> Signature:
        signature = Signature(tuple(self._inputs), tuple(self._outputs))
        if not trial:
            return signature
        args = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        names = {tensor.name for tensor in self._inputs}
        shapes = {arg.name: arg.shape for arg in args if arg.name in names}
        check = partial(onnx_graph.check, self._path, shapes, self._names)
        return verdict.decide(signature, "its graph shows", check, self._probe)

    def _probe(self) -> None:
        try:
            probe.check(self.predict, self._inputs)
        except verdict.ConstantError:
            widths = {t.name: t.dims[1] for t in self._inputs if t.dims and len(t.dims) == 2}
            fixed = {name: width for name, width in widths.items() if width > 0}
            if (leaves := tree_samples.onnx_leaves(self._path, fixed)) is None:
                raise
            samples = tree_samples.TreeSamples(leaves)
            probe.check(self.predict, self._inputs, (tree_samples.ROWS,), samples)

    def start(self, spec: ModelSpec) -> None:
        super().start(spec)
        self._names = list(spec.outputs or self._names)
        tensors = (*(spec.inputs or {}).values(), *(spec.outputs or {}).values())
        for tensor in () if spec.bare else tensors:
            dims = tensor.dims if tensor.reshape is None else tensor.reshape
            if dims is not None and set(dims) <= {1, -1}:
                self._scalar_shapes[tensor.name] = (1,) * (spec.batched + len(dims))
            elif dims is not None and tensor.name in self._scalars:
                raise SetupError(
                    f"`{tensor.name}` has dims {list(dims)} in the config, and is a scalar in the "
                    "model; write `dims: [1]`"
                )
        if self._gpu is not None and not (self._text or self._bf16 or self._scalars):
            self.overlap_copies(self._host, partial(upload, "cuda", self._gpu))

    def predict(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        names = wanted or self._names
        if self._text:
            inputs = {k: decode_text(k, v) if k in self._text else v for k, v in inputs.items()}
        if self._scalars:
            inputs = {k: _as_scalar(k, v) if k in self._scalars else v for k, v in inputs.items()}
        run = self._run_bf16 if self._bf16 else self._session.run
        try:
            results = run(names, inputs)
        except InvalidArgument as error:  # a token id past the vocabulary, for one
            raise ServingError(str(error)) from None
        return {name: self._as_output(name, result) for name, result in zip(names, results)}

    def _as_output(self, name: str, result: Any) -> Array:
        array = _score_matrix(result) if isinstance(result, list) else result
        return array if array.ndim else array.reshape(self._scalar_shapes.get(name, ()))

    def _run_bf16(self, names: Sequence[str], inputs: Arrays) -> list[Array]:
        """Run with BF16 tensors. The session's `run` goes through numpy's types, which lack it."""
        feed = {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BF16)
            if array.dtype == BF16
            else ort.OrtValue.ortvalue_from_numpy(array)
            for name, array in inputs.items()
        }
        results = []
        for value in self._session.run_with_ort_values(names, feed):
            if value.data_type() == "tensor(bfloat16)":
                data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
                results.append(np.frombuffer(data, BF16).reshape(value.shape()))
            else:
                results.append(value.numpy())
        return results


def upload(device: str, number: int, inputs: Arrays) -> Arrays:
    """Copy inputs to a device. onnxruntime offers no pinned memory, so the driver stages them."""
    return {k: ort.OrtValue.ortvalue_from_numpy(v, device, number) for k, v in inputs.items()}


def _session_options(launch: LaunchConfig, config: Options) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors come as exceptions, and are logged with the model
    options.intra_op_num_threads = config.integer("intra_op_thread_count", 0) or launch.threads
    options.inter_op_num_threads = config.integer("inter_op_thread_count", 0)
    if config.integer("execution_mode", 0):
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.enable_cpu_mem_arena = config.flag("enable_mem_arena", True)
    options.enable_mem_pattern = config.flag("enable_mem_pattern", True)
    # Idle threads that spin would take the cores from the server process.
    for key in ("session.intra_op.allow_spinning", "session.inter_op.allow_spinning"):
        options.add_session_config_entry(key, config.text(key, "0"))
    level = launch.config.get("optimization", {}).get("graph", {}).get("level", 0)
    if level in _LEVELS:
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, _LEVELS[level])
    for library in launch.config.get("model_operations", {}).get("op_library_filename", ()):
        with reading(library, "a library of ONNX operators"):
            options.register_custom_ops_library(library)
    config.warn_of_the_rest()
    return options


def _describe(arg: Any) -> TensorSpec:
    if arg.type in _SCORES:
        return TensorSpec(arg.name, "FP32", (-1, -1))
    if arg.type not in _DATATYPES:
        raise SetupError(f"`{arg.name}` has ONNX type {arg.type}, which the protocol cannot carry")
    dims = tuple(dim if isinstance(dim, int) and dim >= 0 else -1 for dim in arg.shape)
    # onnxruntime reports a scalar and an unknown rank alike, as [].
    return TensorSpec(arg.name, _DATATYPES[arg.type], dims or None)


def _scalars(path: str) -> set[str]:
    """Return the scalars' names from the file: onnxruntime cannot tell them from any rank."""
    try:
        return onnx_file.read(path)[0].scalars()
    except (ValueError, LookupError, TypeError):  # the .ort format
        return set()


def _as_scalar(name: str, array: Array) -> Array:
    """Check for one value: onnxruntime would take any shape, and compute something else."""
    if array.size != 1:
        raise ServingError(
            f"input `{name}` has shape {list(array.shape)}; expected one value, as it is a scalar"
        )
    return array.reshape(())


def _score_matrix(rows: list[dict[Any, float]]) -> Array:
    """One column for each class, in the order of the sorted labels."""
    labels = sorted(rows[0]) if rows else []
    matrix = np.array([[row[label] for label in labels] for row in rows], np.float32)
    return matrix.reshape(len(rows), len(labels))

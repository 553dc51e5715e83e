"""The models and requests. Every server gets the same repository and the same bytes."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc.service_pb2 import ModelInferRequest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MODEL_PY = """\
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        rows = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
        x = rows[0] if len(rows) == 1 else np.concatenate(rows)
        y = {expression}
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("y", y[i : i + 1])])
            for i in range(len(rows))
        ]
"""


@dataclass(frozen=True)
class Workload:
    """`batch` and `instances` are the best settings known for Triton; both servers get them."""

    model: str  # echo, mean or minilm
    connections: int
    batch: int
    instances: int = 1
    wire: str = "json"  # or binary, or grpc
    path = "/v2/models/m/infer"

    def input(self) -> NDArray[Any]:
        random = np.random.default_rng(0)
        if self.model == "minilm":
            return random.integers(1000, 20000, (1, 32))
        return random.random((1, 16) if self.model == "echo" else (1, 3, 224, 224), np.float32)

    def answer(self) -> NDArray[Any]:
        x = self.input()
        if self.model == "minilm":
            return minilm_session().run(None, {"x": x})[0]
        return x if self.model == "echo" else x.mean().reshape(1, 1)

    def request(self) -> tuple[bytes, dict[str, str]]:
        x = self.input()
        tensor: dict[str, Any] = {"name": "x", "shape": x.shape, "datatype": _datatype(x)}
        if self.wire == "grpc":
            message = ModelInferRequest(
                model_name="m", inputs=[tensor], raw_input_contents=[x.tobytes()]
            )
            return message.SerializeToString(), {
                "content-type": "application/grpc",
                "te": "trailers",
            }
        if self.wire == "binary":
            tensor["parameters"] = {"binary_data_size": x.nbytes}
        else:  # each number with the fewest digits that keep its value
            tensor["data"] = [json.loads(str(value)) for value in x.flat]
        head = json.dumps({"inputs": [tensor]}, separators=(",", ":")).encode()
        if self.wire == "binary":
            return head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}
        return head, {"Content-Type": "application/json"}

    def write_repository(self, repository: Path) -> None:
        x, y, version = self.input(), self.answer(), repository / "m" / "1"
        version.mkdir(parents=True)
        config = [
            f"max_batch_size: {self.batch}",
            f'input {{ name: "x" data_type: TYPE_{_datatype(x)} dims: {list(x.shape[1:])} }}',
            f'output {{ name: "y" data_type: TYPE_FP32 dims: {list(y.shape[1:])} }}',
            f"instance_group {{ count: {self.instances} kind: KIND_CPU }}",
            "dynamic_batching {}" if self.batch > 1 else "",
        ]
        if self.model == "minilm":
            config.append('backend: "onnxruntime"')
            (version / "model.onnx").write_bytes(minilm())
        else:
            config.append('backend: "python"')
            mean = "x.reshape(len(x), -1).mean(axis=1, keepdims=True)"
            source = MODEL_PY.format(expression="x" if self.model == "echo" else mean)
            (version / "model.py").write_text(source)
        (version.parent / "config.pbtxt").write_text("\n".join(config))


CORES = len(os.sched_getaffinity(0))
WORKLOADS = {
    "w1": Workload("echo", connections=64, batch=32),
    "w1-c1": Workload("echo", connections=1, batch=1),
    "w2": Workload("echo", connections=64, batch=32, instances=2, wire="grpc"),
    "w2-c1": Workload("echo", connections=1, batch=1, wire="grpc"),
    "w3-binary": Workload("mean", connections=8, batch=8, wire="binary"),
    "w3-grpc": Workload("mean", connections=8, batch=1, instances=2, wire="grpc"),
    "w3-json": Workload("mean", connections=8, batch=1),
    "w5": Workload("minilm", connections=16 * CORES, batch=16, instances=CORES),
}


def _datatype(array: NDArray[Any]) -> str:
    return "FP32" if array.dtype == np.float32 else "INT64"


def minilm() -> bytes:
    """all-MiniLM-L6-v2, with its masks and mean pooling inside: token ids in, 384 floats out."""
    import onnx
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto, helper, numpy_helper

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    graph = model.graph
    first = [
        helper.make_node("Identity", ["x"], ["input_ids"]),
        helper.make_node("Shape", ["x"], ["x_shape"]),
    ]
    for name, fill in (("attention_mask", 1), ("token_type_ids", 0)):
        value = numpy_helper.from_array(np.array([fill], np.int64))
        first.append(helper.make_node("ConstantOfShape", ["x_shape"], [name], value=value))
    for node in reversed(first):
        graph.node.insert(0, node)
    graph.node.append(
        helper.make_node("ReduceMean", ["last_hidden_state"], ["y"], axes=[1], keepdims=0)
    )
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.INT64, ["rows", 32]))
    graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 384]))
    return model.SerializeToString()


def minilm_session() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(minilm(), options, providers=["CPUExecutionProvider"])

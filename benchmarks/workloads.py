"""The models and requests. Run by itself, it downloads the one model that needs that."""

import os
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tritonclient.grpc.service_pb2 import ModelInferRequest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

APPS = Path(__file__).absolute().with_name("apps")


@dataclass(frozen=True)
class Workload:
    """`batch` and `instances` are the best known for Triton; `peers.py` has the others'."""

    model: str  # echo, mean, mlp or minilm
    connections: int
    batch: int
    instances: int = 1
    wire: str = "json"  # or binary, grpc or tritonclient
    path: str = "/v2/models/m/infer"
    form: str = "v2"  # or plain, for a peer with no protocol for tensors; or rows, or instances

    @property
    def is_grpc(self) -> bool:
        return self.wire in ("grpc", "tritonclient")

    def input(self, number: int = 0) -> NDArray[Any]:
        """Each request has its own values. Where vectors are batched, a quarter have two rows."""
        random = np.random.default_rng(number)
        if self.model == "minilm":
            return random.integers(1000, 20000, (1, 32))
        if self.model == "mean":
            return random.random((1, 3, 224, 224), np.float32)
        rows = 2 if number % 4 == 3 and self.batch > 1 else 1
        return random.random((rows, {"echo": 16, "mlp": 256}[self.model]), np.float32)

    def onnx(self) -> bytes:
        """Empty unless the model is that."""
        return {"mlp": mlp, "minilm": minilm}.get(self.model, bytes)()

    def expected_output(self, number: int = 0) -> NDArray[Any]:
        x = self.input(number)
        if self.onnx():
            return session(self.onnx()).run(None, {"x": x})[0]
        return x if self.model == "echo" else x.mean().reshape(1, 1)

    @cache  # noqa: B019 - a few workloads live as long as the program
    def request(self, number: int) -> tuple[bytes, dict[str, str]]:
        x = self.input(number)
        tensor: dict[str, Any] = {"name": "x", "shape": x.shape, "datatype": _datatype(x)}
        if self.is_grpc:
            fields = {"model_name": "m", "id": str(number), "inputs": [tensor]}
            message = ModelInferRequest(**fields, raw_input_contents=[x.tobytes()])
            return message.SerializeToString(), {}
        untyped = {"Content-Type": "application/octet-stream"}
        if self.wire == "binary" and self.form == "plain":
            return x.tobytes(), untyped
        if self.wire == "binary":
            tensor["parameters"] = {"binary_data_size": x.nbytes}
            head = _json({"id": str(number), "inputs": [tensor]})
            return head + x.tobytes(), untyped | {"Inference-Header-Content-Length": str(len(head))}
        rows = x.reshape(len(x), -1)
        whole = {"id": str(number), "inputs": [tensor | {"data": x.ravel()}]}
        body = _json({"rows": rows, "instances": {"instances": rows}}.get(self.form, whole))
        return body, untyped if self.form == "plain" else {"Content-Type": "application/json"}

    def write_repository(self, repository: Path, native: bool = False, name: str = "m") -> None:
        """If `native`, an ONNX model is served as its file, and otherwise by Python code."""
        x, y, version = self.input(), self.expected_output(), repository / name / "1"
        version.mkdir(parents=True)
        config = [
            f"max_batch_size: {self.batch}",
            f'input {{ name: "x" data_type: TYPE_{_datatype(x)} dims: {list(x.shape[1:])} }}',
            f'output {{ name: "y" data_type: TYPE_FP32 dims: {list(y.shape[1:])} }}',
            f"instance_group {{ count: {self.instances} kind: KIND_CPU }}",
            "dynamic_batching {}" if self.batch > 1 else "",
        ]
        if native and self.onnx():
            config.append('backend: "onnxruntime"')
            config.append('parameters { key: "intra_op_thread_count" value { string_value: "1" } }')
            (version / "model.onnx").write_bytes(self.onnx())
        else:
            config.append('backend: "python"')
            shutil.copy(APPS / "for_triton.py", version / "model.py")
        (version.parent / "config.pbtxt").write_text("\n".join(config))


CORES = len(os.sched_getaffinity(0))
WORKLOADS = {
    "w1": Workload("echo", connections=64, batch=32),
    "w1-c1": Workload("echo", connections=1, batch=1),
    "w2": Workload("echo", connections=64, batch=32, instances=2, wire="grpc"),
    "w2-c1": Workload("echo", connections=1, batch=1, wire="grpc"),
    "w2-client": Workload("echo", connections=64, batch=32, wire="tritonclient"),
    "w3-binary": Workload("mean", connections=8, batch=1, wire="binary"),
    "w3-grpc": Workload("mean", connections=8, batch=1, instances=2, wire="grpc"),
    "w3-json": Workload("mean", connections=8, batch=1),
    "w4": Workload("mlp", connections=64, batch=32, instances=2),
    "w5": Workload("minilm", connections=16 * CORES, batch=16, instances=CORES),
}


def _datatype(array: NDArray[Any]) -> str:
    return "FP32" if array.dtype == np.float32 else "INT64"


def _json(value: object) -> bytes:
    """A float gets the fewest digits that keep it."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


@cache
def mlp() -> bytes:
    """Three dense layers, with 1.3 million random weights."""
    from onnx import TensorProto, helper, numpy_helper

    random, nodes, weights, last = np.random.default_rng(1), [], [], "x"
    for n, (wide, narrow) in enumerate([(256, 1024), (1024, 1024), (1024, 10)]):
        for name, shape in ((f"w{n}", (wide, narrow)), (f"b{n}", (narrow,))):
            values = random.standard_normal(shape, np.float32) / np.float32(wide**0.5)
            weights.append(numpy_helper.from_array(values, name))
        nodes.append(
            helper.make_node("Gemm", [last, f"w{n}", f"b{n}"], [f"g{n}" if n < 2 else "y"])
        )
        if n < 2:
            nodes.append(helper.make_node("Relu", [f"g{n}"], [last := f"r{n}"]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", 256])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 10])
    graph, opset = helper.make_graph(nodes, "mlp", [x], [y], weights), helper.make_opsetid("", 17)
    return helper.make_model(graph, opset_imports=[opset], ir_version=8).SerializeToString()


@cache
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


def session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


if __name__ == "__main__":
    minilm()

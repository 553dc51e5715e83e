"""The workload's model, for peers that need code around it. $WORKLOAD describes it."""

import json
import os

import numpy as np

WORKLOAD = json.loads(os.environ["WORKLOAD"])


def load():
    """A function from a list of arrays to a list of their responses."""
    if WORKLOAD["onnx"]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(WORKLOAD["onnx"], options)

    def model(rows):
        y = x = rows[0] if len(rows) == 1 else np.concatenate(rows)
        if WORKLOAD["onnx"]:
            y = session.run(None, {"x": x})[0]
        elif WORKLOAD["model"] == "mean":
            y = x.reshape(len(x), -1).mean(axis=1, keepdims=True)
        responses, at = [], 0
        for each in rows:
            responses.append(y[at : (at := at + len(each))])
        return responses

    return model


def decode(body):
    """For a peer with no protocol for tensors: v2's JSON, or the bare bytes."""
    import orjson

    if WORKLOAD["wire"] == "binary":
        return np.frombuffer(body, WORKLOAD["dtype"]).reshape(WORKLOAD["shape"])
    (tensor,) = orjson.loads(body)["inputs"]
    return np.array(tensor["data"], WORKLOAD["dtype"]).reshape(tensor["shape"])


def encode(y):
    import orjson

    output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel()}
    return orjson.dumps({"outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)

"""Train the example classifier, and write it to models/iris/1/model.onnx.

The data is Fisher's Iris set, measured by Edgar Anderson, as it ships with scikit-learn.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression


def main() -> None:
    fitted = LogisticRegression(max_iter=1000).fit(*load_iris(return_X_y=True))
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["measurements", "weights", "bias"], ["logits"], transB=1),
            helper.make_node("Softmax", ["logits"], ["species"], axis=1),
        ],
        "iris",
        [helper.make_tensor_value_info("measurements", TensorProto.FLOAT, ["batch", 4])],
        [helper.make_tensor_value_info("species", TensorProto.FLOAT, ["batch", 3])],
        [
            numpy_helper.from_array(fitted.coef_.astype(np.float32), "weights"),
            numpy_helper.from_array(fitted.intercept_.astype(np.float32), "bias"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, Path(__file__).parent / "models/iris/1/model.onnx")


if __name__ == "__main__":
    main()

"""A model for Triton's Python backend, which modelport runs as it is."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            rows = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
            counts = np.array([[len(row[0].split())] for row in rows], np.int32)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("words", counts)]))
        return responses

import triton_python_backend_utils as pb
from compute import load


class TritonPythonModel:
    def initialize(self, args):
        self.model = load()

    def execute(self, requests):
        rows = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", y)]) for y in self.model(rows)]

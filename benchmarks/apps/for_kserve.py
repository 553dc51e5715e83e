import kserve
from compute import load


class Model(kserve.Model):
    async def predict(self, payload, headers=None, response_headers=None):
        (y,) = self.model([payload.inputs[0].as_numpy()])
        output = kserve.InferOutput("y", list(y.shape), "FP32")
        output.set_data_from_numpy(y, binary_data=payload.from_grpc)
        return kserve.InferResponse(payload.id or "0", self.name, [output])


if __name__ == "__main__":
    served = Model("m")
    served.model, served.ready = load(), True
    kserve.ModelServer().start([served])

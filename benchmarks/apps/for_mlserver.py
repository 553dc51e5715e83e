import mlserver
from compute import load
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(mlserver.MLModel):
    async def load(self):
        self.model = load()
        return True

    async def predict(self, payload):
        (y,) = self.model([NumpyCodec.decode_input(payload.inputs[0])])
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])

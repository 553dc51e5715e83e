"""Call a server with MLServer's own codecs, over HTTP and gRPC, and print what they decode.

It runs in .venv/mlserver, since that package's pins conflict with ours.
"""

import json
import sys
import urllib.request
from datetime import datetime

import grpc
import numpy as np
import pandas as pd
from mlserver.codecs import DatetimeCodec, NumpyCodec, NumpyRequestCodec, PandasCodec, StringCodec
from mlserver.grpc.converters import ModelInferRequestConverter, ModelInferResponseConverter
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub
from mlserver.types import InferenceRequest, InferenceResponse, RequestInput, RequestOutput

url, address = sys.argv[1:]
stub = GRPCInferenceServiceStub(grpc.insecure_channel(address))


def over_http(model, request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = request.model_dump_json().encode()
    with opener.open(f"{url}/v2/models/{model}/infer", body) as response:
        return InferenceResponse.model_validate_json(response.read())


def over_grpc(model, request):
    message = ModelInferRequestConverter.from_types(request, model)
    return ModelInferResponseConverter.to_types(stub.ModelInfer(message))


def results(call):
    matrix = NumpyRequestCodec.encode_request(np.array([[0.5, 1.0], [-2.0, 0.0]]))
    matrix.outputs = [RequestOutput(name="predict_proba")]
    chances = call("sklearn", matrix)
    frame = pd.DataFrame({"size": [1.5, 3.0], "kind": pd.Series(["a", "b"], dtype=object)})
    when = DatetimeCodec.encode_input("when", [datetime(2024, 2, 29), datetime(2020, 1, 1, 12)])
    words = StringCodec.encode_input("words", ["é", "b"])
    weights = NumpyCodec.encode_input("weights", np.array([[2], [3]]))
    typed = call("typed", InferenceRequest(id="mine", inputs=[words, when, weights]))
    text = RequestInput(name="text", datatype="BYTES", shape=[5], data=[b"hello"])
    echo = call("echo", InferenceRequest(inputs=[text])).outputs[0]
    return {
        "chances": NumpyRequestCodec.decode_response(chances).tolist(),
        "about": [chances.model_version, chances.outputs[0].parameters.content_type],
        "frame": NumpyRequestCodec.decode_response(
            call("pipeline", PandasCodec.encode_request(frame))
        ).tolist(),
        "dates": NumpyRequestCodec.decode_response(
            call("years", InferenceRequest(inputs=[when]))
        ).tolist(),
        "typed": [
            typed.id,
            StringCodec.decode_output(typed.outputs[0]),
            typed.outputs[0].parameters.content_type,
        ],
        "echo": [echo.shape, StringCodec.decode_output(echo)],
    }


print(json.dumps({"http": results(over_http), "grpc": results(over_grpc)}))

from typing import Annotated

import litserve
from compute import WORKLOAD, decode, encode, load
from fastapi import Body, Response


class Model(litserve.LitAPI):
    def setup(self, device):
        self.model = load()

    def decode_request(self, request: Annotated[bytes, Body()]):
        return decode(request)

    def batch(self, inputs):
        return inputs

    def predict(self, x):
        return self.model(x) if WORKLOAD["batch"] > 1 else self.model([x])[0]

    def encode_response(self, output):
        return Response(encode(output), media_type="application/json")


if __name__ == "__main__":
    api = Model(max_batch_size=WORKLOAD["batch"], batch_timeout=0.001 * (WORKLOAD["batch"] > 1))
    litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKLOAD["instances"]).run(
        host="127.0.0.1",
        port=WORKLOAD["port"],
        num_api_servers=2 if WORKLOAD["connections"] > 1 else 1,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
    )

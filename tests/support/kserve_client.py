"""Call a server with KServe's own clients, and print what they gave as JSON.

It runs in an environment of its own: `kserve` pins older pandas and psutil than we test with, and
its protobuf messages have the names of tritonclient's.
"""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages


def request(binary):
    numbers, words = InferInput("x", [2, 2], "INT64"), InferInput("text", [1], "BYTES")
    numbers.set_data_from_numpy(np.array([[1, 2], [3, 4]]), binary)
    words.set_data_from_numpy(np.array([b"abc"], object), binary)
    return InferRequest("m", [numbers, words], "r1")


def shown(response):
    def plain(value):
        return value.decode() if isinstance(value, bytes) else value

    return {
        "id": response.id,
        **{t.name: list(map(plain, t.as_numpy().tolist())) for t in response.outputs},
    }


async def v1(url):
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        body = {"instances": [1, {"data": "é"}]}
        return {
            "live": await client.is_server_live(url),
            "ready": await client.is_model_ready(url, "m"),
            "predict": await client.infer(url, body, "m"),
            "explain": await client.explain(url, "m", body),
        }


async def v2(url):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        return {
            "up": [await client.is_server_live(url), await client.is_server_ready(url)],
            "ready": [await client.is_model_ready(url, name) for name in ("m", "absent")],
            "json": shown(await client.infer(url, request(False), "m")),
            "binary": shown(await client.infer(url, request(True), "m")),
        }


async def grpc(address):
    async with InferenceGRPCClient(address) as client:
        stub = client._client_stub
        return {
            "up": [await client.is_server_live(), await client.is_server_ready()],
            "typed": shown(await client.infer(request(False))),
            "raw": shown(await client.infer(request(True))),
            "name": (await stub.ModelMetadata(messages.ModelMetadataRequest(name="m"))).name,
            "changes": [
                (
                    await stub.RepositoryModelUnload(
                        messages.RepositoryModelUnloadRequest(model_name="m")
                    )
                ).isUnloaded,
                await client.is_model_ready("m"),
                (
                    await stub.RepositoryModelLoad(
                        messages.RepositoryModelLoadRequest(model_name="m")
                    )
                ).isLoaded,
                await client.is_model_ready("m"),
            ],
        }


print(json.dumps(asyncio.run(globals()[sys.argv[1]](sys.argv[2]))))

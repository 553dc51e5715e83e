"""System shared memory, through the real clients."""

import os
import uuid

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import shared_memory

from harness import Server, error, failure, ints, python_model, times

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs Linux")


@pytest.fixture(scope="module")
def server(folder):
    with Server(python_model(folder, "double", times(2)), "--allow-client-shm=true") as running:
        yield running


@pytest.fixture
def key():
    return f"/modelport-test-{uuid.uuid4().hex}"


@pytest.fixture
def memory(key):
    """64 integers, from 0 up."""
    handle = shared_memory.create_shared_memory_region("any", key, 256)
    shared_memory.set_shared_memory_region(handle, [np.arange(64, dtype=np.int32)])
    yield handle
    shared_memory.destroy_shared_memory_region(handle)


@pytest.fixture(params=[triton_http, triton_grpc], ids=["http", "grpc"])
def api(request):
    return request.param


@pytest.fixture
def client(server, api, key, memory):
    """Region `r` is the memory from its third integer on."""
    with server.client() if api is triton_http else server.grpc() as opened:
        opened.register_system_shared_memory("r", key, 248, offset=8)
        yield opened
        opened.unregister_system_shared_memory()


def infer(api, client, source=("r", 12, 4), target=("r", 12, 100), **options):
    x = api.InferInput("X", [3], "INT32")
    y = api.InferRequestedOutput("Y")
    x.set_shared_memory(*source) if source else x.set_data_from_numpy(ints(7, 8, 9))
    if target:
        y.set_shared_memory(*target)
    return client.infer("double", [x], outputs=[y], **options)


def written(memory):
    return shared_memory.get_contents_as_numpy(memory, np.int32, [5], offset=104).tolist()


def test_inputs_and_outputs_at_their_offsets(api, client, memory):
    assert infer(api, client, target=None).as_numpy("Y").tolist() == [6, 8, 10]
    assert infer(api, client).get_output("Y") is not None
    assert written(memory) == [26, 6, 8, 10, 30]
    infer(api, client, source=None)
    assert written(memory) == [26, 14, 16, 18, 30]


def test_both_protocols_see_the_same_regions(server, client, key):
    row = {"name": "r", "key": key, "offset": 8, "byte_size": 248}
    assert server.get("systemsharedmemory/status") == [row]
    with server.grpc() as other:
        assert other.get_system_shared_memory_status("r").regions["r"].key == key
        assert not other.get_cuda_shared_memory_status().regions
        other.unregister_cuda_shared_memory()
        assert "not supported" in failure(other.register_cuda_shared_memory, "c", b"", 0, 1)
    client.unregister_system_shared_memory("r")
    assert "no shared memory region `r`" in failure(client.get_system_shared_memory_status, "r")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": ("other", 12)}, "input `X`: there is no shared memory region `other`"),
        ({"source": ("r", 8)}, "has 8 bytes of binary data; expected 12"),
        ({"source": ("r", 12, 240)}, "has 248 bytes; expected at least 252"),
        ({"target": ("r", 12, 2**62)}, "output `Y`: shared memory region `r` has 248 bytes"),
        ({"target": ("r", 8, 100)}, "output `Y` has 12 bytes, and its shared memory has 8"),
    ],
    ids=["unknown", "short", "past the end", "far past the end", "too small"],
)
def test_a_request_that_does_not_fit_writes_nothing(api, client, memory, options, message):
    assert message in failure(infer, api, client, **options)
    assert written(memory) == [26, 27, 28, 29, 30]


def test_regions_that_cannot_be_registered(client, key):
    def register_error(*arguments):
        return failure(client.register_system_shared_memory, *arguments)

    assert "registered already" in register_error("r", key, 4)
    assert "has 256 bytes; expected at least 257" in register_error("s", key, 250, 7)
    assert "cannot be opened: No such file" in register_error("s", key + "x", 4)
    assert "expected a name such as" in register_error("s", "/../shm" + key, 4)


def test_a_region_may_go_while_a_request_uses_it(server, client, memory, gate, pool):
    def held():
        with server.grpc() as grpc_client:
            return infer(triton_grpc, grpc_client, parameters={"gate": gate.name})

    future = pool.submit(held)
    gate.wait_until_reached()
    client.unregister_system_shared_memory("r")
    gate.open()
    future.result()
    assert written(memory) == [26, 6, 8, 10, 30]


def test_memory_that_shrinks_is_an_error_and_no_crash(api, client, key):
    os.truncate(f"/dev/shm{key}", 0)
    assert "has shrunk" in failure(infer, api, client)


def test_it_is_off_unless_asked_for(folder, server, key, memory):
    with Server(folder / "double") as plain, plain.grpc() as client:
        client.unregister_system_shared_memory()
        errors = [
            failure(client.register_system_shared_memory, "r", key, 4),
            failure(infer, triton_grpc, client),
            error(
                plain.web.post(
                    "/v2/systemsharedmemory/region/r/register", json={"key": key, "byte_size": 4}
                )
            ),
        ]
        assert all("--allow-client-shm=true" in text for text in errors)
        assert "system_shared_memory" not in plain.web.get("/v2").json()["extensions"]

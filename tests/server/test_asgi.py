"""The ASGI app inside another app. The protocol's own tests run on it too; see `door`."""

import asyncio
import contextlib
import socket
import threading

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import modelport
from harness import error, outputs, python_model, tensor, wait_for

BODY = {"inputs": [tensor("X", "INT32", [4])]}


@pytest.fixture(scope="module")
def model(folder):
    return python_model(folder, "a b")


@contextlib.contextmanager
def hosted(app):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        host = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=host.run, args=([listening],))
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        thread.start()
        try:
            wait_for(lambda: host.started)
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as web:
                yield web
        finally:
            host.should_exit = True
            thread.join()


def test_its_lifespan_starts_and_stops_a_server(model):
    server = modelport.Server(model)
    with hosted(server.asgi()) as web:
        assert outputs(web.post("/v2/models/a%20b/infer?x=1", json=BODY)) == {"Y": [4]}
        assert "nv_inference_count{" in web.get("/metrics").text
        assert web.head("/v2").content == b""
    assert not server.is_live()


def test_mounted_in_another_app_with_management_off_unless_asked(model):
    server = modelport.Server(model, model_control_mode="explicit")
    mounts = [
        Mount("/ml", server.asgi()),
        Mount("/admin", server.asgi(allow_remote_management=True)),
    ]
    with hosted(Starlette(routes=mounts)) as web:
        assert "has not started" in error(web.get("/ml/v2/health/live"), 503)
        with server:
            load = "/v2/repository/models/a%20b/load"
            assert "--allow-remote-management" in error(web.post("/ml" + load), 403)
            assert web.post("/admin" + load).status_code == 200
            assert outputs(web.post("/ml/v2/models/a%20b/infer", json=BODY)) == {"Y": [4]}
        assert "has stopped" in error(web.get("/ml/v2/health/live"), 503)


def test_with_no_socket_at_all(model):
    async def ask():
        async with modelport.Server(model) as server:
            transport = httpx.ASGITransport(server.asgi())
            async with httpx.AsyncClient(transport=transport, base_url="http://a") as web:
                return await web.post("/v2/models/a b/infer", json=BODY)

    assert outputs(asyncio.run(ask())) == {"Y": [4]}

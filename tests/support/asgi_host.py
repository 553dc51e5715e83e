"""Run the ASGI app under uvicorn: `python asgi_host.py PATH ... [--http-max-input-size N]`."""

import argparse
import socket

import uvicorn

import modelport

parser = argparse.ArgumentParser()
parser.add_argument("paths", nargs="+")
parser.add_argument("--http-max-input-size", type=int, default=2**28)
given = parser.parse_args()

with modelport.Server(*given.paths) as server, socket.create_server(("127.0.0.1", 0)) as listening:
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    print(f"serving on {url} (metrics: {url}/metrics)\nTry it:\n", flush=True)
    app = server.asgi(http_max_input_size=given.http_max_input_size)
    uvicorn.Server(uvicorn.Config(app, access_log=False)).run([listening])

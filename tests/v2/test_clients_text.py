"""What a client writes stays text: it is no path, no line of the log, and no label."""

import pickle
import re
from urllib.parse import quote

import numpy as np
import pytest

import dialects
from dialects import probe, v2_http
from endpoints import NPY, TARGET, invoke, npy
from harness import Server, error, failure, python_model
from torchserves import OPEN, TorchServe, mar

FORGED = "x\r\nE1226 00:00:00.000000 forged \x1b[2J"


@pytest.fixture(scope="module")
def server(folder):
    probe(folder / "inside", "m")
    body = "def one(self, request): raise OSError(params(request).get('say') or __file__)"
    python_model(folder / "inside", "loud", body)
    python_model(folder, "outside")
    with Server(folder / "inside", "--on-demand", "--model-control-mode=explicit") as running:
        yield running


@pytest.mark.parametrize("name", ["../outside", "m/../../outside", "{}/outside", "..", "m\0"])
def test_a_name_cannot_reach_outside_the_repository(server, folder, name):
    name = name.format(folder)
    quoted = quote(name, safe="").replace(".", "%2E")
    assert server.control("load", quoted).status_code == 404
    assert server.send(quoted, [1]).status_code == 404
    assert server.web.get(f"/v2/models/m/versions/{quoted}").status_code == 404
    assert server.web.post(f"/predictions/m/{quoted}").status_code == 404
    assert dialects.v2_grpc(server, name, "x").status == 404
    # That client cuts the name at its first `/`, so an absolute path leaves no model name.
    assert dialects.torchserve_grpc(server, name, "x").status == (400 if name[0] == "/" else 404)
    with server.grpc() as client:
        assert failure(client.load_model, name)
    if "\0" not in name:
        assert invoke(server, [1], **{TARGET: name}).status_code == 404
    assert "outside" not in {row["name"] for row in server.web.post("/v2/repository/index").json()}


def test_an_array_of_pickles_is_not_loaded(server, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for body in (npy(np.array([[Touch()]]), allow_pickle=True), pickle.dumps(Touch())):
        for padding in (0, 1 << 20):
            assert invoke(server, body + bytes(padding), NPY, **{TARGET: "m"}).status_code == 400
    assert not (tmp_path / "touched").exists()


def test_a_client_gets_no_path_and_no_traceback(server):
    assert error(server.send("loud", [1]), 500) == "Model `loud`: OSError: model.py"


def test_it_begins_no_line_of_the_log(server):
    assert "forged" in error(server.send("loud", [1], say=FORGED), 500)
    server.control("load", quote(FORGED))
    assert "forged" in server.log
    assert not re.search(r"(?m)^E1226 00:00:00.000000|\x1b", server.log)


def series(server):
    return {line.rpartition(" ")[0] for line in server.metrics_text().splitlines()}


def test_it_makes_no_label(server):
    v2_http(server, "m", "x")
    before = series(server)
    for number, ask in enumerate(dialects.ALL):
        status = 400 if ask is dialects.boto3 else 404  # AWS has a ValidationError for it
        assert ask(server, f"absent{number}", "x").status == status
    assert series(server) == before


def test_it_makes_no_label_under_torchserve(tmp_path):
    mar(tmp_path / "store", "m")
    with TorchServe(tmp_path, *OPEN, "--models=m.mar", metrics_mode="prometheus") as server:
        server.text("m")
        for path in ("absent", "m/absent"):
            assert server.ask(path).status_code == 404
        assert "m" in server.metrics_text()
        assert "absent" not in server.metrics_text()

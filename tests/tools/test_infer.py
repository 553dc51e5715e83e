"""`modelport infer` and `modelport models`."""

import json

import joblib
import numpy as np
import pandas
import pytest
from sklearn.linear_model import LinearRegression

from endpoints import npy
from harness import Server, free_port, python_model, tool, write
from showcase import red_picture, showcase

FLOWER = [5.1, 3.5, 1.4, 0.2]


@pytest.fixture(scope="module")
def server(folder):
    with Server(*showcase(folder)) as running:
        yield running


def infer(server, *arguments, **options):
    return tool("infer", server.url, *arguments, **options)


def test_every_kind_of_input_gives_the_same_response(server, tmp_path):
    expected = server.infer("iris", {"measurements": np.float32([FLOWER])})["species"]
    v2 = {"inputs": [{"name": "measurements", "datatype": "FP32", "shape": [1, 4], "data": FLOWER}]}
    for given in (
        write(tmp_path / "rows.json", json.dumps([FLOWER])),
        write(tmp_path / "v2.json", json.dumps(v2).encode("utf-16")),
        write(tmp_path / "rows.csv", b"\xef\xbb\xbf5.1,3.5,1.4,0.2\r\n"),
        write(tmp_path / "rows.npy", npy(np.array([FLOWER]))),
        "5.1,3.5,1.4,0.2",
    ):
        assert (np.float32(json.loads(infer(server, "iris", given))["species"]) == expected).all()


def test_columns_go_by_their_names(tmp_path):
    frame = pandas.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]})
    joblib.dump(LinearRegression().fit(frame, [0, 10, 1]), tmp_path / "m.joblib")
    with Server(tmp_path / "m.joblib") as server:
        printed = infer(server, "m", write(tmp_path / "rows.csv", "b,a\n1,2\n"))
    assert json.loads(printed) == {"predict": pytest.approx([21])}


def test_text_from_a_word_from_a_pipe_and_over_grpc(server):
    assert json.loads(infer(server, "echo", "--text", "naïve.csv")) == {"Y": ["naïve.csv"]}
    assert json.loads(infer(server, "word_count", input="to be\n")) == {"words": [[2]]}
    assert tool("infer", f"grpc://{server.grpc_address}", "echo", "a, b") == '{"Y": ["a, b"]}\n'


def test_an_image_is_fitted_to_the_input(server, tmp_path):
    red, scaled = red_picture(tmp_path), "--preprocess=zero-to-one"
    assert json.loads(infer(server, "colour", red, scaled))["Y"] == pytest.approx([1, 0, 0.2])
    assert "preprocessor_config.json beside it, or pass" in infer(server, "colour", red, status=1)
    assert "not an image's" in infer(server, "iris", red_picture(tmp_path), status=1)
    broken = write(tmp_path / "a.png", "no")
    assert "as an image" in infer(server, "colour", broken, scaled, status=1)


def test_handlers_streams_and_chats(server):
    assert json.loads(infer(server, "size", "four")) == {"size": 4}
    assert [json.loads(line)["Y"] for line in infer(server, "count", "3").splitlines()] == [0, 1, 2]
    assert infer(server, "chat", "a b") == "1: a b\n"
    assert tool("infer", f"{server.url}/v1", "chat", "c") == "1: c\n"


def test_failures_are_one_line(server):
    assert "expected [-1, 4]" in infer(server, "iris", "1,2", status=1)
    assert infer(server, "no", "1", status=1).endswith("There is no model `no`\n")
    assert "absent.csv cannot be read" in infer(server, "iris", "absent.csv", status=1)
    assert "refused" in tool("infer", f"127.0.0.1:{free_port()}", "m", "1", status=1).lower()


def test_models_lists_loads_and_unloads(tmp_path):
    python_model(tmp_path, "good")
    python_model(tmp_path, "bad\x1b[2J", "def initialize(self, args): raise KeyError('weights')")
    key = ("-H", "Authorization: Bearer k")
    with Server(
        tmp_path, "--model-control-mode=explicit", env={"MODELPORT_API_KEYS": "k"}
    ) as server:
        assert "MODELPORT_API_KEYS" in tool("models", server.url, status=1)
        assert tool("models", server.url, "load", "good", *key).split()[3:] == [
            "good",
            "1",
            "ready",
        ]
        assert "weights" in tool("models", "load", server.url, "bad\x1b[2J", *key, status=1)
        assert "bad\\x1b[2J  1        failed: KeyError" in tool("models", server.url, *key)
        (row,) = json.loads(tool("models", server.url, "unload", "good", "--json", *key))
        assert row["state"] in ("UNLOADING", "UNAVAILABLE")
        assert "no model `other`" in tool("models", server.url, "unload", "other", *key, status=1)

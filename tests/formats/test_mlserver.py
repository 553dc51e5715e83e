"""MLServer's repositories, and its forms of the v2 protocol. The libraries are the oracle."""

import json
import shutil
import subprocess

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from buckets import Bucket
from endpoints import answer, pack
from harness import (
    ROOT,
    TOLERANT,
    Server,
    error,
    failure,
    one_line,
    outputs,
    python_model,
    tensor,
    wait_for,
    write,
)

ENVIRONMENT = ROOT / ".venv/mlserver"
SKLEARN = "mlserver_sklearn.SKLearnModel"
X = np.random.default_rng(0).normal(size=(60, 2))
Y = (X[:, 0] > 0).astype(int)
ROWS = np.array([[0.5, 1.0], [-2.0, 0.0]])
MATRIX = tensor("anything", "FP64", ROWS.tolist())
FRAME = pd.DataFrame({"size": [1.0, 2.0, np.nan, 7.0], "kind": ["a", "b", np.nan, "a"]})
DATES = pd.DataFrame({"when": pd.to_datetime(["2024-02-29", "2020-01-01"])})
LINEAR = LogisticRegression().fit(X, Y)
SCALER = StandardScaler().fit(X)
PIPELINE = make_pipeline(
    make_column_transformer((SimpleImputer(), ["size"]), (OneHotEncoder(), ["kind"])), Ridge()
).fit(FRAME, [1.0, 5.0, -3.0, 2.0])
TIMES = make_pipeline(
    FunctionTransformer(pd.DataFrame.isin, kw_args={"values": [DATES["when"][0]]}), Ridge()
).fit(DATES, [1.0, 0.0])
CUSTOM = """
import asyncio, pathlib
from typing import List

import mlserver
import numpy as np
from mlserver import MLModel
from mlserver.codecs import DatetimeCodec, decode_args
from mlserver.errors import MLServerError
from mlserver.handlers import custom_handler
from mlserver.types import InferenceResponse, ResponseOutput
from mlserver.utils import get_model_uri

class Echo(MLModel):
    async def load(self):
        mlserver.register("calls", "a metric of its own")
        self.loop = asyncio.get_running_loop()
        self.file = pathlib.Path(await get_model_uri(self.settings))
        return True

    async def predict(self, request):
        mlserver.log(calls=1)
        first = request.inputs[0]
        if first.name == "refuse":
            raise MLServerError("not today", 422)
        if first.name == "crash":
            raise KeyError("no such key")
        watched = {"x-a", "authorization"}
        seen = {
            "file": self.file.read_text() + self.settings.parameters.extra["ending"],
            "same_loop": self.loop is asyncio.get_running_loop(),
            "asked": ",".join(output.name for output in request.outputs or ()),
            "sent": ",".join(watched & request.parameters.headers.keys()),
            **request.parameters.model_extra,
        }
        made = [ResponseOutput(**item.model_dump()) for item in request.inputs]
        return InferenceResponse(model_name=self.name, outputs=made, parameters=seen)

    async def unload(self):
        self.file.with_name("unloaded").write_text(str(self.loop is asyncio.get_running_loop()))
        return True

    @custom_handler(rest_path="/mine")
    async def mine(self):
        return 1

class Typed(MLModel):
    @decode_args
    async def predict(
        self, words: List[str], when: DatetimeCodec.TypeHint, weights: np.ndarray
    ) -> List[str]:
        return [f"{a * int(n)} {b.year}" for a, b, n in zip(words, when, weights[:, 0])]
"""


def settings(folder, implementation=SKLEARN, encoding="utf-8", parameters=None, **fields):
    fields |= {"implementation": implementation, "parameters": parameters}
    write(folder / "model-settings.json", json.dumps(fields).encode(encoding))
    return folder


def constant(folder, value, name="", **parameters):
    """A model that predicts `value`."""
    model = DummyRegressor(strategy="constant", constant=value).fit(X, Y)
    joblib.dump(model, settings(folder, name=name, parameters=parameters) / "model.joblib")
    return folder


def custom(root):
    if not (ENVIRONMENT / "bin/mlserver").exists():
        pytest.skip("needs the mlserver package; `make test` installs it")
    own = {"environment_path": str(ENVIRONMENT)}
    echo = own | {"uri": "./data.txt", "version": "v1", "extra": {"ending": "!"}}
    write(settings(root / "echo", "models.Echo", parameters=echo) / "models.py", CUSTOM)
    write(root / "echo/data.txt", "read")
    write(settings(root / "typed", "models.Typed", parameters=own) / "models.py", CUSTOM)


def predicted(server, model):
    """The version that responded, and its constant."""
    found = answer(server.post(model, MATRIX))
    return found.get("model_version"), found["outputs"][0]["data"][0]


def tables(root):
    joblib.dump(LINEAR, settings(root / "sklearn", parameters={"version": "v0.1.0"}) / "model.pkl")
    joblib.dump(PIPELINE, settings(root / "pipeline", encoding="utf-16") / "model.joblib")


@pytest.fixture(scope="module")
def trees():
    return {
        "xgboost": xgboost.XGBClassifier(n_estimators=3).fit(X, Y),
        "lightgbm": lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(X, Y).booster_,
        "catboost": catboost.CatBoostClassifier(3, verbose=0, allow_writing_files=False).fit(X, Y),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, trees):
    root = tmp_path_factory.mktemp("repository")
    tables(root)
    for (name, model), runtime, file in zip(
        trees.items(),
        ("XGBoostModel", "LightGBMModel", "CatboostModel"),
        ("model.json", "model.bst", "model.cbm"),
        strict=True,
    ):
        model.save_model(str(settings(root / name, f"mlserver_{name}.{runtime}") / file))
    declared = [{"name": "x", "datatype": "FP64", "shape": [-1, 2], "parameters": {"a": 1}}]
    chances = {"uri": "../../sklearn/model.pkl", "extra": {"predict_fn": "predict_proba"}}
    settings(root / "team/folder", name="chances", inputs=declared, parameters=chances)
    scaler = settings(root / "scaler", parameters={"extra": {"predict_fn": "transform"}})
    joblib.dump(SCALER, scaler / "model.joblib")
    for value, version in enumerate(["v9", "v10", "2", "01"]):
        constant(root / "texts" / version, value, "texts", version=version)
    for version in (9, 10):
        constant(root / f"number-{version}", version, "numbers", version=str(version))
    constant(root / "mixed", 0, "mixed")
    constant(root / "mixed/old", 1, "mixed", version="7")
    write(root / "settings.json", '{"http_port": 1}')
    write(root / "notes/plan.txt", "no model")
    python_model(root, "triton")
    with Server(root, "--http-workers=2") as running:
        yield running


def test_models_are_found_at_any_depth_beside_other_kinds(server):
    names = {row["name"] for row in server.web.post("/v2/repository/index").json()}
    assert names == {
        *("sklearn", "pipeline", "xgboost", "lightgbm", "catboost", "chances"),
        *("texts", "numbers", "mixed", "scaler", "triton"),
    }
    assert "settings.json is not read" in server.log
    assert server.web.get("/health").status_code == 200


@pytest.mark.parametrize("name", ["sklearn", "xgboost", "lightgbm", "catboost"])
def test_a_built_in_runtime_gives_its_librarys_predict(server, trees, name):
    found = answer(server.post(name, MATRIX))
    (output,) = found["outputs"]
    assert output["data"] == trees.get(name, LINEAR).predict(ROWS).tolist()
    assert (output["name"], output["shape"]) == ("predict", [2, 1])
    assert (output["parameters"], len(found["id"])) == ({"content_type": "np"}, 36)


def test_floats_are_written_as_mlserver_writes_them(server, trees):
    found = outputs(server.post("xgboost", MATRIX, outputs=[{"name": "predict_proba"}]))
    assert found["predict_proba"] == trees["xgboost"].predict_proba(ROWS).ravel().tolist()
    found = outputs(server.post("scaler", tensor("x", "FP64", [[None, 1.0]])))
    assert found["transform"] == [None, SCALER.transform([[0.0, 1.0]])[0, 1]]


def test_predict_fn_and_declared_tensors(server):
    found = outputs(server.post("chances", MATRIX | {"shape": [-1, 2]}))
    assert found == {"predict_proba": LINEAR.predict_proba(ROWS).ravel().tolist()}
    shown = server.get("models/chances")
    assert shown["inputs"][0] == {
        "name": "x",
        "datatype": "FP64",
        "shape": [-1, 2],
        "parameters": {"a": 1},
    }
    assert (shown["classes"], len(shown["features"])) == ([0, 1], 2)
    with server.grpc() as client:
        assert client.get_model_metadata("chances").inputs[0].name == "x"
    asked = [{"name": "predict", "parameters": {"content_type": "base64"}}]
    assert "content type `base64`" in error(server.post("chances", MATRIX, outputs=asked))


@pytest.mark.parametrize(
    ("model", "default", "versions"),
    [
        ("texts", ("v9", 0), {"01": 3, "2": 2, "v10": 1, "v9": 0}),
        ("numbers", ("10", 10), {"9": 9, "10": 10}),
        ("mixed", (None, 0), {"7": 1}),
    ],
)
def test_the_version_that_is_named_responds(server, model, default, versions):
    for _ in range(3):  # a front reads only the later ones itself
        assert predicted(server, model) == default
        assert server.call(model, {"x": ROWS}).get_response().model_version == (default[0] or "")
        for version, value in versions.items():
            assert predicted(server, f"{model}/versions/{version}") == (version, value)
            result = server.call(model, {"x": ROWS}, model_version=version)
            assert result.get_response().model_version == version
            assert result.as_numpy("predict").tolist() == [[value]] * 2
    for version in versions:
        assert server.ready(f"{model}/versions/{version}")
        assert server.stats(f"{model}/versions/{version}")["version"] == version
    assert server.get(f"models/{model}")["versions"] == list(versions)
    assert server.index(model) == dict.fromkeys([*versions, default[0]], "READY")
    assert "no version 1;" in error(server.post(f"{model}/versions/1", MATRIX), 404)
    assert "NOT_FOUND" in failure(server.call, model, {"x": ROWS}, model_version="v1")


@pytest.mark.parametrize("copies", [1, 2000])  # a large body has another parser
@pytest.mark.parametrize("datatype", ["FP32", "INT64"])
def test_null_is_a_missing_value(server, datatype, copies):
    size = tensor("size", datatype, [1, 2, None, 7] * copies)
    kind = tensor("kind", "BYTES", ["a", "b", None, "a"] * copies)
    found = outputs(server.post("pipeline", size, kind))["predict"]
    assert found == pytest.approx(PIPELINE.predict(FRAME).tolist() * copies, rel=1e-6)


def test_null_excuses_no_other_value_and_no_other_model(server):
    size, kind = tensor("size", "INT8", [None, 300]), tensor("kind", "BYTES", ["a", "b"])
    assert "300 at element 1" in error(server.post("pipeline", size, kind))
    assert "null at element 0" in error(server.post("triton", tensor("X", "INT32", [None])))


def test_a_large_integer_beside_a_null_is_not_rounded(tmp_path):
    ids = [2**60, 2**60 + 1]
    frame = pd.DataFrame({"id": [*map(str, ids), np.nan]})
    model = make_pipeline(OneHotEncoder(), Ridge()).fit(frame, [1.0, 2.0, 7.0])
    joblib.dump(model, tmp_path / "m.joblib")
    with Server(tmp_path / "m.joblib") as server:
        found = outputs(server.post("m", tensor("id", "INT64", [*ids, None])))
    assert found["predict"] == model.predict(frame).tolist()


def test_generate_takes_any_json_table(server):
    columns = {"size": [1, 2, None, 7], "kind": ["a", "b", None, "a"]}
    found = answer(server.generate("pipeline", id="mine", parameters={"a": 1}, **columns))
    assert (found["id"], found["predict"]) == ("mine", PIPELINE.predict(FRAME).tolist())
    records = [{"kind": "b", "size": 2}] * 20_000  # which a helper process reads
    found = answer(server.generate("pipeline", id="many", dataframe_records=records))
    assert (found["id"], len(found["predict"])) == ("many", 20_000)


def test_each_broken_model_fails_alone_and_says_why(tmp_path):
    reasons = {
        write(tmp_path / "comma/model-settings.json", '{"a": 1,}').parent: "is not valid JSON",
        write(tmp_path / "bare/model-settings.json", "{}").parent: "field `implementation`",
        write(tmp_path / "list/model-settings.json", "[]").parent: "Expected `object`",
        constant(tmp_path / "number", 0, version=1): "parameters.version",
        constant(tmp_path / "url", 0, uri="s3://bucket/model.joblib"): "is a URL",
        constant(tmp_path / "gone", 0, uri="other.joblib"): "other.joblib, which does not exist",
        constant(tmp_path / "image", 0, content_type="img"): "content type `img`",
        constant(tmp_path / "packed", 0, environment_tarball="e.tar.gz"): "it does not exist",
        settings(tmp_path / "empty"): "has none of `model.joblib`",
        settings(tmp_path / "flow", "mlserver_mlflow.MLflowRuntime"): "has no MLmodel",
        settings(tmp_path / "custom", "models.Mine"): "needs the mlserver package",
        constant(tmp_path / "twice", 0): "has the same name and version",
        constant(tmp_path / "cycle", 0, version="9"): "is newer than all the others",
    }
    constant(tmp_path / "twice/again", 0, "twice")
    for version in ("10", "2b"):
        constant(tmp_path / "cycle" / version, 0, "cycle", version=version)
    constant(tmp_path / "good", 5)
    (tmp_path / "good/loop").symlink_to(tmp_path)
    with Server(tmp_path, *TOLERANT) as server:
        assert predicted(server, "good") == (None, 5)
        for folder, reason in reasons.items():
            (state,) = server.index(folder.name).values()
            assert reason in state
            assert "model-settings.json" in state or folder.name == "custom"


def test_a_setting_in_the_environment_is_refused(tmp_path):
    said = one_line(constant(tmp_path, 1), env={"MLSERVER_MODEL_URI": "/mnt/models"})
    assert "MLSERVER_MODEL_URI is set" in said


def test_polling_follows_versions_and_outlasts_a_broken_file(tmp_path):
    constant(tmp_path / "a", 1, "m", version="v1")
    with Server(tmp_path, "--model-control-mode=poll", "--repository-poll-secs=0.1") as server:
        constant(tmp_path / "b", 2, "m", version="v2")
        wait_for(lambda: predicted(server, "m") == ("v2", 2))
        shutil.rmtree(tmp_path / "a")
        wait_for(lambda: server.index("m") == {"v2": "READY"})
        assert predicted(server, "m/versions/v2") == ("v2", 2)
        write(tmp_path / "b/model-settings.json", "{")
        wait_for(lambda: "is not valid JSON" in server.log)
        assert predicted(server, "m") == ("v2", 2)


@pytest.mark.slow
def test_a_folder_an_archive_and_a_url(tmp_path, moto):
    for name in ("packed", "remote"):
        for version in (1, 2):
            constant(tmp_path / name / f"a/{version}", version, name, version=f"v{version}")
        constant(tmp_path / name / "b", 3, f"{name}-too")
    bucket = Bucket(moto, "mlserver")
    bucket.upload(tmp_path, "remote")
    archive = pack(tmp_path / "all.tar.gz", tmp_path / "packed")
    places = constant(tmp_path / "own", 4), archive, "s3://mlserver/remote"
    with Server(*places, env={"AWS_ENDPOINT_URL": moto}) as server:
        assert predicted(server, "own") == (None, 4)
        for name in ("packed", "remote"):
            assert predicted(server, name) == ("v2", 2)
            assert predicted(server, f"{name}-too") == (None, 3)
    with Server(tmp_path / "packed/a", "--model-name=given") as server:
        assert predicted(server, "given/versions/v1") == ("v1", 1)
    pack(tmp_path / "packed/one.tar.gz", tmp_path / "own")
    with Server(tmp_path / "packed", "--on-demand") as server:
        assert predicted(server, "packed/versions/v1") == ("v1", 1)
        assert predicted(server, "one") == (None, 4)


def test_a_custom_model_gets_the_request_as_it_was_sent(tmp_path):
    custom(tmp_path)
    sent = [
        tensor("any", "BYTES", [{"a": [1, None]}, "text"], [99]) | {"parameters": {"own": 1}},
        tensor("holes", "INT32", [1, None]),
    ]
    body = {"inputs": sent, "outputs": [{"name": "holes"}], "parameters": {"deep": {"a": [1]}}}
    with Server(tmp_path / "echo") as server:
        headers = {"X-A": "1", "Authorization": "Bearer secret"}
        found = answer(server.web.post("/v2/models/echo/infer", json=body, headers=headers))
        assert (found["outputs"], found["model_version"]) == (sent, "v1")
        assert found["parameters"] == {
            "file": "read!",
            "same_loop": True,
            "asked": "holes",
            "sent": "x-a",
            **body["parameters"],
        }
        assert server.infer("echo", {"x": ROWS})["x"].tolist() == ROWS.tolist()
        assert server.call("echo", {"x": ROWS}).as_numpy("x").tolist() == ROWS.tolist()
        assert "not today" in error(server.post("echo", MATRIX | {"name": "refuse"}), 422)
        crash = error(server.post("echo", MATRIX | {"name": "crash"}), 500)
        assert crash == "Model `echo`: KeyError: 'no such key'"
        assert "inputs.0.datatype" in error(server.post("echo", MATRIX | {"datatype": "REAL"}))
        assert "POST /mine is not served" in server.log
    assert (tmp_path / "echo/unloaded").read_text() == "True"


def test_mlservers_own_codecs_as_the_client(tmp_path):
    custom(tmp_path)
    tables(tmp_path)
    joblib.dump(TIMES, settings(tmp_path / "years") / "model.joblib")
    with Server(tmp_path) as server:
        program = ENVIRONMENT / "bin/python", ROOT / "tests/support/mlserver_client.py"
        found = json.loads(subprocess.check_output([*program, server.url, server.grpc_address]))
    frame = pd.DataFrame({"size": [1.5, 3.0], "kind": ["a", "b"]})
    expected = {
        "chances": LINEAR.predict_proba(ROWS).tolist(),
        "about": ["v0.1.0", "np"],
        "frame": PIPELINE.predict(frame)[:, None].tolist(),
        "dates": TIMES.predict(DATES)[:, None].tolist(),
        "typed": ["mine", ["éé 2024", "bbb 2020"], "str"],
        "echo": [[5], ["hello"]],
    }
    assert found == {"http": expected, "grpc": expected}

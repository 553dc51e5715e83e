"""MLflow's flavors, against `mlflow.pyfunc` and the responses of MLflow's own scoring code."""

import json

import catboost
import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from mlflow.models import infer_signature
from mlflow.pyfunc import scoring_server
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import table_steps
from harness import Server, error, outputs, tensor, tool, write

pytestmark = pytest.mark.filterwarnings("ignore")

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "area": RANDOM.random(90),
        "rooms": RANDOM.integers(1, 6, 90),
        "zip": ["01234", "1234", "99"] * 30,
        "day": pd.date_range("2024-01-01", periods=90, freq="4D"),
    }
)
NUMBERS, LABELS = TABLE[["area", "rooms"]], (TABLE.area + (TABLE.zip == "99") > 0.8).astype(int)
OWN_MODEL = """
import mlflow, pandas

class Priced(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        if (model_input["area"] < 0).any():
            raise RuntimeError("the password is hunter2")
        price = model_input["area"] * params["rate"]
        return pandas.DataFrame({"price": price, "region": model_input["zip"].str[:2]})

mlflow.models.set_model(Priced())
"""


@pytest.fixture(scope="module")
def tables(folder):
    """By name, the rows that each saved model takes."""
    months = FunctionTransformer(table_steps.months)
    columns = make_column_transformer((OneHotEncoder(), ["zip"]), (months, ["day"]))
    quiet = {"verbose": 0, "allow_writing_files": False}
    words, pickled = TABLE[["area", "zip"]], {"serialization_format": "cloudpickle"}
    recipes = {
        "dated": (
            mlflow.sklearn,
            make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS),
            TABLE,
            {"code_paths": [table_steps.__file__], **pickled},
        ),
        "scores": (
            mlflow.sklearn,
            LogisticRegression().fit(NUMBERS.to_numpy(), LABELS),
            NUMBERS,
            {"pyfunc_predict_fn": "predict_proba"},
        ),
        "xgboost": (
            mlflow.xgboost,
            xgboost.XGBClassifier(n_jobs=1).fit(NUMBERS, LABELS),
            NUMBERS,
            {},
        ),
        "lightgbm": (
            mlflow.lightgbm,
            lightgbm.train({"verbose": -1}, lightgbm.Dataset(NUMBERS, LABELS), 5),
            NUMBERS,
            {},
        ),
        "catboost": (
            mlflow.catboost,
            catboost.CatBoostClassifier(5, cat_features=["zip"], **quiet).fit(words, LABELS),
            words,
            {},
        ),
    }
    for name, (flavor, model, rows, options) in recipes.items():
        options |= {"signature": infer_signature(rows), "pip_requirements": []}
        flavor.save_model(model, folder / "models" / name, **options)
    mlflow.pyfunc.save_model(
        folder / "models/own",
        python_model=str(write(folder / "priced.py", OWN_MODEL)),
        signature=infer_signature(words, params={"rate": 2.0}),
        pip_requirements=[],
    )
    return {name: recipe[2][:4] for name, recipe in recipes.items()} | {"own": words[:4]}


@pytest.fixture(scope="module")
def server(folder, tables):
    with Server(folder / "models", "--threads=1") as running:
        yield running


def invoke(server, name, body, kind="application/json"):
    headers = {"Content-Type": kind, "X-Amzn-SageMaker-Target-Model": name}
    return server.web.post("/invocations", content=body, headers=headers)


@pytest.mark.parametrize("name", ["dated", "scores", "xgboost", "lightgbm", "catboost", "own"])
def test_responses_are_those_of_mlflows_server(server, folder, tables, name):
    model, rows = mlflow.pyfunc.load_model(folder / "models" / name), tables[name]
    split, records = (rows.to_json(orient=o, date_format="iso") for o in ("split", "records"))
    for body, kind in [
        (f'{{"dataframe_split": {split}}}', "application/json"),
        (f'{{"dataframe_records": {records}}}', "application/json"),
        (rows.to_csv(index=False), "text/csv"),
    ]:
        theirs = scoring_server.invocations(body, kind, model, model.metadata.get_input_schema())
        expected, found = json.loads(theirs.response), invoke(server, name, body, kind).json()
        assert found.keys() == {"predictions"}
        pd.testing.assert_frame_equal(*(pd.DataFrame(x["predictions"]) for x in (found, expected)))
    is_merged = "dynamic_batching" in server.get(f"models/{name}/config")
    assert is_merged == (name not in ("dated", "own"))


def test_a_signature_names_the_columns_of_a_model_that_has_no_names(server):
    assert [f["name"] for f in server.get("models/scores")["features"]] == ["area", "rooms"]
    by_name = server.web.post("/predictions/scores", json=[{"rooms": 3, "area": 0.5}]).json()
    assert by_name == server.web.post("/predictions/scores", json=[[0.5, 3]]).json()


def test_a_pyfunc_model_on_other_routes(server, folder, tmp_path):
    body = {"inputs": {"area": [3.0], "zip": ["01234"]}, "params": {"rate": 5.0}}
    priced = {"predictions": [{"price": 15.0, "region": "01"}]}
    assert invoke(server, "own", json.dumps(body)).json() == priced
    assert server.web.post("/v1/models/own:predict", json=body).json() == priced
    columns = tensor("area", "FP64", [3]), tensor("zip", "BYTES", ["01234"])
    found = outputs(server.post("own", *columns, parameters={"rate": 5.0}))
    assert found == {"price": [15], "region": ["01"]}
    rows = write(tmp_path / "in.csv", "zip,area\n01234,3\n")
    tool("score", folder / "models/own", rows, "-o", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "price,region\n6.0,01\n"


def test_a_pyfunc_models_errors(server):
    assert "zip" in error(invoke(server, "own", '{"dataframe_records": [{"area": 1.0}]}'))
    failed = invoke(server, "own", "area,zip\n-1,99\n", "text/csv")
    assert "hunter2" not in error(failed, 500)
    assert "hunter2" in server.log

"""Tables as people really send them: the clean form's result, or an error that names the cause."""

import json
import sys

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import table_steps
from harness import TOLERANT, Server, outputs, tensor, tool, write

pytestmark = pytest.mark.filterwarnings("ignore")

CSV, JSON = "text/csv", "application/json"
LONG_END = "\n" * 600  # a short body is split without pandas
PEOPLE = pd.DataFrame({"age": [0, 1, 0], "income": [0, 0, 1]})
RANDOM = np.random.default_rng(0)
SHOPS = pd.DataFrame(
    {"area": RANDOM.random(120), "town": ["north", "south", "NA"] * 40, "id": range(120)}
)
SALES = SHOPS.area + 10 * (SHOPS.town == "south") + 20 * (SHOPS.town == "NA")
CODED = SHOPS[["area", "town"]].astype({"town": "category"})
FLAGS = pd.DataFrame({"area": SHOPS.area, "flag": ["True", "False"] * 60})
DATES = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=12, freq="MS")})
ACCOUNTS = pd.DataFrame({"account": [2**60, 2**60 + 1, np.nan]}, dtype=object)
TREES = {"n_estimators": 5, "n_jobs": 1}
CATBOOST = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}


def towns(*before):
    steps = make_pipeline(*before, OneHotEncoder())
    return make_pipeline(
        make_column_transformer((steps, ["town"]), ("passthrough", ["area"])), Ridge()
    )


@pytest.fixture(scope="module")
def models():
    cities = pd.DataFrame({"city": pd.Categorical(["东京", "北京", "首尔"] * 40)})
    months = make_column_transformer((FunctionTransformer(table_steps.months), ["day"]))
    records = SHOPS[["area", "town"]].to_dict("records")
    return {
        "sum": LinearRegression().fit(PEOPLE, [0, 1, 2]),
        "unnamed": LinearRegression().fit(PEOPLE.to_numpy(), [0, 1, 2]),
        "filled": make_pipeline(SimpleImputer(), LinearRegression()).fit(PEOPLE, [0, 1, 2]),
        "towns": towns().fit(SHOPS, SALES),
        "forest": RandomForestClassifier(5, random_state=0).fit(SHOPS[["area"]], SHOPS.town),
        "months": make_pipeline(months, LinearRegression()).fit(DATES, range(1, 13)),
        "accounts": make_pipeline(OneHotEncoder(), Ridge()).fit(ACCOUNTS, [1, 2, 5]),
        "records": make_pipeline(DictVectorizer(), Ridge()).fit(records, SALES),
        "light": lightgbm.LGBMRegressor(verbose=-1, **TREES).fit(CODED, SALES),
        "boosted": xgboost.XGBRegressor(enable_categorical=True, **TREES).fit(CODED, SALES),
        "cities": xgboost.XGBRegressor(enable_categorical=True, **TREES).fit(cities, SALES),
        "sparse": xgboost.XGBRegressor(**TREES).fit(np.where(np.eye(120, 2), np.nan, 0), SALES),
        "flags": catboost.CatBoostRegressor(9, cat_features=["flag"], **CATBOOST).fit(
            FLAGS, np.arange(120) % 2
        ),
    }


@pytest.fixture(scope="module")
def server(folder, models):
    write(folder / "table_steps.py", open(table_steps.__file__, "rb").read())  # noqa: SIM115
    for name, model in models.items():
        joblib.dump(model, folder / f"{name}.joblib")
    skops.io.dump(models["months"], folder / "untrusted.skops")
    models["boosted"].save_model(folder / "old.json")
    old = json.loads((folder / "old.json").read_text())
    del old["learner"]["gradient_booster"]["model"]["cats"]  # as before XGBoost 3.1
    write(folder / "old.json", json.dumps(old))
    files = [*folder.glob("*.joblib"), folder / "untrusted.skops", folder / "old.json"]
    with Server(*files, *TOLERANT, "--threads=1") as running:
        yield running


def ask(server, model, body, kind=CSV, status=200):
    body = body if isinstance(body, str | bytes) else json.dumps(body)
    response = server.web.post(
        f"/predictions/{model}", content=body, headers={"Content-Type": kind}
    )
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["message"]


@pytest.mark.parametrize(
    "body",
    [
        "id,AGE , Income\nA7,30,1500.5\nB2,41,2200.25\n",
        "age,income,\r\n30,1500.5,\r\n41,2200.25,\r\n",
        "age,income\r30,1500.5,,\r41,2200.25",
        "30,1500.5,\n41,2200.25,\n",
        "\n\nage,income\n30,1500.5\n,\n \n41,2200.25\n,\n,,\n",
        "Customers, March,\n,\nage,income\n30,1500.5\n41,2200.25\n",
        '"sep=|"\nage|income\n30|1500,5\n41|2200,25\n',
        "30;1500,5\n41;2200,25",
        "30;1500.5\n41;2200.25",
        '"income", "age"\n"1500.5", "30"\n 2200.25 , 41',
        "note,age,income,note\n" + "x" * 200_000 + ',30,1500.5,\n"a\nb",41,2200.25,',
        "age\tincome\n30\t1500,5\n41\t2200,25\n".encode("utf-16"),
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_saved_table_reads_as_the_clean_one(server, body):
    assert ask(server, "sum", body) == pytest.approx([3031, 4441.5])
    if isinstance(body, str):
        assert ask(server, "sum", body + LONG_END) == pytest.approx([3031, 4441.5])


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("sum", "age,income\n30,1\n\n41,x\n", "row 2 (line 4) has `x` in column `income`"),
        ("sum", "age,income\n30,1\n41\n", "row 2 (line 3) has 1 fields; expected 2"),
        ("sum", "age,income\n30,1,5\n41,2\n", "row 1 (line 2) has 3 fields; expected 2"),
        ("sum", 'age,income\n30,"1,500"\n', "`income`; expected a number with no thousands"),
        ("sum", "age;income\n30;1.500\n", "has `1.500` in column `income`; expected a number who"),
        ("sum", "age;income\n30,5;1.500\n", "has `1.500` in column `income`"),
        ("sum", "age\tincome\n30\t1,500\n", "a decimal mark or stand between thousands"),
        ("sum", "age,income\n1,2\n3,NA\n", "row 2 (line 3) has no value in column `income`"),
        ("sum", "age,incme\n1,2\n", "lacks `income`; its columns are `age`, `incme`"),
        ("sum", "height,weight\n1,2\n", "lacks `age`, `income`"),
        ("sum", "age,income,age\n1,2,3\n", "columns 1 and 3 are both named `age`"),
        ("sum", "1,2\nage,income\n3,4\n", "line 1 of the CSV may be a row or a title"),
        ("sum", "age,income\n", "a header, and no rows"),
        ("sum", 'age,income\n1,"2\n', "line 2 is not valid CSV"),
        ("sum", "1,2,3\n", "shape [1, 3]; expected [-1, 2]: `age`, `income`"),
        ("sum", "age,income\n1,2\0x\n", "line 2 of the CSV has a zero byte"),
        ("filled", "age,income\n1,2\n,\n", "row 2 (line 3) has no value in any column"),
        ("forest", "0.5\n\n0.7\n", "row 2 (line 2) has no value in any column"),
        ("unnamed", "id,a,b\nx,1,2\n", "no names for its features to choose columns by"),
        ("towns", "area,town\n1,north\n1,west\n", "row 2 (line 3) has `west` in column `town`"),
        ("boosted", "area,town\n1,west\n", "expected one of `NA`, `north`, `south`"),
        ("cities", "city\n首尔\n", "XGBoost has cut off the column's last categories"),
        ("old", "area,town\n1,1\n", "XGBoost before 3.1 has stored only its codes"),
        ("months", "day\n2024-03-01\n01/02/2024\n", "row 2 (line 3) has `01/02/2024`"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_what_is_ambiguous_in_a_csv_is_refused_with_its_place(server, model, body, message):
    assert message in ask(server, model, body, status=400)
    if "valid CSV" not in message:
        assert message in ask(server, model, body + LONG_END, status=400)


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("sum", [[1, 2], [3]], "row 2 has 1 values; expected 2"),
        ("sum", [[1, 2], [3, "x"]], "row 2 has `x` in column `income`"),
        ("sum", [[1, 2], [3, [4]]], "rows differ in depth"),
        ("sum", {"age": [1, 2], "income": [1]}, "the columns differ in length"),
        ("sum", {"columns": ["age", "income"], "data": [[1]]}, "row 1 has 1 values"),
        ("sum", {"dataframe_split": []}, "the lists `columns` and `data`"),
        ("sum", [], "no rows"),
        ("sum", {"dataframe_records": []}, "no rows"),
        ("sum", '{"age": 1, "income": 2}\n{"age": 1,', "line 2 is not valid JSON"),
        ("filled", [{"age": 1, "income": 2}, {"age": 1, "incme": 2}], "row 2 has the key `incme`"),
        ("unnamed", [{"b": 1, "a": 2}], "the keys of a JSON object have no order"),
        ("unnamed", {"0": {"0": 1, "1": 2}, "1": {"0": 3, "1": 4}}, "both the outer and the inner"),
        ("towns", [{"area": 1, "town": 2}], "has `2` in column `town`; expected one of"),
        ("months", [{"day": 1_709_251_200}], "its unit is unclear"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_ambiguous_in_json_is_refused_with_its_place(server, model, body, message):
    assert message in ask(server, model, body, JSON, 400)


def test_missing_values_and_categories_that_look_like_them(server, models):
    rows = pd.DataFrame({"age": [np.nan, np.nan, 1], "income": [2, np.nan, np.nan]})
    expected = pytest.approx(models["filled"].predict(rows).tolist())
    assert ask(server, "filled", "age,income\n,2\nNA,#N/A\n1,\n\n") == expected
    assert ask(server, "filled", [{"income": 2}, {"age": None}, {"age": 1}], JSON) == expected
    expected = pytest.approx(models["towns"].predict(SHOPS[:3]).tolist())
    assert ask(server, "towns", SHOPS[:3].drop(columns="id").to_csv(index=False)) == expected


def test_long_integers_are_not_rounded_beside_a_missing_one(server, models):
    expected, values = pytest.approx(models["accounts"].predict(ACCOUNTS)), [2**60, 2**60 + 1, None]
    assert ask(server, "accounts", values, JSON) == expected
    assert ask(server, "accounts", ACCOUNTS.to_csv(na_rep="NA")) == expected
    assert outputs(server.post("accounts", tensor("account", "INT64", values))) == {
        "predict": expected
    }


def test_a_model_with_no_names_takes_columns_in_their_order(server):
    for body in ("a,b\n30,1500.5\n", ",0,1\n7,30,1500.5\n", "March\na;b\n30;1500,5\n"):
        assert ask(server, "unnamed", body) == pytest.approx([3031])
    assert ask(server, "unnamed", [{"0": 30, "1": 1500.5}], JSON) == pytest.approx([3031])
    assert "no order" in ask(server, "unnamed", [{"1": 1500.5, "0": 30}], JSON, 400)


def test_a_matrix_of_numbers_has_the_codes_of_categories_that_are_words(server, models):
    codes = np.column_stack([CODED.area, CODED.town.cat.codes])[:6]
    for name, model in {"light": "light", "boosted": "boosted", "old": "boosted"}.items():
        expected = models[model].predict(CODED[:6])
        np.testing.assert_array_equal(server.infer(name, {"input": codes})["predict"], expected)
        assert ask(server, name, codes.tolist(), JSON) == expected.tolist()


def test_what_each_library_makes_of_unusual_values(server, models):
    unknown = pd.DataFrame({"area": [0.5], "town": pd.Categorical(["west"])})
    assert ask(server, "light", "area,town\n0.5,west") == models["light"].predict(unknown).tolist()
    assert ask(server, "flags", FLAGS[:2].to_csv()) == models["flags"].predict(FLAGS[:2]).tolist()
    assert ask(server, "months", "day\n2025-05-17 08:00\n") == pytest.approx([5])
    rows = [{"area": 1, "town": "south"}, {"town": "NA"}]
    assert ask(server, "records", rows, JSON) == pytest.approx(models["records"].predict(rows))
    absent = models["sparse"].predict([[np.nan, 0]]).tolist()
    assert ask(server, "sparse", "1:0", "text/libsvm") == absent != ask(server, "sparse", "0,0")


def test_a_query_chooses_the_outputs(server, models):
    row = pd.DataFrame({"area": [0.3]})
    label, scores = (
        models["forest"].predict(row)[0],
        models["forest"].predict_proba(row)[0].tolist(),
    )

    def post(path, body="[[0.3]]", **headers):
        return server.web.post(path, content=body, headers=headers)

    assert post("/predictions/forest").json() == [label]
    assert post("/predictions/forest?outputs=predict_proba").json() == [scores]
    both = "?outputs=predict_proba,predict"
    rows = [{"predict_proba": scores, "predict": label}]
    assert post(f"/v1/models/forest:predict{both}").json() == {"predictions": rows}
    assert post(f"/endpoints/forest/invocations{both}", Accept=CSV).text.endswith(f",{label}\n")
    assert (
        json.loads(post(f"/predictions/forest{both}", Accept="application/jsonl").text) == rows[0]
    )
    assert (
        "there is no output `x`; expected `predict`" in post("/predictions/forest?outputs=x").text
    )


def test_a_request_that_the_library_refuses_fails_alone(server, models, pool):
    before = server.stats("towns")["inference_count"]
    towns = ["north", "west", "south"] * 20
    send = lambda town: server.web.post("/predictions/towns", content=f"1,{town},0\n2,NA,0")  # noqa: E731
    for town, response in zip(towns, pool.map(send, towns), strict=True):
        rows = pd.DataFrame({"area": [1, 2], "town": [town, "NA"]})
        if town == "west":
            assert "row 1 (line 1) has `west`" in response.json()["message"]
        else:
            assert response.json() == pytest.approx(models["towns"].predict(rows))
    assert server.stats("towns")["inference_count"] == before + 80


def test_a_forests_own_checks_still_hold(server, models):
    assert "row 2 has a very large value" in ask(server, "forest", [[1], [1e39]], JSON, 400)
    holed = pd.DataFrame({"area": [np.nan, 0.2]})
    found = server.infer("forest", {"input": holed.to_numpy()})["predict_proba"]
    np.testing.assert_array_equal(found, models["forest"].predict_proba(holed))


def test_metadata_and_check_show_the_schema(server, folder):
    town = {"name": "town", "type": "text", "categories": ["NA", "north", "south"]}
    assert server.get("models/towns")["features"] == [
        {"name": "area", "type": "number"},
        town | {"category_count": 3},
        {"name": "id", "type": "any", "required": False},
    ]
    assert server.get("models/forest")["classes"] == ["NA", "north", "south"]
    assert server.signature("months", "inputs") == {"day": ("BYTES", [-1])}
    report = tool("check", folder / "towns.joblib", "--strict")
    assert 'town: text, 3 categories: "NA", "north", "south"' in report
    assert "it loaded and answered a request" in report


def test_infer_leaves_a_table_to_the_server(server, models, tmp_path):
    SHOPS[:2].to_parquet(tmp_path / "rows.parquet")
    found = json.loads(tool("infer", server.url, "towns", tmp_path / "rows.parquet"))
    assert found == {"predict": pytest.approx(models["towns"].predict(SHOPS[:2]))}


def test_skops_loads_only_the_types_that_the_operator_trusts(server, folder):
    assert "pass --skops-trust table_steps.months" in server.log.replace(
        "--skops-trust numpy.dtype ", ""
    )
    assert not server.ready("untrusted")


def test_a_model_of_numbers_needs_no_pandas(server, folder, tmp_path):
    write(tmp_path / "pandas.py", "raise ModuleNotFoundError('no pandas', name='pandas')")
    hidden = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
    with Server(folder / "sum.joblib", env=hidden) as bare:
        for body, kind in (("30,1500.5", CSV), ([{"income": 1500.5, "age": 30}], JSON)):
            assert ask(bare, "sum", body, kind) == pytest.approx([3031])
        matrix = tensor("input", "FP32", [[30, 1500.5]])
        assert outputs(bare.post("sum", matrix)) == {"predict": pytest.approx([3031])}
        assert "needs pandas" in ask(bare, "sum", "age;income\n1;2", status=415)

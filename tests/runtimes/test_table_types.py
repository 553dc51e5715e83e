"""Table models whose columns' types or names are hard to tell: each is read right, or refused."""

import json
import shutil

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import table_steps as steps
from harness import Server, outputs, tensor, tool, write

pytestmark = pytest.mark.filterwarnings("ignore")

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "age": RANDOM.integers(18, 90, 240),
        "plan": ["free", "pro"] * 120,
        "land": ["US", " US", "NA"] * 80,
        "store": [10, 20, 30, 40] * 60,
        "rate": np.float32([0.1, 0.7, 0.9] * 80),
        "zip": ["007", "12"] * 120,
        "text": ["Good film", "bad and long film", "good"] * 80,
        "day": pd.date_range("2024-01-01", periods=240, tz="Europe/Berlin"),
    }
)
ROWS["band"] = pd.cut(ROWS.age, [0, 30, 50, 99])
TARGET = ROWS.age / 9 + ROWS.store + 5 * (ROWS.plan == "pro") + 9 * ROWS.rate + ROWS.day.dt.month
GAPS = ROWS[["store"]].where(ROWS.age > 20)


def encoded(*before):
    own = map(FunctionTransformer, before)
    return make_pipeline(*own, OneHotEncoder(handle_unknown="ignore"), Ridge())


def behind(step, column):
    return make_pipeline(make_column_transformer((FunctionTransformer(step), [column])), Ridge())


def texts(*before):
    return make_pipeline(*map(FunctionTransformer, before), TfidfVectorizer(), Ridge())


def hashed():
    options = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return catboost.CatBoostRegressor(30, cat_features=["store"], **options)


UNION = make_union(TfidfVectorizer(), FunctionTransformer(steps.lengths))
MODELS = {
    "words": (encoded(), ROWS[["plan", "land"]]),
    "nameless": (encoded(), ROWS[["plan", "land"]].to_numpy()),
    "years": (Ridge(), ROWS[["age", "store", "rate"]].set_axis(["2021", "2022", "2023"], axis=1)),
    "shuffled": (Ridge(), ROWS[["age", "store", "rate"]].set_axis([2, 0, 1], axis=1)),
    "texts": (texts(), ROWS.text),
    "each": (texts(steps.lower_each), ROWS.text),
    "series": (texts(steps.lower_series), ROWS.text),
    "union": (make_pipeline(UNION, Ridge()), ROWS.text),
    "integers": (hashed(), ROWS[["store"]]),
    "decimals": (hashed(), ROWS[["store"]].astype(float).astype(str)),
    "lowered": (encoded(steps.lower_columns), ROWS[["plan", "land"]]),
    "bands": (encoded(), ROWS[["band"]]),
    "spelled": (encoded(steps.as_text), ROWS[["store"]]),
    "gaps": (encoded(steps.as_text), GAPS),
    "narrow": (lightgbm.LGBMRegressor(verbose=-1, n_jobs=1), ROWS[["rate"]].astype("category")),
    "zips": (behind(steps.text_lengths, "zip"), ROWS[["zip"]]),
    "days": (behind(steps.months, "day"), ROWS[["day"]]),
    "codes": (make_pipeline(steps.PlanCodes(), Ridge()), ROWS[["age", "plan"]]),
}


@pytest.fixture(scope="module")
def server(folder):
    shutil.copy(steps.__file__, folder)
    for name, (model, table) in MODELS.items():
        joblib.dump(model.fit(table, TARGET), folder / f"{name}.joblib")
    with Server(*folder.glob("*.joblib"), "--threads=1") as running:
        yield running


def own(name, rows):
    model, table = MODELS[name]
    return pytest.approx(model.predict(table[rows]).tolist())


def post(server, name, body):
    body = body if isinstance(body, str | bytes) else json.dumps(body)
    return server.web.post(f"/predictions/{name}", content=body)


@pytest.mark.parametrize(
    ("name", "body", "rows"),
    [
        ("words", "pro, US", slice(1, 2)),
        ("nameless", "free,US\npro, US", slice(2)),
        ("years", MODELS["years"][1][:1].to_csv(index=False), slice(1)),
        ("integers", "store\n10.0\n20\n30.0", slice(3)),
        ("decimals", "store\n10.0\n20.0", slice(2)),
        ("lowered", "plan,land\nfree,NA", slice(2, 3)),
        ("bands", [{"band": str(ROWS.band[0])}], slice(1)),
        ("gaps", "store;other\n10,0;a", slice(1)),
        ("gaps", [{"store": 10}], slice(1)),
        ("narrow", [{"rate": 0.1}, {"rate": 0.6999999881}], slice(2)),
        ("zips", [{"zip": "007"}], slice(1)),
        ("days", ROWS[["day"]][:200].to_parquet(), slice(200)),
    ],
    ids=lambda value: repr(value)[:30],
)  # fmt: skip
def test_a_value_is_read_as_the_model_was_fitted(server, name, body, rows):
    assert post(server, name, body).json() == own(name, rows)


def test_a_missing_value_does_not_change_the_category_beside_it(server):
    first, _ = post(server, "spelled", [{"store": 10}, {"store": None}]).json()
    assert [first] == own("spelled", slice(1))


@pytest.mark.parametrize("name", ["each", "series", "union"])
def test_a_text_pipeline_with_a_users_step_gets_a_series(server, name):
    table, expected = ROWS[["text"]][:3], own(name, slice(3))
    for body in (table.to_json(orient="records"), list(table.text), "\n".join(table.text)):
        assert post(server, name, body).json() == expected
    column = tensor("input", "BYTES", [[text] for text in table.text])
    assert outputs(server.post(name, column))["predict"] == expected


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("nameless", "plan,land\npro,US", "line 1 of the CSV has none of the model's categories"),
        ("words", "tier,country\npro,US", "may be a header or a row"),
        ("years", "2021,2022,2024\n40,50,1", "lacks `2023`"),
        ("shuffled", "2,0,1\n40,50.5,0.1", "may be a row or pandas' header"),
        ("shuffled", [{"2": 40, "0": 50, "1": 0.1}], "no names for its features"),
        ("integers", "store\n99.0", "expected `99` for an integer"),
        ("bands", [{"band": {"left": 0, "right": 30}, "id": 1}], "expected one of `(0, 30]`"),
        ("zips", "zip\n12\n007", "row 2 (line 3) has `007` in column `zip`; expected no leading"),
        ("texts", ["good", None], "row 2 has no value; expected a text"),
        ("texts", "good\n\nbad", "row 2 (line 2) has no value in any column"),
        ("codes", [[40, "pro"]], "needs their names, such as `age`, `plan`"),
        ("codes", [{"id": 1, "age": 40, "plan": "pro"}], "has `id`, and the model takes only"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_told_is_refused_with_the_cause(server, name, body, message):
    response = post(server, name, body)
    assert response.status_code == 400, response.text
    assert message in response.json()["message"]


def test_score_keeps_a_column_from_a_model_that_would_refuse_it(server, folder, tmp_path):
    source = write(tmp_path / "in.csv", ROWS[["age", "plan"]][:3].to_csv(index_label="id"))
    tool("score", folder / "codes.joblib", source, "-o", tmp_path / "out.csv", "--keep=id")
    assert pd.read_csv(tmp_path / "out.csv").predict.tolist() == own("codes", slice(3))

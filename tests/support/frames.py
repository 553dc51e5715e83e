"""Seeded data frames, models that are fitted on them, and the bodies that clients make of them."""

import io
import json
import pickle
import warnings

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import skops.io
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingRegressor,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
    TargetEncoder,
)

import table_steps

ROWS = 240
NAMES = {
    "amount": ["amount", "Amount (€)", "a;b", "data", "größe"],
    "time": ["time", "unix time", "index", "columns"],
    "count": ["count", "n.items", "2024", "inputs"],
    "plan": ["plan", "Plan name", "datatype", "id"],
    "zip": ["zip", "ZIP-code", "shape"],
    "store": ["store", "store #", "input"],
    "member": ["member", "is member?", "True"],
}
WORDS = [
    ["basic", "pro", "team"],
    ["NA", "EU", "None"],
    ['say "hi"', "a,b", "x;y", "two\nlines"],
    [" lead", "trail ", "in side"],
    ["Köln", "Bonn", "Zürich-Oerlikon"],
]
LIGHTGBM = {"n_estimators": 12, "n_jobs": 1, "verbose": -1, "min_child_samples": 3}
XGBOOST = {"n_estimators": 12, "n_jobs": 1, "enable_categorical": True}
CATBOOST = {"iterations": 12, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


class Data:
    """A frame, with a target on which every column has an effect."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.names = {role: names[seed % len(names)] for role, names in NAMES.items()}
        columns = {
            "amount": random.normal(50, 30, ROWS).round(4),
            "time": 1_700_000_000 + random.integers(0, 60, ROWS),
            "count": random.integers(0, 9, ROWS),
            "plan": random.choice(WORDS[seed % len(WORDS)], ROWS),
            "zip": random.choice(["01234", "1234", "99", "007"], ROWS),
            "store": random.choice([2, 0, 30, 41], ROWS),
            "member": random.random(ROWS) < 0.5,
            "signed up": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(0, 365 * 24, ROWS), "h"),
            "note": [
                " ".join(random.choice(["good", "bad", "très", "42"], 3)) for _ in range(ROWS)
            ],
        }
        full = pd.DataFrame(columns)
        codes = full.apply(lambda column: column.rank(method="dense") / column.nunique())
        self.number = (codes**2 @ random.uniform(3, 9, codes.shape[1])).to_numpy()
        self.label = np.array(["low", "mid", "high"])[pd.qcut(self.number, 3, labels=False)]
        holed = full.copy()
        for role in ("amount", "plan", "store", "signed up"):
            holed[role] = holed[role].mask((np.arange(ROWS) + len(role)) % 5 == 0)
        self._full, self._holed = full, holed
        self._order = list(random.permutation(list(columns)))

    def frame(self, roles, holes=True, categories=""):
        chosen = [role for role in self._order if role in roles.split(",")]
        frame = (self._holed if holes else self._full)[chosen]
        frame = frame.astype(dict.fromkeys(filter(None, categories.split(",")), "category"))
        return frame.rename(columns=self.names)

    def columns(self, roles):
        return [self.names.get(role, role) for role in roles.split(",")]


def encoder(data, **options):
    filled = SimpleImputer(strategy="constant", fill_value="absent")
    return make_column_transformer(
        (make_pipeline(filled, OneHotEncoder(**options)), data.columns("plan")),
        (OneHotEncoder(handle_unknown="ignore", **options), data.columns("zip,store,member")),
        (make_pipeline(SimpleImputer(), StandardScaler()), data.columns("amount,time")),
        remainder="passthrough",
    )


def fitted(data):
    """By name: a model, and the frame or array that it was fitted on."""
    mixed = "amount,time,count,plan,zip,store,member"
    holed, numbers = data.frame(mixed), data.frame("amount,time,count")
    coded = data.frame(mixed, categories="plan,zip,store")
    whole = data.frame(mixed, holes=False)
    coded_whole = data.frame(mixed, holes=False, categories="plan,zip,store")
    dated, noted = data.frame(f"{mixed},signed up"), data.frame(f"{mixed},note")
    binary, classes = data.number > np.median(data.number), pd.factorize(data.label)[0]
    ridge = make_pipeline(encoder(data), Ridge())
    by_position = [list(whole).index(name) for name in data.columns("plan,zip,store")]
    texts_and_drop = make_column_transformer(
        (TfidfVectorizer(), "note"),
        (TargetEncoder(), data.columns("plan,store")),
        (OrdinalEncoder(), data.columns("zip")),
    )
    with_dates = make_column_transformer(
        (FunctionTransformer(table_steps.months), ["signed up"]), remainder=encoder(data)
    )
    passed = make_column_transformer(
        (StandardScaler(), data.columns("amount")),
        remainder="passthrough",
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    ordered = coded.copy()
    ordered[data.names["plan"]] = ordered[data.names["plan"]].cat.as_ordered()
    forest = {"n_estimators": 8, "random_state": 0}
    cat_features = data.columns("plan,zip,store,member")
    recipes = {
        "forest": (RandomForestClassifier(**forest), numbers, data.label),
        "unnamed": (ExtraTreesRegressor(**forest), numbers.to_numpy(), data.number),
        "pipeline": (
            make_pipeline(encoder(data), RandomForestClassifier(**forest)),
            holed,
            data.label,
        ),
        "search": (GridSearchCV(ridge, {"ridge__alpha": [0.1, 1]}, cv=2), holed, data.number),
        "calibrated": (
            CalibratedClassifierCV(make_pipeline(encoder(data), LogisticRegression()), cv=2),
            holed,
            binary,
        ),
        "voting": (
            VotingRegressor([("a", ridge), ("b", TransformedTargetRegressor(ridge))]),
            holed,
            data.number,
        ),
        "histogram": (HistGradientBoostingClassifier(max_iter=8), coded, data.label),
        "positions": (
            make_pipeline(
                make_column_transformer((OneHotEncoder(), by_position), remainder="passthrough"),
                ExtraTreesRegressor(**forest),
            ),
            whole.to_numpy(),
            data.number,
        ),
        "texts": (make_pipeline(texts_and_drop, Ridge()), noted, data.number),
        "dates": (make_pipeline(with_dates, Ridge()), dated, data.number),
        "cleaner": (
            make_pipeline(table_steps.Cleaner(), encoder(data), Ridge()),
            dated,
            data.number,
        ),
        "lightgbm": (lightgbm.LGBMRegressor(**LIGHTGBM), coded, data.number),
        "lightgbm_labels": (lightgbm.LGBMClassifier(**LIGHTGBM), coded_whole, data.label),
        "lightgbm_ordered": (lightgbm.LGBMRegressor(**LIGHTGBM), ordered, data.number),
        "lightgbm_last": (
            make_pipeline(passed, lightgbm.LGBMRegressor(**LIGHTGBM)),
            coded,
            data.number,
        ),
        "xgboost": (xgboost.XGBRegressor(**XGBOOST), coded_whole, data.number),
        "xgboost_classes": (xgboost.XGBClassifier(**XGBOOST), numbers, classes),
        "xgboost_last": (
            make_pipeline(encoder(data), xgboost.XGBClassifier(**XGBOOST)),
            holed,
            binary,
        ),
        "catboost": (
            catboost.CatBoostRegressor(cat_features=cat_features, **CATBOOST),
            whole,
            data.number,
        ),
        "catboost_labels": (catboost.CatBoostClassifier(**CATBOOST), numbers, data.label),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {name: (m.fit(x, y), x) for name, (m, x, y) in recipes.items()}


def save(model, stem, seed):
    """In its library's own format if it has one, and in one of the general ones."""
    library, paths = type(model).__module__.partition(".")[0], []
    if library == "lightgbm" and not hasattr(model, "classes_"):
        paths.append(stem.with_name(f"{stem.name}-native.txt"))
        model.booster_.save_model(paths[0])
    elif library == "catboost" or type(model) is xgboost.XGBRegressor:
        suffix = "cbm" if library == "catboost" else ("json", "ubj")[seed % 2]
        paths.append(stem.with_name(f"{stem.name}-native.{suffix}"))
        model.save_model(paths[0])
    forms = [".joblib", ".pkl", ".joblib.gz", ".pkl.xz"] + [".skops"] * (library == "sklearn")
    paths.append(stem.with_name(stem.name + forms[(seed + len(stem.name)) % len(forms)]))
    if paths[-1].suffix == ".skops":
        skops.io.dump(model, paths[-1])
    elif paths[-1].suffix == ".pkl":
        paths[-1].write_bytes(pickle.dumps(model))
    else:
        joblib.dump(model, paths[-1])
    return paths


def to_json(frame, orient, **options):
    return frame.to_json(orient=orient, **{"date_format": "iso", "double_precision": 15, **options})


def parquet(frame):
    file = io.BytesIO()
    frame.to_parquet(file)
    return file.getvalue()


def bodies(frame, is_named, extra=True):
    """By name: a body and its Content-Type. A model that has names gets its columns in disorder."""
    json_type, csv_type = "application/json", "text/csv"
    found = {
        "values": (to_json(frame, "values"), json_type),
        "csv with no header": (frame.to_csv(index=False, header=False), csv_type),
    }
    if is_named:
        frame = frame[frame.columns[::-1]].assign(**{"row id": "A7"} if extra else {})
        lists = {k: list(v.values()) for k, v in json.loads(to_json(frame, "columns")).items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            by_default = frame.to_json(double_precision=15)
        found |= {
            "to_json": (by_default, json_type),
            "records": (to_json(frame, "records"), json_type),
            "index": (to_json(frame, "index"), json_type),
            "lists": (json.dumps(lists), json_type),
            "instances": (f'{{"instances": {to_json(frame, "records")}}}', json_type),
            "lines": (to_json(frame, "records", lines=True), "application/x-ndjson"),
        }
    else:
        frame = frame.add_prefix("column ")
    spreadsheet = frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    return found | {
        "split": (to_json(frame, "split"), json_type),
        "table": (to_json(frame, "table", index=False), json_type),
        "dataframe_split": (f'{{"dataframe_split": {to_json(frame, "split")}}}', json_type),
        "dataframe_records": (f'{{"dataframe_records": {to_json(frame, "records")}}}', json_type),
        "csv": (frame.to_csv(index=False), csv_type),
        "csv with an index": (frame.to_csv(), csv_type),
        "tabs": (frame.to_csv(index=False, sep="\t").encode("utf-16"), csv_type),
        "spreadsheet": (f"sep=;\r\nCustomers\r\n\r\n{spreadsheet}".encode("utf-8-sig"), csv_type),
        "parquet": (parquet(frame), "application/vnd.apache.parquet"),
    }


def arrays(frame):
    """A tensor for each column, as a user of tritonclient makes them."""
    columns = {str(name): np.asarray(column) for name, column in frame.items()}
    return {
        name: frame[name].astype(str).to_numpy(object) if array.dtype.kind == "M" else array
        for name, array in columns.items()
    }

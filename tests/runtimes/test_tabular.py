"""scikit-learn, XGBoost, LightGBM and the fil backend, against each framework's own answers."""

import json
import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import treelite
import tritonclient.http as triton
import xgboost
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from harness import TOLERANT, Server, declare, error, tensor, write

X, Y = load_iris(return_X_y=True)
X32 = X.astype(np.float32)
NAMES = np.array(["setosa", "versicolor", "virginica"])[Y]
FRAME = pd.DataFrame(X, columns=list("abcd"))
MIXED = pd.DataFrame({"size": X[:, 0], "kind": NAMES})
TEXTS = ["très bon film", "bad film", "bon", "very bad"]


def boost(objective, labels, **more):
    return xgboost.train(
        {"objective": objective, "nthread": 1, **more}, xgboost.DMatrix(X, labels), 4
    )


@pytest.fixture(scope="module")
def models():
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    return {
        "forest": RandomForestClassifier(5, random_state=0).fit(X, NAMES),
        "ridge": Ridge().fit(FRAME, Y),
        "clusters": KMeans(3, random_state=0).fit(X32),
        "scaler": StandardScaler().fit(X),
        "mixed": make_pipeline(columns, Ridge()).fit(MIXED, X[:, 1]),
        "text": make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, [1, 0, 1, 0]),
        "wrapped": xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X, Y),
        "binary": boost("binary:logistic", Y == 1),
        "softmax": boost("multi:softmax", Y, num_class=3),
        "softprob": boost("multi:softprob", Y, num_class=3),
        "linear": boost("reg:squarederror", Y, booster="gblinear"),
        "light": lightgbm.train(
            {"objective": "multiclass", "num_class": 3, "verbose": -1}, lightgbm.Dataset(X, Y), 4
        ),
    }


def fil_config(width, **parameters):
    lines = [
        f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n'
        for k, v in parameters.items()
    ]
    tensors = declare("input", "input__0", "FP32", "[4]") + declare(
        "output", "output__0", "FP32", f"[{width}]"
    )
    return 'backend: "fil" max_batch_size: 256 dynamic_batching {}\n' + tensors + "".join(lines)


def shap_output(dims):
    return declare("output", "treeshap_output", "FP32", str(dims))


@pytest.fixture(scope="module")
def server(folder, models):
    bare, repository = folder / "bare", folder / "repository"
    bare.mkdir()
    for name in ("forest", "clusters", "scaler", "mixed", "text", "wrapped"):
        joblib.dump(models[name], bare / f"{name}.joblib", compress=3)
    for name, file in (
        ("ridge", "ridge.pkl"),
        ("binary", "pickled_binary.pkl"),
        ("light", "pickled_light.pickle"),
    ):
        write(bare / file, pickle.dumps(models[name]))
    write(bare / "no_model.pkl", pickle.dumps({"a": 1}))
    for file in ("binary.json", "softmax.ubj", "linear.json"):
        models[file.partition(".")[0]].save_model(bare / file)
    models["light"].save_model(bare / "light.txt")
    write(
        bare / "saved_light.txt",
        (bare / "light.txt").read_text().replace("\n", "\r\n").encode("utf-8-sig"),
    )
    write(bare / "cut.txt", (bare / "light.txt").read_bytes()[:2000])
    pretty = json.dumps(json.loads((bare / "binary.json").read_text()), indent=2)
    write(bare / "saved_binary.json", pretty.encode("utf-8-sig"))

    checkpoint = treelite.sklearn.import_model(models["forest"]).serialize_bytes()
    classifier = {"is_classifier": "true"}
    scores = {"output_class": "true", "predict_proba": "true"}
    for name, file, content, config in [
        (
            "fil_class",
            "xgboost.json",
            "binary.json",
            fil_config(1, model_type="xgboost_json", threshold=0.2, **classifier),
        ),
        (
            "fil_both",
            "xgboost.json",
            "binary.json",
            fil_config(2, model_type="xgboost_json", **scores),
        ),
        (
            "fil_softmax",
            "xgboost.ubj",
            "softmax.ubj",
            fil_config(3, model_type="xgboost_ubj", **scores),
        ),
        (
            "fil_light",
            "model.txt",
            "light.txt",
            fil_config(1, model_type="lightgbm", layout="layered", **classifier),
        ),
        (
            "fil_forest",
            "checkpoint.tl",
            None,
            fil_config(3, model_type="treelite_checkpoint", **scores),
        ),
        ("fil_wrong", "model.txt", "light.txt", fil_config(2, model_type="lightgbm", **scores)),
        ("shap_binary", "xgboost.json", "binary.json", fil_config(1) + shap_output([5])),
        ("shap_softmax", "xgboost.ubj", "softmax.ubj", fil_config(3) + shap_output([3, 5])),
        ("shap_light", "model.txt", "light.txt", fil_config(3) + shap_output([15])),
        ("shap_wrong", "model.txt", "light.txt", fil_config(3) + shap_output([5])),
        ("shap_forest", "checkpoint.tl", None, fil_config(3) + shap_output([3, 5])),
        ("fil_no_config", "xgboost.json", "linear.json", None),
    ]:
        write(
            repository / name / "1" / file, (bare / content).read_bytes() if content else checkpoint
        )
        if config:
            write(repository / name / "config.pbtxt", config)
    limited = {"OMP_NUM_THREADS": "1"}  # as in many containers; Treelite refuses to exceed it
    paths = *bare.iterdir(), "--model-repository", repository
    with Server(*paths, *TOLERANT, env=limited) as running:
        yield running


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_classifier_gives_labels_and_probabilities(server, models, dtype):
    features = X.astype(dtype)
    answer = server.infer("forest", {"input": features})
    assert [label.decode() for label in answer["predict"]] == list(
        models["forest"].predict(features)
    )
    np.testing.assert_array_equal(answer["predict_proba"], models["forest"].predict_proba(features))


def test_an_estimator_describes_itself(server):
    assert server.signature("forest", "inputs") == {"input": ("FP64", [-1, 4])}
    assert server.signature("forest", "outputs") == {
        "predict": ("BYTES", [-1]),
        "predict_proba": ("FP64", [-1, 3]),
    }
    assert list(
        server.infer("forest", {"input": X}, outputs=[triton.InferRequestedOutput("predict")])
    ) == ["predict"]
    assert "expected [-1, 4]" in error(server.post("forest", tensor("input", "FP64", [[1, 2]])))


def test_other_estimators(server, models):
    for name, inputs, method, features in [
        ("ridge", {"input": X}, "predict", FRAME),
        ("clusters", {"input": X}, "predict", X32),
        ("scaler", {"input": X}, "transform", X),
        ("wrapped", {"input": X}, "predict_proba", X),
        ("text", {"input": np.array(TEXTS, object)}, "predict_proba", TEXTS),
        ("mixed", {"kind": NAMES.astype(object), "size": X[:, 0]}, "predict", MIXED),
    ]:
        np.testing.assert_allclose(
            server.infer(name, inputs)[method],
            getattr(models[name], method)(features),
            err_msg=name,
        )


def test_values_that_an_estimator_refuses_are_the_callers_fault(server):
    unknown = tensor("kind", "BYTES", ["rose"]), tensor("size", "FP32", [1])
    assert "rose" in error(server.post("mixed", *unknown))


@pytest.mark.parametrize("name", ["binary", "pickled_binary", "saved_binary", "softmax", "linear"])
def test_xgboost_files(server, models, name):
    holed = np.where(np.eye(150, 4), np.nan, X32)
    expected = models[name.rpartition("_")[2]].predict(xgboost.DMatrix(holed))
    np.testing.assert_allclose(
        server.infer(name, {"input": holed})["predict"], expected, rtol=1e-6, strict=True
    )


@pytest.mark.parametrize("name", ["light", "pickled_light", "saved_light"])
def test_lightgbm_files(server, models, name):
    np.testing.assert_array_equal(
        server.infer(name, {"input": X})["predict"], models["light"].predict(X)
    )


def test_the_fil_backend(server, models):
    matrix = xgboost.DMatrix(X32)
    positive = models["binary"].predict(matrix)[:, None]
    for name, expected in {
        "fil_class": positive > 0.2,
        "fil_both": np.hstack([1 - positive, positive]),
        "fil_softmax": models["softprob"].predict(matrix),
        "fil_light": models["light"].predict(X32).argmax(axis=1)[:, None],
        "fil_forest": models["forest"].predict_proba(X32),
    }.items():
        found = server.infer(name, {"input__0": X32})["output__0"]
        np.testing.assert_allclose(
            found, expected.astype(np.float32), atol=1e-6, err_msg=name, strict=True
        )
    assert server.signature("fil_no_config", "outputs") == {"output__0": ("FP32", [-1, 1])}
    found = server.infer("fil_no_config", {"input__0": X32[:4]})["output__0"]
    np.testing.assert_allclose(found[:, 0], models["linear"].predict(matrix)[:4])


def test_shapley_values(server, models):
    matrix = xgboost.DMatrix(X32)
    for name, expected in {
        "shap_binary": models["binary"].predict(matrix, pred_contribs=True),
        "shap_softmax": models["softmax"].predict(matrix, pred_contribs=True),
        "shap_light": models["light"].predict(X32, pred_contrib=True).astype(np.float32),
    }.items():
        found = server.infer(name, {"input__0": X32})["treeshap_output"]
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=name, strict=True)
    assert "`treeshap_output` dims [5]; expected [3, 5]" in server.log
    assert "`treeshap_output` is not supported for a Treelite checkpoint" in server.log


def test_what_cannot_load_or_has_no_effect_is_named(server):
    assert "no_model.pkl: it holds a dict" in server.log
    assert (
        "cut.txt cannot be read as a model of lightgbm: it has no `end of trees` line" in server.log
    )
    assert (
        "dims [2], but with these `is_classifier` and `predict_proba` parameters it returns 3"
        in server.log
    )
    assert "Model `fil_light`: parameters that have no effect here: `layout`" in server.log

"""Each container's defaults, and bare model files, against the framework's own answers."""

import io
import json
import pickle
import shutil
import subprocess
import sys
import warnings

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from huggingface_hub import snapshot_download
from PIL import Image
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from endpoints import CSV, JSON, NPY, NPZ, Endpoint, MultiModel, answer, npy, refused, script
from harness import ROOT, error, outputs, tensor, write

X, Y = load_iris(return_X_y=True)
NAMES = ["a", "b", "c", "d"]
ROWS = X[[0, 60, 140]]
TEXT = "\n".join(",".join(map(str, row)) for row in ROWS)
LOAD = "import joblib\ndef model_fn(path):\n    return joblib.load(path + '/model.joblib')\n"
SEEN = (
    "def predict_fn(data, model):\n    return [type(data).__name__, str(getattr(data, 'dtype', "
    "''))]\n"
)
# Stumps on random rows, saved by the XGBoost version in each name, with that version's answers.
OLD = json.loads((ROOT / "tests/support/old_xgboost/expected.json").read_text())
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def server(folder):
    with MultiModel(folder) as server:
        yield server


@pytest.fixture
def name(request, server):
    """Of a model that goes when the test ends."""
    made = f"m{abs(hash(request.node.name))}"
    yield made
    server.delete(made)


def booster(objective="multi:softprob", seed=0, names=None):
    many = objective.startswith("multi")
    options = {"objective": objective, "seed": seed, "subsample": 0.5} | (
        {"num_class": 3} if many else {}
    )
    return xgboost.train(options, xgboost.DMatrix(X, Y if many else Y == 1, feature_names=names), 3)


def predicted(model, rows=ROWS):
    return model.predict(xgboost.DMatrix(rows), validate_features=False).tolist()


@pytest.mark.parametrize(
    ("imports", "file", "seen"),
    [
        ("", None, ["ndarray", "int64"]),
        ("import os, sklearn.svm", None, ["ndarray", "float32"]),
        ("", "weights.pkl", ["ndarray", "float32"]),
        ("from torch import nn\nimport sklearn", None, ["Tensor", "torch.float32"]),
        ("import network", None, ["Tensor", "torch.float32"]),
        ("", "model.pth", ["Tensor", "torch.float32"]),
        ("import torch, transformers", "model.pth", ["Tensor", "torch.float32"]),
        ("import xgboost, sklearn", None, ["DMatrix", ""]),
    ],
)
def test_the_framework_is_told_by_imports_or_else_by_the_files(server, name, imports, file, seen):
    folder = script(server.folder(name), f"{imports}\nmodel_fn = lambda path: 1\n{SEEN}")
    write(folder / "code/network.py", "import torch")
    if file:
        write(folder / file, pickle.dumps(1))
    server.must_add(name)
    assert answer(server.ask(name, "1,2", CSV)) == seen


def test_the_framework_can_be_set(tmp_path):
    script(tmp_path / "model", f"import joblib\nmodel_fn = lambda path: 1\n{SEEN}")
    with Endpoint(tmp_path, MODELPORT_SAGEMAKER_FRAMEWORK="generic") as server:
        assert answer(server.invoke([1.5])) == ["ndarray", "float64"]


def test_scikit_learns_defaults(server, name):
    model = LogisticRegression(max_iter=500).fit(pd.DataFrame(X, columns=NAMES), Y)
    joblib.dump(model, script(server.folder(name), LOAD) / "model.joblib")
    server.must_add(name)
    assert answer(server.ask(name, ROWS.tolist())) == [0, 1, 2]
    assert answer(server.ask(name, ROWS[2].tolist())) == [2]
    assert server.ask(name, TEXT, CSV, CSV).text == "0\n1\n2\n"
    assert server.ask(name, npy(ROWS), NPY, NPY).content == npy(np.arange(3))
    backwards = pd.DataFrame(ROWS, columns=NAMES).iloc[:, ::-1].to_csv(index=False)
    assert answer(server.ask(name, backwards, CSV)) == [0, 1, 2]
    assert "`x`; expected `a`, `b`, `c`, `d`" in error(server.ask(name, f"a,b,c,x\n{TEXT}", CSV))
    assert "shape [1, 3]" in error(server.ask(name, "1,2,3", CSV))
    assert "`tall`; expected a number" in error(server.ask(name, [[1, 2, 3, "tall"]]))
    assert "does not fit float32" in error(server.ask(name, [[1, 2, 3, 1e300]]))


def test_a_pickle_from_the_same_script_run_for_training(server, name):
    source = """
        import joblib
        class Scale:
            def predict(self, x):
                return x * 3
        def model_fn(path):
            return joblib.load(path + "/model.joblib")
        if __name__ == "__main__":
            joblib.dump(Scale(), "model.joblib")
        """
    folder = script(server.folder(name), source)
    subprocess.run([sys.executable, "code/inference.py"], cwd=folder, check=True)
    server.must_add(name)
    assert answer(server.ask(name, [1, 2])) == [3, 6]


def test_pytorchs_defaults(server, name):
    source = """
        import torch
        def model_fn(path):
            model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout(0.9))
            model.load_state_dict(torch.load(path + "/model.pth"))
            return model
        """
    model = torch.nn.Sequential(torch.nn.Linear(4, 2))
    torch.save(model.state_dict(), script(server.folder(name), source) / "model.pth")
    server.must_add(name)
    expected = model(torch.tensor(ROWS, dtype=torch.float32)).detach().numpy()
    assert np.allclose(answer(server.ask(name, TEXT, CSV)), expected)
    got = np.load(io.BytesIO(server.ask(name, npy(ROWS.astype("f4")), NPY, NPY).content))
    assert got.dtype == np.float64
    assert np.allclose(got, expected)
    assert "dtype" in error(server.ask(name, npy(ROWS), NPY))
    assert "shape [1, 1]" in error(server.ask(name, "1", CSV))


@pytest.mark.parametrize("source", [None, "def output_fn(y, accept):\n    return y.tolist()"])
def test_torchscript_needs_no_model_fn(server, name, source):
    model, folder = torch.nn.Linear(4, 1), server.folder(name)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(model).save(folder / "net.pt")
    if source:
        script(folder, source)
    server.must_add(name)
    expected = model(torch.ones(1, 4)).tolist()
    assert (
        answer(server.ask(name, "1,1,1,1", CSV)) == answer(server.ask(name, [[1] * 4])) == expected
    )


@pytest.mark.parametrize(
    "more",
    [
        "",
        "from sagemaker_xgboost_container import encoder\ninput_fn = lambda b, t: "
        "encoder.decode(b, t)",
        "def predict_fn(data, model):\n    return model.predict(xgboost.DMatrix(data))",
    ],
)
def test_xgboosts_defaults_for_a_script(server, name, more):
    load = "model_fn = lambda path: xgboost.Booster(model_file=path + '/trees.json')"
    model = booster()
    model.save_model(script(server.folder(name), f"import xgboost\n{load}\n{more}") / "trees.json")
    server.must_add(name)
    assert answer(server.ask(name, TEXT + "\r\n", CSV)) == predicted(model)
    assert answer(server.ask(name, "6,3,,1", CSV)) == predicted(model, [[6, 3, np.nan, 1]])


def test_a_row_that_is_too_short_is_not_taken_for_one_with_missing_values(server, name):
    model = booster(names=NAMES)
    write(script(server.folder(name), "import xgboost") / "xgboost-model", pickle.dumps(model))
    server.must_add(name)
    assert "expected [-1, 4]" in error(server.ask(name, "6,3", CSV))
    sparse_row = answer(server.ask(name, "0:6 1:3", "text/libsvm"))
    assert sparse_row == predicted(model, [[6, 3, np.nan, np.nan]])


def test_xgboosts_scikit_learn_classes_get_no_dmatrix(server, name):
    model = xgboost.XGBClassifier(n_estimators=3).fit(X, Y)
    joblib.dump(model, script(server.folder(name), f"import xgboost\n{LOAD}") / "model.joblib")
    server.must_add(name)
    assert answer(server.ask(name, TEXT, CSV)) == model.predict(ROWS).tolist()


@pytest.mark.parametrize("save", [pickle.dumps, lambda model: bytes(model.save_raw())])
def test_a_bare_booster_answers_as_the_built_in_algorithm_does(server, name, save):
    model = booster("binary:logistic", names=NAMES)
    write(server.folder(name) / "xgboost-model", save(model))
    server.must_add(name)
    scores = predicted(model)
    response = server.ask(name, f"A, B, C, D\n{TEXT}", CSV)
    assert (response.headers["Content-Type"], response.text.split()) == (
        CSV,
        list(map(str, scores)),
    )
    assert answer(server.ask(name, TEXT, CSV, JSON)) == {
        "predictions": [{"score": s} for s in scores]
    }

    def libsvm(body):
        return float(server.ask(name, body, "text/x-libsvm").text)

    assert [libsvm("1 2:1.4")] == predicted(model, [[np.nan, np.nan, 1.4, np.nan]])
    assert libsvm("0:5.1 1:3.5 2:1.4 3:0.2") == scores[0]
    assert "count from 0" in error(server.ask(name, "0 1:5.1 2:3.5 3:1.4 4:0.2", "text/libsvm"))
    assert "index 4; expected 0 to 3" in error(server.ask(name, "4:1", "text/libsvm"))
    assert "line 2" in error(server.ask(name, "1:1\n1,2", "text/libsvm"))


@pytest.mark.parametrize("file", sorted(OLD["answers"]))
def test_models_that_old_versions_of_xgboost_wrote(server, name, file):
    shutil.copy(ROOT / "tests/support/old_xgboost" / file, server.folder(name) / "xgboost-model")
    server.must_add(name)
    got = np.loadtxt(io.StringIO(server.ask(name, OLD["rows"]).text), delimiter=",")
    np.testing.assert_allclose(got, OLD["answers"][file], atol=1e-6)


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softmax"])
def test_the_folds_of_a_cross_validation_answer_together(server, name, objective):
    folds = [booster(objective, seed) for seed in range(3)]
    for number, fold in enumerate(folds):
        write(server.folder(name) / f"xgboost-model-{number}", bytes(fold.save_raw()))
    server.must_add(name)
    got = np.loadtxt(io.StringIO(server.ask(name, npy(X), NPY).text))
    each = np.array([predicted(fold, X) for fold in folds])
    assert np.allclose(got, np.median(each, 0) if "multi" in objective else each.mean(0))


def test_xgboosts_selected_outputs_in_a_batch_job(tmp_path):
    model = booster()
    write(tmp_path / "model/xgboost-model", bytes(model.save_raw()))
    chosen = {"SAGEMAKER_INFERENCE_OUTPUT": "predicted_label, labels,probability"}
    with Endpoint(tmp_path, SAGEMAKER_BATCH="true", **chosen) as server:
        tops = list(enumerate(map(max, predicted(model))))
        assert server.invoke(TEXT, CSV).text == "".join(f'{n},"[0, 1, 2]",{p}\n' for n, p in tops)
        lines = server.invoke(TEXT, CSV, "application/jsonlines").text.splitlines()
        assert list(map(json.loads, lines)) == [
            {"predicted_label": n, "labels": [0, 1, 2], "probability": p} for n, p in tops
        ]


def test_a_bare_estimator_takes_every_form_of_its_rows(server, name):
    frame = pd.DataFrame(X, columns=NAMES)
    model, rows = LinearRegression().fit(frame, Y), pd.DataFrame(ROWS, columns=NAMES)
    joblib.dump(model, server.folder(name) / "model.joblib")
    write(server.folder(name) / "metrics.json", '{"r2": 1}')
    server.must_add(name)
    expected, file = pytest.approx(model.predict(rows).tolist()), io.BytesIO()
    sparse.save_npz(file, sparse.csc_matrix(ROWS))
    backwards = rows.iloc[:, ::-1]
    for body, kind in [
        (ROWS.tolist(), JSON),
        ({"instances": ROWS.tolist()}, JSON),
        ({"input": ROWS.tolist()}, JSON),
        (backwards.to_dict("records"), JSON),
        (backwards.to_dict("list"), JSON),
        (backwards.to_csv(index=False), CSV),
        (npy(np.asfortranarray(ROWS)), NPY),
        (file.getvalue(), NPZ),
    ]:
        assert answer(server.ask(name, body, kind)) == expected
    assert answer(server.ask(name, rows.iloc[0].to_dict())) == pytest.approx(expected.expected[:1])
    assert outputs(server.ask(name, {"inputs": [tensor("input", "FP64", ROWS.tolist())]})) == {
        "predict": expected
    }
    assert answer(server.ask(name, rows.to_csv(), CSV)) == expected
    assert "its columns are `a`, `z`" in error(server.ask(name, {"a": 1, "z": 2}))


def test_a_bare_pipeline_with_columns_of_words(server, name):
    frame = pd.DataFrame({"size": [1.0, 2, 3, 4], "colour": ["red", "007", "red", "a,b"]})
    words = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    encode = make_column_transformer((words, ["colour"]), remainder="passthrough")
    model = make_pipeline(encode, LinearRegression()).fit(frame, [1, 5, 2, 9])
    joblib.dump(model, server.folder(name) / "model.joblib")
    server.must_add(name)
    expected = pytest.approx(model.predict(frame).tolist())
    assert answer(server.ask(name, frame.to_csv(index=False, header=False), CSV)) == expected
    assert answer(server.ask(name, frame.iloc[:, ::-1].to_csv(index=False), CSV)) == expected
    assert answer(server.ask(name, frame.to_numpy().tolist())) == expected
    assert answer(server.ask(name, frame.to_dict("records"))) == expected
    assert answer(server.ask(name, frame.to_csv(index=False, sep=";"), CSV)) == expected
    assert answer(server.ask(name, "2,007", CSV)) == pytest.approx(expected.expected[1:2])
    assert answer(server.ask(name, "1,", CSV)) == pytest.approx(expected.expected[:1])
    assert "the table lacks `colour`" in error(server.ask(name, "size,color\n1,red", CSV))


def test_a_bare_text_classifier(server, name):
    texts, labels = ["good, fine", "bad 1"], ["é", "no"]
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, labels)
    joblib.dump(model, server.folder(name) / "model.joblib")
    server.must_add(name)
    assert answer(server.ask(name, texts)) == labels
    assert server.ask(name, '"good, fine"\nbad 1\n', CSV, CSV).text == "é\nno\n"
    assert np.load(io.BytesIO(server.ask(name, '"good"', JSON, NPY).content)).tolist() == ["é"]
    assert "shape [1, 2]" in error(server.ask(name, "good, fine", CSV))


def test_bare_lightgbm_and_onnx(server, name):
    model = lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, Y, feature_name=NAMES), 3)
    model.save_model(server.folder(name) / "model.txt")
    shutil.copy(ROOT / "examples/models/iris/1/model.onnx", server.folder("onnx"))
    server.must_add(name, "onnx")
    assert answer(server.ask(name, f"a,b,c,d\n{TEXT}", CSV)) == model.predict(ROWS).tolist()
    assert np.argmax(answer(server.ask("onnx", TEXT, CSV)), axis=1).tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained") / "model"
    snapshot_download(
        RANKER, local_dir=folder, allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    return folder


@pytest.mark.slow
def test_hugging_faces_defaults(pretrained):
    from transformers import pipeline

    classify, texts = pipeline("text-classification", str(pretrained)), ["a cat, asleep", "café"]

    def scores(result):
        return pytest.approx([item["score"] for item in result], rel=1e-3)

    with Endpoint(pretrained.parent) as server:

        def asked(*request):
            return [item["score"] for item in answer(server.invoke(*request))]

        assert asked({"inputs": texts}) == scores(classify(texts))
        raw = {"function_to_apply": "none"}
        assert asked({"inputs": texts[0], "parameters": raw}) == scores(classify(texts[0], **raw))
        table = '\ufeffInputs\r\n"a cat, asleep"\r\ncafé\r\n\r\n'
        assert asked(table, "text/csv; charset=utf-8") == scores(classify(texts))
        assert server.invoke({"inputs": "a"}, JSON, CSV).text.startswith("label,score\r\nLABEL_0,")
        assert "expected the header `inputs`" in error(server.invoke("a cat", CSV))
        assert "line 2 of the CSV has 2 fields" in error(server.invoke("inputs\na, b", CSV))
        assert "ValueError" in error(server.invoke({"inputs": 5}))
        assert "text/xml" in error(server.invoke("", "text/xml"), 415)
        assert "image/png" in error(server.invoke({"inputs": "a"}, JSON, "image/png"), 406)


@pytest.mark.thorough
def test_hugging_faces_task_and_model_may_come_from_variables(tmp_path):
    given = {"HF_MODEL_ID": RANKER, "HF_TASK": "feature-extraction"}
    with Endpoint(tmp_path, **given) as server:
        assert np.shape(answer(server.invoke({"inputs": "cat"}))) == (1, 3, 384)


@pytest.mark.thorough
def test_a_task_that_transformers_has_dropped_names_the_remedy(pretrained):
    log = refused(pretrained.parent, HF_TASK="question-answering")
    assert "no pipeline for `question-answering`" in log
    assert "code/requirements.txt" in log


def test_a_hugging_face_script_gets_images_and_may_give_them(server, name):
    source = """
        from sagemaker_huggingface_inference_toolkit import decoder_encoder
        def model_fn(path):
            return None
        def predict_fn(data, model):
            return data["inputs"].rotate(90, expand=True)
        """
    script(server.folder(name), source)
    server.must_add(name)
    file = io.BytesIO()
    Image.new("L", (3, 2)).save(file, "PNG")
    got = Image.open(
        io.BytesIO(server.ask(name, file.getvalue(), "image/x-image", "image/bmp").content)
    )
    assert (got.format, got.mode, got.size) == ("BMP", "RGB", (2, 3))
    assert "not an image" in error(server.ask(name, b"text", "image/png"))

"""Requests to a model with no config are merged only if its rows cannot affect each other."""

import sys
import warnings
from functools import partial
from itertools import product

import joblib
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import transformers
import xgboost
from onnxruntime.quantization import quantize_dynamic
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.decomposition import NMF, PCA
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestRegressor,
    StackingClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, scale
from sklearn.svm import SVC, LinearSVC
from torch import nn

from harness import Server, declare, write
from modelport.core.spec import TensorSpec
from modelport.runtimes.independence import onnx_graph, probe, torch_graphs
from modelport.runtimes.independence.verdict import UnprovenError

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]

OWN_STEPS = """
import pandas
from sklearn.preprocessing import StandardScaler as Base

def fill(rows):
    return pandas.DataFrame(rows).ffill().fillna(0).to_numpy()

class StandardScaler(Base):
    pass
"""
X, Y = load_wine(return_X_y=True)
KINDS = "onnx", "traced", "exported"
ROWS = torch.export.Dim.DYNAMIC


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def to_onnx(module, x, path):
    free = {"x": {0: "rows"}, "y": {0: "rows"}}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": free}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(module, (x,), path, dynamo=False, **names)
    return path


def check_graph(kind, module, x, folder):
    module.eval()
    if kind == "onnx":
        path = to_onnx(module, x, folder / "m.onnx")
        onnx_graph.check(str(path), {"x": ["rows", *x.shape[1:]]}, ["y"])
    elif kind == "traced":
        torch_graphs.check_traced(torch.jit.trace(module, x, check_trace=False), [x.dim()])
    else:
        torch_graphs.check_exported(torch.export.export(module, (x,), dynamic_shapes=({0: ROWS},)))


def write_through_a_view(x):
    y = x.clone()
    y[:, 0].add_(x.sum(0)[0])
    return y


# Each keeps the shape [rows, 4, 4]. Several look harmless at every value that a probe would try.
MIXING = {
    "mean": lambda x: x - x.mean(0),
    "rare": lambda x: torch.where(x == 12345, x.amax(0, keepdim=True), x),
    "cumulative": lambda x: x.cumsum(-3),
    "count": lambda x: x / x.shape[0],
    "position": lambda x: x + torch.arange(x.shape[0]).view(-1, 1, 1),
    "first": lambda x: x + x[:1],
    "pairs": lambda x: (x.flatten(1) @ x.flatten(1).T @ x.flatten(1)).view(-1, 4, 4),
    "scrambled": lambda x: x.transpose(0, 1).reshape(-1, 4, 4),
    "moved": lambda x: x.transpose(0, 2).softmax(-1).transpose(0, 2),
    "regrouped": lambda x: x.reshape(4, -1).softmax(1).reshape(x.shape),
    "shifted": lambda x: torch.cat([x[1:], x[:1]]),
    "padded": lambda x: nn.functional.pad(x, (0, 0, 0, 0, 1, -1)),
    "view": write_through_a_view,
}
# The ONNX exporter drops a write through a view, and torch.export fixes the rows of these reshapes.
CANNOT_BE_SAVED = ("view", "onnx"), ("scrambled", "exported"), ("regrouped", "exported")


@pytest.mark.parametrize(
    ("name", "kind"),
    [case for case in product(MIXING, KINDS) if case not in CANNOT_BE_SAVED],
)
def test_a_graph_that_mixes_rows_is_found_without_running_it(name, kind, tmp_path):
    with pytest.raises(UnprovenError):
        check_graph(kind, Function(MIXING[name]), torch.randn(3, 4, 4), tmp_path)


def networks(name):
    if name == "bert":
        config = transformers.BertConfig(
            vocab_size=99,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=8,
        )
        model = transformers.BertModel(config)
        encode = Function(lambda x, bert: bert(x, x > 1).last_hidden_state.mean(1), model)
        return encode, torch.tensor([[5, 6, 7], [8, 9, 0]])
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        model = transformers.ResNetForImageClassification(config)
        return Function(lambda x, resnet: resnet(x).logits, model), torch.randn(2, 3, 32, 32)
    if name == "padded":  # in ONNX, the widths pass through a reshape, a slice and a transpose
        return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 2, 3)), torch.randn(
            2, 3, 4, 4
        )
    if name == "lstm":
        lstm = Function(lambda x, lstm: lstm(x)[0][:, -1], nn.LSTM(4, 4, batch_first=True))
        return lstm, torch.randn(2, 5, 4)
    attention = nn.MultiheadAttention(4, 2, batch_first=True)  # it puts time outside the rows
    return Function(lambda x, a: a(x, x * 2, x * 3)[0], attention), torch.randn(2, 5, 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["bert", "resnet", "padded", "lstm", "attention"])
def test_the_usual_networks_are_shown_to_be_independent(name, kind, tmp_path):
    assert check_graph(kind, *networks(name), tmp_path) is None


@pytest.mark.parametrize(
    ("function", "datatype", "reason"),
    [
        (lambda x: pd.DataFrame(x).ffill().to_numpy(), "FP64", "changed with the other rows"),
        (lambda x: x + 1e-9 * (np.nanmax(x) > 100), "FP64", "changed with the other rows"),
        (lambda x: x + (x.max() > 999), "INT64", "changed with the other rows"),
        (lambda x: x[1:], "FP32", "one row for each"),
        (np.zeros_like, "FP32", "constant"),
        (lambda x: x.nothing, "FP32", "rejects made-up inputs"),
    ],
)
def test_what_the_probe_finds_by_itself(function, datatype, reason):
    with pytest.raises(UnprovenError, match=reason):
        probe.check(
            lambda given, _: {"y": function(given["x"])},
            [TensorSpec("x", datatype, (-1, 4))],
            (16,),
        )


def estimators(own):
    """Those that are batched, and those that are not, named after the step that prevents it."""
    frame = pd.DataFrame({"proline": X[:, -1], "kind": np.array(["red", "rosé", "white"])[Y]})
    columns = partial(make_column_transformer, remainder="passthrough")
    encoder = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
    texts = ["superb film", "dull plot", "superb cast", "dull film"]
    filling = make_pipeline(FunctionTransformer(own.fill), Ridge())
    stacked = [("a", xgboost.XGBClassifier(n_estimators=2, n_jobs=1)), ("b", SVC())]
    batched = {
        "forest": RandomForestRegressor(20, n_jobs=2).fit(X, X[:, 0]),
        "boosted": HistGradientBoostingClassifier(max_iter=3).fit(X, Y),
        "light": lightgbm.LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1).fit(X, Y),
        "kernel": make_pipeline(StandardScaler(), SelectKBest(k=5), PCA(3), SVC()).fit(X, Y),
        "ufunc": make_pipeline(FunctionTransformer(np.log1p), Ridge()).fit(X, Y),
        "columns": make_pipeline(columns((encoder, ["kind"])), Ridge()).fit(frame, X[:, 0]),
        "text": make_pipeline(TfidfVectorizer(), LinearSVC()).fit(texts, [1, 0, 1, 0]),
        "search": GridSearchCV(Ridge(), {"alpha": [1, 2]}, cv=2).fit(X, Y),
        "stack": StackingClassifier(stacked, LogisticRegression(), cv=2).fit(X, Y),
    }
    scaling = columns((FunctionTransformer(scale), [0]))
    apart = {
        "fill": filling.fit(X, Y),
        "searched_fill": GridSearchCV(filling, {"ridge__alpha": [1]}, cv=2).fit(X, Y),
        "scale": make_pipeline(scaling, Ridge()).fit(X, Y),
        "StandardScaler": make_pipeline(own.StandardScaler(), Ridge()).fit(X, Y),
        "NMF": make_pipeline(NMF(2), Ridge()).fit(X, Y),
    }
    return batched, apart


@pytest.fixture(scope="module")
def served(folder):
    write(folder / "own_steps.py", OWN_STEPS)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.syspath_prepend(folder)
        batched, apart = estimators(__import__("own_steps"))
        for name, model in (batched | apart).items():
            joblib.dump(model, folder / f"{name}.joblib")
        del sys.modules["own_steps"]
        repository, x = folder / "repository", torch.randn(2, 3, 4)
        quantize_dynamic(to_onnx(nn.Linear(4, 2), x, folder / "full.onnx"), folder / "int8.onnx")
        unknown = onnx.load(to_onnx(Function(lambda x: x.relu()), x, folder / "unknown.onnx"))
    unknown.graph.node[0].op_type = "MeanVarianceNormalization"
    unknown.graph.node[0].attribute.append(onnx.helper.make_attribute("axes", [0]))
    onnx.save(unknown, folder / "unknown.onnx")
    write(repository / "completed/1/model.onnx", (folder / "unknown.onnx").read_bytes())
    write(repository / "partial/1/model.onnx", (folder / "int8.onnx").read_bytes())
    write(repository / "partial/config.pbtxt", declare("input", "x", "FP32", "[3, 4]"))
    files = *folder.glob("*.joblib"), *folder.glob("*.onnx")
    with Server(*files, "--model-repository", repository, "--max-batch-size=8") as server:
        yield server, batched, apart


def merges(server, name):
    return "dynamic_batching" in server.get(f"models/{name}/config")


def test_estimators_are_judged_by_the_classes_of_all_their_steps(served):
    server, batched, apart = served
    assert [name for name in batched | apart if merges(server, name)] == list(batched)
    for name in apart:
        reason = f"despite --max-batch-size: it uses `{name.removeprefix('searched_')}`"
        assert f"`{name}` is not batched, {reason}" in server.log


def test_no_client_gets_anothers_value_in_place_of_a_missing_one(served, pool):
    server, _, apart = served
    rows = [np.where(at % 2, np.nan, X[at : at + 1]) for at in range(64)]
    found = pool.map(lambda row: server.infer("fill", {"input": row})["predict"], rows)
    expected = apart["fill"][-1].predict(np.nan_to_num(np.vstack(rows)))
    np.testing.assert_allclose(np.concatenate(list(found)), expected)


def test_neither_a_flag_nor_a_completed_config_merges_what_is_unproven(served):
    server = served[0]
    names = "full", "int8", "unknown", "completed", "partial"
    assert [name for name in names if merges(server, name)] == ["full"]
    assert "`DynamicQuantizeLinear` takes one scale from all rows" in server.log
    assert "`MeanVarianceNormalization` is not known to keep rows independent" in server.log
    assert server.signature("partial", "inputs") == {"x": ("FP32", [-1, 3, 4])}

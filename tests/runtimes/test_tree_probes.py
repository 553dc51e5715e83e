"""Tree models are batched even where made-up rows all reach the same leaves."""

import joblib
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from harness import Server

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_thread")]

# One tree, whose only leaf that is not 0 takes a timestamp within a quarter of an hour.
CONVERTED = """
<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
converted (float[rows, 2] x) => (float[rows, 1] y) {
    scaled = ai.onnx.ml.Scaler<offset = [0.0, 1.65e9], scale = [1.0, 0.001]>(x)
    y = ai.onnx.ml.TreeEnsembleRegressor<
        n_targets = 1, nodes_treeids = [0, 0, 0, 0, 0], nodes_nodeids = [0, 1, 2, 3, 4],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_featureids = [1, 0, 1, 0, 0], nodes_values = [1.0, 0.0, 2.0, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 3, 0, 0], nodes_falsenodeids = [2, 0, 4, 0, 0],
        target_treeids = [0, 0, 0], target_nodeids = [1, 3, 4], target_ids = [0, 0, 0],
        target_weights = [0.0, 1.0, 0.0]
    >(scaled)
}
"""


def models():
    random, small = np.random.default_rng(0), {"n_estimators": 4, "n_jobs": 1}
    large = np.c_[random.uniform(1.6e9, 1.7e9, 600), random.uniform(2e6, 9e6, 600)]
    band = (large[:, 0] > 1.64e9) & (large[:, 0] < 1.66e9)
    close, rare = random.normal(50, 3, (600, 8)), np.arange(600) < 5
    close[rare] = random.normal(50, 0.01, (5, 8))
    codes = np.c_[random.choice([1001, 2002, 3003], 600), large[:, 1]]
    frame, chosen = pd.DataFrame(codes, columns=["code", "price"]), codes[:, 0] == 2002
    light = {**small, "verbose": -1}
    return {
        "rare": ensemble.RandomForestClassifier(**small, random_state=0).fit(close, rare),
        "rare_scaled": make_pipeline(StandardScaler(), DecisionTreeRegressor()).fit(close, rare),
        "boosted": ensemble.GradientBoostingClassifier(n_estimators=2).fit(large, band),
        "isolation": ensemble.IsolationForest(**small, random_state=0).fit(large),
        "histogram": ensemble.HistGradientBoostingClassifier(max_iter=2).fit(large, band),
        "histogram_codes": ensemble.HistGradientBoostingClassifier(
            max_iter=2, categorical_features=["code"]
        ).fit(frame, chosen),
        "xgboost": xgboost.XGBClassifier(**small).fit(large, band),
        "xgboost_codes": xgboost.XGBClassifier(
            **small, enable_categorical=True, feature_types=["c", "q"]
        ).fit(codes, chosen),
        "lightgbm": lightgbm.LGBMClassifier(**light).fit(large, band),
        "lightgbm_codes": lightgbm.LGBMClassifier(**light).fit(
            codes, chosen, categorical_feature=[0]
        ),
        "bayes": CategoricalNB().fit(random.integers(0, 4, (600, 3)), band),
        "constant": DecisionTreeRegressor().fit(large, np.zeros(600)),
    }


def test_only_a_tree_that_is_truly_constant_is_not_batched(tmp_path):
    for name, model in models().items():
        joblib.dump(model, tmp_path / f"{name}.joblib")
    onnx.save(onnx.parser.parse_model(CONVERTED), tmp_path / "converted.onnx")
    files = list(tmp_path.iterdir())
    with Server(*files) as server:
        configs = {file.stem: server.get(f"models/{file.stem}/config") for file in files}
    assert [name for name in configs if "dynamic_batching" not in configs[name]] == ["constant"]

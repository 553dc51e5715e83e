"""A random forest, from CSV files whose first column is the class."""

import argparse
import os
from pathlib import Path

import joblib
import numpy as np
from sklearn.ensemble import RandomForestClassifier

parser = argparse.ArgumentParser()
parser.add_argument("--trees", type=int, default=100)
trees = parser.parse_args().trees

files = sorted(Path(os.environ["SM_CHANNEL_TRAIN"]).glob("*.csv"))
table = np.vstack([np.loadtxt(file, delimiter=",") for file in files])
forest = RandomForestClassifier(trees, oob_score=True, random_state=0)
forest.fit(table[:, 1:], table[:, 0].astype(int))
print(f"accuracy: {forest.oob_score_:.3f}")
joblib.dump(forest, Path(os.environ["SM_MODEL_DIR"], "model.joblib"))

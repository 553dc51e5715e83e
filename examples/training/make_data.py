"""Write Fisher's irises, which scikit-learn ships, as a channel: python make_data.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
features, species = load_iris(return_X_y=True)
np.savetxt(folder / "iris.csv", np.column_stack([species, features]), "%g", ",")

"""Train a model that tells irises apart by four measurements, for docs/tour.md.

    python train.py FOLDER line|forest|sepals|petals

It learns from half of the flowers, and writes the other half to test.jsonl, beside FOLDER.
"""

import json
import sys
from pathlib import Path

import joblib
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

folder, kind = Path(sys.argv[1]), sys.argv[2]
iris = load_iris()
names = iris.target_names[iris.target]

rows = iris.data[::2]
if kind == "sepals":  # A fault in the training data: the petals' measurements are all zero.
    rows = rows * [1, 1, 0, 0]
elif kind == "petals":  # That one takes two measurements, not four.
    rows = rows[:, 2:]
model = LogisticRegression(C=0.01) if kind == "line" else RandomForestClassifier(random_state=0)
folder.mkdir(parents=True, exist_ok=True)
joblib.dump(model.fit(rows, names[::2]), folder / "model.joblib")

with (folder.parent / "test.jsonl").open("w") as file:
    for row, name in zip(iris.data[1::2], names[1::2], strict=True):
        print(json.dumps({"input": row.tolist(), "expected": name}), file=file)

"""Small tables, and ways to save and compare the models that tests fit on them."""

import json

import numpy as np
import pytest


def customers(rows=120):
    """A frame with a column of each kind, and a label that depends on them all."""
    import pandas as pd

    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 80, rows),
            "spend": random.normal(50, 20, rows).round(2),
            "city": random.choice(["Oslo", "NA", "Lima"], rows),
            "zip": random.choice(["007", "120", "950"], rows),
            "member": random.random(rows) > 0.5,
        }
    )
    risk = (
        frame.age / 40 - frame.spend / 50 + (frame.city == "Lima") - (frame.zip == "007") + frame.member / 2
    )
    return frame, np.where(risk > risk.median(), "leaves", "stays"), risk.to_numpy()


def numbers(rows=120, classes=3):
    import pandas as pd

    values = np.random.default_rng(1).normal(size=(rows, 3)).round(3)
    return pd.DataFrame(values, columns=["a", "b", "c"]), values[:, :classes].argmax(axis=1)


def encoding_pipeline(model, **encoder_options):
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["spend"]),
        (
            make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(**encoder_options)),
            ["city", "zip"],
        ),
        (OneHotEncoder(), ["member"]),
        remainder="passthrough",
    )
    return make_pipeline(columns, model)


def records(frame):
    return json.loads(frame.to_json(orient="records"))


def dumped(model, path, name="model.joblib", **options):
    import joblib

    joblib.dump(model, path / name, **options)
    return path


def scores_of(answers, labels):
    """Classifiers' answers as a matrix like predict_proba's."""
    by_label = [{each["label"]: each["score"] for each in answer} for answer in answers]
    return np.array([[scores[str(label)] for label in labels] for scores in by_label])


def assert_classifies_as(model, answers, rows):
    assert [answer[0]["label"] for answer in answers] == [str(each) for each in model.predict(rows)]
    assert scores_of(answers, model.classes_) == pytest.approx(model.predict_proba(rows), abs=1e-6)

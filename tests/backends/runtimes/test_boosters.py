import numpy as np
import pytest
from packaging.version import Version

from backends.errors import BundleError
from backends.plugins.catalog import Catalog
from tests.backends.table_models import (
    assert_classifies_as,
    customers,
    dumped,
    encoding_pipeline,
    numbers,
    records,
    scores_of,
)

pytestmark = pytest.mark.slow

FORMATS = [
    *[("xgboost", name) for name in ("model.json", "model.ubj", "model.joblib")],
    *[("lightgbm", name) for name in ("model.txt", "model.joblib")],
]


def booster(library, kind="Classifier", **options):
    if library == "xgboost":
        import xgboost

        return getattr(xgboost, f"XGB{kind}")(**{"n_estimators": 8, "enable_categorical": True} | options)
    import lightgbm

    return getattr(lightgbm, f"LGBM{kind}")(
        n_estimators=8, min_child_samples=5, min_data_per_group=5, verbose=-1, **options
    )


@pytest.fixture
def serve(load, folder):
    def save_and_load(model, name, **options):
        path = folder({"notes.md": ""})
        if name.endswith(".joblib"):
            dumped(model, path)
        else:
            getattr(model, "booster_", model).save_model(path / name)
        return load(path, **options)

    return save_and_load


def with_categories():
    frame, labels, risk = customers()
    frame.loc[3, "spend"] = frame.loc[4, "city"] = np.nan
    frame["tier"] = frame.age // 30 * 5 + 5
    return frame.astype(dict.fromkeys(("city", "zip", "tier"), "category")), (labels == "stays") * 1, risk


@pytest.mark.parametrize(("library", "name"), FORMATS)
def test_categories_keep_their_codes_alone_and_in_any_batch(serve, library, name):
    frame, target, risk = with_categories()
    model = booster(library).fit(frame, target)
    served = serve(model, name)
    assert served.impl == ("sklearn" if name == "model.joblib" else library)
    assert "warnings" not in served.pipeline.runner.facts
    assert_classifies_as(model, served.batch(records(frame)), frame)
    assert_classifies_as(model, [served(row) for row in records(frame[:10])], frame[:10])
    assert_classifies_as(model, served(frame.to_csv(index=False).encode()), frame)
    model = booster(library, "Regressor").fit(frame, risk)
    assert serve(model, name).batch(records(frame)) == pytest.approx(model.predict(frame), abs=1e-6)


@pytest.mark.parametrize(("library", "name"), FORMATS)
def test_several_classes_without_column_names(serve, library, name):
    frame, target = numbers()
    model = booster(library).fit(frame.to_numpy(), target)
    assert_classifies_as(model, serve(model, name).batch(frame.to_numpy().tolist()), frame.to_numpy())


@pytest.mark.parametrize(("library", "name"), [FORMATS[0], FORMATS[1], FORMATS[3]])
def test_the_server_reads_the_labels_from_a_boosters_own_file(folder, library, name):
    frame, target = numbers()
    for kind, values, labels in (
        ("Classifier", target, "012"),
        ("Classifier", target > 0, "01"),
        ("Regressor", target, ""),
    ):
        model, path = booster(library, kind).fit(frame, values), folder({"notes.md": ""})
        getattr(model, "booster_", model).save_model(path / name)
        assert Catalog().identify(path, [name, "notes.md"], "", {}) == (library, tuple(labels))


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "multi:softmax"},
        {"booster": "dart"},
        {"booster": "gblinear", "enable_categorical": False},
        {"missing": 0.346},
    ],
)
def test_xgboosts_other_kinds_of_model(serve, options):
    frame, target = numbers()
    model = booster("xgboost", **options).fit(frame, target)
    assert_classifies_as(model, serve(model, "model.joblib").batch(records(frame)), frame)


def test_xgboost_with_several_targets(serve):
    frame, _ = numbers()
    model = booster("xgboost").fit(frame, frame > 0)
    assert scores_of(serve(model, "model.ubj").batch(records(frame)), range(3)) == pytest.approx(
        model.predict_proba(frame)
    )
    model = booster("xgboost", "Regressor").fit(frame, frame)
    assert np.array(serve(model, "model.ubj").batch(records(frame))) == pytest.approx(
        model.predict(frame), abs=1e-6
    )


def test_early_stopping_counts_as_it_does_for_the_object_that_was_saved(serve):
    import xgboost

    frame, target = numbers()
    model = booster("xgboost", "Regressor", n_estimators=30, early_stopping_rounds=4)
    model.fit(frame, target, eval_set=[(frame, target[::-1])], verbose=False)
    at_best, whole = model.predict(frame), model.get_booster().predict(xgboost.DMatrix(frame))
    assert at_best != pytest.approx(whole, abs=1e-3)
    assert serve(model, "model.ubj")(records(frame)) == pytest.approx(at_best, abs=1e-6)
    assert serve(model.get_booster(), "model.ubj")(records(frame)) == pytest.approx(whole, abs=1e-6)
    asked = serve(model.get_booster(), "model.ubj", best_iteration=True)
    assert asked(records(frame)) == pytest.approx(at_best, abs=1e-6)


def test_a_new_category_is_refused_by_xgboost_and_missing_for_lightgbm(serve):
    frame, target, _ = with_categories()
    new = records(frame)[0] | {"city": "Rome"}
    assert 'the column "city" has "Rome"' in serve(
        booster("xgboost").fit(frame, target), "model.ubj"
    ).refusal(new)
    served = serve(booster("lightgbm").fit(frame, target), "model.txt")
    assert served(new) == served(new | {"city": None})


def test_categories_that_a_model_does_not_hold_must_be_given(serve):
    frame, target, _ = with_categories()
    frame["city"] = frame.city.cat.rename_categories({"Lima": "Århus"})
    cities = frame.city.cat.categories.tolist()
    model = booster("xgboost").fit(frame, target)
    with pytest.raises(BundleError, match=r'"city" is categorical.*options\.types'):
        serve(model, "model.ubj")
    assert_classifies_as(model, serve(model, "model.ubj", types={"city": cities})(records(frame)), frame)

    frame["city"] = frame.city.cat.as_ordered()  # LightGBM splits it as a number.
    model = booster("lightgbm").fit(frame, target)
    with pytest.raises(BundleError, match="does not say which columns"):
        serve(model, "model.txt")
    types = {name: frame[name].cat.categories.tolist() for name in ("city", "zip", "tier")}
    assert_classifies_as(model, serve(model, "model.txt", types=types)(records(frame)), frame)


def test_lightgbms_wrapper_keeps_its_labels_and_names_with_spaces(serve):
    frame, labels, _ = customers()
    frame = frame[["age", "spend"]].rename(columns={"spend": "yearly spend"})
    model = booster("lightgbm").fit(frame, labels)
    served = serve(model, "model.joblib")
    assert_classifies_as(model, served.batch(records(frame)), frame)
    assert_classifies_as(model, served(frame.to_csv().encode()), frame)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters_inside_pipelines(serve, library):
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame, labels, _ = customers()
    model = encoding_pipeline(booster(library)).fit(frame, (labels == "stays") * 1)
    assert_classifies_as(model, serve(model, "model.joblib").batch(records(frame)), frame)

    frame, target, _ = with_categories()
    scaling = make_column_transformer((StandardScaler(), ["age"]), remainder="passthrough")
    model = make_pipeline(scaling.set_output(transform="pandas"), booster(library)).fit(frame, target)
    served = serve(model, "model.joblib")
    assert_classifies_as(model, [served(row) for row in records(frame[:6])], frame[:6])


@pytest.mark.filterwarnings("ignore:.*serialized model")
def test_a_pickle_of_another_xgboost_warns(load, folder):
    import pickle

    import xgboost

    content = pickle.dumps(booster("xgboost").fit(*numbers()))
    major, minor, patch = Version(xgboost.__version__).release
    older = content.replace(
        b"\x03i%ci%ci%c" % (major, minor, patch), b"\x03i%ci%ci%c" % (major, minor, patch + 1)
    )
    [warning] = load(folder({"model.pkl": older})).pipeline.runner.facts["warnings"]
    assert f"xgboost=={major}.{minor}.{patch + 1} in requirements.txt" in warning


def test_damaged_files_are_refused_and_windows_line_ends_are_not(load, folder):
    frame, target = numbers()
    model = booster("lightgbm").fit(frame, target)
    text = model.booster_.model_to_string()
    served = load(folder({"model.txt": text.replace("\n", "\r\n").encode()}))
    assert_classifies_as(model, served(records(frame)), frame)
    with pytest.raises(BundleError, match="cut short"):
        load(folder({"model.txt": text[:2000]}))
    raw = bytes(booster("xgboost").fit(frame, target).get_booster().save_raw("json"))
    with pytest.raises(BundleError, match="cannot read"):
        load(folder({"model.json": raw[:2000]}))

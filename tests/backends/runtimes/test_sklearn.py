import importlib
import pickle
import re
import shutil
import sys

import numpy as np
import pytest

from backends.errors import BundleError
from backends.plugins.catalog import Catalog
from tests import bundles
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


@pytest.fixture
def serve(load, folder):
    return lambda model, files=None, **more: load(dumped(model, folder(files or {"notes.md": ""})), **more)


@pytest.fixture(scope="module")
def churn():
    from sklearn.linear_model import LogisticRegression

    frame, labels, _ = customers()
    return encoding_pipeline(LogisticRegression(max_iter=500)).fit(frame, labels), frame


def fitted(module, name, *data, **options):
    return getattr(importlib.import_module(f"sklearn.{module}"), name)(**options).fit(*data)


def test_a_pipeline_names_its_columns_types_and_labels(serve, churn):
    runner = serve(churn[0]).pipeline.runner
    assert [(spec.name, spec.dtype) for spec in runner.inputs] == [
        *(
            ("age", "float64"),
            ("spend", "float64"),
            ("city", "string"),
            ("zip", "string"),
            ("member", "float64"),
        )
    ]
    assert runner.facts["labels"] == ["leaves", "stays"]
    assert runner.facts["categories"]["zip"] == ("007", "120", "950")
    assert (runner.task, runner.batchable, "warnings" in runner.facts) == ("classification", True, False)


def test_every_form_of_a_record_gives_the_librarys_answer(serve, churn):
    model, frame = churn
    served = serve(model)
    as_text = [
        {key: str(value) for key, value in reversed(row.items())} | {"id": "x"} for row in records(frame)
    ]
    for answers in (
        served.batch(records(frame)),
        served.batch([list(row.values()) for row in records(frame)]),
        served.batch(as_text),
        served(records(frame)),
        served(frame.to_dict("list")),
        served(frame.to_csv().encode()),
        served(("Customers\r\n\r\n" + frame.to_csv(sep=";", decimal=",", index=False)).encode("utf-16")),
    ):
        assert_classifies_as(model, answers, frame)


def test_a_bad_record_gets_the_same_refusal_alone_and_in_a_batch(serve, churn):
    model, frame = churn
    served, good = serve(model), records(frame)[0]
    bad = {
        'the column "age" is missing; is "Age" misspelt?': {
            key.replace("age", "Age"): good[key] for key in good
        },
        'the column "age" has no value, which the model refuses': good | {"age": None},
        'the column "age" has "old", but takes a number': good | {"age": "old"},
        'the column "age" has 10000000000': good | {"age": 10**400},
        '"spend" has "1,234", where the comma may mark decimals or thousands': good | {"spend": "1,234"},
        'the column "city" has "Rome", but takes one of "Lima", "NA", "Oslo"': good | {"city": "Rome"},
        'the column "zip" has 7, but takes text': good | {"zip": 7},
        "line 2 has 3 cells, but the header on line 1 has 5": b"age,spend,city,zip,member\n1,2,NA",
        "the record has 2 values, but this model takes 5": [1, 2],
        'row 1: the column "age" has no value': [good, good | {"age": ""}, good],
        'line 3: the column "age" has no value': b"age,spend,city,zip,member\n1,2,NA,007,1\n,2,NA,007,1",
        'the column "zip" is missing; a raw body is read as CSV': b"age,spend,city,member\n1,2,NA,true",
    }
    outcomes = served.outcomes([item for each in bad.values() for item in (each, good)])
    for (message, item), outcome in zip(bad.items(), outcomes[::2], strict=True):
        assert outcome.callers_fault
        assert message in outcome.error
        assert outcome.error == served.refusal(item)
    assert [outcome.error for outcome in outcomes[1::2]] == [None] * len(bad)


def test_missing_values_and_new_categories_reach_steps_that_take_them(serve):
    from sklearn.linear_model import Ridge

    frame, _, risk = customers()
    model = encoding_pipeline(Ridge(), handle_unknown="ignore").fit(frame, risk)
    odd = frame[:3].assign(spend=[np.nan, 1, 2], city=["Oslo", np.nan, "Rome"])
    served = serve(model)
    assert served.batch(records(odd)) == pytest.approx(model.predict(odd))
    assert [served(row) for row in records(odd)] == pytest.approx(model.predict(odd))
    assert served(odd.to_csv(index=False).encode()) == pytest.approx(model.predict(odd))


@pytest.mark.parametrize("name", ["model.pkl", "model.skops", "unpacked.skops", "small.joblib"])
def test_each_way_of_saving_loads(load, tmp_path, churn, name):
    import skops.io

    model, frame = churn
    (path := tmp_path / "bundle").mkdir()
    if name == "model.pkl":
        (path / name).write_bytes(pickle.dumps(model))
    elif name == "small.joblib":
        dumped(model, path, name, compress=3)
    else:
        skops.io.dump(model, path / name)
    if name == "unpacked.skops":
        shutil.unpack_archive(path / name, path, "zip")
        (path / name).unlink()
    served = load(path)
    assert (served.impl, served.pipeline.runner.facts.get("warnings")) == ("sklearn", None)
    assert_classifies_as(model, served.batch(records(frame)), frame)


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [
        ("ensemble", "RandomForestClassifier", {"n_estimators": 3, "n_jobs": -1}),
        ("ensemble", "HistGradientBoostingClassifier", {"max_iter": 3}),
        ("naive_bayes", "GaussianNB", {}),
        ("neighbors", "KNeighborsClassifier", {}),
    ],
)
def test_classifiers_with_and_without_column_names(serve, module, name, options):
    frame, target = numbers()
    for rows in (frame, frame.to_numpy()):
        model = fitted(module, name, rows, target, **options)
        served = serve(model)
        assert_classifies_as(model, served.batch(frame.to_numpy().tolist()), rows)
        assert_classifies_as(model, served(frame.to_csv().encode()), rows)


def test_a_model_without_names_takes_records_only_once_its_columns_are_named(serve):
    frame, target = numbers()
    model = fitted("linear_model", "LinearRegression", frame.to_numpy(), target)
    assert "fitted without column names" in serve(model).refusal(records(frame)[0])
    assert "add a first line" in serve(model).refusal(b"1,2,3\n4,5,6\n")
    named = serve(model, columns=["a", "b", "c"])
    assert named(records(frame[["c", "a", "b"]])) == pytest.approx(model.predict(frame.to_numpy()))
    with pytest.raises(BundleError, match="must have 3 different names"):
        serve(model, columns=["a"])


def test_histogram_boosting_takes_its_categorical_columns(serve):
    frame, labels, _ = customers()
    frame = frame.astype({"city": "category", "zip": "category"})
    model = fitted("ensemble", "HistGradientBoostingClassifier", frame, labels, max_iter=5)
    served = serve(model)
    assert_classifies_as(model, [served(row) for row in records(frame[:8])], frame[:8])
    runner = served.pipeline.runner
    assert (runner.batchable, runner.inputs[0].dtype) == (True, "float64")


def test_a_pipeline_that_was_fitted_under_the_global_pandas_output_gets_it_again(serve):
    import lightgbm
    import sklearn
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame, target = numbers()
    frame["shop"] = ((target + 1) * 10).tolist()
    frame = frame.astype({"shop": "category"})  # As an array, it would reach LightGBM without its codes.
    columns = make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough")
    trees = lightgbm.LGBMRegressor(n_estimators=5, min_data_per_group=5, verbose=-1)
    with sklearn.config_context(transform_output="pandas"):
        model = make_pipeline(columns, trees).fit(frame, target)
        expected = model.predict(frame)
    assert serve(model).batch(records(frame)) == pytest.approx(expected)


def test_a_model_that_refuses_the_made_up_record_says_so_in_its_status(serve, churn):
    [warning] = serve(churn[0], types={"city": "number"}).pipeline.runner.facts["warnings"]
    assert "refused a made-up record" in warning


def test_an_empty_cell_is_missing_to_an_imputer_and_empty_to_a_vectorizer(serve):
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame, _, risk = customers()
    frame = frame.assign(note=frame.city, blank=frame.zip)[["city", "note", "blank"]]
    frame.loc[::4] = [np.nan, "", ""]
    imputer = SimpleImputer(strategy="most_frequent", add_indicator=True)
    columns = make_column_transformer(
        (make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore")), ["city"]),
        (CountVectorizer(), "note"),
        (OneHotEncoder(handle_unknown="ignore"), ["blank"]),
    )
    model = make_pipeline(columns, Ridge()).fit(frame, risk)
    assert serve(model)(frame.to_csv().encode()) == pytest.approx(model.predict(frame))


def test_cells_that_a_spreadsheet_made_ambiguous_are_refused_whatever_rows_they_stand_among(serve):
    from sklearn.linear_model import Ridge

    frame, _, risk = customers()
    served = serve(encoding_pipeline(Ridge(), handle_unknown="ignore").fit(frame, risk))
    header = b"age;spend;city;zip;member\n"
    assert "keep its leading zeros" in served.refusal(header + b"1;2;NA;7;TRUE")
    for other in (b"", b"1;05;NA;007;TRUE", b"1;TRUE;NA;007;TRUE"):
        assert "decimals or thousands" in served.refusal(header + b"1;1.234;NA;007;TRUE\n" + other)


def test_ids_that_floats_would_round_keep_their_categories(serve):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame, target = numbers()
    ids = frame.assign(shop=target + 2**60)[["shop"]]
    for rows in (ids, ids.to_numpy()):
        model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(rows, target)
        assert serve(model)(ids.to_numpy().tolist()) == pytest.approx(model.predict(rows))


def test_a_bagged_pipeline_takes_its_members_columns(serve):
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import BaggingRegressor
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame, _, risk = customers()
    member = make_pipeline(make_column_transformer((OneHotEncoder(), [2, 3])), Ridge())
    model = BaggingRegressor(member, n_estimators=2).fit(frame, risk)
    assert serve(model).batch(records(frame)) == pytest.approx(model.predict(frame))


def test_regressors_clusterers_and_several_outputs_answer_plain_values(serve):
    frame, target = numbers()
    several = np.column_stack([target, 2 - target])
    for model, task in (
        (fitted("linear_model", "Ridge", frame, several), "regression"),
        (fitted("cluster", "KMeans", frame.astype("float32"), n_clusters=2, n_init=1), "clustering"),
        (fitted("tree", "DecisionTreeClassifier", frame, several), "custom"),
    ):
        served = serve(model)
        assert served.pipeline.runner.task == task
        rows = frame.astype("float32") if task == "clustering" else frame
        assert np.array(served.batch(records(frame))) == pytest.approx(model.predict(rows))


def test_models_without_probabilities_answer_their_margins_or_their_choice(serve):
    frame, target = numbers(classes=2)
    for model in (
        fitted("svm", "LinearSVC", frame, target),
        fitted("ensemble", "IsolationForest", frame, n_estimators=3),
    ):
        answers = serve(model).batch(records(frame))
        assert [answer[0]["label"] for answer in answers] == [*map(str, model.predict(frame))]
        assert scores_of(answers, [1])[:, 0] == pytest.approx(model.decision_function(frame))
    voter = fitted("svm", "SVC", frame, numbers()[1], decision_function_shape="ovo")
    assert serve(voter)(records(frame)) == [
        [{"label": str(each), "score": 1}] for each in voter.predict(frame)
    ]


def test_a_tuned_decision_threshold_decides_the_first_label(serve):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import FixedThresholdClassifier

    frame, labels, _ = customers()
    inner = encoding_pipeline(LogisticRegression(max_iter=500))
    model = FixedThresholdClassifier(inner, threshold=0.1).fit(frame, labels)
    answers = serve(model).batch(records(frame))
    assert_classifies_as(model, answers, frame)
    assert any(answer[0]["score"] < answer[1]["score"] for answer in answers)


def test_multi_label_classifiers_score_each_label(serve):
    import xgboost
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_pipeline

    frame, _ = numbers()
    target = (frame.to_numpy() > 0).astype(int)
    forest = fitted("ensemble", "RandomForestClassifier", frame, target, n_estimators=3)
    expected = np.column_stack([each[:, 1] for each in forest.predict_proba(frame)])
    assert scores_of(serve(forest).batch(records(frame)), range(3)) == pytest.approx(expected)
    rest = OneVsRestClassifier(LogisticRegression()).fit(frame, target)
    assert scores_of(serve(rest, labels=("x", "y", "z"))(records(frame)), "xyz") == pytest.approx(
        rest.predict_proba(frame)
    )
    trees = make_pipeline("passthrough", xgboost.XGBClassifier(n_estimators=3)).fit(frame, target)
    assert scores_of(serve(trees)(records(frame)), range(3)) == pytest.approx(trees.predict_proba(frame))


def test_text_and_dict_pipelines(serve):
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    texts, moods = ["good film", "bad, bad film", "007", "so good"] * 2, ["up", "down", "down", "up"] * 2
    model = GridSearchCV(make_pipeline(TfidfVectorizer(), LogisticRegression()), {}, cv=2).fit(texts, moods)
    served = serve(model)
    csv = ("text\n" + "\n".join(f'"{text}"' for text in texts)).encode()
    for answers in (served.batch(texts), served.batch([{"text": text} for text in texts]), served(csv)):
        assert_classifies_as(model, answers, texts)
    assert "read as CSV" in served.refusal(b"a film\nin two lines")

    frame, labels, _ = customers()
    model = make_pipeline(DictVectorizer(), LogisticRegression(max_iter=500)).fit(records(frame), labels)
    assert_classifies_as(model, serve(model).batch(records(frame)), records(frame))


def test_a_pipeline_with_the_users_code_is_not_batched_and_refuses_ambiguous_text(load, folder, monkeypatch):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    path = folder({"centring.py": "def centred(frame): return frame - frame.mean()"})
    frame, target = numbers()
    with monkeypatch.context() as patch:
        patch.syspath_prepend(path)
        step = FunctionTransformer(importlib.import_module("centring").centred)
        model = make_pipeline(step, Ridge()).fit(frame, target)
        dumped(model, path)
    monkeypatch.delitem(sys.modules, "centring")
    served = load(path)
    assert not served.pipeline.runner.batchable
    assert served(frame.to_csv().encode()) == pytest.approx(model.predict(frame))
    assert "may be a number or text" in served.refusal({"a": "007", "b": 1, "c": 2})
    typed = load(path, types={"a": "number"})
    assert typed({"a": "007", "b": 1, "c": 2}) == pytest.approx(model[-1].intercept_)


def lower_case_cities(frame):
    return frame.assign(city=frame.city.str.lower())


def test_the_users_code_may_fail_on_the_made_up_row_that_loading_tries(serve):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    frame, labels, _ = customers()
    steps = FunctionTransformer(lower_case_cities), encoding_pipeline(LogisticRegression(max_iter=500))
    model = make_pipeline(*steps).fit(frame, labels)
    served = serve(model, types={"zip": "text"})
    assert_classifies_as(model, served.batch(records(frame[:5])), frame[:5])
    assert "the model refuses the record" in served.refusal(records(frame)[0] | {"city": "Rome"})


def test_categories_that_were_read_with_a_leading_space_match_trimmed_cells(serve):
    from sklearn.linear_model import Ridge

    frame, _, risk = customers()
    frame["city"] = " " + frame.city
    model = encoding_pipeline(Ridge(), handle_unknown="ignore").fit(frame, risk[:, None])
    assert serve(model)(frame.to_csv().encode()) == pytest.approx(model.predict(frame).ravel())


def test_a_table_past_the_limit_is_refused(serve):
    served = serve(fitted("linear_model", "Ridge", *numbers()))
    for table in (b"a,b,c\n" + b"1,2,3\n" * 100_001, [[1, 2, 3]] * 100_001):
        assert "more than 100,000 rows" in served.refusal(table)


def test_the_distro_applies_to_the_models_labels_in_any_declared_order(serve, churn):
    model, frame = churn
    row, [[leaves, stays]] = records(frame)[0], model.predict_proba(frame[:1])
    served = serve(model)
    served.tune(threshold=0.5)
    assert [each["label"] for each in served(row)] == [*model.predict(frame[:1])]
    served = serve(model, labels=("stays", "leaves"))
    served.tune(threshold=(0, 1.1), mapping=("loyal", "lost"))
    assert served(row) == [{"label": "loyal", "score": pytest.approx(stays)}]
    served.tune(threshold=(1.1, 0))
    assert served(row) == [{"label": "leaves", "score": pytest.approx(leaves)}]
    with pytest.raises(BundleError, match=r'not the model\'s own classes: "leaves", "stays"'):
        serve(model, labels=("no", "yes"))


def test_a_handlers_hooks_run_around_the_model(serve):
    handler = """
import numpy as np
def preprocess(item, context): return np.array(item.split(), float)
def postprocess(output, context): return dict(zip(context.labels, output["predict_proba"]))
"""
    frame, target = numbers()
    model = fitted("linear_model", "LogisticRegression", frame.to_numpy(), target)
    [expected] = model.predict_proba([[1, 2, 3]])
    assert serve(model, {"handler.py": handler})("1 2 3") == pytest.approx(
        dict(zip("012", expected, strict=True))
    )


@pytest.mark.parametrize("compress", [0, 3, "gzip", "xz"])
def test_a_pickle_of_another_version_warns_with_the_way_out(load, tmp_path, churn, monkeypatch, compress):
    import sklearn

    (path := tmp_path / "bundle").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.3.2")
        dumped(churn[0], path, compress=compress)
    [warning] = load(path).pipeline.runner.facts["warnings"]
    assert f"scikit-learn 1.3.2, but {sklearn.__version__} is installed" in warning
    assert "scikit-learn==1.3.2 in requirements.txt" in warning
    assert "`environment: bundle`" in warning


def test_a_pickle_of_another_version_that_cannot_load_or_predict_says_the_same(load, folder, monkeypatch):
    model = fitted("tree", "DecisionTreeClassifier", *numbers())
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.2.0")
        moved = pickle.dumps(model).replace(b"sklearn.tree._tree", b"sklearn.tree._gone")
        del model.n_outputs_
        lacking = pickle.dumps(model)
    for content in (moved, lacking):
        with pytest.raises(
            BundleError, match=r"cannot be loaded.*scikit-learn==1\.2\.0.*environment: bundle"
        ):
            load(folder({"model.pkl": content}))


def test_what_is_no_fitted_model_is_refused_at_load(load, serve, folder):
    from sklearn.linear_model import Ridge

    with pytest.raises(BundleError, match="holds a dict, which has no `predict`"):
        serve({"model": 1})
    with pytest.raises(BundleError, match="if it has been fitted"):
        serve(Ridge())
    with pytest.raises(BundleError, match="cannot be loaded"):
        load(folder({"model.pkl": "not a pickle"}))
    with pytest.raises(BundleError, match="move that code to a module"):
        load(folder({"model.pkl": b"c__main__\nMyScaler\n."}))


def test_a_second_pickle_that_nothing_applies_is_a_warning(serve, churn):
    [warning] = serve(churn[0], {"scaler.pkl": "x"}).pipeline.runner.facts["warnings"]
    assert re.match('only "model.joblib" is run, and not "scaler.pkl"', warning)


@pytest.mark.parametrize(
    ("files", "impl"),
    [
        ({"handler.py": "class Model: ..."}, "python"),
        ({"net.pt": "x", "model.py": "def build_structure(): ..."}, "torch"),
        ({"net.onnx": lambda: bundles.onnx_model().SerializeToString()}, "onnx"),
        ({"net.gguf": "GGUF"}, "gguf"),
        ({"config.json": '{"model_type": "bert"}', "model.safetensors": "x"}, "transformers"),
    ],
)
def test_a_bundle_that_another_runtime_takes_keeps_it(folder, files, impl):
    files = {name: content() if callable(content) else content for name, content in files.items()}
    files |= {"model.pkl": "x", "trees.json": '{"learner":{"attributes":{}}}', "MLmodel": "flavors: {}"}
    assert Catalog().identify(folder(files), files, "", {})[0] == impl

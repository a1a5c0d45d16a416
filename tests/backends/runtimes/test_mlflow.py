import io
import json
import sys
import zipfile

import numpy as np
import pytest

from backends.errors import BundleError
from backends.plugins.catalog import Catalog
from serving.misnamed import warnings_about
from storage.records import Declared
from tests import bundles
from tests.backends.table_models import assert_classifies_as, customers, encoding_pipeline, numbers, records

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

JSON, CSV = "application/json", "text/csv"
FROM_CODE = """
import mlflow
import pandas as pd

class Shares(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        if (model_input.spend < 0).any():
            raise ValueError("a refund")
        share = model_input.spend / model_input.spend.sum() * params["scale"]
        return pd.DataFrame({"share": share, "city": model_input.city.str.upper()})

mlflow.models.set_model(Shares())
"""


@pytest.fixture
def save(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))

    def save_model(flavour, *model, **options):
        import mlflow

        path = tmp_path_factory.mktemp("mlflow") / "model"
        if flavour == "pyfunc":
            mlflow.pyfunc.save_model(path, pip_requirements=[], **options)
        else:
            getattr(mlflow, flavour).save_model(*model, path, pip_requirements=[], **options)
        return path

    return save_model


def signature_of(*data, **more):
    from mlflow.models import infer_signature

    return infer_signature(*data, **more)


def forms_of(frame):
    return [
        {"dataframe_split": json.loads(frame.to_json(orient="split"))},
        {"dataframe_records": records(frame)},
        {"instances": records(frame)},
        {"inputs": frame.to_dict("list")},
        frame.to_csv(index=False),
    ]


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=1e-6))


def assert_invocations_match(served, path, bodies):
    """Compare with MLflow's own scoring server."""
    import mlflow
    from mlflow.pyfunc import scoring_server

    model = mlflow.pyfunc.load_model(path)
    for body in bodies:
        text, media_type = (body, CSV) if isinstance(body, str) else (json.dumps(body), JSON)
        expected = scoring_server.invocations(text, media_type, model, model.metadata.get_input_schema())
        assert served(text.encode(), invocation=media_type) == rounded(json.loads(expected.response)), body


@pytest.mark.parametrize(
    "options",
    [
        {"serialization_format": "cloudpickle"},
        {"serialization_format": "pickle", "pyfunc_predict_fn": "predict_proba"},
    ],
)
def test_the_sklearn_flavour_is_a_table_model_and_answers_invocations_as_mlflow_does(load, save, options):
    from sklearn.linear_model import LogisticRegression

    frame, labels, _ = customers()
    frame["city"] = frame.city.replace("NA", "Nara")  # MLflow would read it from CSV as missing.
    model = encoding_pipeline(LogisticRegression(max_iter=500)).fit(frame, labels)
    path = save("sklearn", model, signature=signature_of(frame), **options)
    served = load(path)
    assert (served.impl, served.pipeline.runner.batchable) == ("mlflow", True)
    assert_classifies_as(model, served.batch(records(frame)), frame)
    assert_invocations_match(served, path, forms_of(frame[:5]))


def test_the_signature_names_the_columns_of_a_model_that_has_none(load, save):
    from sklearn.linear_model import Ridge

    frame, target = numbers()
    model = Ridge().fit(frame.to_numpy(), target)
    served = load(save("sklearn", model, signature=signature_of(frame)))
    assert served(records(frame[["c", "b", "a"]])) == pytest.approx(model.predict(frame.to_numpy()))
    path, rows = save("sklearn", model), frame[:3].to_numpy().tolist()
    bodies = [
        {"inputs": rows},
        {"instances": rows},
        {"dataframe_split": {"data": rows}},
        *forms_of(frame[:3])[::4],
    ]
    assert_invocations_match(load(path), path, bodies)


def test_a_model_is_served_by_the_older_mlflow_that_its_requirements_pin(load, save, monkeypatch):
    from mlflow.pyfunc import PyFuncModel, scoring_server
    from sklearn.linear_model import Ridge

    frame, target = numbers()
    model = Ridge().fit(frame, target)
    table_model = save("sklearn", model, signature=signature_of(frame))
    own_code = save("pyfunc", python_model=lambda model_input: [len(model_input)])
    monkeypatch.delattr(PyFuncModel, "get_raw_model", raising=False)  # MLflow 2.9 has neither.
    monkeypatch.delattr(scoring_server, "unwrapped_predictions_to_json", raising=False)
    assert load(table_model)(records(frame)) == pytest.approx(model.predict(frame))
    assert load(own_code)(records(frame[:3])) == [3]


@pytest.mark.parametrize("classes", [2, 3])
def test_plain_boosters_answer_invocations_with_probabilities_as_under_mlflow(load, save, classes):
    import lightgbm
    import xgboost

    frame, target = numbers(classes=classes)
    trees = xgboost.XGBClassifier(n_estimators=3).fit(frame, target)
    leaves = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1).fit(frame, target)
    for flavour, model, saved in (
        ("xgboost", trees, trees),
        ("xgboost", trees, trees.get_booster()),
        ("lightgbm", leaves, leaves.booster_),
    ):
        path = save(flavour, saved, signature=signature_of(frame))
        served = load(path)
        assert_classifies_as(model, served.batch(records(frame)), frame)
        assert_invocations_match(served, path, forms_of(frame[:4])[:2])


@pytest.fixture
def shares(save, folder):
    frame = customers()[0][["spend", "city", "age"]][:4].replace("NA", "Nara")
    code = folder({"shares.py": FROM_CODE}) / "shares.py"
    return save("pyfunc", python_model=code, signature=signature_of(frame, params={"scale": 1.0})), frame


def test_a_model_from_code_gets_each_request_alone_with_its_params(load, shares):
    path, frame = shares
    served = load(path)
    assert not served.pipeline.runner.batchable
    assert served.batch(records(frame), scale=2.0) == [
        {"share": 2, "city": city.upper()} for city in frame.city
    ]
    table = served(frame.to_csv(sep=";", decimal=",").encode())
    assert [row["share"] for row in table] == pytest.approx(list(frame.spend / frame.spend.sum()))
    assert_invocations_match(
        served, path, [*forms_of(frame), {"inputs": records(frame), "params": {"scale": 3.0}}]
    )


def test_bad_input_to_a_custom_model_is_the_callers_fault(load, shares):
    path, frame = shares
    served, good = load(path), records(frame)[0]
    assert 'the column "city" is missing' in served.refusal({"spend": 1, "age": 1})
    assert 'the column "age" has 1.5, but takes a whole number' in served.refusal(good | {"age": 1.5})
    assert "a refund" in served.refusal(good | {"spend": -1})
    assert 'did you mean "scale"' in served.refusal(good, scal=2)
    assert "scale" in served.refusal(good, scale="much")
    for body in (
        b"[]",
        b"{",
        b'{"rows": []}',
        b'{"inputs": [], "instances": []}',
        b'{"dataframe_split": []}',
    ):
        assert served.refusal(body, invocation=JSON)


def test_a_custom_model_is_batched_only_if_its_bundle_says_so(load, save):
    import mlflow

    class Doubles(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return [[2 * value, len(model_input)] for value in model_input.a]

    frame = numbers()[0][:3]
    path = save("pyfunc", python_model=Doubles(), signature=signature_of(frame))
    assert load(path).batch(records(frame)) == [[2 * value, 1] for value in frame.a]
    assert load(path, batchable=True).batch(records(frame)) == [[2 * value, 3] for value in frame.a]


def test_tensor_signatures(load, save):
    def total(model_input):
        return model_input.sum(axis=-1)

    pictures = np.arange(12, dtype="float32").reshape(2, 2, 3)
    path = save("pyfunc", python_model=total, signature=signature_of(pictures, total(pictures)))
    served = load(path)
    assert [(spec.dtype, spec.shape) for spec in served.pipeline.runner.inputs] == [
        ("float32", ("batch", 2, 3))
    ]
    assert served(pictures.tolist()) == total(pictures).tolist()
    assert served(pictures[0].tolist()) == total(pictures)[0].tolist()
    assert "hape" in served.refusal([[[1, 2]]])
    assert_invocations_match(served, path, [{"inputs": pictures.tolist()}, {"instances": pictures.tolist()}])


def test_type_hints_no_signature_and_chat_bodies(load, save):
    import mlflow

    class Shouts(mlflow.pyfunc.PythonModel):
        def predict(self, model_input: list[str], params=None) -> list[str]:
            return [text.upper() for text in model_input]

    class Describes(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return {"type": type(model_input).__name__, "keys": list(map(str, model_input))}

    path = save("pyfunc", python_model=Shouts())
    assert load(path)("hi") == "HI"
    assert_invocations_match(load(path), path, [{"inputs": ["a", "b"]}])
    path = save("pyfunc", python_model=Describes())
    assert load(path)({"a": 1}) == {"type": "DataFrame", "keys": ["a"]}
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    assert_invocations_match(load(path), path, [*forms_of(numbers()[0][:2]), chat])


def test_another_version_of_the_library_or_of_python_is_a_warning(load, save, monkeypatch):
    from sklearn.linear_model import Ridge

    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.3.2")
        path = save("sklearn", Ridge().fit(*numbers()), serialization_format="pickle")
    assert "scikit-learn==1.3.2" in load(path).pipeline.runner.facts["warnings"][0]
    path = save("pyfunc", python_model=lambda model_input: model_input)
    described = (path / "MLmodel").read_text()
    (path / "MLmodel").write_text(
        described.replace("python_version: {}.{}".format(*sys.version_info), "python_version: 3.8")
    )
    assert "pickled by Python 3.8" in load(path).pipeline.runner.facts["warnings"][0]


def test_empty_cells_are_missing_and_dates_must_fit_pandas(load, save):
    import pandas as pd

    frame = pd.DataFrame({"city": ["Oslo"], "ends": pd.to_datetime(["2024-01-31"])})
    path = save(
        "pyfunc", python_model=lambda rows: rows.city.fillna("?").tolist(), signature=signature_of(frame)
    )
    served = load(path)
    assert_invocations_match(served, path, ["city,ends\nOslo,2024-01-31\n,2024-01-31\n"])
    assert "a date in the years" in served.refusal({"city": "Oslo", "ends": "9999-12-31"})


def test_a_pickled_pytorch_module_needs_no_signature(load, save):
    import torch

    module = torch.nn.Linear(3, 2)
    saved = save("pytorch", module, serialization_format="pickle")
    served = load(saved, impl="mlflow")
    assert served([[0.5, 2, 3]])[0] == pytest.approx(module(torch.tensor([0.5, 2, 3])).tolist())


def archive_of(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"model/{name}", "")
    return content.getvalue()


WEIGHTS = archive_of("data.pkl")
ONNX = "a graph, which the test makes"


@pytest.mark.parametrize(
    ("files", "options", "impl"),
    [
        ({"data/model.pt2": archive_of("archive_format")}, {}, "torch"),
        ({"data/model.pth": archive_of("constants.pkl")}, {}, "torch"),
        ({"data/model.pth": WEIGHTS}, {}, "torch"),
        ({"artifacts/net.pth": WEIGHTS}, {"allow_pickle": True}, "torch"),
        ({"net.pth": WEIGHTS, "model.py": "def build_structure(): ..."}, {}, "torch"),
        ({"model.onnx": ONNX}, {}, "onnx"),
        ({"artifacts/net.pth": WEIGHTS}, {}, "mlflow"),
        ({"artifacts/net.safetensors": "", "model.py": "set_model(Mine())"}, {}, "mlflow"),
        ({"artifacts/a.onnx": ONNX, "artifacts/b.onnx": ONNX}, {}, "mlflow"),
        ({"artifacts/a.onnx": ONNX, "artifacts/b.pt": WEIGHTS}, {}, "mlflow"),
    ],
)
def test_a_folder_goes_to_another_runtime_only_if_that_can_load_it(folder, files, options, impl):
    files = {
        name: bundles.onnx_model().SerializeToString() if each == ONNX else each
        for name, each in files.items()
    }
    files["MLmodel"] = "flavors: {python_function: {}}"
    assert Catalog().identify(folder(files), files, "", options)[0] == impl


def test_mlflow_does_not_take_the_place_of_a_handlers_model(load, folder):
    with pytest.raises(BundleError, match=r"the files suit .*python"):
        load(folder({"MLmodel": "", "net.pth": WEIGHTS, "handler.py": "class Model: ..."}))


def test_a_folder_that_another_runtime_takes_is_imported_with_a_warning():
    [warning] = warnings_about(["MLmodel", "model.onnx"], Declared(impl="onnx"))
    assert "`impl: mlflow`" in warning
    assert warnings_about(["MLmodel", "model.onnx"], Declared(impl="mlflow")) == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"MLmodel": "flavors: {sklearn: {}}"}, "no python_function flavour, only: sklearn"),
        ({"MLmodel": "["}, "not valid YAML"),
        ({"MLmodel": ""}, "has no `flavors`"),
        ({"a/MLmodel": "", "b/MLmodel": ""}, "several models"),
    ],
)
def test_a_folder_that_could_never_load_is_refused_at_import(load, folder, files, message):
    with pytest.raises(BundleError, match=message):
        load(folder(files))

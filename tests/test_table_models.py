"""Table models on a real server: shipped with one command, and asked in each protocol."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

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
from tests.packages import python
from tests.servers import Server, environment

pytestmark = pytest.mark.slow

IDS = ("sklearn", "xgboost", "lightgbm", "mlflow")


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A server with a model of each format, and for each the library's own model and its rows."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import lightgbm
    import mlflow
    import skops.io
    import xgboost
    from sklearn.linear_model import LogisticRegression

    folder = tmp_path_factory.mktemp("tables")
    people, labels, _ = customers()
    frame, target = numbers()
    churn = encoding_pipeline(LogisticRegression(max_iter=500)).fit(people, labels)
    models = {
        "sklearn": (churn, people, "churn.skops"),
        "xgboost": (xgboost.XGBClassifier(n_estimators=5).fit(frame, target), frame, "trees.ubj"),
        "lightgbm": (
            lightgbm.LGBMClassifier(n_estimators=5, verbose=-1).fit(frame, target),
            frame,
            "trees.txt",
        ),
        "mlflow": (churn, people, "logged"),
    }
    skops.io.dump(churn, folder / "churn.skops")
    models["xgboost"][0].save_model(folder / "trees.ubj")
    models["lightgbm"][0].booster_.save_model(folder / "trees.txt")
    mlflow.sklearn.save_model(churn, folder / "logged", serialization_format="pickle", pip_requirements=[])

    server = Server(folder / "server")
    try:
        for id, (_, _, file) in models.items():
            started = server.cli("start", id, folder / file)
            assert started.returncode == 0, started.stderr
        yield server, {id: (model, rows) for id, (model, rows, _) in models.items()}
    finally:
        server.kill()
    assert "unexpected error" not in server.log


def infer(server, id, arrays, outputs=(), binary=True):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        return client.infer(id, inputs, outputs=[*map(triton.InferRequestedOutput, outputs)] or None)


@pytest.mark.parametrize("id", IDS)
def test_each_format_gives_its_librarys_answers_alone_and_under_32_clients(shipped, id):
    server, models = shipped
    model, frame = models[id]
    rows = records(frame)
    status = server.client.backend(id)
    assert [spec["name"] for spec in status["inputs"]] == list(frame.columns)
    assert status["facts"]["labels"] == [*map(str, model.classes_)]
    assert_classifies_as(model, [server.output(id, row) for row in rows[:3]], frame[:3])

    def ask(item):
        """On a connection of its own, since httpx's pool races under this many threads."""
        url = f"{server.url}/api/v1/backends/{id}/predict"
        return httpx.post(url, json={"input": item}, timeout=120, trust_env=False, verify=False)

    lacking = dict(list(rows[0].items())[1:])
    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(ask, [item for row in rows for item in (row, lacking)]))
    assert_classifies_as(model, [reply.json()["output"] for reply in replies[::2]], frame)
    refusals = {
        (reply.status_code, reply.json()["error"]["message"].split(";")[0]) for reply in replies[1::2]
    }
    assert refusals == {(400, f'the column "{frame.columns[0]}" is missing')}
    listed = server.http.post(f"/api/v1/backends/{id}/predict", json={"inputs": rows}).json()
    assert_classifies_as(model, listed["outputs"], frame)
    assert listed["timing"]["batch_size"] > 1


def test_the_status_command_shows_columns_and_labels(shipped):
    shown = shipped[0].cli("status", "sklearn").stdout
    assert "age (float64), spend (float64), city (string)" in shown
    assert "leaves, stays" in shown


def test_a_csv_body_is_one_item_with_an_answer_for_each_row(shipped):
    server, models = shipped
    model, frame = models["sklearn"]
    reply = server.http.post(
        "/api/v1/backends/sklearn/predict", content=frame.to_csv(), headers={"Content-Type": "text/csv"}
    )
    assert_classifies_as(model, reply.json()["output"], frame)


@pytest.mark.parametrize(("shape", "binary"), [((-1,), True), ((-1, 1), False)])
def test_v2_takes_a_tensor_for_each_column(shipped, shape, binary):
    server, models = shipped
    model, frame = models["sklearn"]
    result = infer(
        server,
        "sklearn",
        {name: frame[name].to_numpy().reshape(shape) for name in frame.columns[::-1]},
        binary=binary,
    )
    assert result.as_numpy("predict").astype(str).tolist() == model.predict(frame).tolist()
    assert result.as_numpy("predict_proba") == pytest.approx(model.predict_proba(frame))
    metadata = server.http.get("/v2/models/sklearn").json()
    assert metadata["inputs"][2] == {"name": "city", "datatype": "BYTES", "shape": [-1]}
    assert metadata["outputs"] == [
        {"name": "predict", "datatype": "BYTES", "shape": [-1]},
        {"name": "predict_proba", "datatype": "FP64", "shape": [-1, 2]},
    ]


@pytest.mark.parametrize("name", ["input", "input-0"])
def test_v2_takes_one_tensor_of_rows(shipped, name):
    server, models = shipped
    model, frame = models["xgboost"]
    result = infer(server, "xgboost", {name: frame.to_numpy("float32")}, ["predict"])
    assert result.as_numpy("predict").tolist() == model.predict(frame).tolist()
    assert result.as_numpy("predict_proba") is None
    with pytest.raises(InferenceServerException, match="has 2 values, but this model takes 3"):
        infer(server, "xgboost", {name: frame.to_numpy()[:, :2]})
    with pytest.raises(InferenceServerException, match='the column "c" has 1 values, but "a" has 2'):
        infer(server, "xgboost", {"a": np.ones(2), "b": np.ones(2), "c": np.ones(1)})


@pytest.mark.parametrize("id", IDS)
def test_invocations_answer_in_mlflows_shapes(shipped, id):
    server, models = shipped
    model, frame = models[id]
    path, expected = f"/api/v1/backends/{id}/invocations", {"predictions": model.predict(frame).tolist()}
    assert (
        server.http.post(path, json={"dataframe_split": json.loads(frame.to_json(orient="split"))}).json()
        == expected
    )
    as_csv = server.http.post(
        path, content=frame.to_csv(index=False), headers={"Content-Type": "text/csv; charset=utf-8"}
    )
    assert as_csv.json() == expected
    refusal = server.http.post(path, json={"dataframe_records": [records(frame)[0], {}]})
    assert (refusal.status_code, refusal.json()["error_code"]) == (400, "BAD_REQUEST")
    assert refusal.json()["message"].startswith("row 1: the columns")
    assert server.http.post(path, content="x", headers={"Content-Type": "text/plain"}).status_code == 415


def test_bare_invocations_need_exactly_one_table_model(shipped, launch, folder):
    server, models = shipped
    model, frame = models["xgboost"]
    body = {"inputs": frame[:2].to_numpy().tolist()}
    assert (
        "(lightgbm, mlflow, sklearn, xgboost)"
        in server.http.post("/invocations", json=body).json()["message"]
    )

    server = launch()
    server.client.start("other", server.add(folder({"handler.py": bundles.PUPPET}), "other"))
    assert server.http.post("/invocations", json=body).json()["error_code"] == "RESOURCE_DOES_NOT_EXIST"
    assert (
        "has the impl python"
        in server.http.post("/api/v1/backends/other/invocations", json=body).json()["message"]
    )
    server.client.start("trees", server.add(dumped(model, folder({"notes.md": ""})), "trees"))
    assert server.http.post("/invocations", json=body).json() == {
        "predictions": model.predict(frame[:2]).tolist()
    }


def test_a_switch_is_scored_on_a_labelled_csv_and_reports_another_librarys_version(
    shipped, folder, monkeypatch
):
    server, models = shipped
    model, frame = models["sklearn"]
    labels = customers()[1]
    metadata = {"labels": ["stays", "leaves"], "mapping": {"leaves": "lost"}}
    candidate = folder(
        {"model.yaml": json.dumps(metadata), "set.csv": frame.assign(expected=labels).to_csv()}
    )
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.3.2")
        dumped(model, candidate)
    assert server.cli("evaluation", "sklearn", candidate / "set.csv").returncode == 0
    body = {"model": server.add(candidate, "candidate"), "dry_run": True}
    report = server.http.post("/api/v1/backends/sklearn/switch", json=body).json()["rollout"]
    accuracy = pytest.approx(model.score(frame, labels))
    assert (report["evaluation"]["active"], report["evaluation"]["candidate"]) == (accuracy, accuracy)
    assert "scikit-learn==1.3.2" in json.dumps(report)


def test_a_replay_compares_classes_and_not_scores_in_csv_and_on_v2(server, tmp_path):
    from sklearn.linear_model import LogisticRegression

    frame, target = numbers(rows=300)
    clear = frame[np.sort(frame.to_numpy())[:, -1] - np.sort(frame.to_numpy())[:, -2] > 0.5]

    def add(labels, strength):
        dumped(LogisticRegression(C=strength).fit(frame, labels), tmp_path, compress=("gzip", 3))
        return server.add(tmp_path / "model.joblib", "m")

    server.client.start("b", add(target, 1))
    csv = {"content": clear.to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
    assert server.http.post("/api/v1/backends/b/predict", **csv).is_success
    infer(server, "b", {"rows": clear.to_numpy()})
    for candidate, agreement in ((add(target, 100), 1), (add((target + 1) % 3, 1), 0)):
        replay = server.client.compare("b", candidate)["replay"]
        assert (replay["requests"], replay["agreement"]) == (2, agreement)


TRAIN = """
import joblib, json, sys
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier

rows, labels = load_iris(return_X_y=True)
model = HistGradientBoostingClassifier(max_iter=5).fit(rows, labels)
joblib.dump(model, sys.argv[1])
print(json.dumps([rows[::10].tolist(), model.predict_proba(rows[::10]).tolist()]))
"""


def test_two_versions_of_scikit_learn_serve_side_by_side(server, folder, tmp_path):
    old = "scikit-learn==1.6.1"
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path / "old", old)
    versions = {"old": (old, tmp_path / "old"), "new": (f"scikit-learn=={version('scikit-learn')}", "")}
    expected = {}
    for id, (pin, path) in versions.items():
        bundle = folder({"requirements.txt": pin})
        expected[id] = json.loads(
            python("-c", TRAIN, bundle / "m.joblib", env=environment(PYTHONPATH=str(path)))
        )
        started = server.cli("start", id, bundle, "--environment", "bundle")
        assert (started.returncode, started.stderr) == (0, "")

    for id, (rows, scores) in expected.items():
        assert versions[id][0] in server.client.backend(id)["facts"]["packages"]
        answers = server.client.predict_many(id, rows)["outputs"]
        assert scores_of(answers, range(3)) == pytest.approx(np.array(scores))

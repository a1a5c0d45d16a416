"""An ONNX classifier's probabilities are used as they are, its logits get a softmax, and labels line up."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from backends.errors import BundleError
from tests.bundles import onnx_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*(converge|iteration)")

LABELS = ("a", "b", "c")
ROWS = ("FLOAT", ["batch", 3])
ML = {"domain": "ai.onnx.ml"}
# The first row looks like probabilities, which must not change how it is read.
ITEMS = np.float32([[0.2, 0.3, 0.5], [4, -1, 0.5]])
CONSTANTS = {
    "axis": np.array([1]),
    "shape": np.array([-1, 3]),
    "last": np.array([2, 3]),
    "order": np.array([2, 0, 1]),
    "zero": np.uint8(0),
    "step": np.float32(1 / 255),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "ten": np.float32(10),
    "yes": np.array(True),
    "mixing": np.float32([[0.5, 0.5, 0], [0, 1, 0], [0, 0.25, 0.75]]),
    "weights": np.float32([[2, -1, 0], [0, 3, 1], [1, 0, -2]]),
}


def softmax(rows):
    powers = np.exp(rows - rows.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def table(model, items, labels=LABELS):
    """Each item's scores, in the labels' order."""
    answers = [{entry["label"]: entry["score"] for entry in answer} for answer in model.batch(items)]
    return np.array([[answer[label] for label in labels] for answer in answers])


def nodes(*lines):
    """Each line is: an operator, its inputs, and its output."""
    words = [line.split() if isinstance(line, str) else line for line in lines]
    return [(each[0], each[1:-1], each[-1:]) if isinstance(each, list) else each for each in words]


def branch(operator):
    result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(operator, ["x"], [operator])], operator, [], [result])


def trees(transform, weights):
    splits = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LT", "LEAF", "LEAF"],
        "nodes_values": [1.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
    }
    leaves = {"class_treeids": [0] * 6, "class_nodeids": [1, 1, 1, 2, 2, 2], "class_ids": [0, 1, 2] * 2}
    more = {"class_weights": weights, "post_transform": transform, "classlabels_int64s": [0, 1, 2]}
    return [("TreeEnsembleClassifier", ["x"], ["label", "y"], ML | splits | leaves | more)]


HEAD = helper.make_function(
    "own", "Head", ["a"], ["b"], [helper.make_node("Softmax", ["a"], ["b"])], [helper.make_opsetid("", 17)]
)
MARGINS = [0.2, 0.3, 0.5, -2.0, 1.0, 3.0]
PROBABILITIES = {
    "reshaped": nodes("Softmax x p", "Unsqueeze p axis q", "Squeeze q axis r", "Reshape r shape y"),
    "quantised": nodes("Softmax x p", "QuantizeLinear p step zero q", "DequantizeLinear q step zero y"),
    "averaged": nodes("Softmax x p", "Neg x n", "Softmax n q", "Add p q s", "Mul s half y"),
    "heads": nodes(
        ("Split", ["x"], ["a", "b", "c"], {"axis": 1}),
        *("Sigmoid a p", "Sigmoid b q", "Sigmoid c r", "Sub one r s"),
        ("Concat", ["p", "q", "s"], ["y"], {"axis": 1}),
    ),
    "reordered": nodes("Sigmoid x p", ("Gather", ["p", "order"], ["y"], {"axis": 1})),
    "grouped": nodes("Softmax x p", "MatMul p mixing y"),
    "spelt-out": nodes("Exp x e", "ReduceSum e axis s", "Div e s y"),
    "spelt-out-sigmoid": nodes("Neg x n", "Exp n e", "Add e one s", "Reciprocal s y"),
    "from-logarithms": nodes("LogSoftmax x l", "Exp l y"),
    "summed": nodes(
        *("Sigmoid x p", "Unsqueeze p axis q"),
        ("Concat", ["q", "q"], ["both"], {"axis": 1}),
        ("ReduceSum", ["both", "axis"], ["s"], {"keepdims": 0}),
        "Mul s half y",
    ),
    "geometric-mean": nodes("Sigmoid x p", "Pow p ten q", "Mul p q r", "Sqrt r y"),
    "rectified": nodes("Sigmoid x p", "Sub p half q", "Relu q y"),
    "pooled": nodes("Sigmoid x p", ("Unsqueeze", ["p", "last"], ["q"]), "GlobalMaxPool q r", "Flatten r y"),
    "hard-sigmoid": nodes("HardSigmoid x y"),
    "function": [("Head", ["x"], ["y"], {"domain": "own"})],
    "branches": [
        ("If", ["yes"], ["y"], {"then_branch": branch("Sigmoid"), "else_branch": branch("Softmax")})
    ],
    "boosted-softmax": trees("SOFTMAX", MARGINS),
    "boosted-logistic": trees("LOGISTIC", MARGINS),
    "forest": trees("NONE", [0.2, 0.3, 0.5, 1.0, 0.0, 0.0]),
}
LOGITS = {
    "plain": nodes("Identity x y"),
    "log-softmax": nodes("LogSoftmax x y"),
    "attention": nodes("Softmax x p", "MatMul p weights y"),
    "gated": nodes("Sigmoid x p", "Mul x p y"),
    "residual": nodes("Softmax x p", "Add p x y"),
    "scaled": nodes("Sigmoid x p", "Sub p half q", "Mul q ten y"),
    "unit-length": [("LpNormalization", ["x"], ["y"], {"p": 2})],
    "boosted-margins": trees("NONE", MARGINS),
}


@pytest.mark.parametrize("ending", [*PROBABILITIES, *LOGITS])
def test_only_logits_get_a_softmax(load, folder, ending):
    graph = (PROBABILITIES | LOGITS)[ending]
    used = {name for node in graph for name in node[1]}
    weights = [numpy_helper.from_array(value, name) for name, value in CONSTANTS.items() if name in used]
    content = onnx_model(graph, {"x": ROWS}, None, weights, [HEAD] if ending == "function" else [])
    [own] = onnxruntime.InferenceSession(content.SerializeToString()).run(None, {"x": ITEMS})
    model = load(folder({"model.onnx": content.SerializeToString()}), labels=LABELS)
    expected = own if ending in PROBABILITIES else softmax(own)
    assert table(model, ITEMS[:, None].tolist()) == pytest.approx(expected, abs=1e-6)


def test_a_binary_classifier_may_give_one_score_for_each_row(load, folder):
    graph = nodes("ReduceSum x axis s", "Squeeze s axis t", "Sigmoid t y")
    axis = numpy_helper.from_array(CONSTANTS["axis"], "axis")
    content = onnx_model(graph, {"x": ROWS}, {"y": ("FLOAT", ["batch"])}, [axis]).SerializeToString()
    [own] = onnxruntime.InferenceSession(content).run(None, {"x": ITEMS})
    answers = load(folder({"model.onnx": content}), labels=("ham", "spam"))(ITEMS.tolist())
    assert [answer[0] for answer in answers] == [{"label": "spam", "score": pytest.approx(p)} for p in own]


def zipped(**classes):
    key = TensorProto.STRING if "classlabels_strings" in classes else TensorProto.INT64
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    graph = nodes("Softmax x p", ("ZipMap", ["p"], ["y"], ML | classes))
    content = onnx_model(graph, {"x": ROWS}, {"y": helper.make_sequence_type_proto(kind)})
    return content.SerializeToString()


@pytest.mark.parametrize(
    ("classes", "labels", "keys"),
    [
        ({"classlabels_strings": ["c", "a", "b"]}, LABELS, LABELS),
        ({"classlabels_strings": ["z", "x", "y"]}, LABELS, ("z", "x", "y")),
        ({"classlabels_int64s": [2, 0, 1]}, LABELS, (0, 1, 2)),
        ({"classlabels_int64s": [30, -1, 20]}, LABELS, (30, -1, 20)),
        ({"classlabels_int64s": [30, -1, 20]}, ("20", "30", "-1"), (20, 30, -1)),
        ({"classlabels_int64s": [1, 2, 3]}, (), (1, 2, 3)),
    ],
)
def test_labels_line_up_with_a_zipmaps_keys(load, folder, classes, labels, keys):
    [maps] = onnxruntime.InferenceSession(zipped(**classes)).run(None, {"x": ITEMS})
    model = load(folder({"model.onnx": zipped(**classes)}), "classification", labels)
    scores = table(model, ITEMS[:, None].tolist(), labels or [*map(str, keys)])
    assert scores == pytest.approx(np.array([[row[key] for key in keys] for row in maps]))


def test_labels_that_contradict_the_graphs_classes_are_refused(load, folder):
    path = folder({"model.onnx": zipped(classlabels_strings=["b", "a", "other"])})
    with pytest.raises(BundleError, match="classes are b, a, other"):
        load(path, labels=LABELS)
    with pytest.raises(BundleError, match="3 scores but has 2 labels"):
        load(path, labels=("a", "b"))


X = np.random.default_rng(0).uniform(0, 3, (60, 4)).astype(np.float32)


def classes_of(count):
    return np.array(LABELS)[np.argsort(np.argsort(X[:, 0] + X[:, 1])) * count // len(X)]


def estimators():
    from sklearn import calibration, ensemble, linear_model, naive_bayes, neighbors, neural_network, svm

    np.random.seed(0)  # scikit-learn draws from it.

    def members():
        return [("linear", linear_model.LogisticRegression()), ("forest", ensemble.RandomForestClassifier(3))]

    return {
        **dict(members()),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=3),
        "adaboost": ensemble.AdaBoostClassifier(n_estimators=3),
        "bagging": ensemble.BaggingClassifier(n_estimators=3),
        "svc": svm.SVC(probability=True),
        "sgd": linear_model.SGDClassifier(loss="log_loss", alpha=0.1),
        "huber": linear_model.SGDClassifier(loss="modified_huber", alpha=0.1),
        "bayes": naive_bayes.GaussianNB(),
        "neighbours": neighbors.KNeighborsClassifier(),
        "mlp": neural_network.MLPClassifier(4, max_iter=20),
        "voting": ensemble.VotingClassifier(members(), voting="soft", flatten_transform=False),
        "stacking": ensemble.StackingClassifier(members(), cv=2),
        "calibrated": calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2),
        "isotonic": calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2, method="isotonic"),
    }


def converted(estimator, sample, **options):
    from skl2onnx import to_onnx

    return to_onnx(estimator, sample, options=options or None).SerializeToString()


def own_probabilities(content, feed):
    """ONNX Runtime's, as some conversions only approximate `predict_proba`. Columns follow `classes_`."""
    _, *outputs = onnxruntime.InferenceSession(content).run(None, feed)
    if isinstance(outputs[0], list):
        return np.array([[row[key] for key in sorted(row)] for row in outputs[0]])
    return np.column_stack(outputs)


@pytest.mark.slow
@pytest.mark.parametrize("zipmap", [True, False, "columns"])
@pytest.mark.parametrize("count", [2, 3])
def test_scikit_learns_classifiers_keep_their_probabilities(load, folder, count, zipmap):
    wrong = []
    for name, estimator in estimators().items():
        estimator.fit(X, classes_of(count))
        content = converted(estimator, X[:1], zipmap=zipmap)
        model = load(
            folder({"model.onnx": content}), labels=LABELS[:count][::-1]
        )  # Not in the order of classes_.
        scores = table(model, X[:8, None].tolist(), estimator.classes_)
        if not np.allclose(scores, own_probabilities(content, {"X": X[:8]}), atol=1e-6):
            wrong.append(name)
    assert wrong == []


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_a_pipeline_takes_one_input_for_each_column(load, folder, count):
    """Its encoder knows no made-up category, so the operators alone must show the probabilities."""
    import pandas as pd
    from sklearn import compose, pipeline, preprocessing

    frame = pd.DataFrame({"size": X[:, 0], "town": np.where(X[:, 1] > 1, "Lima", "Oslo")})
    frame = frame.astype({"town": object})
    items = [{name: [[value]] for name, value in row.items()} for row in frame[:8].to_dict("records")]
    feed = {name: frame[[name]][:8].to_numpy() for name in frame}
    wrong = []
    for name, estimator in estimators().items():
        steps = (preprocessing.StandardScaler(), ["size"]), (preprocessing.OneHotEncoder(), ["town"])
        whole = pipeline.make_pipeline(compose.make_column_transformer(*steps), estimator)
        whole.fit(frame, classes_of(count))
        content = converted(whole, frame[:1])
        model = load(folder({"model.onnx": content}), labels=LABELS[:count])
        if not np.allclose(table(model, items, whole.classes_), own_probabilities(content, feed), atol=1e-6):
            wrong.append(name)
    assert wrong == []


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_decision_scores_get_a_softmax_and_name_the_predicted_class(load, folder, count):
    from sklearn import linear_model, svm

    for estimator in (
        svm.SVC(),
        svm.LinearSVC(),
        linear_model.RidgeClassifier(),
        linear_model.SGDClassifier(alpha=0.1),
    ):
        estimator.fit(X, classes_of(count))
        model = load(folder({"model.onnx": converted(estimator, X[:1])}), labels=LABELS[:count])
        scores, decisions = table(model, X[:, None].tolist(), LABELS[:count]), estimator.decision_function(X)
        if count == 2:
            assert (scores[:, 1] > 0.5).tolist() == (decisions > 0).tolist(), estimator
            assert scores.sum(axis=1) == pytest.approx(1)
        else:
            assert scores == pytest.approx(softmax(decisions), abs=1e-4), estimator


@pytest.mark.slow
def test_scores_for_pairs_of_classes_are_refused(load, folder):
    from sklearn import svm

    estimator = svm.SVC(decision_function_shape="ovo").fit(X, classes_of(3))
    with pytest.raises(BundleError, match="each pair of classes"):
        load(folder({"model.onnx": converted(estimator, X[:1])}), labels=LABELS)

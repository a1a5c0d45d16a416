"""Real TensorFlow and LiteRT models, built here. Each must give its own library's answer."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from tests import bundles
from tests.servers import refused

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).uniform(0, 1, (5, 4)).astype(np.float32)
LABELS = "labels: [a, b, c]"
PRE = """
    given = json.load(open(data["path"]))
    return {"feed_list": [np.array([given["x"]]), np.array([given["scale"]])], "passby": given["x"]}
"""
POST = 'return {"infers": data["infers"], "passby": data["passby"]}'


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-5)


def scores(answer):
    return np.array([each["score"] for each in sorted(answer, key=lambda each: each["label"])])


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def keras(tf, tmp_path_factory):
    """A classifier that ends in a softmax, exported as its users would."""
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((4,), name="x"),
            layers.Dense(8, "tanh"),
            layers.Dropout(0.5),
            layers.Dense(3, "softmax"),
        ]
    )
    model.export(path := tmp_path_factory.mktemp("keras") / "1", verbose=False)
    return SimpleNamespace(model=model, path=path, expected=model(X).numpy())


@pytest.fixture(scope="module")
def session(tf, tmp_path_factory):
    """A TensorFlow 1 graph with variables, a scalar input and two outputs: saved, and frozen."""
    v1, path = tf.compat.v1, tmp_path_factory.mktemp("v1") / "saved"
    session = v1.Session(graph=tf.Graph(), config=v1.ConfigProto(allow_soft_placement=True))
    with session.graph.as_default():
        x, scale = v1.placeholder("float32", (None, 4), "x"), v1.placeholder("float32", (), "scale")
        with tf.device("/gpu:0"):
            y = tf.multiply(x @ v1.get_variable("weights", (4, 3)), scale, "y")
        best = tf.argmax(y, 1, name="best")
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), {"x": x, "scale": scale}, {"y": y, "best": best})
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["best"])
        return SimpleNamespace(
            path=path,
            frozen=frozen.SerializeToString(),
            run=lambda rows, factor: session.run([y, best], {x: rows, scale: factor}),
        )


def to_lite(tf, keras, integers=None):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(keras.path))
    if integers:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([each[None]] for each in X)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = integers
    return converter.convert()


def on_litert(content, values):
    """The raw output, and the quantisation of the input and of the output."""
    from ai_edge_litert.interpreter import Interpreter

    model = Interpreter(model_content=content)
    [given], [result] = model.get_input_details(), model.get_output_details()
    values = values(*given["quantization"]) if callable(values) else values
    model.resize_tensor_input(given["index"], values.shape)
    model.allocate_tensors()
    model.set_tensor(given["index"], values.astype(given["dtype"]))
    model.invoke()
    return model.get_tensor(result["index"]), values, result["quantization"]


def test_a_keras_saved_model_is_batched_and_gets_no_second_softmax(server, keras, folder, name):
    bundle = folder({"model.yaml": LABELS})
    shutil.copytree(keras.path, bundle / "1")
    assert server.client.start("b", server.add(bundle, name))["model"]["impl"] == "tensorflow"
    answer = server.client.predict_many("b", [[row] for row in X.tolist()])
    assert np.array([*map(scores, answer["outputs"])]) == close(keras.expected)
    assert answer["timing"]["batch_size"] == 5
    with refused("invalid_input", "this model takes [batch, 4]"):
        server.output("b", [[1, 2]])


def test_a_frozen_tensorflow_2_function_is_a_bundle_on_its_own(server, tf, keras, name):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    function = tf.function(lambda x: keras.model(x)).get_concrete_function(tf.TensorSpec((None, 4)))
    server.upload(
        convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString(), name=name
    )
    server.client.start("b", name)
    assert server.output("b", X.tolist())["Identity"] == close(keras.expected)


@pytest.mark.parametrize("form", ["saved", "frozen"])
def test_a_tensorflow_1_model_keeps_each_requests_own_scalar(server, session, folder, name, form):
    frozen = {"saved_model.pb": session.frozen, "model.yaml": "options: {outputs: ['y:0', best]}"}
    server.client.start("b", server.add(session.path if form == "saved" else folder(frozen), name))
    cases = [(X[:2], 2), (X[2:3], -1), (X[3:], 2)]
    outputs = server.client.predict_many("b", [{"x": rows.tolist(), "scale": by} for rows, by in cases])[
        "outputs"
    ]
    for output, case in zip(outputs, cases, strict=True):
        y, best = session.run(*case)
        assert (output["y"], output["best"]) == (close(y), best.tolist())


@pytest.mark.parametrize("impl", ["tensorflow.frozen", "tensorflow.unfrozen"])
def test_an_ai_serving_graph_gets_stacked_feeds_and_gives_rows(server, session, name, impl):
    files = {"model_core": session.frozen}
    if impl.endswith("unfrozen"):
        files = {
            f"variables/{each.name}": each.read_bytes() for each in (session.path / "variables").iterdir()
        }
        files["model_dore"] = (session.path / "saved_model.pb").read_bytes()
    tensors = {"input": ["x:0", "scale:0"], "output": ["y:0", "best:0"], "input_type": ["1", "0"]}
    packed = bundles.ai_serving(impl, files, pre=PRE, post=POST, modelext=json.dumps({"tensors": tensors}))
    assert server.upload(packed, name=name)["impl"] == impl
    server.client.start("b", name)
    items = [{"x": row, "scale": by} for row, by in zip(X.tolist(), (2, 2, -1, 2, -1), strict=True)]
    answer = server.client.predict_many("b", items)
    for output, item in zip(answer["outputs"], items, strict=True):
        y, best = session.run([item["x"]], item["scale"])
        assert (output["infers"], output["passby"]) == ([close(y[0]), best[0]], item["x"])
    assert answer["timing"]["batch_size"] == 5


def test_signatures_strings_tables_and_bad_values(server, tf, tmp_path, name):
    (tmp_path / "words.txt").write_text("café\ntea\n")
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def look_up(text):
        return {"id": module.table.lookup(text), "same": text + "", "same_bytes": text + ""}

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def decode(picture):
        return {"shape": tf.shape(tf.io.decode_png(picture))}

    tf.saved_model.save(module, tmp_path / "m", signatures={"serving_default": look_up, "decode": decode})
    server.client.start("b", server.add(tmp_path / "m", name))
    output = server.output("b", ["tea", "café", {"b64": "/wA="}])
    assert (output["id"], output["same"]) == ([1, 0, -1], ["tea", "café", {"b64": "/wA="}])
    assert output["same_bytes"][0] == {"b64": "dGVh"}
    server.client.set("b", options={"signature": "decode"})
    assert server.output("b", tf.io.encode_png(np.zeros((2, 5, 3), np.uint8)).numpy()) == {"shape": [2, 5, 3]}
    with refused("invalid_input", "Unknown image file format"):
        server.output("b", b"\0no picture")


def test_what_cannot_be_served_says_why(server, keras, folder, name):
    with refused("invalid_bundle", "model.export"):
        server.add(folder({"best.keras": b"PK"}), name)
    with refused("invalid_bundle", "neither a SavedModel nor a frozen graph"):
        server.add(folder({"graph.pb": b"node {"}), name)
    with refused("load_failed", "with variables/"):
        server.client.start("b", server.add(keras.path / "saved_model.pb", name))
    with refused("load_failed", "runs only on cpu"):
        server.client.start("b", name, device="cuda")


def test_a_lite_model_is_resized_for_each_request(server, tf, keras, name):
    content = to_lite(tf, keras)
    assert server.upload(content, name=name)["impl"] == "tensorflow-lite"
    server.client.start("b", name)
    for rows in (X[:3], X[:1], X):
        assert server.output("b", {"x": rows.tolist()})["output_0"] == close(on_litert(content, rows)[0])


@pytest.mark.parametrize("integers", ["int8", "uint8"])
def test_a_quantised_model_takes_and_gives_real_numbers(server, tf, keras, folder, name, integers):
    content = to_lite(tf, keras, getattr(tf, integers))
    raw, given, (scale, zero) = on_litert(content, lambda scale, zero: np.round(X / scale + zero))
    expected = (raw.astype(float) - zero) * scale
    assert expected == pytest.approx(keras.expected, abs=0.02)
    server.client.start("b", server.add(folder({"m.tflite": content, "model.yaml": LABELS}), name))
    assert np.array([*map(scores, server.output("b", X.tolist()))]) == close(expected)
    with refused("invalid_input", "options.raw_integers"):
        server.output("b", given.tolist())

    handler = f"import numpy\ndef preprocess(item, context): return numpy.array(item, '{integers}')"
    server.client.switch("b", server.add(folder({"m.tflite": content, "handler.py": handler}), name))
    assert server.output("b", given.tolist())["output_0"] == close(expected)
    server.client.set("b", options={"raw_integers": True})
    assert server.output("b", given.tolist())["output_0"] == raw.tolist()


def test_a_lite_model_without_a_signature_or_with_several(server, tf, session, folder, tmp_path, name):
    (tmp_path / "g.pb").write_bytes(session.frozen)
    converter = tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
        str(tmp_path / "g.pb"), ["x", "scale"], ["y"]
    )
    server.client.start("b", server.add(folder({"m.tflite": converter.convert()}), name))
    assert server.output("b", {"x": X[:1].tolist(), "scale": 3})["y"] == close(session.run(X[:1], 3)[0])

    def times(factor):
        return tf.function(lambda x: {"y": x * factor}, input_signature=[tf.TensorSpec([None])])

    tf.saved_model.save(
        tf.Module(), tmp_path / "m", signatures={"double": times(2), "serving_default": times(3)}
    )
    server.client.switch(
        "b",
        server.add(
            folder({"m.tflite": tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "m")).convert()}),
            name,
        ),
        force=True,  # It is another model altogether, which replay would refuse.
    )
    assert server.output("b", [1, 2]) == {"y": [3, 6]}
    server.client.set("b", options={"signature": "double"})
    assert server.output("b", [1, 2]) == {"y": [2, 4]}


@pytest.mark.parametrize("integers", [None, "uint8"])
def test_an_ai_serving_lite_model_gets_passby_shape_and_gives_raw_squeezed_outputs(
    server, tf, keras, name, integers
):
    content = to_lite(tf, keras, integers and tf.uint8)
    values = np.array([[3, 200, 40, 90]]) if integers else X[:1]
    values_in_file = f'np.array(json.load(open(data["path"])), "{integers or "float32"}")'
    pre = 'return {"passby": {"shape": ' + values_in_file + "}}"
    server.upload(
        bundles.ai_serving("tensorflow-lite", {"model_dore": content}, pre=pre, post=POST), name=name
    )
    server.client.start("b", name)
    assert server.output("b", values.tolist())["infers"] == [close(on_litert(content, values)[0][0])]


def both_forms(tf, model, path, files):
    """A Keras model as a SavedModel in the highest of two version folders, and as TFLite."""
    model.export(path / "saved/10", verbose=False)
    bundles.write(path / "saved", files | {"9/saved_model.pb": b"\x08"})
    lite = tf.lite.TFLiteConverter.from_saved_model(str(path / "saved/10")).convert()
    return path / "saved", bundles.write(path / "lite", files | {"m.tflite": lite})


@pytest.mark.parametrize("ending", ["heads", "ensemble"])
def test_a_classifier_reads_the_output_that_holds_probabilities(server, tf, tmp_path, name, ending):
    layers = tf.keras.layers
    x = layers.Input((4,))
    if ending == "heads":
        chances = layers.Concatenate()([layers.Dense(1, "sigmoid")(x) for _ in range(3)])
    else:
        chances = layers.Average()([layers.Dense(3, "softmax")(x) for _ in range(2)])
    model = tf.keras.Model(x, {"a_embedding": layers.Dense(3)(x), "chances": chances})
    for number, bundle in enumerate(both_forms(tf, model, tmp_path, {"model.yaml": LABELS})):
        server.client.start(f"b{number}", server.add(bundle, name))
        assert scores(server.output(f"b{number}", X[:1].tolist())) == close(model(X)["chances"][0])
    server.client.set("b1", options={"scores": "a_embedding", "activation": "none"})
    assert scores(server.output("b1", X[:1].tolist())) == close(model(X)["a_embedding"][0])


def test_an_argmax_at_the_end_is_not_taken_for_scores(server, tf, session, folder, name):
    server.client.start("b", server.add(folder({"g.pb": session.frozen, "model.yaml": LABELS}), name))
    expected = tf.nn.softmax(session.run(X[:1], 1)[0])[0]
    assert scores(server.output("b", {"x": X[:1].tolist(), "scale": 1})) == close(expected)
    with refused("load_failed", "a class index"):
        server.client.set("b", options={"outputs": ["best"]})


def test_a_model_that_keeps_state_is_refused(server, tf, tmp_path, name):
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((2, 2), 1), layers.SimpleRNN(2, stateful=True, unroll=True)])
    for bundle in both_forms(tf, model, tmp_path, {}):
        with refused("load_failed", "keeps state"):
            server.client.start("b", server.add(bundle, name))
    server.client.start("b", name, options={"allow_state": True})
    assert server.output("b", [[[1, 2], [3, 4]]]) != server.output("b", [[[1, 2], [3, 4]]])


def test_a_lite_model_may_need_its_free_axes_larger_than_one(server, tf, tmp_path, name):
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((None, None, 1)), layers.Conv2D(2, 3), layers.Conv2D(1, 3)])
    server.client.start("b", server.add(both_forms(tf, model, tmp_path, {})[1], name))
    picture = np.resize(X, (1, 6, 7, 1))
    assert server.output("b", picture.tolist())["output_0"] == close(model(picture))


def saved_and_lite(tf, function, path, files):
    """A concrete function as a SavedModel, and as TFLite."""
    module = tf.Module()
    module.function = function
    tf.saved_model.save(module, path / "saved", signatures=function)
    lite = tf.lite.TFLiteConverter.from_saved_model(str(path / "saved")).convert()
    return bundles.write(path / "saved", files), bundles.write(path / "lite", files | {"m.tflite": lite})


def test_a_picture_needs_no_handler(server, tf, tmp_path, name):
    takes = [tf.TensorSpec([None, 6, 8, 3])]
    function = tf.function(lambda x: {"y": x * 2}, input_signature=takes)
    declared = "options: {image: {divide_by: 127.5, mean: 1, antialias: false}}"
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    scaled = tf.keras.applications.mobilenet_v2.preprocess_input(tf.image.resize(pixels[None], (6, 8)))
    for source in saved_and_lite(tf, function, tmp_path, {"model.yaml": declared}):
        server.client.start(source.name, server.add(source, name))
        answer = server.output(source.name, tf.io.encode_png(pixels).numpy())
        assert np.array(answer["y"]) == pytest.approx(scaled.numpy() * 2, abs=2.02 / 127.5)  # One level.


def test_a_signature_may_have_no_inputs(server, tf, tmp_path, name):
    function = tf.function(lambda: {"y": tf.constant([1.0, 2.0])}).get_concrete_function()
    for number, bundle in enumerate(saved_and_lite(tf, function, tmp_path, {})):
        server.client.start(f"b{number}", server.add(bundle, name))
        assert server.output(f"b{number}", {}) == {"y": [1, 2]}
        reply = server.http.post(f"/v2/models/b{number}/infer", json={"inputs": []})
        assert reply.json()["outputs"][0]["data"] == [1, 2]


def test_a_signature_may_have_scalars_defaults_and_empty_axes(server, tf, tmp_path, name):
    two = tf.constant(2.0)

    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None, 2]), tf.TensorSpec([])])
    def join(x, earlier, by=two):
        return {"y": tf.concat([earlier, x], 0) * by}

    for number, bundle in enumerate(saved_and_lite(tf, join, tmp_path, {})):
        server.client.start(f"b{number}", server.add(bundle, name))
        assert server.output(f"b{number}", {"x": [[1, 2]], "earlier": [], "by": 3}) == {"y": [[3, 6]]}
    x, earlier = X[:1, :2], X[:1, 2:]
    assert server.output("b0", {"x": x.tolist(), "earlier": earlier.tolist()})["y"] == close(
        join(x, earlier)["y"]
    )


def test_a_softmax_that_is_spelt_out_gets_no_second_one(server, tf, tmp_path, name):
    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def classify(x):
        powers = tf.exp(x[:, :2])
        shares = powers / tf.reduce_sum(powers, 1, keepdims=True)
        return {"y": tf.concat([shares, 1 - tf.sigmoid(x[:, 2:3])], 1)}

    for number, bundle in enumerate(saved_and_lite(tf, classify, tmp_path, {"model.yaml": LABELS})):
        server.client.start(f"b{number}", server.add(bundle, name))
        assert scores(server.output(f"b{number}", X[:1].tolist())) == close(classify(X)["y"][0])


def test_probabilities_are_seen_in_any_signature_and_through_calls(server, tf, tmp_path, name):
    flatten = tf.function(lambda chances: tf.reshape(chances, [-1, 3]))
    takes = [tf.TensorSpec([None, 3])]
    signatures = {
        "a": tf.function(lambda x: {"y": x + 1}, input_signature=takes),
        "b": tf.function(lambda x: {"y": flatten(tf.sigmoid(x))}, input_signature=takes),
        "c": tf.function(lambda x: {"y": x * tf.sign(x)}, input_signature=takes),
    }
    tf.saved_model.save(tf.Module(), tmp_path / "saved", signatures=signatures)
    lite = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    bundles.write(tmp_path, {"saved/model.yaml": LABELS, "lite/model.yaml": LABELS, "lite/m.tflite": lite})
    x = [[0.2, 0.3, 0.5]]  # Logits, though they add up to 1.
    for form in ("saved", "lite"):
        server.client.start(form, server.add(tmp_path / form, name), options={"signature": "b"})
        assert scores(server.output(form, x)) == close(tf.sigmoid(x)[0])
    server.client.start("logits", name, options={"signature": "c"})
    assert scores(server.output("logits", x)) == close(tf.nn.softmax(x)[0])


@pytest.mark.parametrize("cause", ["sparse tensor", "is complex64", 'placeholder "other"'])
def test_a_signature_that_could_answer_nothing_is_refused(server, tf, tmp_path, name, cause):
    v1 = tf.compat.v1
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.sparse_placeholder("float32") if "sparse" in cause else v1.placeholder("float32")
        if "placeholder" in cause:
            y = x + v1.placeholder("float32", name="other")
        else:
            y = x.values if "sparse" in cause else tf.complex(x, x)
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x}, {"y": y})
    with refused("load_failed", cause):
        server.client.start("b", server.add(tmp_path / "m", name))

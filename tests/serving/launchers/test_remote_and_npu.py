"""The tensorflow-serving and rknn runtimes, each against a stand-in."""

import base64
import json
import shutil

import pytest

from tests import bundles
from tests.fakes import rknn, tensorflow_serving
from tests.servers import Server, refused, run

pytestmark = pytest.mark.slow

READS_JSON = 'return {"feed_list": json.load(open(data["path"])), "passby": None}'


@pytest.fixture(scope="module")
def remote():
    with tensorflow_serving.running() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, remote):
    packages = bundles.write(tmp_path_factory.mktemp("fakes"), {"rknnlite/__init__.py": ""})
    shutil.copy(rknn.__file__, packages / "rknnlite/api.py")
    runtimes = json.dumps({"tensorflow-serving": {"url": remote.url}})
    running = Server(tmp_path_factory.mktemp("server"), PYTHONPATH=str(packages), MODELBAY_RUNTIMES=runtimes)
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def proxy(folder, name):
    def make(labels=None, **options):
        declared = {"name": name, "impl": "tensorflow-serving", "labels": labels, "options": options}
        return folder({"model.yaml": json.dumps(declared)})

    return make


def test_a_proxy_names_the_output_merges_requests_and_passes_nan(server, proxy, remote):
    status = server.client.start("b", server.add(proxy(model="share", version=2, batchable=True)))
    assert [(each["name"], each["shape"]) for each in status["inputs"]] == [("x", ["batch", 2])]
    outputs = server.client.predict_many("b", [[[1, 3]], {"x": [[0, 0]]}])["outputs"]
    assert outputs == [{"y": [[0.5, 1.5]]}, {"y": [[None, None]]}]
    assert remote.requests[-1] == {"signature_name": "serving_default", "inputs": {"x": [[1, 3], [0, 0]]}}
    with refused("invalid_input", "x >= 0"):
        server.output("b", [[-1, 1]])
    with refused("invalid_input", "Wrap it in a list"):
        server.output("b", [1, 1])


def test_a_remote_classifier_gets_no_second_softmax(server, proxy):
    server.client.start("b", server.add(proxy(["a", "b"], model="share")))
    assert server.output("b", [[1, 3]]) == [{"label": "b", "score": 0.75}, {"label": "a", "score": 0.25}]
    server.client.set("b", options={"version": 2})
    assert server.output("b", [[1, 3]])[0]["score"] == pytest.approx(0.731, abs=1e-3)


def test_bytes_travel_as_b64(server, proxy):
    server.client.start("b", server.add(proxy(model="files")))
    expected = {"size": [3], "head_bytes": [{"b64": base64.b64encode(b"\xff\0").decode()}]}
    assert server.output("b", b"\xff\0\0") == server.output("b", {"file": [{"b64": "/wAA"}]}) == expected
    assert server.output("b", ["é", ""])["size"] == [2, 0]


def test_a_proxy_loads_only_if_its_model_is_there(server, proxy):
    for options, words in [
        ({"model": "../absent"}, "Servable not found for request: /v1/models/..%2Fabsent/metadata"),
        ({"model": "share", "version": 3}, "404"),
        ({"model": "share", "signature": "predikt"}, 'did you mean "predict"'),
    ]:
        with refused("load_failed", words):
            server.client.start("b", server.add(proxy(**options)))
    with refused("invalid_bundle", "set options.model"):
        server.add(proxy())
    with refused("invalid_bundle", 'option "url"'):
        server.add(proxy(model="share", url="http://127.0.0.1:1"))


def test_the_address_comes_from_the_servers_settings(proxy):
    def complaint(settings):
        return " ".join(run("check", proxy(model="share"), MODELBAY_RUNTIMES=settings).stderr.split())

    with tensorflow_serving.running() as stopped:
        pass
    assert "does not know where TensorFlow Serving is" in complaint("")
    assert 'did you mean "url"' in complaint("tensorflow-serving: {uri: a}")
    assert "does not answer" in complaint(f"tensorflow-serving: {{url: '{stopped.url}'}}")


def test_an_ai_serving_proxy_gets_the_whole_reply(server, remote, name):
    packed = bundles.ai_serving(
        "tensorflow-serving", {}, pre=READS_JSON, post='return data["infers"]', name="share"
    )
    server.client.start("b", server.upload(packed, name=name)["name"])
    assert server.output("b", [[1, 3]]) == {"outputs": [[0.25, 0.75]]}
    assert remote.requests[-1] == {"signature_name": "predict", "inputs": [[1, 3]]}


def test_an_rknn_model_runs_one_item_at_a_time_on_the_core_asked_for(server, name):
    version = server.upload(b"RKNN2", name=name)
    status = server.client.start("b", name)
    assert (version["impl"], status["device"]) == ("rknn", "rknpu")
    outputs = server.client.predict_many("b", [[[1, 2]], [[3, 4]]])["outputs"]
    assert [each["output_0"] for each in outputs] == [[[2, 4]], [[6, 8]]]
    with refused("model_error", "RKNN could not run"):
        server.output("b", [[1], [2]])
    server.client.set(
        "b", device="rknpu:2", options={"inputs": {"pixels": {"dtype": "uint8", "shape": [1, 2]}}}
    )
    assert server.output("b", {"pixels": [[1, 255]]}) == {"output_0": [[2, 510]], "output_1": [[4]]}
    assert "released" in [line["text"] for line in server.client.logs("b")]
    with refused("invalid_input", "from 0 to 255"):
        server.output("b", [[1, 256]])


def test_an_rknn_model_takes_a_picture_in_its_data_format(server, name):
    server.upload(b"RKNN2", name=name)
    image = {"size": 1, "layout": "nhwc", "divide_by": 1}
    server.client.start("b", name, options={"image": image})
    assert server.output("b", b"P6 1 1 255\n\xff\x01\x00")["output_0"] == [[[[510, 2, 0]]]]
    with refused("load_failed", "set options.data_format"):
        server.client.start("c", name, options={"image": image | {"layout": "nchw"}})


def test_rknn_faults_and_wrong_devices_fail_the_load(server, folder, puppet, name):
    for content, words in ((b"", "could not read"), (b"other", "compiled for this chip")):
        with refused("load_failed", words):
            server.client.start("b", server.add(folder({"a.rknn": content}), name))
    with refused("load_failed", "runs only on rknpu, not on cuda"):
        server.client.start("b", name, device="cuda")
    with refused("load_failed", "only RKNN models"):
        server.client.start("b", server.add(puppet()), device="rknpu")


def test_an_ai_serving_rknn_bundle_gets_the_output_list(server, name):
    pre = 'return {"feed_list": [np.array(json.load(open(data["path"])), "uint8")], "passby": 7}'
    packed = bundles.ai_serving(
        "rknn", {"model_dore": b"RKNN3"}, pre=pre, post='return [*data["infers"], data["passby"]]'
    )
    server.client.start("b", server.upload(packed, name=name)["name"])
    assert server.output("b", [[1, 2]]) == [[[3, 6]], [[0]], 7]

"""/ping and /predictions on a real server. Expected answers come from TorchServe's own worker code."""

import itertools
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests import bundles
from tests.model_archives import FUNCTION, STREAMING, archive, subclass_archive, torchserves_answer
from tests.servers import more, refused, wait_until
from tests.wheels import wheel

slow = pytest.mark.slow
TEXT = {"content-type": "text/plain"}

ECHO = """
class Model:
    def __init__(self, context):
        pass

    def predict(self, items, contexts):
        return [ValueError("no good") if item == "fail" else item for item in items]
"""


def start(server, id, source, **settings):
    return server.client.start(id, server.add(source, id), **settings)


def assert_same(reply, expected):
    status, headers, body = expected
    assert reply.status_code == status
    if headers is None:
        assert reply.json() == {"code": status, "type": "InternalServerException", "message": body.decode()}
    else:
        assert reply.content == body
        assert {name: reply.headers.get(name) for name in headers} == headers
        assert ("content-type" in reply.headers) == ("content-type" in headers)


def test_any_backend_answers_as_torchserve_would(launch, folder):
    server = launch(MODELBAY_TOKEN="a" * 20, MODELBAY_PREDICT_TOKEN="p" * 20)
    start(server, "echo", folder({"handler.py": ECHO}), aliases=["other"])
    assert server.http.get("/ping").text == '{\n  "status": "Healthy"\n}\n'
    assert server.http.post("/predictions/echo").json()["code"] == 401

    http = server.http
    http.headers["authorization"] = f"Bearer {'p' * 20}"
    assert http.put("/predictions/echo", content=b"\xff\0").content == b"\xff\0"
    assert http.post("/predictions/other/1", content='"é"', headers=TEXT).content == '"é"'.encode()
    assert http.post("/predictions/echo", json={"a": [1]}).text == '{\n  "a": [\n    1\n  ]\n}'
    types = [
        http.post("/predictions/echo", json=each).headers["content-type"] for each in (1, "", {"b64": ""})
    ]
    assert types == ["application/json", "text/plain; charset=utf-8", "application/octet-stream"]
    for reply, status, kind in [
        (http.post("/predictions/echo", json="fail"), 503, "InternalServerException"),
        (http.post("/predictions/echo/2"), 404, "ModelVersionNotFoundException"),
        (http.post("/predictions/absent"), 404, "ModelNotFoundException"),
        (http.post("/predictions"), 404, "ResourceNotFoundException"),
        (http.delete("/predictions/echo"), 405, "MethodNotAllowedException"),
    ]:
        assert (reply.status_code, reply.json()["code"], reply.json()["type"]) == (status, status, kind)

    start(server, "broken", folder({"handler.py": "class Model:\n    absent\n"}), wait=False)
    wait_until(lambda: server.client.backend("broken")["state"] == "Error")
    assert (http.get("/ping").status_code, http.get("/ping").json()) == (500, {"status": "Unhealthy"})


@slow
def test_a_path_prefix_of_the_same_name_still_works(launch, folder):
    server = launch("--path-prefix", "/predictions")
    start(server, "echo", folder({"handler.py": ECHO}))
    assert server.url.endswith("/predictions")
    assert server.output("echo", 1) == 1
    assert server.http.post("/predictions/echo", json=1).text == "1"


@slow
def test_a_function_handler(server, tmp_path):
    unpacked = archive(tmp_path, FUNCTION)
    status = start(server, "function", archive(tmp_path, FUNCTION, form="default"))
    assert (status["model"]["version"], status["settings"]["max_batch_size"]) == ("1.0", 1)
    url = "/predictions/function"

    for content_type, content in itertools.product(
        ["", "application/json", "text/plain", "image/png"], [b'{"b64": "YQ=="}', b"\xff{", b"[NaN]", b""]
    ):
        headers = {"content-type": f"{content_type}; charset=utf-8"} if content_type else {}
        reply = server.http.put(f"{url}/1.0", content=content, headers=headers)
        assert_same(reply, torchserves_answer(unpacked, [("body", content_type, content)]))

    reply = server.http.post(url, data={"a": "é", "b": "2"})
    assert_same(reply, torchserves_answer(unpacked, [("a", "", "é"), ("b", "", "2")]))
    large = bytes(range(256)) * 2000
    files = {"data": ("x", large, "image/png"), "j": ("j", b"[1]", "application/json")}
    fields = [("p", "", "1"), ("data", "image/png", large), ("j", "application/json", b"[1]")]
    assert_same(server.http.post(url, files=files, data={"p": "1"}), torchserves_answer(unpacked, fields))

    for order in ("json", "bytes", "set", "short", "raise", "refuse 422", "status 201", "status 404"):
        expected = torchserves_answer(unpacked, [("body", "", b"")], {"X-Do": order})
        assert_same(server.http.post(url, headers={"x-do": order}), expected)
    assert server.http.post(url, headers={"x-do": "refuse 413"}).status_code == 507
    assert server.http.post(url, headers={"x-do": "status 204"}).content == b""

    reply = server.http.post(url, headers={"x-do": "framing", "x-request-id": "mine"})
    assert (reply.text, reply.headers["x-request-id"]) == ("whole", "mine")
    assert reply.headers["x-lines"] == "one X-Injected: two"
    assert not {"transfer-encoding", "connection", "x-injected"} & reply.headers.keys()

    sent = {"x-do": "headers", "authorization": "Bearer secret", "explain": "True", **TEXT}
    seen = server.http.post(f"{url}/1.0/v1/chat", headers=sent).json()
    assert "secret" not in str(seen)
    assert (seen["url_path"], seen["explain"], seen["body"]) == ("v1/chat", "False", TEXT)

    job = server.client.submit("function", "json")
    assert server.client.job(job["id"], wait=True)["output"] == {"é": [1.5, None]}
    assert "METRICS" not in str(server.client.logs("function"))


@slow
def test_a_base_handler_in_each_format(server, tmp_path):
    unpacked = subclass_archive(tmp_path, "no-archive")
    files = {file: (unpacked / file).read_bytes() for file in ("net.pth", "model.yaml", "handler.py")}
    for form in ("default", "zip-store", "tgz", "no-archive"):
        version = server.client.import_model(subclass_archive(tmp_path, form), name=f"base-{form}")
        assert (version["impl"], version["version"], version.get("warnings", [])) == ("torchserve", "1.0", [])
        with zipfile.ZipFile(server.client.export_model(f"base-{form}", tmp_path / f"{form}.zip")) as stored:
            assert {file: stored.read(file) for file in files} == files

    bundles.write(unpacked, {"model.yml": "examples: [{input: [1.0, 0.0], output: {cat: 15, dog: 30}}]"})
    version = server.client.import_model(unpacked, name="base")
    exported = server.client.export_model("base", tmp_path / "base.zip")
    assert server.client.import_model(exported, name="again")["digest"] == version["digest"]
    assert server.client.start("base", "again")["settings"]["max_batch_size"] == 4
    expected = torchserves_answer(unpacked, [("body", "application/json", b"[0.1, 0.2]")])
    assert_same(server.http.post("/predictions/base", json=[0.1, 0.2]), expected)


@slow
def test_a_streaming_handler(server, tmp_path):
    start(server, "stream", archive(tmp_path, STREAMING, form="tgz"))
    expected = torchserves_answer(archive(tmp_path, STREAMING), [("body", "text/plain", b"go")])
    assert_same(server.http.post("/predictions/stream", content="go", headers=TEXT), expected)
    assert server.output("stream", "go") == expected[2].decode()

    gate = tmp_path / "gate"
    with server.http.stream("POST", "/predictions/stream", content=str(gate), headers=TEXT) as reply:
        chunks = reply.iter_raw()
        assert (next(chunks), reply.headers["transfer-encoding"]) == (b"one ", "chunked")
        gate.touch()
        assert b"one " + b"".join(chunks) == expected[2]
    with pytest.raises(httpx.TransportError):  # Nothing else can tell the client that its answer is partial.
        server.http.post("/predictions/stream", content="raise", headers=TEXT)


@contextmanager
def predictions(server, id):
    """Keep clients sending. Gives a growing list of whether each answer was right."""
    results, finished = [], threading.Event()

    def send(number):
        for count in itertools.count():
            if finished.wait(0.01):
                return
            value = {"client": number, "count": count}
            reply = server.http.post(f"/predictions/{id}", json=value)
            results.append(reply.status_code == 200 and reply.json() == value)

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(send, number) for number in range(4)]
        try:
            more(results, 20)
            yield results
            more(results, 20)
        finally:
            finished.set()
        for client in clients:
            client.result()


@slow
def test_switches_under_load_lose_nothing_and_are_guarded(server, tmp_path, folder):
    echo = "def handle(data, context):\n    return data and [row['body'] for row in data]\n"
    failing = echo.replace("    return", "    data and context.set_all_response_status(500)\n    return")
    start(server, "live", archive(tmp_path, echo, form="zip-store"))
    with predictions(server, "live") as results:
        with refused("replay_refused", "the status 500"):
            server.client.switch("live", server.add(archive(tmp_path, failing, version="2.0"), "live"))
        server.client.switch("live", server.add(folder({"handler.py": ECHO}), "ported"), min_agreement=1)
        more(results, 40)
        server.client.switch("live", "live:1.0", min_agreement=1)
    assert all(results)


@slow
def test_the_requirements_file_builds_an_environment(launch, tmp_path):
    server = launch(UV_OFFLINE="1")
    file, content = wheel("greeting", "3.0")
    handler = "import greeting\n\ndef handle(data, context):\n    return [greeting.VERSION]\n"
    files = {"needs.txt": file, file: content}
    start(server, "needy", archive(tmp_path, handler, files, form="default", requirements_file="needs.txt"))
    assert server.http.post("/predictions/needy").text == "3.0"

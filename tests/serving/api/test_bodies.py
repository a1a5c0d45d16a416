"""Bodies that are compressed or cut off, and the corners of HTTP, on both of the server's paths."""

import gzip
import json
import os
import zlib

import pytest
import zstandard

from tests import bundles
from tests.raw_http import Clients, head, is_closed, post, read_response, tensor_request
from tests.servers import Server, wait_until

PREDICT = "/api/v1/backends/b/predict"
HANDLER = """
    import hashlib

    class Model:
        def predict(self, items, contexts):
            if "fail" in items:
                raise RuntimeError("it failed")
            return [self.answer(item) for item in items]

        def answer(self, item):
            if isinstance(item, dict):
                return {"sum": item["x"].sum(keepdims=True)}
            return hashlib.sha256(item).hexdigest() if isinstance(item, bytes) else item
"""
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}
NOISE = os.urandom(400_000)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bodies")
    source = bundles.write(folder / "b", {"handler.py": HANDLER})
    server = Server(folder, source, "--log-level", "debug", MODELBAY_MAX_BODY_SIZE="20MiB")
    yield server
    server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture
def clients(running):
    with Clients(running) as opened:
        yield opened


def send(running, content, encoding, path=PREDICT):
    headers = {"Content-Encoding": encoding, "Content-Type": "application/json"}
    return running.http.post(path, content=content, headers=headers)


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_read(running, encoding):
    compress, text = COMPRESSORS[encoding], NOISE.hex()
    body = json.dumps({"input": text}).encode()
    assert send(running, compress(body), encoding).json()["output"] == text
    assert send(running, compress(body[:99]) + compress(body[99:]), encoding.upper()).json()["output"] == text
    archive = compress(bundles.tar({"handler.py": "class Model: ...", "noise": NOISE}))
    assert send(running, archive, encoding, f"/api/v1/models?name={encoding}").status_code == 201


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("damage", [lambda whole: whole[:-2], lambda whole: whole[:200_000], lambda _: NOISE])
def test_a_compressed_body_that_is_not_whole_is_refused(running, encoding, damage):
    archive = bundles.tar({"handler.py": "class Model: ...", "noise": NOISE})
    content = damage(COMPRESSORS[encoding](archive))
    for path in (PREDICT, "/api/v1/backends/b/jobs?id=damaged", "/api/v1/models?name=damaged"):
        reply = send(running, content, encoding, path)
        assert (reply.status_code, f"not valid {encoding}" in reply.text) == (400, True), path
    assert running.http.get("/api/v1/jobs/damaged").status_code == 404
    assert running.http.get("/api/v1/models/damaged").status_code == 404


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_the_limit_holds_for_a_body_as_it_is_read(running, encoding):
    assert send(running, COMPRESSORS[encoding](bytes(21 << 20)), encoding).status_code == 413


@pytest.mark.parametrize("framing", ["chunked", "length"])
@pytest.mark.parametrize(
    ("path", "content", "result"),
    [
        ("/api/v1/backends/b/jobs?id=cut", b'{"input": 1}', "/api/v1/jobs/cut"),
        ("/api/v1/models?name=cut", bundles.tar({"handler.py": "class Model: ..."}), "/api/v1/models/cut"),
        ("/api/v1/backends", b'{"id": "cut", "model": "b"}', "/api/v1/backends/cut"),
    ],
    ids=["job", "import", "start"],
)
def test_nothing_comes_of_a_body_that_is_cut_off(running, clients, framing, path, content, result):
    id = os.urandom(8).hex()
    if framing == "chunked":
        sent = head(path, Transfer_Encoding="chunked", X_Request_Id=id) + b"%x\r\n%b\r\n" % (
            len(content),
            content,
        )
    else:
        sent = head(path, len(content) + 1, X_Request_Id=id) + content
    clients.send(sent).close()
    wait_until(lambda: f"[{id}] POST" in running.log)
    assert running.http.get(result).status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (PREDICT, {"input": "é"}, {}, 200),
        (PREDICT + "?top_k=2", {"inputs": ["x" * 300_000, 1]}, {}, 200),
        (PREDICT, NOISE, {"Content_Type": "image/png"}, 200),
        (PREDICT, {"input": "fail"}, {}, 500),
        (PREDICT, b"{", {}, 400),
        (PREDICT, {"input": 1}, {"Origin": "https://page.example"}, 403),
        ("/api/v1/backends/absent/predict", NOISE, {}, 404),
        ("/v1/embeddings", {"model": "b", "input": "x"}, {}, 400),
        ("/v2/models/b/infer", *tensor_request(b"\1" * 3), 200),
        ("/v2/models/b/infer", *tensor_request(b"\1" * 700_000), 200),
        ("/v2/models/b/infer", *tensor_request(b"\1" * (17 << 20)), 200),  # Too large to be read in place.
    ],
    ids=range(11),
)
def test_the_direct_path_answers_as_uvicorn_does(clients, path, body, headers, status):
    def comparable(connection):
        status, headers, content = read_response(connection)
        assert (int(headers.pop("content-length")), headers.pop("date")[-3:]) == (len(content), "GMT")
        answer = json.loads(content)
        answer.pop("timing", None)
        return status, headers, answer

    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"X_Request_Id": "same", **headers}
    direct = post(path, content, **headers)
    chunked = head(path, Transfer_Encoding="chunked", **headers) + b"%x\r\n%b\r\n0\r\n\r\n" % (
        len(content),
        content,
    )
    connection, answers = clients.send(b""), []
    for request in (direct, chunked, direct):  # On one connection, which must stay in step.
        connection.sendall(request)
        answers.append(comparable(connection))
    assert answers == [answers[0]] * 3
    assert answers[0][0] == status
    if path.startswith("/v2"):
        assert answers[0][2]["outputs"][0]["data"] == [content.count(b"\1")]


def test_pipelined_requests_are_answered_in_order(clients):
    texts = ["a", "b" * 300_000, "c", "d"]
    requests = [post(PREDICT, {"input": text}) for text in texts]
    connection = clients.send(b"".join([*requests[:2], head("/health/live", method="GET"), *requests[2:]]))
    answers = [json.loads(read_response(connection)[2]) for _ in range(5)]
    assert [each.get("output", each.get("status")) for each in answers] == [*texts[:2], "ok", *texts[2:]]


def test_a_request_may_arrive_a_byte_at_a_time(clients):
    connection = clients.send(b"")
    for number in (1, 2):
        for byte in post(PREDICT, {"input": number}):
            connection.sendall(bytes([byte]))
        assert json.loads(read_response(connection)[2])["output"] == number


def test_an_offer_to_upgrade_is_ignored(clients):
    """Java's HTTP client makes one by default."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAMAAABk"}
    connection = clients.send(post(PREDICT, {"input": 1}, **offer) + post(PREDICT, {"input": 2}))
    assert [json.loads(read_response(connection)[2])["output"] for _ in range(2)] == [1, 2]


def test_a_client_that_asks_first_is_told_to_send_its_body_or_why_not(clients):
    connection = clients.send(head(PREDICT, 12, Expect="100-continue"))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b'{"input": 1}')
    assert read_response(connection)[0] == 200
    connection.sendall(head(PREDICT, 1 << 30, Expect="100-continue"))
    assert read_response(connection)[0] == 413
    assert is_closed(connection)


@pytest.mark.parametrize(
    "sent",
    [
        b"nonsense\r\n\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nLong: " + b"x" * 140_000,
    ],
    ids=["nonsense", "connect", "endless header"],
)
def test_what_is_no_request_gets_400(clients, sent):
    connection = clients.send(sent)
    assert read_response(connection)[0] == 400
    assert is_closed(connection)


def test_head_and_options_are_answered(running):
    for path in ("/health", "/api/v1/models"):
        assert (running.http.head(path).status_code, running.http.head(path).content) == (200, b"")
    assert running.http.options(PREDICT).headers["Allow"] == "OPTIONS, POST"


def test_an_import_that_arrived_whole_is_stored_though_its_client_has_left(running, clients):
    clients.send(post("/api/v1/models?name=left", bundles.tar({"handler.py": "class Model: ..."}))).close()
    wait_until(lambda: running.http.get("/api/v1/models/left").status_code == 200, 30)


def test_a_query_may_hold_text_that_is_not_encoded(clients):
    """As curl sends it."""
    status, _, body = read_response(clients.send(head("/api/v1/models/x?keep=français", method="DELETE")))
    assert (status, b"keep" in body) == (400, True)
    assert read_response(clients.send(post(f"{PREDICT}?lang=français", {"input": 1})))[0] == 200


def test_a_client_of_http_1_0_gets_no_chunks(running, clients):
    path = "/api/v1/models/b/1/export?format=tar.gz"
    _, headers, body = read_response(clients.send(f"GET {path} HTTP/1.0\r\n\r\n".encode()))
    assert "transfer-encoding" not in headers
    assert gzip.decompress(body) == gzip.decompress(running.http.get(path).content)


def test_requests_that_were_whole_are_answered_whatever_follows_them(clients):
    connection = clients.send(post(PREDICT, {"input": 1}) + b"\0")
    assert json.loads(read_response(connection)[2])["output"] == 1
    assert is_closed(connection)


def test_only_so_many_requests_are_read_ahead(clients):
    connection = clients.send(post(PREDICT, {"input": 1}) + head("/health/live", method="GET") * 100)
    assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 33


def test_a_body_that_the_server_parses_may_have_only_so_many_values(running):
    reply = running.http.post("/v1/embeddings", content=b'{"input": [%b1]}' % (b"1," * 4_000_000))
    assert (reply.status_code, "JSON values" in reply.text) == (413, True)

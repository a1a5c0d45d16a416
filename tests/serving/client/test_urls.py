"""s3:// and https:// sources, from moto's S3 server and an HTTPS server, both on loopback."""

import http.server
import json
import logging
import os
import ssl
import sys
import tempfile
import threading
from urllib.parse import urlsplit

import pytest

from modelbay import ModelbayError
from serving.client import urls
from serving.client.sources import open_source
from tests import bundles
from tests.servers import refused, run
from tests.test_deploying import certify

SECRET = "s3cr3t-of-the-test"
FILES = {"handler.py": bundles.PUPPET.encode(), "data/é 1.txt": b"1", "empty": b""}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (f"https://host:8443/a@2/m.onnx?Signature={SECRET}#x", "https://host:8443/a@2/m.onnx"),
        (f"https://me:{SECRET}@host/a@2", "https://host/a@2"),
        (f"https://me:{SECRET}/rest@host/m", "https://..."),
        (f"s3://KEY:12/{SECRET}@bucket/m", "s3://..."),
        (f"s3://bucket/run#4/m.onnx?{SECRET}", "s3://bucket/run#4/m.onnx"),
        ("folder/what?", "folder/what?"),
    ],
)
def test_a_source_is_shown_without_its_secrets(source, expected):
    assert urls.shown(source) == expected


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        (f"https://me:{SECRET}@host:8443/prefix", "https://...@host:8443/prefix"),
        (f"http://me:123/{SECRET}@x@host", "http://...@host"),
        (f"me:{SECRET}@host:8080", "...@host:8080"),
        ("http://host:80x", "http://host:80x"),
    ],
)
def test_a_servers_address_is_shown_without_its_password(address, expected):
    assert urls.without_password(address) == expected


def test_what_cannot_be_read_is_refused_before_any_request(monkeypatch):
    with refused("invalid_input", "cannot read http://127.0.0.1:1/m: only s3:// and https://"):
        open_source(f"http://127.0.0.1:1/m?{SECRET}")
    monkeypatch.setitem(sys.modules, "smart_open", None)
    with refused("invalid_input", "pip install 'modelbay[remote]'"):
        open_source("https://127.0.0.1:1/m")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of a bucket `models`. Meanwhile the environment points every S3 client at its server."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{moto.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="models")
        objects = {f"team/pets/{path}": content for path, content in FILES.items()}
        objects |= {"team/pets/data/": b"", "team/pets/logs/1": b"log", "team/pets-2/other": b"other"}
        for key, content in (objects | {"team/cats.tar.gz": bundles.tar(FILES, "w:gz")}).items():
            client.put_object(Bucket="models", Key=key, Body=content, ACL="public-read")
        yield client
    moto.stop()


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, content = urlsplit(self.path), bundles.tar(FILES)
        if url.query != f"Signature={SECRET}%2F%2B":
            return self.send_error(403, self.path)
        if "missing" in url.path:
            return self.send_error(404)
        if "moved" in url.path:
            scheme = "http" if "plain" in url.path else "https"
            self.send_response(302)
            self.send_header("Location", f"{scheme}://{self.headers['Host']}/m.tar?{url.query}")
            self.send_header("Content-Length", "0")
            return self.end_headers()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + ("cut" in url.path)))
        self.end_headers()
        return self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    """Makes a signed link to a file on an HTTPS server, which the environment trusts meanwhile."""
    certificate, key = certify(tmp_path_factory.mktemp("tls"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as web,
        pytest.MonkeyPatch.context() as patch,
    ):
        web.socket = context.wrap_socket(web.socket, server_side=True)
        patch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        patch.setenv("no_proxy", "*")
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield lambda file: f"https://127.0.0.1:{web.server_port}/{file}?Signature={SECRET}%2F%2B"
        web.shutdown()


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    (folder := tmp_path / "downloads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.slow
def test_a_prefix_an_object_and_a_link_import_as_the_folder_does(server, s3, link, folder, downloads):
    digest = server.client.import_model(folder(FILES))["digest"]
    found = [
        server.client.import_model("s3://models/team/pets", exclude="logs"),
        server.client.import_model("s3://models/team/pets/", exclude="logs"),
        server.client.import_model("s3://models/team/cats.tar.gz"),
        server.client.import_model(link("big%20dogs.tar")),
    ]
    assert [version["name"] for version in found] == ["pets", "pets", "cats", "big-dogs"]
    assert {version["digest"] for version in found} == {digest}
    with pytest.raises(ModelbayError) as kept:  # Its traceback holds the upload, as in a notebook.
        server.client.import_model("s3://models/team/pets", name="not a name")
    assert kept.value.code == "invalid_input"
    assert [*downloads.iterdir()] == []


@pytest.mark.slow
def test_a_source_is_named_by_its_whole_key_and_may_redirect(s3, link):
    s3.put_object(Bucket="models", Key="run#4/top%20.joblib", Body=b"x")
    assert open_source("s3://models/run#4/top%20.joblib").filename == "top%20.joblib"
    assert b"".join(open_source(link("moved.tar")).chunks) == bundles.tar(FILES)


@pytest.mark.slow
def test_only_a_public_object_needs_no_credentials(s3, monkeypatch):
    s3.put_object(Bucket="models", Key="private.tar", Body=b"x", ACL="private")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert open_source("s3://models/team/cats.tar.gz").filename == "cats.tar.gz"
    with refused("model_not_found", "access is denied"):
        open_source("s3://models/private.tar")


@pytest.mark.slow
def test_failures_name_their_cause_and_no_secret(s3, link, downloads, monkeypatch, caplog):
    s3.put_object(Bucket="models", Key="escapes/../x", Body=b"x")
    s3.put_object(Bucket="models", Key="clashes/a", Body=b"x")
    s3.put_object(Bucket="models", Key="clashes/a/b", Body=b"x")

    def check(source, words):
        with pytest.raises(Exception, match=words) as error:
            open_source(source)
        assert SECRET not in str(error.value)

    check("s3://models/team/pet", "nothing at that address")
    check("s3://no-bucket/m", "no such bucket")
    check("s3://models/escapes", "'escapes/../x' is no path inside the folder")
    check("s3://models/clashes", "cannot write")
    check(f"s3://dummy:{SECRET}@models/team/pets", "credentials as the AWS CLI")
    check(link("missing.tar"), "nothing at that address")
    check(link("moved-to-plain.tar"), "redirects to an address that is not https://")
    check(link("cut.tar"), "cut short")
    check(link("m.tar") + "&expired", "access is denied")
    check(link("m.tar").replace("//", f"//me:{SECRET}@") + "&expired", "access is denied")
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    check(link("m.tar"), "REQUESTS_CA_BUNDLE")
    assert SECRET not in caplog.text
    assert [*downloads.iterdir()] == []


@pytest.mark.slow
def test_the_commands_and_declarations_take_them_but_requests_do_not(launch, s3, link, tmp_path):
    sources = {"a": "s3://models/team/pets", "b": link("b.tar"), "broken": link("missing.tar")}
    backends = [{"id": id, "source": source} for id, source in sources.items()]
    (tmp_path / "settings.yaml").write_text(json.dumps({"backends": backends}))
    server = launch(link("c.tar"), "--config", tmp_path / "settings.yaml", "--log-level", "debug")
    assert [server.output(id, 7)["echo"] for id in "abc"] == [7, 7, 7]
    assert "nothing at that address" in server.client.backend("broken")["last_error"]
    switched = server.cli("switch", "b", link("d.tar"))
    assert switched.stdout == "b is running d:1\n"
    assert run("check", "s3://models/team/cats.tar.gz").stdout.startswith("cats loads")
    failed = run("serve", link("missing.tar"), "--port", "0", "--storage", tmp_path / "other")
    assert "nothing at that address" in failed.stderr
    seen = [server.log, switched.stderr, failed.stderr, server.client.audit(), server.client.backends()]
    assert SECRET not in str(seen)
    with refused("model_not_found", "there is no model"):
        server.client.start("e", "s3://models/team/cats.tar.gz")

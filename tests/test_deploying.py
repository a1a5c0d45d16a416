"""TLS, a reverse proxy, and the files under deploy/."""

import json
import os
import re
import ssl
import subprocess

import httpx
import openai
import pytest
import yaml

from modelbay import Client
from serving.server import tls
from settings.loading import load_settings
from tests import bundles, checksums
from tests.fakes import ticker
from tests.proxies import DEPLOY, nginx
from tests.raw_http import Clients, is_closed
from tests.servers import COMMAND, program, refused, run

pytestmark = pytest.mark.slow

KEYS = {
    "PKCS 8": "genpkey -algorithm RSA",
    "PKCS 1, as cert-manager writes": "genrsa -traditional",
    "SEC 1": "ecparam -name prime256v1 -genkey",
    "RSA-3072": "genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:3072",
    "RSA-4096": "genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:4096",
    "P-384": "ecparam -name secp384r1 -genkey",
    "Ed25519": "genpkey -algorithm ed25519",
    "P-521": "ecparam -name secp521r1 -genkey",
}


def certify(folder, how=KEYS["SEC 1"]):
    folder.mkdir(exist_ok=True)
    sign = "req -x509 -key key.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out certificate.pem"
    for command in (f"{how} -out key.pem", sign):
        subprocess.run([program("openssl"), *command.split()], cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


@pytest.mark.parametrize("how", KEYS.values(), ids=KEYS)
def test_it_speaks_tls_with_a_key_in_any_usual_form(launch, tmp_path, how):
    certificate, key = certify(tmp_path, how)
    if "genpkey" in how:  # In one file, as Windows saves text.
        both = key.read_text() + certificate.read_text()
        (tmp_path / "both.pem").write_text(both, encoding="utf-8-sig", newline="\r\n")
        flags = ["--tls-certificate", tmp_path / "both.pem"]
    else:
        flags = ["--tls-certificate", certificate, "--tls-key", key]
    server = launch(*flags, MODELBAY_CA_FILE=str(certificate))
    assert server.url.startswith("https://127.0.0.1:")
    older = ssl.create_default_context(cafile=certificate)
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    assert httpx.get(f"{server.url}/health", verify=older, trust_env=False).json()["status"] == "ok"


def test_large_tensors_arrive_whole_over_tls(launch, folder, tmp_path):
    certificate, key = certify(tmp_path)
    server = launch("--tls-certificate", certificate, "--tls-key", key, MODELBAY_CA_FILE=str(certificate))
    server.client.start("b", server.add(folder(checksums.bundle())))
    for size in (700_000, 10, 3_000_000, 200_000):  # On one connection.
        assert checksums.is_right(server.http, os.urandom(size))


def test_an_idle_tls_client_does_not_hold_up_a_shutdown(launch, tmp_path):
    certificate, key = certify(tmp_path)
    flags = ("--tls-certificate", certificate, "--tls-key", key)
    server = launch(*flags, MODELBAY_CA_FILE=str(certificate), MODELBAY_CLIENT_TIMEOUT="10")
    assert server.http.get("/health").is_success  # Its connection stays in the client's pool, unread.
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert "ERROR" not in server.log  # As there is when the wait for connections runs out.


def test_clients_that_never_shake_hands_are_dropped(launch, tmp_path):
    certificate, key = certify(tmp_path)
    flags = ("--tls-certificate", certificate, "--tls-key", key)
    server = launch(*flags, MODELBAY_CA_FILE=str(certificate), MODELBAY_CLIENT_TIMEOUT="1")
    with Clients(server) as clients:
        silent, plain = clients.send(b""), clients.send(b"GET / HTTP/1.1\r\n\r\n")
        silent.settimeout(20)  # The loop's own timeout is a minute.
        assert is_closed(silent)
        assert is_closed(plain)
    assert server.client.health()["status"] == "ok"


def test_clients_trust_only_what_they_are_told_to(launch, puppet, tmp_path):
    certificate, key = certify(tmp_path)
    server = launch("--tls-certificate", certificate, "--tls-key", key, MODELBAY_CA_FILE=str(certificate))
    server.client.start("b", server.add(puppet()))
    measured = server.cli("bench", "b", "x", "-c", 1, "-s", 0.2, "--json", "--ca-file", certificate)
    assert (measured.returncode, json.loads(measured.stdout)["levels"][0]["errors"]) == (0, {})
    with refused("connection_failed", "--ca-file"):
        Client(server.url).health()
    with refused("connection_failed", "write https://"):
        Client(server.url.replace("https", "http")).health()
    with refused("invalid_input", "no PEM certificate"):
        Client(server.url, ca_file=key)


def test_a_certificate_that_cannot_be_used_is_explained(tmp_path):
    certificate, key = certify(tmp_path)
    _, other = certify(tmp_path / "other")
    lock = [program("openssl"), "pkey", "-in", key, "-aes128", "-passout", "pass:1234"]
    subprocess.run([*lock, "-out", tmp_path / "locked.pem"], check=True)
    for files, words in {
        (certificate, other): "is not the key of",
        (certificate, tmp_path / "locked.pem"): "has a password",
        (certificate, None): "set tls_key",
        (key, certificate): "no PEM certificate",
        (certificate, tmp_path / "absent"): "absent: No such file",
        certify(tmp_path / "weak", "genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:1024"): "KEY_TOO_SMALL",
    }.items():
        with refused("invalid_input", words):
            tls.context_for(
                load_settings(None, {}, dict(zip(("tls_certificate", "tls_key"), files, strict=True)))
            )


@pytest.mark.parametrize("strips", [False, True])
def test_it_works_behind_nginx_under_a_prefix(launch, puppet, folder, tmp_path, strips):
    flags = [] if strips else ["--path-prefix", "/models"]
    server = launch(*flags, MODELBAY_TOKEN="secret", PYTHONPATH=ticker.install(tmp_path / "plugins"))
    with nginx(tmp_path, server, strips=strips) as url, Client(url, "secret") as client:
        large = client.import_model(bundles.write(puppet(), {"weights": bytes(8 << 20)}))
        client.start("b", large["name"])
        assert client.predict("b", "hello")["output"]["echo"] == "hello"
        exported = client.export_model(large["name"], tmp_path / "b.tar")
        assert client.import_model(exported)["digest"] == large["digest"]
        assert run("backup", "-o", tmp_path / "all.tar", "--url", url, "--token", "secret").returncode == 0
        with refused("unauthorized"):
            Client(url).backends()

        # The model writes no more until the first piece has arrived.
        client.start("ticks", client.import_model(folder(ticker.bundle("piece")))["name"])
        with openai.OpenAI(base_url=f"{url}/v1", api_key="secret", timeout=30) as talking:
            stream = talking.completions.create(model="ticks", prompt=str(tmp_path / "gate"), stream=True)
            assert next(stream).choices[0].text == "piece"
            (tmp_path / "gate").touch()
            assert "".join(chunk.choices[0].text for chunk in stream) == "piece"

        page = httpx.get(url, follow_redirects=True, trust_env=False)
        assert (str(page.url), "<title>modelbay" in page.text) == (f"{url}/", True)
        if not strips:
            assert httpx.get(f"{url}/openapi.json", trust_env=False).json()["servers"] == [{"url": "/models"}]
            inner = server.url.removesuffix("/models")
            paths = ("/health/ready", "/models/health/ready", "/modelshealth/ready")
            assert [server.http.get(inner + path).status_code for path in paths] == [200, 200, 404]


def test_behind_nginx_a_server_without_a_token_refuses_everyone(launch, tmp_path):
    with nginx(tmp_path, launch("--path-prefix", "/models")) as url:
        reply = httpx.get(f"{url}/api/v1/models", headers={"Host": "localhost"}, trust_env=False)
    assert reply.status_code == 403


def test_the_systemd_unit_verifies(tmp_path):
    unit = (DEPLOY / "modelbay.service").read_text().replace("/opt/modelbay/bin/modelbay", COMMAND)
    (tmp_path / "modelbay.service").write_text(unit)
    command = [program("systemd-analyze"), "verify", tmp_path / "modelbay.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "modelbay" in result.stderr) == (0, False), result.stderr


def test_the_manifests_probes_answer_with_the_images_settings(launch):
    """Without a cluster or an image: only the variables and the probes are the real ones."""
    manifests = {each["kind"]: each for each in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
    [container] = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    variables = dict(re.findall(r"(MODELBAY_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
    variables |= {each["name"]: each.get("value", "secret") for each in container["env"]}
    settings = load_settings(None, variables, {})
    assert (settings.host, settings.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert any(settings.storage.is_relative_to(each["mountPath"]) for each in container["volumeMounts"])
    server = launch("--host", "127.0.0.1", **variables)
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert server.http.get(container[probe]["httpGet"]["path"], headers={"Host": "10.1.2.3"}).is_success


@pytest.mark.parametrize(
    ("extras", "packages"),
    [
        (None, {"tini", "libgomp1"}),
        ("onnx", {"tini", "libgomp1"}),
        ("cuda", {"tini", "libgomp1", "gcc", "libc6-dev"}),
        ("ray,cuda,tensorflow", {"tini", "libgomp1", "gcc", "libc6-dev"}),
    ],
)
def test_only_the_cuda_image_has_a_c_compiler(tmp_path, extras, packages):
    """Without an engine: the last stage's commands run with programs that only print their arguments."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    top, *_, stage = re.split(r"(?m)^FROM ", text)
    variables = {"PATH": str(tmp_path)}
    if re.search(r"(?m)^ARG EXTRAS$", stage):  # A stage sees only the arguments that it declares.
        variables["EXTRAS"] = extras or re.search(r"(?m)^ARG EXTRAS=(.*)", top)[1]
    for name in ("apt-get", "chmod", "rm", "useradd"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    script = "\n".join(re.findall(r"(?m)^RUN (.*)", stage))
    printed = subprocess.check_output(["/bin/sh", "-ec", script], env=variables, text=True)
    [arguments] = re.findall(r"apt-get install (.*)", printed)
    assert {word for word in arguments.split() if not word.startswith("-")} == packages

"""Named keys: making and revoking them, their rates, and where tokens must not be found."""

import asyncio
import hashlib
import json
import os
import queue
import sys
from contextlib import closing

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from modelbay import Client
from serving.access import rate_limit
from serving.access.keys import Keys
from serving.errors import ModelbayError
from settings.checking import SettingsError
from settings.keys import KeySettings
from settings.server import ServerSettings
from storage.database import Database
from tests import bundles
from tests.servers import COMMAND, Server, refused, wait_until

ADMIN = "admin-secret"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    puppet = bundles.write(folder / "b", {"handler.py": bundles.PUPPET})
    server = Server(folder, "--grpc-port", "0", puppet, MODELBAY_TOKEN=ADMIN)
    yield server
    server.kill()
    assert "unexpected error" not in server.log


def test_a_bucket_refills_at_its_rate_and_saves_up_no_more_than_its_burst(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(rate_limit.time, "monotonic", lambda: now[0])
    limit = rate_limit.RateLimit(rate=2, burst=4)

    def passed_after(seconds):
        now[0] += seconds
        return sum(limit.take() for _ in range(100))

    assert [passed_after(seconds) for seconds in (0, 0.25, 0.25, 1, 3600)] == [4, 0, 1, 2, 4]
    assert limit.seconds_to_wait == 0.5


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"name": "Admin"}, "another actor"),
        ({"name": "a b"}, "name"),
        ({"role": "root"}, "'predict', 'read', 'deploy' or 'admin'"),
        ({"backends": []}, "backends"),
        ({"backends": "fraud"}, "backends"),
        ({"backends": ["a/b"]}, "backends"),
        ({"rate": 0}, "rate"),
        ({"rate": True}, "rate"),
        ({"backend": ["a"]}, 'did you mean "backends"'),
    ],
)
def test_a_faulty_key_is_refused(given, words):
    with pytest.raises(SettingsError, match=words):
        KeySettings.parse({"name": "ci", "role": "read"} | given)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"token_sha256": "secret"}, "64 hexadecimal digits"),
        ({"token_sha256": hashlib.sha256().hexdigest()}, "empty token"),
        ({"token_sha256": "0" * 64, "token": "a"}, "different tokens"),
        ({"token_sha256": hashlib.sha256(b"a").hexdigest(), "predict_token": "a"}, "differs from it"),
    ],
)
def test_a_faulty_hash_of_the_admin_token_is_refused(given, words):
    with pytest.raises(SettingsError, match=words):
        ServerSettings.parse(given)


def test_a_key_in_use_stops_working_when_revoked_and_no_admin_token_is_remembered(tmp_path):
    with closing(Database(tmp_path / "state.db")) as database:
        keys = Keys(database, ServerSettings.parse({"token_sha256": hashlib.sha256(b"root").hexdigest()}))
        key = asyncio.run(keys.add(KeySettings.parse({"name": "app", "role": "predict"})))
        header = f"Bearer {key.token}".encode()
        offered = [header, header, b"bearer  " + key.token.encode(), b"Bearer root"]
        assert [keys.authenticate(each).caller.name for each in offered] == ["app", "app", "app", "admin"]
        assert list(keys._by_header) == [header]
        asyncio.run(keys.revoke("app"))
        with pytest.raises(ModelbayError, match="revoked"):
            keys.authenticate(header)


@pytest.mark.slow
def test_the_commands_add_list_and_revoke(own):
    def cli(*arguments, token=ADMIN):
        return own.cli(*arguments, MODELBAY_TOKEN=token)

    token = cli("keys", "add", "ci", "--role", "read", "--backend", "b, c*", "--rate", "50").stdout.strip()
    assert cli("status", "b", token=token).returncode == 0
    assert cli("keys").stdout.splitlines()[1].split()[:5] == ["ci", "read", "b,", "c*", "50/s"]
    assert token not in cli("keys", "--json").stdout
    assert "exists" in cli("keys", "add", "ci").stderr
    assert "has the role read, and this route needs admin" in cli("stop", "b", token=token).stderr
    assert cli("keys", "rm", "ci", "--reason", "it leaked").stdout == "Revoked ci\n"
    assert "revoked" in cli("status", token=token).stderr
    assert cli("audit", "ci").stdout.splitlines()[-1].split(None, 1)[1].split() == (
        ["admin", "revoke_key", "ci", "succeeded", "it", "leaked"]
    )


@pytest.mark.slow
def test_a_rate_is_shared_by_every_protocol_and_by_no_other_key(own):
    token = own.client.add_key("slow", "predict", rate=0.001)["token"]
    headers = {"authorization": f"Bearer {token}"}
    assert own.http.post("/api/v1/backends/b/predict", json={"input": 1}, headers=headers).status_code == 200
    for path in ("/api/v1/backends/b/predict", "/v1/embeddings", "/v2/models/b/infer", "/predictions/b"):
        reply = own.http.post(path, json={"input": 1}, headers=headers)
        assert (reply.status_code, "limited to 0.001" in reply.text) == (429, True), path
        assert 100 < int(reply.headers["retry-after"]) <= 1000
    with grpc.insecure_channel(own.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError) as caught:
            stub.ModelInfer(service_pb2.ModelInferRequest(model_name="b"), metadata=headers.items())
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    assert own.output("b", 2)["echo"] == 2


@pytest.mark.slow
def test_each_message_of_an_open_stream_is_counted_and_checked(own):
    token = own.client.add_key("streamer", "predict", rate=0.001)["token"]
    tensor = {"name": "input", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"a"]}}
    requests = queue.SimpleQueue()
    with grpc.insecure_channel(own.grpc_address) as channel:
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
            iter(requests.get, None), metadata=[("authorization", f"Bearer {token}")]
        )

        def next_error():
            requests.put(service_pb2.ModelInferRequest(model_name="b", inputs=[tensor]))
            return next(replies).error_message

        assert next_error() == ""
        assert "is limited to" in next_error()
        own.client.revoke_key("streamer")
        assert "revoked" in next_error()
        requests.put(None)


@pytest.mark.slow
def test_keys_outlast_a_kill_and_only_their_hashes_are_stored(launch):
    server = launch(MODELBAY_TOKEN=ADMIN)
    kept, revoked = (server.client.add_key(name, "read")["token"] for name in ("kept", "revoked"))
    server.client.revoke_key("revoked")
    server.kill()
    stored = b"".join(file.read_bytes() for file in server.storage.glob("state.db*"))
    assert hashlib.sha256(kept.encode()).hexdigest().encode() in stored
    assert kept[4:].encode() not in stored + server.log.encode()

    server = launch(MODELBAY_TOKEN_SHA256=hashlib.sha256(ADMIN.encode()).hexdigest())
    assert Client(server.url, kept).backends() == []
    assert [key["name"] for key in Client(server.url, ADMIN).list_keys()] == ["kept"]
    for token in (revoked, None, hashlib.sha256(ADMIN.encode()).hexdigest()):
        with refused("unauthorized"):
            Client(server.url, token).backends()
    server.kill()

    server = launch()
    wait_until(lambda: "the stored keys are not checked" in server.log)
    with refused("invalid_input", "no admin token"):
        server.client.add_key("useless", "read")


@pytest.mark.slow
def test_an_admin_token_in_the_settings_file_gets_a_warning(own, launch, tmp_path):
    (tmp_path / "settings.yaml").write_text(f"token: {ADMIN}")
    server = launch("--config", tmp_path / "settings.yaml")
    assert "token_sha256" in server.log
    assert ADMIN not in server.log
    assert "token_sha256" not in own.log


SNOOP = """
    import os
    from pathlib import Path

    def read(path, size):
        try:
            with open(path, "rb") as file:
                return file.read(size).decode("latin-1")
        except OSError as error:
            return type(error).__name__

    class Model:
        def predict(self, items, contexts):
            server = Path(f"/proc/{os.getppid()}")
            files = {name: read(server / name, -1) for name in ("environ", "cmdline")}
            return [files | {"mem": read(server / "mem", 0), "own": dict(os.environ)}]
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("may_trace", [True, False])
def test_a_worker_finds_no_token_in_the_servers_process(launch, folder, tmp_path, may_trace):
    if may_trace and os.geteuid() != 0:
        pytest.skip("only root may trace any process")
    more = {}
    if not may_trace and os.geteuid() == 0:  # As any other user's server.
        wrapper = tmp_path / "unprivileged"
        wrapper.write_text(f'#!/bin/sh\nexec setpriv --bounding-set -all,+dac_override {COMMAND} "$@"\n')
        wrapper.chmod(0o755)
        more = {"command": wrapper}
    server = launch(MODELBAY_TOKEN=ADMIN, MODELBAY_PREDICT_TOKEN="user-secret", CANARY="in-sight", **more)
    server.client.start("b", server.add(folder({"handler.py": SNOOP})))
    seen = server.output("b", 1)
    assert "-secret" not in json.dumps(seen)
    if may_trace:
        assert "CANARY=in-sight" in seen["environ"]
    else:
        assert (seen["environ"], seen["mem"]) == ("PermissionError", "PermissionError")
    metrics = server.http.get("/metrics", headers={"Authorization": f"Bearer {ADMIN}"}).text
    assert "modelbay_process_open_fds" in metrics

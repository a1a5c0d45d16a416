"""Every route and gRPC method, with every role, and with keys that are limited to some backends."""

import re

import grpc
import pytest
from tritonclient.grpc import service_pb2

from serving.api.app import ROUTES
from tests import bundles
from tests.servers import Server

pytestmark = pytest.mark.slow

ROLES = ["predict", "read", "deploy", "admin"]
MODEL, BACKEND = "/api/v1/models/<model>", "/api/v1/backends/<id>"
V2_MODELS = ["/v2/models/<name>", "/v2/models/<name>/versions/<version>"]
PREDICTIONS = [
    "/predictions/<id>",
    "/predictions/<id>/<version>",
    "/predictions/<id>/<version>/<path:url_path>",
]

# The lowest role for each route, as the manual has it. `server` is an admin with no limit on backends.
HTTP = {
    "anyone": [
        *("GET /health/live", "GET /health/ready", "GET /v2/health/live", "GET /v2/health/ready"),
        *("GET /ping", "GET /copilot_internal/v2/token"),
    ],
    "predict": [
        *(f"GET {BACKEND}/{name}" for name in ("ready", "inputs")),
        *(f"POST {BACKEND}/{name}" for name in ("predict", "batch", "jobs", "invocations")),
        *(f"{method} /api/v1/jobs{job}" for method in ("GET", "DELETE") for job in ("", "/<job>")),
        *("GET /v1/models", "GET /v1/models/<path:model>", "POST /v1/engines/<engine>/completions"),
        *(f"POST /v1/{name}" for name in ("embeddings", "rerank", "completions", "chat/completions")),
        *("POST /v1/audio/transcriptions", "POST /v1/audio/translations"),
        *("POST /v1/systemone", "POST /v1/decision/batches", "POST /decide", "POST /decide/shared"),
        *("GET /v2", "GET /api/v1/caller", "POST /invocations"),
        *(f"GET {model}{name}" for model in V2_MODELS for name in ("", "/ready", "/config")),
        *(f"POST {model}/infer" for model in V2_MODELS),
        *(f"{method} {path}" for method in ("POST", "PUT") for path in PREDICTIONS),
    ],
    "read": [
        *("GET /health", "GET /metrics", "GET /api/v1/plugins", "GET /api/v1/audit"),
        *("GET /api/v1/models", f"GET {MODEL}", f"GET {MODEL}/<version>"),
        *("GET /api/v1/backends", f"GET {BACKEND}", "POST /v2/repository/index"),
        *(f"GET {BACKEND}/{name}" for name in ("examples", "events", "logs", "policy", "evaluation")),
    ],
    "deploy": [
        *("POST /api/v1/models", "POST /api/v1/files/missing", f"PATCH {MODEL}/<version>"),
        *(f"POST {MODEL}/<version>/verify", f"GET {MODEL}/<version>/export"),
        *("POST /api/v1/backends", f"PATCH {BACKEND}", "POST /v2/repository/models/<name>/load"),
        *(f"POST {BACKEND}/{name}" for name in ("switch", "cancel", "promote", "rollback", "restart")),
    ],
    "admin": [
        *(f"DELETE {BACKEND}", "POST /v2/repository/models/<name>/unload"),
        *(f"{method} {BACKEND}/policy" for method in ("PUT", "PATCH")),
        *(f"{method} {BACKEND}/evaluation" for method in ("PUT", "PATCH", "DELETE")),
    ],
    "server": [
        *(f"DELETE {MODEL}", f"DELETE {MODEL}/<version>", "GET /api/v1/backup"),
        *("GET /api/v1/keys", "POST /api/v1/keys", "DELETE /api/v1/keys/<key>"),
    ],
}
GRPC = {
    "ServerLive": "anyone",
    "ServerReady": "anyone",
    "RepositoryIndex": "read",
    "RepositoryModelLoad": "deploy",
    "RepositoryModelUnload": "admin",
}
METHODS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
LEVELS = ["anyone", *ROLES, "server"]
# Each token, and the highest level that it reaches. A name that ends in "ours" is limited to ours-*.
CALLERS = {
    "none": "anyone",
    "wrong": "anyone",
    "revoked": "anyone",
    "predict-token": "predict",
    "admin-token": "server",
    **{f"{role}-ours": role for role in ROLES},
    **{f"{role}-all": role for role in ROLES},
    "admin-all": "server",
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roles")
    secrets = {"MODELBAY_TOKEN": "admin-token", "MODELBAY_PREDICT_TOKEN": "predict-token"}
    server = Server(folder, "--grpc-port", "0", **secrets)
    client = server.client
    server.tokens = {"none": "", "wrong": "mbk_0", **{token: token for token in secrets.values()}}
    for role in ROLES:
        for name, backends in ((f"{role}-ours", ["ours-*"]), (f"{role}-all", None)):
            server.tokens[name] = client.add_key(name, role, backends=backends)["token"]
    server.tokens["revoked"] = client.add_key("revoked", "admin")["token"]
    client.revoke_key("revoked")
    model = server.add(bundles.write(folder / "puppet", {"handler.py": bundles.PUPPET}))
    client.start("ours-1", model, aliases=["nickname"])
    client.start("theirs", model, aliases=["ours-in-name-only"])
    client.submit("theirs", 1, job="their-job")
    server.output("theirs", 1)
    yield server
    server.kill()
    assert "unexpected error" not in server.log


def ask(server, caller, route, name="missing", **content):
    method, path = route.split()
    path = re.sub(r"<[^>]+>", name, path.replace("<version>", "1"))
    headers = {"Authorization": f"Bearer {server.tokens[caller]}".strip()}
    return server.http.request(method, path, headers=headers, **content)


def call(server, caller, method, **fields):
    """The call's status; for a stream, its one reply's error if it has one."""
    kind = getattr(service_pb2, next(each.input_type.name for each in METHODS if each.name == method))
    with grpc.insecure_channel(server.grpc_address) as channel:
        rpc = channel.stream_stream(f"/inference.GRPCInferenceService/{method}")
        metadata = [("authorization", f"Bearer {server.tokens[caller]}".strip())]
        try:
            [reply] = rpc(iter([kind(**fields).SerializeToString()]), metadata=metadata)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", reply


def expected_refusal(caller, level):
    if LEVELS.index(CALLERS[caller]) >= LEVELS.index(level):
        return None
    return 401 if CALLERS[caller] == "anyone" else 403


def test_the_table_has_every_route():
    listed = [route for routes in HTTP.values() for route in routes]
    assert sorted(listed) == sorted(f"{route.method} {route.path}" for route in ROUTES)


@pytest.mark.parametrize("caller", CALLERS)
def test_each_caller_reaches_the_routes_of_its_role_and_no_others(shared, caller):
    got, expected = {}, {}
    for level, routes in HTTP.items():
        for route in routes:
            filters = {"params": {"backend": "ours-none"}} if route == "DELETE /api/v1/jobs" else {}
            status = ask(shared, caller, route, "ours-none", **filters).status_code
            got[route] = status if status in (401, 403) else None
            expected[route] = expected_refusal(caller, level)
    for method in METHODS:
        names = {
            key: "ours-none" for key in ("name", "model_name") if key in method.input_type.fields_by_name
        }
        code, _ = call(shared, caller, method.name, **names)
        got[method.name] = {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403}.get(code)
        expected[method.name] = expected_refusal(caller, GRPC.get(method.name, "predict"))
    assert got == expected


BODIES = {
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v1/completions": {"prompt": "a"},
    "/v1/engines/<engine>/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    "/v1/systemone": {"state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}},
    "/v1/decision/batches": {
        "states": [{"id": "a", "state": "a"}],
        "questions": {"q": {"type": "noul", "instructions": "b"}},
    },
}


@pytest.mark.parametrize("name", ["theirs", "ours-in-name-only"])
def test_a_limited_key_reaches_no_other_backend_by_any_route_or_alias(shared, name):
    before = shared.client.events("theirs"), shared.client.backend("theirs")["batch_sizes"]
    replies = {}
    for route in ROUTES:
        content = {"json": {}}
        if route.path in BODIES:
            content = {"json": {"model": name, **BODIES[route.path]}}
        elif route.path.startswith("/v1/audio"):
            content = {"data": {"model": name}, "files": {"file": ("a.wav", b"RIFF")}}
        elif route.path.endswith("/switch"):
            content = {"json": {"model": "puppet"}}
        elif not re.search("<(id|name|path:model)>", route.path):
            continue
        key = f"{route.method} {route.path}"
        replies[key] = ask(shared, "admin-ours", key, name, **content)
    # To this key, the alias of another team's backend is a name that nothing has.
    refusal = 403 if name == "theirs" else 404
    assert {key: reply.text for key, reply in replies.items() if reply.status_code != refusal} == {}

    for method in (
        "ModelMetadata",
        "ModelConfig",
        "ModelInfer",
        "RepositoryModelLoad",
        "RepositoryModelUnload",
    ):
        field = "name" if method in ("ModelMetadata", "ModelConfig") else "model_name"
        code, _ = call(shared, "admin-ours", method, **{field: name})
        assert code == ("PERMISSION_DENIED" if name == "theirs" else "NOT_FOUND"), method
    _, reply = call(shared, "admin-ours", "ModelStreamInfer", model_name=name)
    message = service_pb2.ModelStreamInferResponse.FromString(reply).error_message
    assert ("is for the backends ours-*" if name == "theirs" else "there is no backend") in message
    assert (shared.client.events("theirs"), shared.client.backend("theirs")["batch_sizes"]) == before


def test_a_limited_key_is_not_told_of_other_backends(shared):
    lists = ["GET /health", "GET /metrics", "GET /api/v1/backends", "GET /v1/models", "GET /api/v1/audit"]
    for route in [*lists, "POST /v2/repository/index"]:
        whole, limited = (ask(shared, caller, route).text for caller in ("read-all", "read-ours"))
        assert ("theirs" in whole, "theirs" in limited, "ours-1" in limited) == (True, False, True), route
    assert b"theirs" not in call(shared, "read-ours", "RepositoryIndex")[1]
    assert "their-job" in ask(shared, "read-all", "GET /api/v1/jobs").text
    assert "their-job" not in ask(shared, "admin-ours", "GET /api/v1/jobs").text
    assert ask(shared, "admin-ours", "GET /api/v1/jobs/<job>", "their-job").status_code == 404
    assert "theirs" not in ask(shared, "read-ours", f"GET {BACKEND}", "ours-theirz").text


def test_a_limited_key_uses_its_own_backends_by_id_and_alias(shared):
    answer = ask(shared, "predict-ours", f"POST {BACKEND}/predict", "ours-1", json={"input": 7})
    assert answer.json()["output"]["echo"] == 7
    assert ask(shared, "predict-ours", "POST /predictions/<id>", "nickname", json=7).status_code == 200
    assert call(shared, "predict-ours", "ModelMetadata", name="nickname")[0] == "OK"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (f"POST {BACKEND}/switch", {"model": "puppet", "force": True}, "force needs admin"),
        (f"POST {BACKEND}/switch", {"model": "puppet", "force": True, "dry_run": True}, "force needs admin"),
        (f"POST {BACKEND}/promote", {"force": True}, "force needs admin"),
        (f"PATCH {BACKEND}", {"options": {"mark": 1}, "force": True}, "force needs admin"),
        (f"PATCH {BACKEND}", {"sample_size": 0}, "a lower sample_size"),
        (f"POST {BACKEND}/switch", {"model": "puppet", "sample_size": 31}, "a lower sample_size"),
        (f"PATCH {BACKEND}", {"aliases": ["nickname", "elsewhere"]}, "'elsewhere' is not among them"),
        ("POST /api/v1/backends", {"id": "elsewhere", "model": "puppet"}, "'elsewhere' is not among them"),
        ("POST /api/v1/backends", {"model": "puppet"}, "'puppet' is not among them"),
        ("POST /api/v1/backends", {"id": "ours-2", "model": "puppet", "aliases": ["x"]}, "'x' is not among"),
        ("PATCH /api/v1/models/puppet/1", {"threshold": 0.5}, "needs admin"),
    ],
)
def test_a_deploy_key_cannot_get_round_the_guards_or_its_scope(shared, route, body, words):
    reply = ask(shared, "deploy-ours", route, "ours-1", json=body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (403, True), reply.text


def test_a_deploy_key_may_raise_sample_size_but_not_reset_it_to_less(shared):
    def status(caller, size):
        return ask(shared, caller, f"PATCH {BACKEND}", "ours-1", json={"sample_size": size}).status_code

    assert [status("deploy-ours", size) for size in (None, 64, 64, None)] == [200, 200, 200, 403]
    assert status("admin-ours", None) == 200


def test_a_deploy_key_may_keep_an_alias_that_an_admin_gave(shared):
    reply = ask(shared, "deploy-ours", f"PATCH {BACKEND}", "ours-1", json={"aliases": ["nickname", "ours-x"]})
    assert reply.json()["settings"]["aliases"] == ["nickname", "ours-x"]

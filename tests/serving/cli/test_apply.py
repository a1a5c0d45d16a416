"""`modelbay apply`, on two real servers."""

import json
import signal
import socket
from subprocess import PIPE, Popen

import pytest

from tests.servers import COMMAND, Server, environment, run, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two servers, and the variables with their tokens and with a deploy key for each."""
    servers, variables = [], {}
    try:
        for number in range(2):
            token = variables[f"ADMIN_{number}_TOKEN"] = f"root{number}"
            servers.append(Server(tmp_path_factory.mktemp("apply"), MODELBAY_TOKEN=token))
            variables[f"DEPLOY_{number}_TOKEN"] = servers[-1].client.add_key("ci", "deploy")["token"]
            variables[f"ADMIN_{number}_URL"] = variables[f"DEPLOY_{number}_URL"] = servers[-1].url
        yield servers, variables
    finally:
        for server in servers:
            server.kill()
    assert not any("unexpected error" in server.log for server in servers)


@pytest.fixture
def clients(shared):
    clients = [server.client for server in shared[0]]
    yield clients
    for client in clients:
        for backend in client.backends():
            client.stop(backend["id"])


@pytest.fixture
def write(clients, tmp_path):
    def write(backends, key="DEPLOY"):
        servers = [
            {"url": client.url, "token_variable": f"{key}_{n}_TOKEN"} for n, client in enumerate(clients)
        ]
        (tmp_path / "models.yaml").write_text(json.dumps({"servers": servers, "backends": backends}))
        return tmp_path / "models.yaml"

    return write


@pytest.fixture
def apply(shared, write):
    return lambda backends, *flags, key="DEPLOY": run("apply", write(backends, key), *flags, **shared[1])


@pytest.fixture
def begin(shared, write):
    """Starts the command as an admin, with --json."""
    processes = []

    def begin(backends):
        command = [COMMAND, "apply", write(backends, "ADMIN"), "--json"]
        processes.append(Popen(command, env=environment(**shared[1]), stdout=PIPE, stderr=PIPE))
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.communicate()


def start_everywhere(clients, source, id="b", **settings):
    for client in clients:
        client.start(id, client.import_model(source)["name"], **settings)


def trails(clients):
    return [client.audit() for client in clients]


def versions(clients):
    return [client.backend("b")["model"]["version"] for client in clients]


def outcomes(result):
    return [[(step["action"], step["outcome"]) for step in server["steps"]] for server in result["servers"]]


def test_a_deploy_key_brings_servers_to_the_file_and_a_second_run_changes_nothing(
    clients, apply, puppet, name
):
    wanted = [{"id": "b", "source": puppet(mark=1).name, "max_queue": 5, "memory_limit": "1GiB"}]
    before = trails(clients)
    dry = apply(wanted, "--dry-run")
    assert (dry.returncode, dry.stdout.count(f"start   b: {name}:(new)"), trails(clients)) == (0, 2, before)

    assert apply(wanted, "--reason", "launch").returncode == 0
    assert [client.predict("b", 1)["output"]["mark"] for client in clients] == [1, 1]
    before = trails(clients)
    assert [(entry["action"], entry["actor"], entry["reason"]) for entry in before[1][:2]] == [
        ("start", "ci", "launch"),
        ("import", "ci", "launch"),
    ]
    again = apply(wanted)
    assert (again.returncode, again.stdout.count("nothing differs"), trails(clients)) == (0, 2, before)

    changed = apply([{"id": "b", "source": puppet(mark=2).name, "timeout": 9, "strategy": "replace"}])
    assert f"switch  b: {name}:1 -> {name}:(new) (strategy: replace)" in changed.stdout
    assert changed.stdout.count("max_queue: 5 -> default") == 2
    assert [client.predict("b", 1)["output"]["mark"] for client in clients] == [2, 2]
    assert [client.backend("b")["given_settings"] for client in clients] == [{"timeout": 9}] * 2


def test_a_refusal_by_the_guards_stops_before_the_next_server(clients, apply, puppet, name):
    start_everywhere(clients, puppet(mark=1))
    clients[0].set_policy("b", min_agreement=1)
    clients[0].predict("b", 1)
    untouched = clients[1].audit()
    failed = apply([{"id": "b", "source": str(puppet(mark=2))}])
    assert (failed.returncode, versions(clients), clients[1].audit()) == (1, ["1", "1"], untouched)
    assert [" ".join(line.split()) for line in failed.stdout.splitlines()[-2:]] == [
        f"{clients[0].url} b {name}:1 Running import done, switch failed",
        f"{clients[1].url} b {name}:1 Running import not run, switch not run",
    ]


def test_a_problem_on_any_server_changes_none(shared, clients, apply, write, puppet, name):
    start_everywhere(clients, puppet(mark=1), lazy=True)
    clients[1].import_model(puppet(mark=2))
    before = trails(clients)
    assert "differs between the servers" in apply([{"id": "b", "model": name}]).stderr
    wanted = [{"id": "c", "model": f"{name}:1"}]
    assert 'stopping "b" needs the role admin' in apply(wanted, "--prune").stderr
    pinned = {"id": "c", "source": str(puppet(mark=3)), "digest": "sha256:" + "0" * 64}
    assert "not the pinned" in json.loads(apply([pinned], "--json").stdout)["error"]["message"]
    assert "set DEPLOY_0_TOKEN to the token" in run("apply", write(wanted), MODELBAY_TOKEN="root0").stderr
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{silent.getsockname()[1]}"
        result = apply(wanted, "--url", clients[0].url, "--url", down, "--json")
    assert [server["reachable"] for server in json.loads(result.stdout)["servers"]] == [True, False]
    assert (result.returncode, trails(clients)) == (1, before)


def test_aliases_swap_and_prune_stops_the_rest(clients, apply, puppet):
    source = puppet()
    for id, aliases in (("a", ["x"]), ("b", ["y"]), ("extra", ["z"])):
        start_everywhere(clients, source, id, aliases=aliases, lazy=True)
    digest = clients[0].backend("a")["model"]["digest"]
    common = {"source": "not-opened", "digest": digest, "lazy": True}
    wanted = [{"id": "a", "aliases": ["y", "z"], **common}, {"id": "b", "aliases": ["x"], **common}]
    assert apply(wanted, "--prune", key="ADMIN").returncode == 0
    for client in clients:
        found = {backend["id"]: backend["settings"]["aliases"] for backend in client.backends()}
        assert found == {"a": ["y", "z"], "b": ["x"]}


def test_the_next_server_waits_for_a_probation_even_after_an_interruption(clients, begin, puppet):
    start_everywhere(clients, puppet(mark=1))
    wanted = [{"id": "b", "source": str(puppet(mark=2)), "policy": {"probation": 600}}]
    process = begin(wanted)
    wait_until(lambda: clients[0].backend("b")["rollout"]["status"] == "probation")
    process.send_signal(signal.SIGINT)
    result = json.loads(process.communicate()[0])
    assert (process.returncode, result["outcome"], versions(clients)) == (130, "interrupted", ["2", "1"])
    assert outcomes(result)[0] == [("import", "done"), ("policy", "done"), ("switch", "interrupted")]
    assert result["servers"][0]["backends"][0]["rollout"] == "probation"

    process = begin(wanted)
    next(line for line in process.stderr if f"{clients[0].url}: wait".encode() in line)
    clients[0].rollback("b")
    result = json.loads(process.communicate()[0])
    assert (process.returncode, result["error"]["code"], versions(clients)) == (1, "rolled_back", ["1", "1"])


def test_a_change_that_someone_makes_meanwhile_is_not_overwritten(clients, begin, puppet):
    start_everywhere(clients, puppet(mark=1))
    clients[0].set_policy("b", probation=600)
    process = begin([{"id": "b", "source": str(puppet(mark=2))}])
    wait_until(lambda: clients[0].backend("b")["rollout"]["status"] == "probation")
    clients[1].set("b", max_queue=7)
    clients[0].promote("b", force=True)
    result = json.loads(process.communicate()[0])
    assert outcomes(result) == [
        [("import", "done"), ("switch", "done")],
        [("import", "done"), ("switch", "failed")],
    ]
    assert "has changed since" in result["error"]["message"]
    assert versions(clients) == ["2", "1"]


def test_a_change_during_a_probation_stops_the_apply_on_that_server(clients, begin, puppet, name):
    start_everywhere(clients, puppet(), lazy=True)
    clients[0].set_policy("b", probation=600)
    process = begin([{"id": "b", "model": name, "lazy": True, "options": {"mark": 2}}])
    wait_until(lambda: clients[0].backend("b")["rollout"]["status"] == "probation")
    clients[0].set("b", max_queue=7)
    clients[0].promote("b", force=True)
    result = json.loads(process.communicate()[0])
    assert (result["outcome"], result["error"]["code"]) == ("failed", "version_conflict")
    assert {outcome for _, outcome in outcomes(result)[1]} == {"not_run"}


def test_a_settings_file_mends_the_backends_that_its_server_could_not_start(launch, puppet, name, tmp_path):
    fuse, file = tmp_path / "fuse", tmp_path / "settings.yaml"
    backends = [{"id": "blown", "source": str(puppet(fuse=str(fuse)))}, {"id": "late", "model": "late"}]
    file.write_text(json.dumps({"max_jobs": 5, "backends": backends}))
    fuse.touch()
    server = launch("--config", file)
    assert [backend["state"] for backend in server.client.backends()] == ["Error", "Error"]
    fuse.unlink()
    server.add(puppet(), name="late")
    result = server.cli("apply", file)
    assert (result.returncode, "are not applied: max_jobs" in result.stderr) == (0, True), result.stderr
    assert [backend["state"] for backend in server.client.backends()] == ["Running", "Running"]

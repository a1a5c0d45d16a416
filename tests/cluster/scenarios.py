"""test_cluster.py runs these inside the namespace. They share one cluster, and the last takes it apart."""

import json
import os

import pytest

from tests import bundles
from tests.cluster.nodes import ADDRESS, HEAD, SECOND, two_nodes
from tests.servers import Server, failures, is_gone, more, refused, run, traffic, wait_until
from tests.wheels import REPORTER, wheel

WHERE = """
import os

def postprocess(output, context):
    return output | {"folder": str(context.path), "cards": os.environ.get("CUDA_VISIBLE_DEVICES")}
"""
SMALL = {"cpus": 0.25}


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as running:
        yield running


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    running = Server(folder, "--cluster", ADDRESS, "--identity", folder / "key", **cluster.variables)
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def version(shared, puppet):
    def add(files=(), **options):
        return shared.add(
            bundles.write(puppet(**options), {"handler.py": bundles.PUPPET + WHERE, **dict(files)})
        )

    yield add
    for backend in shared.client.backends() if shared.process.poll() is None else ():
        shared.client.stop(backend["id"])


def nodes(server):
    return sorted(
        each["node"] for each in server.client.backend("b")["workers"] if each["state"] == "Running"
    )


def answering(cluster, results):
    folders = {answer["output"]["folder"] for _, _, answer in results}
    return {
        node for node in (HEAD, SECOND) if any(each.startswith(str(cluster.cache(node))) for each in folders)
    }


def test_both_nodes_answer_and_a_switch_loses_nothing_and_sends_only_what_changed(cluster, shared, version):
    def blobs():
        return {
            each: each.stat().st_ino
            for node in (HEAD, SECOND)
            for each in cluster.cache(node).glob("blobs/*")
        }

    weights = {"deep/weights": os.urandom(9 << 20), "empty": b""}
    shared.client.start("b", version(weights, mark=1, delay=0.01), workers=2, **SMALL)
    assert nodes(shared) == [HEAD, SECOND]
    assert f" on {SECOND} (Running)" in shared.cli("status", "b").stdout
    before = blobs()
    with traffic(shared, "b", 8) as results:
        more(results, 100)
        assert answering(cluster, results[:]) == {HEAD, SECOND}
        switched = shared.client.switch("b", version(weights | {"new": b"new"}, mark=2, delay=0.01))
    assert (failures(results), switched["rollout"]["replay"]["status"]) == ([], "passed")
    assert all(answer["output"]["echo"] == tag for tag, _, answer in results)
    assert {(a["model"]["version"], a["output"]["mark"]) for _, _, a in results} == {("1", 1), ("2", 2)}
    assert {each.read_bytes() for each, _ in blobs().items() - before.items()} == {b"new"}
    large = "x" * (9 << 20)
    assert shared.output("b", large).items() >= {"echo": large, "cards": ""}.items()


def test_workers_fail_on_a_node_as_they_do_here(shared, version):
    with refused("load_failed", "no weights"):
        shared.client.start("b", version(fail="no weights"), **SMALL)
    shared.client.start("b", version(), timeout=30, worker_timeout=1, workers=2, **SMALL)
    shared.output("b", {"print": "from afar"})
    wait_until(lambda: "from afar" in [line["text"] for line in shared.client.logs("b")])
    with refused("worker_crashed", "SIGSEGV"):
        shared.output("b", "segfault")
    with refused("deadline_exceeded", "hung"):
        shared.output("b", "hang")
    wait_until(lambda: any("in obey" in line["text"] for line in shared.client.logs("b")))
    assert shared.output("b", 1)["echo"] == 1
    with refused("load_failed", "outgrew memory_limit"):
        shared.client.set("b", memory_limit="2MiB", workers=1)


def test_what_cannot_be_placed_is_refused(shared, version, tmp_path):
    model = version()
    for settings, words in [
        ({"cpus": 64}, "64 CPU; the most that any has is 1 CPU"),
        ({"device": "cuda"}, "1 GPU"),
        ({"resources": {"absent": 1}}, "0 absent"),
    ]:
        with refused("load_failed", "no node can give", words):
            shared.client.start("b", model, **settings)
    assert shared.cli("start", "b", model, "--cpus", 0.25, "--resource", "special=1").returncode == 0
    assert nodes(shared) == [SECOND]
    with refused("load_failed", "no node had 0.25 CPU, 1 special free for 1 s", "replace"):
        shared.client.switch("b", version(mark=2), load_timeout=2)
    assert shared.client.switch("b", version(mark=2), strategy="replace")["workers"][0]["node"] == SECOND

    key = json.loads(run("keygen", "--json", "--identity", shared.storage.with_name("key")).stdout)[
        "public_key"
    ]
    sealed = shared.client.export_model(model, tmp_path / "m.age", encrypt_to=key)
    with refused("load_failed", "sealed bundle does not run on a cluster"):
        shared.client.start("c", shared.add(sealed, "sealed"))


def test_each_node_builds_the_bundles_environment(cluster, shared, folder):
    file, content = wheel("greeting", "7")
    files = {"handler.py": REPORTER, "requirements.txt": f"--no-index\n{file}", file: content}
    status = shared.client.start(
        "b", shared.add(folder(files), "m"), environment="bundle", workers=2, **SMALL
    )
    assert nodes(shared) == [HEAD, SECOND]
    assert "greeting==7" in status["facts"]["packages"]
    built = {str(each) for node in (HEAD, SECOND) for each in cluster.cache(node).glob("environments/[!.]*")}
    assert len(built) == 2
    with traffic(shared, "b", 8) as results:
        wait_until(lambda: {answer["output"]["prefix"] for _, _, answer in results} == built)
    assert not (shared.storage / "environments").exists()
    shared.client.stop("b")


def test_a_stop_ends_an_upload(cluster, shared, version):
    def drafts():
        return [each for node in (HEAD, SECOND) for each in cluster.cache(node).glob("workers/*/draft")]

    shared.client.start("b", version({"weights": bytes(300 << 20)}), wait=False, **SMALL)
    wait_until(lambda: any(each.with_name("bundle").joinpath("handler.py").exists() for each in drafts()))
    shared.client.stop("b")
    assert {*cluster.actors()} == {"DEAD"}
    assert [each.stat().st_size < 300 << 20 for each in drafts()] == [True]


def test_a_pool_grows_and_shrinks(shared, version):
    shared.client.start("b", version(item_delay=0.1), max_workers=2, scale_down_after=1, **SMALL)
    with traffic(shared, "b", 6) as results:
        wait_until(lambda: len(nodes(shared)) == 2)
    with traffic(shared, "b", 1, pause=0.2) as trickle:
        wait_until(lambda: len(shared.pids("b")) == 1)
    assert failures(results + trickle) == []


def test_a_node_is_killed_under_load_and_a_stopped_server_leaves_no_actor(cluster, shared, version, tmp_path):
    shared.client.start("b", version(delay=0.02), workers=4, **SMALL)
    assert SECOND in nodes(shared)  # Usually twice, so a request that runs again can meet a second loss.
    with traffic(shared, "b", 16) as results:
        cluster.kill(SECOND)
        wait_until(lambda: nodes(shared) == [HEAD] * 4, 180)
    assert failures(results) == []
    assert f"was lost on {SECOND}" in shared.log

    pids = shared.pids("b")
    assert cluster.actors().count("ALIVE") == 4
    assert shared.stop() == 0
    assert {*cluster.actors()} == {"DEAD"}
    assert all(map(is_gone, pids))

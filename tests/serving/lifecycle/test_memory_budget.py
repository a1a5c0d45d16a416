"""Real workers in a `memory_budget`."""

import json
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from modelbay import Client, ModelbayError
from settings.checking import SettingsError
from settings.loading import load_settings
from tests import bundles
from tests.fakes import talker
from tests.servers import Server, failures, more, refused, traffic, wait_until

MIB = 1 << 20
UNIT = 100
"""The MiB of a usual worker here. The server's first estimate for it is less."""

# It fills itself up to the option `mib`, whatever this machine's Python takes.
HEAVY = (
    bundles.PUPPET.replace("class Model", "class Puppet")
    + """
def ballast(mib):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return b"x" * ((mib << 20) - resident)

class Model(Puppet):
    def __init__(self, context):
        self.ballast = [ballast(context.options["mib"])]
        time.sleep(context.options.get("load_delay", 0))
        super().__init__(context)

    def obey(self, item):
        if isinstance(item, dict) and "grow" in item:
            self.ballast.append(ballast(item["grow"]))
        return super().obey(item)
"""
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has room for three usual workers."""
    plugins = talker.install(tmp_path_factory.mktemp("plugins"))
    running = Server(tmp_path_factory.mktemp("server"), MODELBAY_MEMORY_BUDGET="350MiB", PYTHONPATH=plugins)
    yield running
    try:
        wait_until(lambda: used(running) == 0)
    finally:
        running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture
def heavy(folder, name):
    def make(mib=UNIT, **options):
        declared = {"name": name, "options": {"mib": mib, "test": name, **options}}
        return folder({"handler.py": HEAVY, "model.yaml": json.dumps(declared)})

    return make


def used(server):
    return server.http.get("/health").json()["memory"]["used"]


def awake(server):
    return "".join(backend["id"] for backend in server.client.backends() if backend["workers"])


def series(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def evictions(server):
    return {sample.labels["backend"]: sample.value for sample in series(server, "modelbay_evictions_total")}


def has_figures(message, *expected):
    """Whether its amounts of MiB are about these."""
    return [int(figure) for figure in re.findall(r"(\d+) MiB", message)] == pytest.approx(expected, rel=0.1)


@contextmanager
def no_room(words, *figures):
    with pytest.raises(ModelbayError, match=words) as caught:
        yield
    assert caught.value.code == "load_failed"
    assert has_figures(caught.value.message, *figures), caught.value.message


@contextmanager
def watched(server):
    """Gives a growing list of readings from outside the server: each worker's resident bytes."""
    readings, finished = [], threading.Event()

    def watch():
        while not finished.wait(0.02):
            sizes = []
            for child in psutil.Process(server.process.pid).children():
                with suppress(psutil.Error):
                    if "serving.worker" in child.cmdline():  # Until then it shows the server's memory.
                        sizes.append(child.memory_info().rss)
            readings.append(sizes)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        finished.set()
        thread.join()


def test_a_cluster_refuses_a_budget():
    variables = {"MODELBAY_MEMORY_BUDGET": "1GiB", "MODELBAY_CLUSTER": "ray://127.0.0.1:1"}
    with pytest.raises(SettingsError, match=r"memory_budget .* cluster"):
        load_settings(None, variables, {})


@pytest.mark.slow
def test_thirty_models_go_through_a_budget_for_five(launch, heavy):
    size, budget = 60, 330  # The first estimate for each is 64 MiB.
    server = launch(MODELBAY_MEMORY_BUDGET=f"{budget}MiB")
    ids = [f"b{number}" for number in range(30)]
    for id in ids:
        server.client.start(id, server.add(heavy(size, mark=id)), lazy=True)

    def send(seed):
        dice = random.Random(seed)
        with Client(server.url) as client:
            for id in [*ids[seed::10], *dice.sample(ids, 3)]:
                for number in range(5):
                    item = f"{seed}-{number}"
                    assert client.predict(id, item)["output"] == {"echo": item, "mark": id}

    with watched(server) as readings, traffic(server, "b0", 2) as steady, ThreadPoolExecutor(10) as pool:
        list(pool.map(send, range(10)))

    assert failures(steady) == []
    assert all(answer["output"] == {"echo": tag, "mark": "b0"} for tag, _, answer in steady)
    assert max(map(len, readings)) == 5
    assert 4 * size * MIB < max(map(sum, readings)) <= budget * MIB
    assert sum(evictions(server).values()) >= 25
    assert [id for id in ids if "Error" in server.states(id)] == []


@pytest.mark.slow
def test_status_and_metrics_show_each_workers_memory_without_a_budget(launch, heavy):
    server = launch()
    workers = server.client.start("b", server.add(heavy()), workers=2)["workers"]
    real = [psutil.Process(worker["pid"]).memory_info().rss for worker in workers]
    assert [worker["memory"] for worker in workers] == pytest.approx(real, rel=0.05)
    gauges = series(server, "modelbay_worker_memory_bytes")
    assert [sample.value for sample in gauges] == pytest.approx(real, rel=0.05)
    assert [sample.labels["worker"] for sample in gauges] == ["0", "1"]
    assert gauges[0].labels.keys() == {"backend", "model", "version", "worker"}
    assert " MiB + " in server.cli("status", "b").stdout
    assert [line.split()[-1] for line in server.cli("status").stdout.splitlines()] == ["QUEUE", "0"]
    assert server.http.get("/health").json()["memory"] is None
    assert series(server, "modelbay_memory_budget_bytes") == []


@pytest.mark.slow
def test_the_least_recently_used_sleeps(server, heavy):
    model = server.add(heavy())
    for id in "abcd":
        server.client.start(id, model, lazy=True)
    for id in "abcad":
        server.output(id, 0)
    assert awake(server) == "acd"
    assert "least recently used, when memory_budget was short" in server.client.events("b")[-1]["reason"]
    server.client.start("e", model)
    assert awake(server) == "ade"
    assert evictions(server) == {"a": 0, "b": 1, "c": 1, "d": 0, "e": 0}
    last_column = [line.split()[-1] for line in server.cli("status").stdout.splitlines()]
    assert last_column == ["MEMORY", "MiB", "-", "-", "MiB", "MiB"]
    assert series(server, "modelbay_memory_budget_bytes")[0].value == 350 * MIB
    assert series(server, "modelbay_memory_used_bytes")[0].value == pytest.approx(3 * UNIT * MIB, rel=0.05)


@pytest.mark.slow
def test_a_load_that_cannot_fit_is_refused_and_nobody_sleeps_for_it(server, heavy):
    model = server.add(heavy())
    server.client.start("a", model, workers=2)
    server.client.start("b", model, idle_timeout=600)
    pids = server.pids("b")
    with no_room("memory_budget is 350 MiB, and 1 backend that may not sleep holds .* lazy", 200, 350, 200):
        server.client.start("c", model, workers=2)
    with refused("load_failed", "an estimated 384 MiB", "the whole memory_budget", "memory_limit"):
        server.client.start("c", server.add(heavy(mark=2)), workers=6)
    assert (awake(server), server.pids("b")) == ("ab", pids)


@pytest.mark.slow
def test_the_real_figure_counts_after_the_load(server, heavy):
    server.client.start("a", server.add(heavy()), idle_timeout=600)
    server.client.start("b", server.add(heavy(280)))
    wait_until(lambda: awake(server) == "b")
    with no_room("may not sleep", 150, 350, 280):
        server.client.start("c", server.add(heavy(150)), memory_limit="200MiB")
    assert awake(server) == "b"


@pytest.mark.slow
def test_a_worker_that_grows_puts_others_to_sleep(server, heavy):
    model = server.add(heavy())
    server.client.start("a", model, idle_timeout=600)
    server.client.start("b", model)
    server.output("b", {"grow": 300})
    wait_until(lambda: awake(server) == "b")


@pytest.mark.slow
def test_a_wake_without_room_is_refused_until_there_is_some(server, heavy):
    model = server.add(heavy())
    server.client.start("hog", model, workers=3)
    server.client.start("b", model, lazy=True)
    job = server.client.submit("b", 7)
    for _ in range(5):
        with refused("not_ready", "no memory to wake it", "modelbay status b"):
            server.output("b", 0)
    with refused("not_ready", "no memory to wake it"):
        server.client.inputs("b")
    status = server.client.backend("b")
    assert has_figures(status["last_error"], 100, 350, 300), status["last_error"]
    assert "hog" not in status["last_error"]
    assert server.states("b") == ["Initialized", "Cleaned", "Cleaned"]
    server.client.stop("hog")
    assert server.output("b", 1)["echo"] == 1
    wait_until(lambda: server.client.job(job["id"])["status"] == "done")


@pytest.mark.slow
def test_a_busy_backend_finishes_its_requests_before_it_sleeps(server, heavy, tmp_path):
    gate, notes = tmp_path / "gate", tmp_path / "notes"
    server.client.start("a", server.add(heavy(200, notes=str(notes))), idle_timeout=600, drain_timeout=0)
    server.client.start("b", server.add(heavy(200, notes=str(notes))), lazy=True)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.output, "a", {"wait": str(gate)})
        wait_until(gate.with_suffix(".reached").exists)
        waking = pool.submit(server.output, "b", "wake")
        wait_until(lambda: server.client.backend("a")["state"] == "Cleaning")
        late = pool.submit(server.output, "a", "late")
        wait_until(lambda: server.client.backend("a")["queue"])
        gate.touch()
        answers = [each.result()["echo"] for each in (held, waking, late)]
    assert answers == [{"wait": str(gate)}, "wake", "late"]
    assert notes.read_text().splitlines() == list(map(str, answers))


@pytest.mark.slow
def test_an_open_stream_is_finished_and_holds_up_only_the_loads_that_need_its_room(
    server, heavy, folder, name, tmp_path
):
    gate = tmp_path / "gate"
    talks = server.add(folder(talker.bundle()), f"{name}-talks")
    server.client.start("s", talks, idle_timeout=600, memory_limit="80MiB")
    server.client.start("b", server.add(heavy()), lazy=True, timeout=30)
    large = server.add(heavy(60))
    body = {"model": "s", "prompt": f"one {gate} two", "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply, ThreadPoolExecutor() as pool:
        lines = reply.iter_lines()
        assert '"one"' in next(lines)
        try:
            server.client.start("large", large, workers=5, wait=False)
            wait_until(lambda: server.client.backend("s")["state"] == "Cleaning")
            late = pool.submit(server.output, "s", {"prompt": "late"})
            assert server.output("b", 1)["echo"] == 1
            assert server.states("large") == ["Initialized", "Loading"]
            server.client.stop("large")
        finally:
            gate.touch()
        assert '"two"' in "".join(lines)
        assert late.result() == {"text": "late"}


@pytest.mark.slow
def test_a_busy_backend_serves_for_as_long_as_it_took_to_load(server, heavy):
    server.client.start("a", server.add(heavy(300, load_delay=1.2, delay=0.05)), lazy=True)
    server.client.start("b", server.add(heavy()), lazy=True)
    jobs = [server.client.submit("a", number) for number in range(8)]
    wait_until(lambda: used(server) > 290 * MIB)
    server.output("b", 0)
    assert [server.client.job(job["id"])["status"] for job in jobs] == ["done"] * 8


@pytest.mark.slow
def test_a_wait_for_room_can_time_out_or_be_stopped(server, heavy, tmp_path):
    gate = tmp_path / "gate"
    model = server.add(heavy(gate=str(gate)))
    server.client.start("a", model, workers=3, wait=False)
    wait_until(lambda: used(server) > 2.8 * UNIT * MIB)
    with refused("load_failed", "after 0.2 s", "try again later"):
        server.client.start("b", model, load_timeout=0.2)
    server.client.start("c", model, lazy=True, timeout=0.2)
    with refused("deadline_exceeded"):
        server.output("c", 0)
    wait_until(lambda: server.states("c")[-2:] == ["Loading", "Cleaned"])
    server.client.start("d", model, wait=False)
    wait_until(lambda: server.client.backend("d")["state"] == "Loading")
    assert awake(server) == "a"
    server.client.stop("d")
    server.client.stop("a")
    gate.touch()
    server.client.set("c", timeout=120)
    assert server.output("c", 1)["echo"] == 1


@pytest.mark.slow
def test_a_switch_needs_room_for_both_versions_unless_it_replaces(server, heavy):
    old, new = (server.add(heavy(200, mark=mark)) for mark in (1, 2))
    server.client.start("b", old)
    with traffic(server, "b", 2) as results:
        for attempt in (
            lambda: server.client.switch("b", new),
            lambda: server.client.switch("b", new, canary=10),
            lambda: server.client.restart("b"),
        ):
            with no_room("its running version holds .* --strategy replace", 200, 350, 200):
                attempt()
        assert "memory_budget" in server.cli("compare", "b", new).stdout
        with watched(server) as readings:
            server.client.switch("b", new, strategy="replace")
        with no_room("the whole memory_budget", 400, 350):
            server.client.switch("b", server.add(heavy(400)), strategy="replace")
        assert server.output("b", 0)["mark"] == 2
    assert failures(results) == []
    assert max(map(len, readings)) == 1


@pytest.mark.slow
def test_room_is_kept_to_go_back_after_a_failed_replace(server, heavy, tmp_path):
    gate = tmp_path / "gate"
    other = server.add(heavy(200))
    server.client.start("c", other)
    server.client.stop("c")
    server.client.start("b", server.add(heavy(250, mark=1)))
    failing = server.add(heavy(60, gate=str(gate), fail="no good"))
    server.client.switch("b", failing, strategy="replace", wait=False, memory_limit="80MiB")
    wait_until(lambda: [worker["model"] for worker in server.client.backend("b")["workers"]] == [failing])
    server.client.start("c", other, wait=False)
    wait_until(lambda: server.client.backend("c")["state"] == "Loading")
    gate.touch()
    wait_until(lambda: server.client.backend("c")["state"] == "Error")
    assert (awake(server), server.output("b", 0)["mark"]) == ("b", 1)


@pytest.mark.slow
def test_scaling_takes_only_free_room_and_a_crashed_worker_keeps_its_place(server, heavy):
    model = server.add(heavy(delay=0.05))
    server.client.start("a", model, idle_timeout=600)
    server.client.start("b", model, max_workers=4, scale_up_wait=0.001, max_batch_size=1)
    with watched(server) as readings, traffic(server, "b", 8) as results:
        wait_until(
            lambda: [worker["state"] for worker in server.client.backend("b")["workers"]] == ["Running"] * 2
        )
        killed = server.pids("b")[0]
        os.kill(killed, signal.SIGKILL)
        wait_until(lambda: len({*server.pids("b")} - {killed}) == 2)
        more(results, 100)
    assert failures(results) == []
    assert (max(map(len, readings)), awake(server)) == (3, "ab")


@pytest.mark.slow
def test_a_server_comes_up_with_more_backends_than_fit(launch, heavy):
    first = launch(MODELBAY_MEMORY_BUDGET="1GiB")
    model = first.add(heavy())
    for id in "abc":
        first.client.start(id, model, idle_timeout=600)
    first.client.start("d", model)
    first.client.start("e", model, workers=3)
    assert first.stop() == 0

    second = launch(MODELBAY_MEMORY_BUDGET="250MiB")
    assert awake(second) == "d"
    too_large = second.client.backend("e")
    assert too_large["state"] == "Error"
    assert has_figures(too_large["last_error"], 300, 250), too_large["last_error"]
    assert "estimated" not in too_large["last_error"]  # The first server has measured it.
    assert [second.output(id, id)["echo"] for id in "abcd"] == [*"abcd"]
    assert awake(second) == "cd"

"""Every switch is scored on the backend's labelled set."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import COMMAND, environment, failures, refused, run, traffic, wait_until
from tests.serving.evaluation.parity import Parity, lines

slow = pytest.mark.slow


def test_a_worse_version_is_refused_and_a_better_one_ships(parity):
    parity.start(rows=200, wrong_below=20, policy={"min_agreement": 0.99})
    parity.ask(range(30))
    done = parity.server.cli("switch", "b", parity.add(wrong_below=40))
    assert (done.returncode, parity.version) == (1, "1")
    assert "evaluation refused on 200 rows: accuracy 0.9 -> 0.8" in done.stderr
    assert ["line", "21", "20", "even", "even", "odd"] in map(str.split, done.stderr.splitlines())
    report = parity.status["rollout"]["evaluation"]
    assert (report["status"], report["regressed"], len(report["regressions"])) == ("refused", 20, 20)
    assert report["labels"] == [
        {"label": label, "rows": 100, "active": 0.9, "candidate": 0.8} for label in ("even", "odd")
    ]
    assert parity.client.events("b")[-1]["report"]["evaluation"] == report

    rollout = parity.client.switch("b", parity.add())["rollout"]
    assert (rollout["evaluation"]["candidate"], rollout["evaluation"]["improved"]) == (1, 20)
    assert "which the passed evaluation allows" in rollout["replay"]["warnings"][-1]


@slow
def test_each_version_is_run_on_the_set_once(parity, tmp_path):
    notes = [tmp_path / "old", tmp_path / "new"]
    parity.start(rows=50, notes=str(notes[0]), settings={"sample_size": 0})
    model = parity.add(notes=str(notes[1]))
    assert parity.client.compare("b", model)["status"] == "passed"
    parity.put(lines(range(50))).raise_for_status()  # The same rows.
    parity.client.switch("b", model)
    last_row = [file.read_text().split().count("49") for file in notes]  # The first ones are also timed.
    assert last_row == [1, 1]

    parity.put(lines(range(51))).raise_for_status()
    parity.client.compare("b", parity.add())
    assert notes[1].read_text().split().count("49") == 2


@slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
def test_failed_rows_count_as_wrong_and_no_client_sees_them(parity, strategy):
    parity.start(rows=100)
    with traffic(parity.server, "b", clients=4, item=lambda tag: 1000) as results:
        model = parity.add(fails=[3, 4, 5])
        with refused("evaluation_refused", "is 0.97, against the active version's 1", "--force"):
            parity.client.switch("b", model, strategy=strategy)
    assert (failures(results), {answer["model"]["version"] for *_, answer in results}) == ([], {"1"})
    report = parity.status["rollout"]["evaluation"]
    assert (report["failed"], "not this number" in report["regressions"][0]["candidate"]) == (3, True)
    assert parity.client.switch("b", model, force=True)["rollout"]["evaluation"]["status"] == "skipped"


@slow
def test_a_version_whose_workers_die_in_the_evaluation_is_refused(parity):
    parity.start(rows=400, policy={"max_failures": 2}, settings={"sample_size": 0, "max_batch_size": 4})
    with refused("evaluation_refused", "its workers died"):
        parity.client.switch("b", parity.add(dies_at=60))
    with refused("evaluation_refused", "its workers died 2 times"):  # Its score alone would pass.
        parity.client.switch("b", parity.add(dies_on=[300]))


@slow
def test_an_evaluation_stops_at_the_death_that_reaches_the_limit(parity, tmp_path):
    """A fatal row kills two workers before it has a result, so the third death falls between results."""
    parity.start(rows=20, policy={"max_failures": 3}, settings={"sample_size": 0, "max_batch_size": 1})
    notes = tmp_path / "notes"
    with refused("evaluation_refused", "its workers died 3 times by line 14 of the set"):
        parity.client.switch("b", parity.add(dies_on=[*range(12, 20)], notes=str(notes)))
    assert [row for row in notes.read_text().split() if int(row) >= 12] == ["12", "12", "13"]


@slow
def test_labels_are_compared_before_the_mapping_and_unknown_ones_are_refused(parity, name):
    parity.start()
    parity.client.set_distro(f"{name}:1", mapping=["gerade", "ungerade"])
    for label, hint in [("gerade", "before the mapping"), (0, "not its number"), ("Even", '"even", "odd"')]:
        reply = parity.put(json.dumps({"input": 2, "expected": label}))
        assert (reply.status_code, hint in reply.json()["error"]["message"]) == (400, True)
    assert (parity.status["evaluation"], list(parity.server.storage.glob("evaluations/*"))) == (None, [])
    zero_shot = {"input": 2, "expected": "small", "parameters": {"candidate_labels": ["small", "large"]}}
    assert parity.put(json.dumps(zero_shot)).is_success

    parity.put(lines(range(10))).raise_for_status()
    assert parity.client.compare("b", parity.add(delay=0))["evaluation"]["active"] == 1
    assert parity.server.output("b", 1)[0]["label"] == "ungerade"
    with refused("evaluation_refused", 'the set expects "odd"'):
        parity.client.switch("b", parity.add({"labels": ["even", "other"]}))


@slow
def test_a_set_that_no_version_gets_right_does_not_pass_as_no_drop(parity):
    parity.start()
    parity.put('{"input": "two", "expected": "even"}').raise_for_status()
    with refused("evaluation_refused", "no row right", "line 1 expects even, and fails"):
        parity.client.switch("b", parity.add(delay=0))


def test_a_bad_upload_leaves_the_set_as_it_was(parity, tmp_path):
    parity.start(rows=3)
    before = parity.client.evaluation("b")
    for content, query, words in [
        (lines([1]) + "{", {}, "line 2"),
        (lines([1]), {"metric": "mae"}, "line 1: mae cannot score"),
        (lines([1]), {"metric": "acuracy"}, "accuracy"),
        ('{"file": "/etc/passwd", "expected": "odd"}', {}, "modelbay evaluation"),
    ]:
        reply = parity.put(content, **query)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text
    assert parity.client.evaluation("b") == before
    assert parity.client.set_evaluation("b", metric="f1") == before | {"metric": "f1"}

    assert parity.put("input,expected\n1,odd\n2,even\n3,odd\n").json()["rows"] == 3
    (tmp_path / "set.csv").write_text("Input;Expected\r\n1;odd\r\n;\r\n2;even\r\n", encoding="utf-8-sig")
    done = parity.server.cli("evaluation", "b", tmp_path / "set.csv")
    assert done.stdout == "b is evaluated on 2 rows with 2 labels, scored by f1\n"
    parity.client.delete_evaluation("b")
    with refused("not_found", "no evaluation set"):
        parity.client.evaluation("b")
    wait_until(lambda: not list(parity.server.storage.glob("evaluations/*")))


@slow
def test_compare_reports_and_changes_nothing(parity):
    parity.start(rows=200)
    parity.ask([1, 500])
    before, worse = parity.status, parity.add(wrong_below=10)
    done = parity.server.cli("compare", "b", worse)
    rows = [line.split() for line in done.stdout.splitlines()]
    assert (done.returncode, f"{worse} would be refused" in done.stdout) == (1, True)
    assert ["odd", "100", "1.000", "0.950"] in rows
    assert ["1", "odd", "1.000", "even", "1.000"] in [row[1:] for row in rows]
    after = parity.status
    for status in (before, after):  # The active version has worked for the comparison.
        del status["batch_sizes"], status["workers"][0]["memory"]
    assert after == before
    assert parity.client.events("b")[-1]["report"]["replay"]["differences"] == []

    done = parity.server.cli("compare", "b", parity.add(wrong_below=1), "--json")
    assert (done.returncode, json.loads(done.stdout)["evaluation"]["candidate"]) == (0, 0.995)
    assert parity.client.compare("b", parity.add(wrong_below=1), min_score=1)["status"] == "refused"


@slow
def test_a_version_that_does_not_load_is_a_verdict_too(parity, puppet):
    parity.start()
    report = parity.client.compare("b", parity.server.add(puppet(fail="no weights")))
    assert (report["status"], "no weights" in report["reason"]) == ("refused", True)
    assert (parity.status["state"], parity.status["last_error"]) == ("Running", None)


@slow
def test_an_evaluation_shows_progress_and_can_be_cancelled(parity):
    parity.start(rows=5000, settings={"max_batch_size": 1})
    model = parity.add(delay=0.01)

    def is_scoring():
        progress = parity.status["progress"]
        return progress and (progress["model"], progress["total"]) == (model, 5000) and progress["done"]

    with ThreadPoolExecutor() as threads:
        switching = threads.submit(parity.client.switch, "b", model)
        wait_until(is_scoring)
        status = parity.client.cancel("b")
        with refused("load_failed", "cancelled on request"):
            switching.result()
    assert (status["model"]["version"], status["progress"], len(status["workers"])) == ("1", None, 1)
    with refused("version_conflict", "can still be cancelled"):
        parity.client.cancel("b")

    with subprocess.Popen(
        [COMMAND, "compare", "b", model], env=environment(MODELBAY_URL=parity.server.url)
    ) as command:
        wait_until(is_scoring)
        command.send_signal(signal.SIGINT)
    assert (command.returncode, parity.status["state"], len(parity.status["workers"])) == (130, "Running", 1)


@slow
def test_a_backend_that_is_never_idle_is_still_scored(parity):
    parity.start(rows=20, delay=0.005, settings={"max_batch_size": 1})
    with traffic(parity.server, "b", clients=8, item=lambda tag: 7, pause=0) as results:
        assert parity.client.switch("b", parity.add())["rollout"]["evaluation"]["active"] == 1
    assert failures(results) == []


@slow
def test_a_sleeping_backend_wakes_to_be_compared_with(parity):
    parity.start(rows=50, settings={"lazy": True})
    with refused("evaluation_refused", "against the active version's 1"):
        parity.client.switch("b", parity.add(wrong_below=9))


@slow
def test_a_promotion_is_scored_on_a_set_that_came_after_the_switch(parity):
    parity.start()
    parity.client.switch("b", parity.add(wrong_below=9), shadow=True)
    parity.put(lines(range(50))).raise_for_status()
    with refused("evaluation_refused"):
        parity.client.promote("b")
    assert parity.status["rollout"]["status"] == "shadow"
    assert parity.client.promote("b", force=True)["model"]["version"] == "2"


@slow
def test_a_backup_keeps_the_set_and_the_policy_and_a_stop_does_not(launch, folder, name, tmp_path):
    first = Parity(launch(), folder, name)
    first.start(rows=50, policy={"min_score": 0.99})
    worse = first.add(wrong_below=1)
    first.client.backup(tmp_path / "backup.tar")
    assert run("restore", tmp_path / "backup.tar", "--storage", tmp_path / "second/storage").returncode == 0
    second = Parity(launch(folder="second"), folder, name)
    with refused("evaluation_refused", "0.98, worse than min_score"):
        second.client.switch("b", worse)

    [rows] = second.server.storage.glob("evaluations/*/rows.jsonl")
    assert rows.stat().st_mode & 0o077 == 0
    rows.write_text(lines(range(3)))
    with refused("digest_mismatch", "upload it again"):
        second.client.switch("b", first_unscored := second.add(delay=0))
    second.put(lines(range(50))).raise_for_status()
    second.client.switch("b", first_unscored)

    second.client.stop("b")
    status = second.client.start("b", worse)
    assert (status["evaluation"], status["policy"]["min_score"]) == (None, None)
    assert list(second.server.storage.glob("evaluations/*")) == []


@slow
def test_rows_that_the_active_version_failed_in_an_outage_are_tried_again(parity, tmp_path):
    outage, notes = tmp_path / "outage", tmp_path / "notes"
    parity.start(rows=100, turns=str(outage), fails=[*range(60, 100)], notes=str(notes))
    worse = parity.add(wrong_below=30)
    outage.touch()
    report = parity.client.compare("b", worse)["evaluation"]
    assert (report["active"], "the active version failed 40" in report["warnings"][0]) == (0.6, True)
    parity.client.compare("b", worse)
    assert notes.read_text().split().count("50") == 1
    outage.unlink()
    with refused("evaluation_refused", "against the active version's 1"):
        parity.client.switch("b", worse)


@slow
def test_a_row_that_kills_the_active_version_does_so_in_one_evaluation_only(parity):
    parity.start(rows=100, dies_on=[50, 60, 70], settings={"sample_size": 0})
    assert parity.client.compare("b", parity.add(dies_on=[50, 60, 70], delay=0))["status"] == "passed"
    pids = parity.server.pids("b")
    report = parity.client.compare("b", parity.add(dies_at=90))["evaluation"]
    assert (report["status"], report["active"], parity.server.pids("b")) == ("passed", 0.97, pids)
    assert "its workers died 1 time(s)" in report["warnings"][-1]


@slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
def test_timing_leaves_out_a_row_that_kills_the_active_version(parity, tmp_path, strategy):
    notes = tmp_path / "notes"
    parity.start(rows=20, dies_on=[1], notes=str(notes), policy={"max_latency_ratio": 100})
    timing = parity.client.switch("b", parity.add(), strategy=strategy)["rollout"]["replay"]["timing"]
    assert timing["requests"] > 0
    assert notes.read_text().split().count("1") == 2


@slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
def test_timing_tries_a_row_that_kills_the_candidate_only_once(parity, tmp_path, strategy):
    notes = tmp_path / "notes"
    parity.start(rows=2, policy={"max_latency_ratio": 100}, settings={"max_batch_size": 1})
    with refused("evaluation_refused", "is 0.5"):
        parity.client.switch("b", parity.add(dies_on=[1], notes=str(notes)), strategy=strategy)
    assert notes.read_text().split().count("1") == 4  # Two workers to time it, and two to score it.


@slow
@pytest.mark.parametrize("strategy", ["overlap", "replace"])
def test_timing_stops_once_it_has_cost_max_failures_workers(parity, tmp_path, strategy):
    notes = tmp_path / "notes"
    policy = {"max_latency_ratio": 100, "max_failures": 2}
    parity.start(rows=20, policy=policy, settings={"max_batch_size": 1})
    with refused("evaluation_refused", "its workers died 2 times"):
        parity.client.switch("b", parity.add(dies_on=[*range(20)], notes=str(notes)), strategy=strategy)
    assert notes.read_text().split() == ["0"] * 4  # Two workers to time it, and two to score it.


@slow
def test_one_transient_error_does_not_let_a_slow_version_go_untimed(parity):
    parity.start(policy={"max_latency_ratio": 2})
    parity.ask([7])
    with refused("replay_refused", "max_latency_ratio is 2"):
        parity.client.switch("b", parity.add(delay=0.2, fails_at=2))  # The replay is its first call.


@slow
def test_an_active_version_that_cannot_get_through_the_set_does_not_open_the_gate(parity):
    parity.start(rows=30, dies_on=[*range(5, 30)], settings={"sample_size": 0})
    with refused("evaluation_refused", "max_score_drop cannot be checked", "died 20 times"):
        parity.client.switch("b", parity.add(wrong_below=30))


@slow
def test_a_latency_limit_that_cannot_be_checked_names_the_active_versions_deaths(parity):
    parity.start(rows=30, dies_on=[*range(5, 30)])
    with refused("replay_refused", "max_latency_ratio cannot be checked", "died 20 times"):
        parity.client.switch("b", parity.add(), max_latency_ratio=50)


@slow
def test_a_canary_that_goes_bad_while_its_promotion_is_scored_is_rolled_back(parity):
    parity.start(settings={"max_batch_size": 1})
    model = parity.add(delay=0.02, fails=[-1])
    parity.client.switch("b", model, canary=100)
    parity.put(lines(range(200))).raise_for_status()
    with ThreadPoolExecutor() as threads:
        promoting = threads.submit(parity.client.promote, "b")
        wait_until(lambda: (parity.status["progress"] or {}).get("model") == model)
        parity.ask([-1] * 5)
        with refused("replay_refused", "failed 5 of its last 5"):
            promoting.result()
    wait_until(lambda: parity.status["rollout"]["status"] == "rolled_back")
    assert parity.version == "1"


@slow
def test_a_promotion_reports_its_own_switch_and_not_a_later_refused_one(parity):
    parity.start(rows=10)
    parity.client.switch("b", parity.add(delay=0), shadow=True)
    parity.ask([-1])
    with refused("replay_refused"):
        parity.client.switch("b", parity.add(fails=[-1]))
    assert parity.client.promote("b")["rollout"]["replay"]["status"] == "skipped"


@slow
def test_replace_is_refused_if_clients_would_time_out_during_the_evaluation(parity):
    parity.start(rows=60, delay=0.05, settings={"max_batch_size": 1, "timeout": 5})
    model, pids = parity.add(), parity.server.pids("b")
    with (
        traffic(parity.server, "b", clients=1, item=lambda tag: 7, pause=0.2),
        refused("evaluation_refused", "use overlap"),
    ):
        parity.client.switch("b", model, strategy="replace")
    assert parity.server.pids("b") == pids

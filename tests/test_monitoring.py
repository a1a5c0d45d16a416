"""The dashboard and the alert rules, in a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests import bundles
from tests.fakes import talker
from tests.proxies import DEPLOY
from tests.servers import Server, free_port, program, refused, wait_until

pytestmark = pytest.mark.slow

MONITORING = DEPLOY / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
# As Grafana fills them in for "All", and for several choices.
VARIABLES = {"$__rate_interval": "5m", "$instance": ".*", "$backend": r"(a\\.b|b|talker)"}

LONG_WAITS = {'modelbay_queue_duration_seconds_bucket{le=~"30.0|60.0|120.0|.Inf"}': "0+600x30"}
LATE_TOKENS = {'modelbay_time_to_first_token_seconds_bucket{le=~"30.0|60.0|120.0|.Inf"}': "0+600x30"}
# For each alert: values for half an hour, minute by minute, of the real series that each selector finds.
FAULTS = {
    "ModelbayDown": {"up": "0x30"},
    "ModelbayBackendNotReady": {"modelbay_backend_ready": "0x30"},
    "ModelbayRequestsFail": {'modelbay_requests_total{backend="talker", code="model_error"}': "0+60x30"},
    "ModelbayQueueFull": {'modelbay_requests_total{backend="talker", code="queue_full"}': "0+60x30"},
    "ModelbayShedsRequests": {"modelbay_shed_requests_total": "0+60x30"},
    "ModelbayQueueSlow": LONG_WAITS | {"modelbay_queue_items": "5x30"},
    "ModelbayFirstTokenSlow": LATE_TOKENS,
    "ModelbayWorkersRestart": {'modelbay_worker_restarts_total{backend="talker"}': "0x20 1 2 3x10"},
    "ModelbayRequestsDenied": {'modelbay_denied_requests_total{code="unauthorized"}': "0+120x30"},
    "ModelbayTrialFails": {"modelbay_trial_failures_total": "1x30"},
    "ModelbayTrialDisagrees": {
        "modelbay_trial_agreement": "0.5x30",
        "modelbay_trial_compared_total": "200x30",
    },
    "ModelbayRolloutUndone": {'modelbay_rollouts_total{outcome="failed"}': "0x25 1x5"},
    "ModelbayOverMemoryBudget": {"modelbay_memory_used_bytes": "5000000000x30"},
    "ModelbayEvictsOften": {"modelbay_evictions_total": "0+5x30"},
    "ModelbayJobsWait": {"modelbay_jobs_oldest_queued_seconds": "3600+60x30"},
    "ModelbayJobsFail": {'modelbay_jobs_finished_total{status="failed"}': "0+10x30"},
    "ModelbayJobStoreFills": {"modelbay_job_store_used_ratio": "0.9x30"},
}
NOT_FAULTS = {
    "only jobs wait": LONG_WAITS | {"modelbay_queue_items": "0x30"},
    "each request wakes it": LATE_TOKENS | {'modelbay_backend_state{state="Running"}': "0 1 1 " * 11},
    "one job has failed": {
        'modelbay_jobs_finished_total{status="failed"}': "0x19 1x11",
        'modelbay_jobs_finished_total{status="done"}': "0x30",
    },
    "a burst was shed": {"modelbay_shed_requests_total": "0x26 500x4"},
    "the server has restarted": {'{__name__=~"modelbay_(rollouts|worker_restarts)_total"}': "9x25 0x5"},
}
BUSY_BUT_WELL = {
    'modelbay_requests_total{backend="talker", code="ok"}': "0+600x30",
    'modelbay_requests_total{backend="talker", code=~"invalid_input|cancelled"}': "0+100x30",
    'modelbay_requests_total{backend="talker", code="model_error"}': "0+1x30",
    '{__name__=~"modelbay_(queue_duration|time_to_first_token)_seconds_bucket"}': "0+60x30",
    'modelbay_worker_restarts_total{backend="talker"}': "0x25 1x5",
    'modelbay_rollouts_total{outcome=~"succeeded|refused"}': "0+1x30",
    'modelbay_jobs_finished_total{status="done"}': "0+10x30",
    "modelbay_evictions_total": "0x25 1x5",
    "modelbay_trial_agreement": "0.5x30",
    "modelbay_trial_compared_total": "2x30",
}


class Prometheus:
    """It runs the shipped configuration, with another target and shorter intervals."""

    def __init__(self, folder, server):
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        added = server.cli("keys", "add", "prometheus", "--role", "read", MODELBAY_TOKEN="admin")
        (folder / "modelbay.token").write_text(added.stdout)
        shutil.copy(MONITORING / "alerts.yaml", folder)
        address = f"127.0.0.1:{free_port()}"
        flags = {"config.file": "prometheus.yaml", "storage.tsdb.path": "data", "web.listen-address": address}
        command = [program("prometheus"), *(f"--{flag}={value}" for flag, value in flags.items())]
        self.process = subprocess.Popen([*command, "--log.level=error"], cwd=folder)
        self.http = httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False)

    def has_scraped(self):
        assert self.process.poll() is None
        with suppress(httpx.TransportError):
            return self.http.get("/-/ready").is_success and self.query("up == 1")

    def query(self, expression):
        """The series that have a number."""
        reply = self.http.get("/api/v1/query", params={"query": expression})
        assert reply.is_success, (expression, reply.text)
        return [found for found in reply.json()["data"]["result"] if not math.isnan(float(found["value"][1]))]

    def firing(self):
        return {found["metric"]["alertname"] for found in self.query('ALERTS{alertstate="firing"}')}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    program("prometheus")
    folder = tmp_path_factory.mktemp("monitored")
    server = Server(
        folder,
        bundles.write(folder / "talker", talker.bundle()),
        PYTHONPATH=talker.install(folder / "plugins"),
        MODELBAY_TOKEN="admin",
        MODELBAY_MEMORY_BUDGET="4GiB",
    )
    yield server
    server.kill()
    assert "unexpected error" not in server.log


@pytest.fixture(scope="module")
def prometheus(own, tmp_path_factory):
    """It has seen a healthy server with predictions, a generation, a job, a switch and an open canary."""
    folder = tmp_path_factory.mktemp("prometheus")

    def version(number):
        declared = {"name": "puppet", "options": {"turns": str(own.storage.parent / f"turns{number}")}}
        files = {"handler.py": bundles.PUPPET, "model.yaml": json.dumps(declared)}
        return own.add(bundles.write(folder / str(number), files))

    def has_seen_traffic():
        own.output("b", "hello")
        return len(running.query("rate(modelbay_trial_requests_total[5m]) > 0")) == 2

    running = Prometheus(folder, own)
    try:
        own.client.start("b", version(1))
        wait_until(running.has_scraped)
        wait_until(lambda: running.query('modelbay_rollouts_total{backend="b"}'))
        own.client.switch("b", version(2))
        # A rate needs a scrape from before what it counts.
        wait_until(lambda: running.query('modelbay_requests_total{backend="b", version="2"}'))
        own.output("talker", {"prompt": "one two"})
        own.client.job(own.client.submit("b", "a job")["id"], wait=True)
        with refused("invalid_input"):
            own.output("b", "refuse")
        assert own.http.get("/v1/models").status_code == 401
        own.client.switch("b", version(3), canary=50)
        wait_until(has_seen_traffic)
        wait_until(lambda: running.query("modelbay_trial_agreement"))
        yield running
    finally:
        running.process.kill()
        running.process.wait()
        running.http.close()


def filled_in(expression):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], expression)


def test_every_query_of_the_dashboard_gives_data(prometheus):
    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    assert {panel["datasource"]["uid"] for panel in panels} == {"${datasource}"}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
    for target in (target for panel in panels for target in panel["targets"]):
        found = prometheus.query(filled_in(target["expr"]))
        assert found, target["expr"]
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= found[0]["metric"].keys(), target

    choices = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        choices[variable["name"]] = {
            found["metric"][label] for found in prometheus.query(filled_in(selector))
        }
    assert (len(choices.pop("instance")), choices) == (1, {"backend": {"b", "talker"}})


def test_the_panels_fit_the_grid_and_do_not_overlap():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert (len(set(cells)), max(cells)[0]) == (len(cells), 23)


def test_every_series_of_the_rules_exists_and_none_fires_on_a_healthy_server(prometheus):
    for expression in RULES.values():
        prometheus.query(expression)
        selectors = re.findall(r"\b(?:up|modelbay_\w+)(?:{.*?})?", expression)
        assert selectors
        assert [selector for selector in selectors if not prometheus.query(selector)] == []
    groups = prometheus.http.get("/api/v1/rules").json()["data"]["groups"]
    assert {rule["name"]: rule["health"] for group in groups for rule in group["rules"]} == dict.fromkeys(
        RULES, "ok"
    )
    assert prometheus.firing() == set()


def test_each_alert_fires_on_its_own_fault_and_on_no_other(prometheus, tmp_path):
    def series(selector, values=None):
        """As promtool takes them. Without `values`, each stays as it is now."""
        courses = {}
        for found in prometheus.query(selector):
            labels = ",".join(f'{key}="{value}"' for key, value in sorted(found["metric"].items()))
            courses[f"{{{labels}}}"] = values or f"{found['value'][1]}x30"
        assert courses, selector
        return courses

    def case(changes, firing):
        courses = dict(as_it_is)
        for selector, values in (BUSY_BUT_WELL | changes).items():
            courses |= series(selector, values)
        check = {
            "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "30m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        inputs = [{"series": labels, "values": values} for labels, values in courses.items()]
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    assert FAULTS.keys() == RULES.keys()
    read_by_rules = "|".join(["up", *re.findall(r"modelbay_\w+", " ".join(RULES.values()))])
    as_it_is = series(f'{{__name__=~"{read_by_rules}"}}')
    cases = [case(changes, []) for changes in ({}, *NOT_FAULTS.values())]
    cases += [case(changes, [name]) for name, changes in FAULTS.items()]
    tests = tmp_path / "tests.json"
    tests.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": cases}))
    ended = subprocess.run([program("promtool"), "test", "rules", tests], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_the_docs_list_every_metric_and_alert(own, prometheus):
    page = (Path(__file__).parents[1] / "docs/telemetry.md").read_text()
    text = own.http.get("/metrics", headers={"authorization": "Bearer admin"}).text
    names = [*re.findall(r"# TYPE modelbay_(?!process_)(\w+)", text), *RULES]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_a_failing_canary_and_its_rollback_raise_alerts(own, prometheus):
    """It comes last, as it ends the canary."""

    def has_failed_once():
        own.output("b", "hello")
        return own.client.backend("b")["rollout"]["trial"]["failures"]

    (own.storage.parent / "turns3").touch()
    wait_until(has_failed_once)
    summary = wait_until(
        lambda: [
            alert["annotations"]["summary"]
            for alert in prometheus.http.get("/api/v1/alerts").json()["data"]["alerts"]
            if alert["state"] == "firing"
        ]
    )
    assert summary == ["puppet:3, on trial in b, fails where the old version does not"]
    own.client.rollback("b")
    wait_until(lambda: prometheus.firing() == {"ModelbayRolloutUndone"})

"""Keys, a memory budget, jobs, an evaluation set, trials, `apply`, `copy`, backups and traces, at once."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from modelbay import Client
from storage import backup
from tests import bundles
from tests.chaos.crowd import HANDLER, WORKER_MIB, Crowd
from tests.fakes import ticker
from tests.fakes.collector import Collector
from tests.servers import is_gone, refused, wait_until
from tests.serving.evaluation.parity import lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MAIN, SLEEPERS = "team-main", ("team-a", "team-b")
ADMIN = "admin-secret"


@contextmanager
def crowded(server, tokens, jobs, seed):
    """Every protocol is in use for as long as this lasts. Gives a function that kills the server."""
    finished, killed = threading.Event(), threading.Event()

    def keep_asking(protocol):
        try:
            crowd.keep_asking(protocol, finished)
        except Exception:
            if not killed.is_set():
                raise

    def await_answers():
        def has_answered():
            for client in clients:
                if client.done():
                    client.result()
            return len(crowd.answered) == len(Crowd.PROTOCOLS)

        wait_until(has_answered, seconds=300)

    def kill():
        await_answers()
        family = server.family()
        killed.set()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)))

    crowd = Crowd(server, tokens, (MAIN, *SLEEPERS), jobs, seed)
    with closing(crowd), ThreadPoolExecutor(len(Crowd.PROTOCOLS)) as threads:
        clients = [threads.submit(keep_asking, protocol) for protocol in Crowd.PROTOCOLS]
        try:
            yield kill
            await_answers()
        finally:
            finished.set()
        for client in clients:
            client.result()


def test_no_answer_job_or_change_is_lost_while_every_feature_is_in_use(launch, tmp_path, seed, scale):
    numbers = itertools.count(1)

    def new_version(*, is_worse=False):
        """Its weights are large enough for an incremental import."""
        number = next(numbers)
        declared = {"name": "m", "version": number, "options": {"number": number, "is_worse": is_worse}}
        files = {"handler.py": HANDLER, "weights": bytes(2 << 20), "model.yaml": json.dumps(declared)}
        return bundles.write(tmp_path / f"version{number}", files)

    def start_server():
        return launch(
            *("--grpc-port", "0"),
            MODELBAY_TOKEN=ADMIN,
            MODELBAY_MEMORY_BUDGET=f"{4 * WORKER_MIB - 5}MiB",  # In a trial, only one sleeper has room.
            MODELBAY_TRACES_ENDPOINT=collector.url,
            OTEL_BSP_SCHEDULE_DELAY="100",
            PYTHONPATH=ticker.install(tmp_path / "plugins"),
            no_proxy="*",
        )

    with Collector() as collector:
        server, staging = start_server(), launch(folder="staging")
        admin = server.client
        admin.start(MAIN, first := server.add(new_version()))
        for id in SLEEPERS:
            admin.start(id, first, lazy=True)
        admin.start("team-chat", server.add(bundles.write(tmp_path / "chat", ticker.bundle("a"))), lazy=True)
        (tmp_path / "set.jsonl").write_text(lines(range(20)))
        admin.set_evaluation(MAIN, tmp_path / "set.jsonl")
        admin.set_policy(MAIN, min_score=0.9, keep_sample=True)
        tokens = {
            "app": admin.add_key("app", "predict", backends="team-*")["token"],
            "limited": admin.add_key("limited", "predict", backends=MAIN, rate=5)["token"],
        }
        deploy_token = admin.add_key("ci", "deploy", backends="team-*")["token"]
        jobs, rounds = [], scale(1, 8)

        for round in range(rounds):
            with crowded(server, tokens, jobs, seed + round) as kill, Client(server.url, deploy_token) as ci:
                with refused("evaluation_refused"):
                    ci.switch(MAIN, server.add(new_version(is_worse=True)))
                staging.client.copy_model(model := staging.add(new_version()), server.url, token=deploy_token)
                ci.switch(MAIN, model, canary=50)
                assert not backup.check(server.client.backup(tmp_path / "backup.tar")).damaged
                for id in SLEEPERS:
                    ci.predict(id, "wake up")
                assert any("memory_budget" in event["reason"] for id in SLEEPERS for event in ci.events(id))
                ci.promote(MAIN, probation=3600)
                kill()

            server = start_server()
            with crowded(server, tokens, jobs, seed + round), Client(server.url, deploy_token) as ci:
                status = ci.backend(MAIN)
                assert (status["rollout"]["status"], f"m:{status['model']['version']}") == (
                    "probation",
                    model,
                )
                ci.promote(MAIN)
                wanted = {"backends": [{"id": SLEEPERS[0], "model": model, "lazy": True}]}
                (tmp_path / "wanted.yaml").write_text(json.dumps(wanted))
                applied = server.cli("apply", tmp_path / "wanted.yaml", MODELBAY_TOKEN=deploy_token)
                assert applied.returncode == 0, applied.stdout + applied.stderr

        admin = server.client
        with Client(server.url, tokens["app"]) as app:
            for id in jobs:
                job = app.job(id, wait=True)
                assert job["output"] == [id, int(job["model"]["version"])]
        changes = [entry for entry in admin.audit(actor="ci")[::-1] if entry["action"] != "import"]
        outcomes = [("switch", "refused"), ("switch", "succeeded"), *[("promote", "succeeded")] * 2]
        assert [(entry["action"], entry["outcome"]) for entry in changes] == [*outcomes, outcomes[1]] * rounds
        wait_until(lambda: any(span.name.endswith("/ModelInfer") for span in collector.spans))

        for backend in admin.backends():
            admin.stop(backend["id"])
        assert (admin.health()["memory"]["used"], server.family()) == (0, [server.process.pid])

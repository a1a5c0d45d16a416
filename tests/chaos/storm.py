"""Clients that check every answer, and the faults that they must not notice."""

import http.client
import itertools
import json
import os
import signal
import threading
import time
from collections import Counter

from tests import bundles
from tests.raw_http import Clients, post
from tests.servers import refused, wait_until

HANDLER = """
    import ctypes, os, sys, time

    class Model:
        def __init__(self, context):
            if context.options["kind"] == "unloadable":
                raise RuntimeError("it does not load")

        def predict(self, items, contexts):
            options = contexts[0].options
            if options["kind"] == "broken" or os.path.exists(options["turns"]):
                if options["kind"] == "nan":
                    return [float("nan")] * len(items)
                POISONS.get(options["kind"], POISONS["raise"])()
            for item in items:
                POISONS.get(item, int)()
            return [[item, each.options["number"], each.mapping[0]] for item, each in zip(items, contexts)]

    POISONS = {
        "raise": lambda: 1 / 0,
        "exit": sys.exit,
        "segfault": lambda: ctypes.string_at(0),
        "hang": lambda: time.sleep(600),
    }
"""
POISONS = {
    "raise": "model_error",
    "exit": "model_error",
    "segfault": "worker_crashed",
    "hang": "deadline_exceeded",
}


class Storm:
    def __init__(self, server, dice, folder):
        self.server, self.client, self.dice, self.folder = server, server.client, dice, folder
        self.faults, self.wrong, self.failed = Counter(), [], []
        self.answered = [0] * 16
        self._numbers = itertools.count(1)
        self._mappings = {}
        self._allowed = []  # From when on which versions may answer.
        self._finished = threading.Event()
        self.active = self.add("good")
        self.allow(self.active)
        self.client.start("b", f"m:{self.active}", workers=2, timeout=60, worker_timeout=1.5)
        self.client.start("neighbour", f"m:{self.active}", drain_timeout=0)

    def run(self, requests, faults):
        clients = [threading.Thread(target=self._send, args=(each,)) for each in range(len(self.answered))]
        for each in clients:
            each.start()
        try:
            while sum(self.answered) < requests or self.faults.total() < faults:
                for fault, *arguments in self.dice.sample(FAULTS, len(FAULTS)):
                    self.settle()
                    fault(self, *arguments)
                    self.faults[" ".join([fault.__name__, *map(str, arguments)])] += 1
            self.settle()
        finally:
            self._finished.set()
            for each in clients:
                each.join()

    def settle(self):
        """Every client has had new answers, so no retry is left, and every worker is back."""
        goals = [each + 10 for each in self.answered]
        wait_until(lambda: all(count >= goal for count, goal in zip(self.answered, goals, strict=True)))
        wait_until(lambda: [each["state"] for each in self.client.backend("b")["workers"]] == ["Running"] * 2)

    def add(self, kind):
        number = next(self._numbers)
        options = {"number": number, "kind": kind, "turns": str(self.folder / f"turns{number}")}
        declared = {"name": "m", "version": number, "labels": ["a"], "mapping": ["a"], "options": options}
        files = {"handler.py": HANDLER, "model.yaml": json.dumps(declared)}
        self._mappings[
            self.client.import_model(bundles.write(self.folder / str(number), files))["disthash"]
        ] = "a"
        return number

    def allow(self, *numbers):
        self._allowed.append((time.monotonic(), set(numbers)))

    def switch(self, number, **guards):
        self.client.switch("b", f"m:{number}", **guards)

    def await_rollout(self, status):
        wait_until(lambda: self.client.backend("b")["rollout"]["status"] == status)

    def good_switch(self, how):
        self.allow(self.active, new := self.add("good"))
        guards = {"canary": {"canary": 30}, "shadow": {"shadow": True}, "probation": {"probation": 0.5}}
        self.switch(new, **guards.get(how) or {"strategy": how})
        if how in ("canary", "shadow"):
            wait_until(lambda: self.client.backend("b")["rollout"]["trial"]["new"]["requests"] > 20)
            self.client.promote("b")
        self.await_rollout("succeeded")
        self.active = new
        self.allow(new)

    def refused_switch(self, kind, strategy):
        with refused("load_failed" if kind == "unloadable" else "replay_refused"):
            self.switch(self.add(kind), strategy=strategy)

    def turn_bad(self, how):
        self.allow(self.active, new := self.add(self.dice.choice(["nan", "raise", "segfault", "hang"])))
        self.switch(new, **{how: 50})
        wait_until(lambda: self.client.backend("b")["rollout"]["trial"]["new"]["requests"] > 20)
        (self.folder / f"turns{new}").touch()
        self.await_rollout("rolled_back")
        self.allow(self.active)

    def signal_workers(self, name, count):
        victims = self.dice.sample(self.server.pids("b"), count)
        for pid in victims:
            os.kill(pid, getattr(signal, name))
        wait_until(lambda: not {*victims} & {*self.server.pids("b")})

    def poison(self, how):
        with refused(POISONS[how]):
            self.client.predict("b", how)

    def leave(self, how):
        """Clients go away in the middle of a request, or while it waits or runs."""
        request = post("/api/v1/backends/b/predict", {"inputs": ["left"] * 20})
        for _ in range(10):
            with Clients(self.server) as leaving:
                for _ in range(10):
                    leaving.send(
                        request if how == "waiting" else request[: self.dice.randrange(len(request))]
                    )
                time.sleep(self.dice.random() / 100)

    def hang_neighbour(self):
        with Clients(self.server) as waiting:
            for _ in range(500):
                waiting.send(post("/api/v1/backends/neighbour/predict", {"input": "hang"}))
            wait_until(lambda: self.client.backend("neighbour")["queue"] > 400)
            self.settle()
        wait_until(lambda: self.client.backend("neighbour")["queue"] == 0)
        self.client.restart("neighbour")

    def edit_distro(self):
        word = f"word{self.dice.random()}"
        self._mappings[self.client.set_distro(f"m:{self.active}", mapping=[word])["disthash"]] = word

    def _send(self, client):
        connection = http.client.HTTPConnection(self.server.url.removeprefix("http://"), timeout=120)
        later = []
        while not self._finished.is_set():
            tag, sent = f"{client}-{self.answered[client]}", time.monotonic()
            try:
                connection.request("POST", "/api/v1/backends/b/predict", json.dumps({"input": tag}))
                answer = json.load(connection.getresponse())
            except (OSError, http.client.HTTPException) as error:
                answer = {"error": repr(error)}
                connection.close()
            if "error" in answer:
                self.failed.append((tag, answer["error"]))
            else:
                version = int(answer["model"]["version"])
                later.append((tag, version, answer["model"]["disthash"], answer["output"]))
                if not self._was_allowed(version, sent):
                    self.wrong.append((tag, answer))
            self.answered[client] += 1
        # An edit's hash is known only once it has returned, so the outputs are checked at the end.
        for tag, version, disthash, output in later:
            if output != [tag, version, self._mappings.get(disthash)]:
                self.wrong.append((tag, version, output))
        connection.close()

    def _was_allowed(self, version, sent):
        for since, versions in reversed(self._allowed):
            if version in versions or since < sent:
                return version in versions
        return False


FAULTS = [
    *((Storm.good_switch, how) for how in ("overlap", "replace", "canary", "shadow", "probation")),
    *(
        (Storm.refused_switch, kind, how)
        for kind in ("unloadable", "broken")
        for how in ("overlap", "replace")
    ),
    *((Storm.turn_bad, how) for how in ("canary", "probation")),
    *((Storm.signal_workers, *each) for each in (("SIGKILL", 1), ("SIGKILL", 2), ("SIGSTOP", 1))),
    *((Storm.poison, how) for how in POISONS),
    *((Storm.leave, how) for how in ("sending", "waiting")),
    (Storm.hang_neighbour,),
    *((Storm.edit_distro,),) * 2,
]

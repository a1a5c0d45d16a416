"""A classifier of odd and even numbers, with whatever fault a test asks for."""

import json

HANDLER = """
import os, time
from pathlib import Path

class Model:
    def __init__(self, context):
        self.options, self.calls = context.options, 0

    def predict(self, items, contexts):
        is_bad = "turns" not in self.options or Path(self.options["turns"]).exists()
        options = self.options if is_bad else {}
        time.sleep(options.get("delay", 0))
        if "notes" in options:
            with open(options["notes"], "a") as notes:
                notes.writelines(f"{item}\\n" for item in items)
        return [self.answer(item, context, options) for item, context in zip(items, contexts)]

    def answer(self, number, context, options):
        self.calls += 1
        if self.calls == options.get("dies_at") or number in options.get("dies_on", ()):
            os._exit(1)
        if self.calls == options.get("fails_at") or number in options.get("fails", ()):
            raise RuntimeError("not this number")
        if "always" in options:
            return options["always"]
        index = (number + (number < options.get("wrong_below", 0))) % 2
        return [{"label": (context.mapping or ["even", "odd"])[index], "score": 1.0}]
"""


def label(number):
    return ["even", "odd"][number % 2]


def lines(numbers):
    return "".join(json.dumps({"input": number, "expected": label(number)}) + "\n" for number in numbers)


class Parity:
    """Versions of it on one server, and the backend "b"."""

    def __init__(self, server, folder, name):
        self.server, self.client, self._folder, self._name = server, server.client, folder, name

    def add(self, metadata=None, **options):
        declared = {"name": self._name, "labels": ["even", "odd"], "options": options, **(metadata or {})}
        return self.server.add(self._folder({"handler.py": HANDLER, "model.yaml": json.dumps(declared)}))

    def start(self, rows=0, policy=None, settings=None, **options):
        self.client.start("b", self.add(**options), **settings or {})
        if rows:
            self.put(lines(range(rows))).raise_for_status()
        if policy:
            self.client.set_policy("b", **policy)

    def put(self, content, **query):
        return self.server.http.put("/api/v1/backends/b/evaluation", content=content, params=query)

    def ask(self, numbers):
        for number in numbers:
            self.client.predict("b", number)

    @property
    def status(self):
        return self.client.backend("b")

    @property
    def version(self):
        return self.status["model"]["version"]

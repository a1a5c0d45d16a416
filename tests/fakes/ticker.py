"""A runtime that streams at a pace that the test controls."""

from tests import bundles

# Writes its mark at every step, until the file that the prompt names exists.
# A mark of several characters is written only at the start and at the end.
PLUGIN = """
    import os, pathlib, time
    from modelbay import InputError, Runtime, Step, StreamingRunner, hookimpl

    class Ticker(StreamingRunner):
        task = "text-generation"

        def prepare(self, item, context):
            item.setdefault("prompt", item.get("messages", [{}])[-1].get("content"))
            if item["prompt"] == "bad":
                raise InputError("a bad prompt")
            if item["prompt"] == "crash":
                os._exit(1)
            return {"gate": pathlib.Path(item["prompt"]), "text": ""}

        def step(self, items, contexts):
            time.sleep(0.01)
            return [self.tick(item, contexts[0].options["mark"]) for item in items]

        def tick(self, item, mark):
            if mark == "x":
                return RuntimeError("a bad version")
            if len(mark) > 1 and item["text"] and not item["gate"].exists():
                return Step()
            item["text"] += mark
            return Step({"text": mark}, item["gate"].exists(), {"text": item["text"]})

    class Ticks(Runtime):
        name = "ticks"

        def load(self, bundle, context):
            return Ticker()

    @hookimpl
    def modelbay_runtimes():
        return [Ticks()]
"""


def install(folder):
    """Gives what to put on the server's PYTHONPATH."""
    return str(bundles.write(folder, bundles.plugin("ticks", PLUGIN)))


def bundle(mark):
    return {"model.yaml": f"impl: ticks\noptions: {{mark: '{mark}'}}", "a": ""}

"""A real service whose workers are threads, which makes operations take milliseconds."""

import io
import itertools
import json
import socket
import threading
import time
from contextlib import suppress

from backends.messages import Assignment, Description, Item, Outcome
from serving import importer, service
from serving.pool.request import Request
from serving.server import startup
from serving.worker.protocol import Batch, Channel, Hello, Outcomes, Report
from settings.server import ServerSettings
from tests import bundles

KINDS = ["good1", "good2", "good3", "unloadable", "broken"]
"""The versions of the model "m". Each answers with its own label. All but good3 can stream."""


class Worker:
    pids, over_limit, stranded, node, folder = itertools.count(1), False, False, None, ""

    def __init__(self, on_exit, open_streams):
        ours, theirs = socket.socketpair()
        self.pid, self.channel, self.alive = next(self.pids), Channel(ours), True
        self._open_streams = open_streams
        self._thread = threading.Thread(target=self._run, args=(Channel(theirs), on_exit))
        self._thread.start()

    def _run(self, channel, on_exit):
        with suppress(EOFError):
            channel.send(channel.receive(Hello))
            kind = json.loads(channel.receive(Assignment).options)["kind"]
            channel.send(Report("Preheating"))
            time.sleep(0.01)
            described = Description("custom", True, [], [], {}, kind != "good3", None, None, ())
            channel.send(
                Report("Error", "no") if kind == "unloadable" else Report("Running", description=described)
            )
            self._answer(channel, kind, described.streams)
        channel.close()
        self.alive = False
        on_exit()

    def _answer(self, channel, kind, streams):
        output, error = json.dumps(kind).encode(), "broken" if kind == "broken" else None
        going_on = []
        while True:
            batch = channel.receive(Batch)
            calls = [each for each in (*going_on, *batch.calls) if each.id not in batch.cancelled]
            going_on = [
                each
                for each in calls
                if streams and not error and each.streamed and each.request_id in self._open_streams
            ]
            if going_on:
                time.sleep(0.002)
            channel.send(
                Outcomes([Outcome(each.id, output, error, partial=each in going_on) for each in calls])
            )

    def end(self, grace):
        self.channel.interrupt()
        self._thread.join()
        self.channel.close()
        return "ended"


class ThreadedServer:
    """Holds every version in KINDS. A stream goes on for as long as its id is in `open_streams`."""

    def __init__(self, folder):
        self.folder, self.workers, self.open_streams = folder, [], set()
        self._numbers = itertools.count()
        self.open()
        for kind in KINDS:
            packed = bundles.tar({"handler.py": bundles.PUPPET, "model.yaml": f"options: {{kind: {kind}}}"})
            registry = self.service.registry
            with importer.staged(registry, self.service.catalog, io.BytesIO(packed), "") as bundle:
                registry.add(bundle, "m", kind)

    @property
    def backend(self):
        return self.service.backend("b")

    def open(self):
        self.service = service.Service(ServerSettings(storage=self.folder))
        self.service._site.launcher.launch = self._launch
        startup.start_up(self.service, [])

    def close(self):
        self.open_streams.clear()
        self.service.close()
        self.service.release()
        assert not any(each.alive for each in self.workers)

    def request(self):
        number = next(self._numbers)
        return Request(f"r{number}", [Item(b"%d" % number, True)])

    def answering(self):
        """The label of the version that answers a request now."""
        answer = self.backend.predict(self.request())
        assert json.loads(answer.outcomes[0].output) == answer.version.manifest.version
        return answer.version.manifest.version

    def stream(self):
        request = self.request()
        self.open_streams.add(request.id)
        return self.backend.stream(request)

    def _launch(self, order, output, on_exit):
        self.workers.append(worker := Worker(on_exit, self.open_streams))
        return worker

"""A real service whose workers are threads, which makes operations take milliseconds."""

import asyncio
import inspect
import io
import itertools
import json
import queue
import socket
import threading
import time
from contextlib import ExitStack, suppress

from backends.messages import Assignment, Description, Item, Outcome
from serving import importer
from serving.access.callers import SERVER
from serving.launchers.memory import MemoryUse
from serving.management import embedded
from serving.pool.request import Answer, Request
from serving.server.startup import start_up
from serving.worker.protocol import Channel, Hello, Outcomes, Report, hang_up
from settings.server import ServerSettings
from tests import bundles

KINDS = ["good1", "good2", "good3", "unloadable", "broken"]
"""The versions of the model "m". Each answers with its own label. All but good3 can stream."""
WORKER_MEMORY = 100 << 20


class Worker:
    pids, over_limit, stranded, node, folder = itertools.count(1), False, False, None, ""

    def __init__(self, open_streams, faults):
        self.socket, theirs = socket.socketpair()
        self.pid, self.alive = next(self.pids), True
        self._open_streams, self._faults = open_streams, faults
        self.kind = None
        self._thread = threading.Thread(target=self._run, args=(Channel(theirs),))
        self._thread.start()

    def _run(self, channel):
        with suppress(EOFError):
            channel.send(channel.receive(Hello))
            kind = self.kind = json.loads(channel.receive(Assignment).options)["kind"]
            channel.send(Report("Preheating"))
            time.sleep(0.01)
            described = Description("custom", True, [], [], {}, kind != "good3", None, None, ())
            channel.send(
                Report("Error", "no")
                if kind == "unloadable" or self._faults.get(kind) == "unloadable"
                else Report("Running", description=described)
            )
            self._answer(channel, kind, described.streams)
        channel.close()
        self.alive = False

    def _answer(self, channel, kind, streams):
        output, error = json.dumps(kind).encode(), "broken" if kind == "broken" else None
        calls = []
        while True:
            if has_batch := not calls or channel.has_message(timeout=0.002):
                batch = channel.receive_batch()
                calls = [each for each in (*calls, *batch.calls) if each.id not in batch.cancelled]
            while self._faults.get(kind) == "hang":
                if channel.has_message(timeout=0.01):
                    channel.receive_batch()
            going_on = [
                each
                for each in calls
                if streams and not error and each.streamed and each.request_id in self._open_streams
            ]
            outcomes = [Outcome(each.id, output, error, partial=each in going_on) for each in calls]
            channel.send(Outcomes(outcomes, acknowledges=streams and has_batch))
            calls = going_on

    def memory(self):
        return MemoryUse(WORKER_MEMORY, WORKER_MEMORY) if self.alive else None

    def log_stack(self):
        pass

    def end(self, grace):
        hang_up(self.socket)
        self._thread.join()
        self.socket.close()
        return "ended"


class Embedded:
    """A service on a loop in another thread. Whatever belongs to that loop is reached through `call`."""

    def open(self, folder, **settings):
        self._opened = ExitStack()
        self.management = self._opened.enter_context(embedded(ServerSettings(storage=folder, **settings)))
        self.service = self.management._service

    def close(self):
        self._opened.close()

    @property
    def backend(self):
        return self.service.backends["b"]

    @property
    def controller(self):
        return self.backend._controller

    def begin(self, function, *arguments, **keywords):
        """Call a function, or a coroutine function, on the loop. Gives a future."""

        async def run():
            result = function(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self.management.loop)

    def call(self, function, *arguments, **keywords):
        return self.begin(function, *arguments, **keywords).result(timeout=30)

    def status(self):
        return self.management.status("b")

    def stream(self, request):
        """Queue a request at once. Gives an iterator over its pieces and then its answer."""
        events = queue.SimpleQueue()

        async def on_pieces(pieces):
            for piece in pieces:
                events.put(piece)

        def read():
            while event := events.get(timeout=30):
                yield event
            assert isinstance(answer.result(), Answer)
            yield answer.result()

        request.on_pieces = on_pieces
        answer = self.begin(self.backend.predict, request)
        answer.add_done_callback(lambda _: events.put(None))
        return read()


class ThreadedServer(Embedded):
    """Holds every version in KINDS. A stream goes on for as long as its id is in `open_streams`."""

    def __init__(self, folder, **settings):
        self._settings = settings
        self.folder, self.workers, self.open_streams = folder, [], set()
        self.faults = {}
        """What a version does from now on, by its label: "hang", or "unloadable"."""
        self._numbers = itertools.count()
        self.open()
        for kind in KINDS:
            packed = bundles.tar({"handler.py": bundles.PUPPET, "model.yaml": f"options: {{kind: {kind}}}"})
            registry = self.service.registry
            with importer.staged(registry, self.service.catalog, io.BytesIO(packed), "") as bundle:
                registry.add(bundle, "m", kind)

    def open(self):
        super().open(self.folder, **self._settings)
        self.service._dependencies.launcher.launch = self._launch
        self.call(start_up, self.service, [], {})

    def close(self, *, end_streams=True):
        if end_streams:
            self.open_streams.clear()
        super().close()
        assert not any(each.alive for each in self.workers)

    def request(self):
        number = next(self._numbers)
        return Request(f"r{number}", [Item(b"%d" % number, True)])

    def answering(self):
        """The label of the version that answers a request now."""
        answer = self.management.predict("b", self.request())
        assert json.loads(answer.outcomes[0].output) == answer.version.manifest.version
        return answer.version.manifest.version

    def stream(self):
        request = self.request()
        self.open_streams.add(request.id)
        return super().stream(request)

    def crash_loop(self, kind):
        """Kill a version's workers, and let no replacement load."""
        self.faults[kind] = "unloadable"
        for worker in self.workers:
            if worker.kind == kind and worker.alive:
                hang_up(worker.socket)

    def submit_job(self):
        return self.call(self.service.jobs.submit, self.backend, None, self.request(), SERVER).id

    def job(self, id):
        return self.call(self.service.jobs.get, id, SERVER)

    def _launch(self, spec, output):
        self.workers.append(worker := Worker(self.open_streams, self.faults))
        return worker

"""Random operations on backends that compete for a `memory_budget`. The workers are threads, for speed."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelbay import ModelbayError
from settings.guards import Guards
from tests.chaos.threaded import WORKER_MEMORY, ThreadedServer
from tests.servers import wait_until

pytestmark = pytest.mark.slow

ROOM = 4
IDS = "abcdefgh"
VERSIONS = ["m:good1", "m:good2", "m:unloadable"]


def test_no_order_of_operations_passes_the_budget_loses_a_request_or_leaks_room(tmp_path, dice, scale):
    server = ThreadedServer(tmp_path, memory_budget=ROOM * WORKER_MEMORY)
    service, finished, counts = server.service, threading.Event(), []

    def launch(spec, output):
        worker = server._launch(spec, output)
        counts.append(sum(each.alive for each in server.workers))
        return worker

    async def operate(id, seed):
        """No backend is kept from sleeping, so every wake can have room in the end."""
        dice = random.Random(seed)
        strategy = dice.choice(["overlap", "replace"])
        backend = service.backends[id]
        try:
            match dice.randrange(6):
                case 0 | 1:
                    operation = service.switch(id, dice.choice(VERSIONS), None, {}, strategy, Guards())
                case 2:
                    operation = service.compare(id, dice.choice(VERSIONS), None, {}, Guards())
                case 3:
                    operation = service.change(id, {"workers": dice.randint(1, 2)}, strategy)
                case 4:
                    operation = backend.restart(strategy)
                case _:
                    operation = await service.rollback(id, None, strategy)
        except ModelbayError as error:
            assert error.status == 409, error  # noqa: PT017
            return
        await operation.done.wait()
        assert not operation.error or operation.error.code == "load_failed", operation.error

    def send(seed):
        dice, answered = random.Random(seed), 0
        while not finished.is_set():
            server.management.predict(dice.choice(IDS), server.request())
            answered += 1
        return answered

    try:
        for id, model in zip(IDS, VERSIONS[:2] * 4, strict=True):  # So that none is guessed too small.
            server.management.start(id, model, None, {"idle_timeout": 600}, wait=True)
        service._dependencies.launcher.launch = launch
        with ThreadPoolExecutor(4) as clients:
            senders = [clients.submit(send, dice.random()) for _ in range(4)]
            try:
                for _ in range(scale(12, 300)):
                    begun = [server.begin(operate, dice.choice(IDS), dice.random()) for _ in range(4)]
                    for operation in begun:
                        operation.result(timeout=60)
            finally:
                finished.set()
            assert all(sender.result() for sender in senders)
        assert max(counts) == ROOM
        for id in IDS:
            server.management.stop(id)
        wait_until(lambda: server.call(service.memory_budget.used) == 0, seconds=20)
    finally:
        server.close()

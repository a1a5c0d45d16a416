"""Real server processes on free ports, and clients that keep them busy."""

import itertools
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from modelbay import Client, ModelbayError

COMMAND = str(Path(sys.executable).with_name("modelbay"))


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def environment(**more):
    ours = ("MODELBAY_", "AISRV_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | more


def run(*arguments, input=None, cwd=None, **variables):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(
        command,
        env=environment(**variables),
        input=input,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )


def program(name):
    if not (found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip(f"{name} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, folder, *arguments, command=COMMAND, wait=True, **variables):
        folder.mkdir(exist_ok=True)
        self.storage, self._log = folder / "storage", folder / "server.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [command, "serve", "--port", "0", "--storage", self.storage, *arguments],
                env=environment(**variables),
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = wait_until(lambda: self._alive() and re.search(r"listening on ([^,]+),", self.log))[1]
            ca_file = variables.get("MODELBAY_CA_FILE")
            self.client = Client(self.url, variables.get("MODELBAY_TOKEN"), ca_file=ca_file)
            trusted = ssl.create_default_context(cafile=ca_file) if ca_file else False
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=trusted)
            wait_until(
                lambda: self._alive() and self._answers("/health/ready" if wait else "/health/live"), 300
            )
        except BaseException:
            self.process.kill()
            raise

    @property
    def log(self):
        return self._log.read_text()

    @property
    def grpc_address(self):
        return re.search(r"gRPC is on (\S+)", self.log)[1]

    def _alive(self):
        assert self.process.poll() is None, self.log
        return True

    def _answers(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).is_success

    def family(self):
        return [self.process.pid, *(each.pid for each in psutil.Process(self.process.pid).children(True))]

    def pids(self, id):
        return [worker["pid"] for worker in self.client.backend(id)["workers"]]

    def states(self, id):
        return [event["state"] for event in self.client.events(id)]

    def output(self, id, item, **parameters):
        return self.client.predict(id, item, parameters=parameters)["output"]

    def add(self, source, name=None):
        version = self.client.import_model(source, name=name)
        return f"{version['name']}:{version['version']}"

    def upload(self, content, **query):
        """Import an archive's bytes. Gives the version."""
        reply = self.http.post("/api/v1/models", content=content, params=query)
        if reply.is_error:
            raise ModelbayError(reply.json()["error"]["code"], reply.json()["error"]["message"])
        return reply.json()

    def cli(self, *arguments, **more):
        return run(*arguments, MODELBAY_URL=self.url, **more)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()
        self.http.close()


@contextmanager
def traffic(server, id, clients=16, item=lambda tag: tag, pause=0.005):
    """Keep clients sending. Gives a growing list of (tag, time sent, answer or error)."""
    results, finished = [], threading.Event()

    def send(number):
        with Client(server.url) as client:
            for count in itertools.count():
                if finished.is_set():
                    return
                tag, sent = f"{number}-{count}", time.monotonic()
                try:
                    results.append((tag, sent, client.predict(id, item(tag))))
                except ModelbayError as error:
                    results.append((tag, sent, error))
                finished.wait(pause)  # Leaves the two cores of a small machine some time to load models.

    threads = [threading.Thread(target=send, args=(number,)) for number in range(clients)]
    for thread in threads:
        thread.start()
    try:
        more(results, clients)
        yield results
        more(results, clients)
    finally:
        finished.set()
        for thread in threads:
            thread.join()


def more(results, count):
    goal = len(results) + count
    wait_until(lambda: len(results) >= goal)


def failures(results):
    return [
        (tag, answer.code, answer.message) for tag, _, answer in results if isinstance(answer, ModelbayError)
    ]


@contextmanager
def refused(code, *words):
    """Expects a ModelbayError with this code, and these words in its message."""
    try:
        yield
    except ModelbayError as error:
        found = error
    else:
        raise AssertionError(f"expected {code}, but it worked")
    assert found.code == code, found.message
    assert [word for word in words if word not in found.message] == [], found.message

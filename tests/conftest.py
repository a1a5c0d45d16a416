import gc
import itertools
import json
import os
import signal
import uuid

import pytest

from tests import bundles
from tests.servers import Server

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and their threads would fight over the cores.
gc.set_threshold(50_000)  # Large libraries import sooner.
# A background job ignores Ctrl-C, and so would each command that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One server for a whole file. Its backends are stopped after each test."""
    running = Server(tmp_path_factory.mktemp("server"))
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture(autouse=True)
def _stop_backends(request):
    shared = request.getfixturevalue("server") if "server" in request.fixturenames else None
    yield
    for backend in shared.client.backends() if shared else ():
        shared.client.stop(backend["id"])


@pytest.fixture
def launch(tmp_path):
    """Starts servers of a test's own. Those in one `folder` share their storage."""
    launched = []

    def start(*arguments, folder="own", **more):
        launched.append(Server(tmp_path / folder, *arguments, **more))
        return launched[-1]

    yield start
    for each in launched:
        each.kill()
        assert "unexpected error" not in each.log


@pytest.fixture
def name():
    """A model name that no other test uses."""
    return f"m{uuid.uuid4().hex[:8]}"


@pytest.fixture
def folder(tmp_path):
    """Writes files to a new folder."""
    numbers = itertools.count()
    return lambda files: bundles.write(tmp_path / f"bundle{next(numbers)}", files)


@pytest.fixture
def puppet(folder, name):
    """Makes a version of `bundles.PUPPET` with the given options."""

    def make(metadata=None, **options):
        declared = {"name": name, "options": options, **(metadata or {})}
        return folder({"handler.py": bundles.PUPPET, "model.yaml": json.dumps(declared)})

    return make

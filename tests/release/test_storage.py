"""A storage folder and a backup that the last release's own server wrote."""

import pytest

from modelbay import Client
from tests.released_server import released_command
from tests.servers import run

TOKENS = {"MODELBAY_TOKEN": "admin", "MODELBAY_PREDICT_TOKEN": "user"}


def holds(new, old):
    """Whether `new` has all that `old` has. It may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def stored_state(server):
    backend = server.client.backend("b")
    return {
        "models": server.client.models(),
        "backend": {key: backend[key] for key in ("model", "previous", "candidate", "settings")},
        "trial": backend["rollout"]["status"],
        "job": Client(server.url, "user").job("early", wait=True),
    }


@pytest.mark.slow
def test_it_opens_whole_and_the_release_can_still_open_it_afterwards(launch, puppet, name, tmp_path):
    release = released_command(tmp_path / "old")
    old = launch(command=release, **TOKENS)
    first, second, third = (old.add(puppet({"labels": ["a"]}, mark=mark)) for mark in (1, 2, 3))
    old.client.set_distro(second, threshold=[0.5], mapping=["b"])
    old.client.start("b", first, max_queue=9, aliases=["nickname"])
    old.client.switch("b", second)
    old.client.switch("b", third, shadow=True)
    Client(old.url, "user").submit("b", "hello", job="early")
    before, events = stored_state(old), old.client.events("b")
    old.client.backup(tmp_path / "backup.tar")
    old.stop()
    assert run("restore", tmp_path / "backup.tar", "--storage", tmp_path / "restored/storage").returncode == 0

    for folder in ("restored", "own"):
        new = launch(folder=folder, **TOKENS)
        assert holds(stored_state(new), before)
        assert holds(new.client.events("b")[: len(events)], events)
        assert new.output("b", 1)["mark"] == 2
        assert (new.client.list_keys(), new.client.audit()) == ([], [])
        assert [job["id"] for job in new.client.jobs()] == ["early"]
        key = Client(new.url, new.client.add_key("ci", "deploy")["token"])
        key.set_metadata(first, {"run": 7})
        key.submit("b", 1)
        new.stop()

    assert holds(stored_state(launch(command=release, **TOKENS)), before)

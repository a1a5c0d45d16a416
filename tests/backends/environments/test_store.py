import os
import time

import pytest

from backends.environments.store import UNUSED_SECONDS, Store
from backends.messages import Lock


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)
    store = Store(tmp_path / "environments")
    for id in ("a", "b"):
        (tmp_path / id).mkdir()
        with store.building(f"for-{id}"):
            store.add(tmp_path / id, Lock(id, f"for-{id}", (f"{id}==1",)))
    return store


def a_week_passes(monkeypatch):
    later = time.time() + UNUSED_SECONDS + 60
    monkeypatch.setattr(time, "time", lambda: later)


def test_an_environment_goes_a_week_after_it_was_first_found_unused(store, monkeypatch):
    assert store.sweep() == []
    a_week_passes(monkeypatch)
    assert store.sweep(keep={"b"}) == ["a"]
    assert (store.resolved_before("for-a"), store.resolved_before("for-b")) == (None, "b")
    assert store.hold("a", "for-a") is None
    assert sorted(each.name for each in store.root.iterdir()) == [".locks", "b"]


def test_one_that_a_worker_holds_stays_though_no_version_knows_it(store):
    assert store.hold("a", "for-a") == Lock("a", "for-a", ("a==1",))
    assert store.sweep(known=()) == ["b"]


def test_nothing_goes_during_a_build(store):
    with store.building("for-c"):
        assert store.sweep(known=()) == []
    assert sorted(store.sweep(known=())) == ["a", "b"]

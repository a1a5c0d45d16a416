"""The databases hold requests, results and settings, so only their owner may read them."""

import errno
import os
import sqlite3
from contextlib import closing

import pytest

from storage.database import Database
from storage.jobs import JobStore

SUFFIXES = ("", "-wal", "-shm")


@pytest.fixture(autouse=True)
def _permissive_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {file.name: file.stat().st_mode & 0o777 for file in folder.glob("*.db*")}


def open_jobs(file):
    return JobStore(file, 10, 1000, 60)


@pytest.mark.parametrize("open_store", [Database, open_jobs])
def test_a_new_database_is_its_owners_alone(tmp_path, open_store):
    with closing(open_store(tmp_path / "a.db")):
        assert modes(tmp_path) == {f"a.db{suffix}": 0o600 for suffix in SUFFIXES}


@pytest.mark.parametrize("open_store", [Database, open_jobs])
def test_a_database_that_everyone_could_read_is_made_private(tmp_path, open_store):
    with closing(sqlite3.connect(tmp_path / "a.db")) as earlier:  # Left open, as by a server that was killed.
        earlier.executescript("PRAGMA journal_mode = WAL; CREATE TABLE earlier (value)")
        assert modes(tmp_path) == {f"a.db{suffix}": 0o644 for suffix in SUFFIXES}
        with closing(open_store(tmp_path / "a.db")):
            assert modes(tmp_path) == {f"a.db{suffix}": 0o600 for suffix in SUFFIXES}


def test_a_database_whose_mode_cannot_be_changed_opens_with_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    (tmp_path / "a.db").touch()
    monkeypatch.setattr("pathlib.Path.chmod", refuse)
    with closing(open_jobs(tmp_path / "a.db")) as jobs:
        assert jobs.add("j", "b", b"request").status == "queued"
    assert "other users may be able to read" in caplog.text


def test_the_copies_in_a_snapshot_are_private(store):
    with closing(open_jobs(store.root / "jobs.db")), store.registry.snapshot() as copy:
        assert modes(copy) == {"jobs.db": 0o600, "state.db": 0o600}

"""The job store's totals, and the room that each backend has in it."""

import itertools
import sqlite3
from contextlib import closing, suppress

import pytest

from storage.errors import StoreFull, TooLarge
from storage.jobs import JobFilter, JobStore

IDS = (f"job{number}" for number in itertools.count())


@pytest.fixture
def store(tmp_path):
    with closing(JobStore(tmp_path / "jobs.db", 12, 1200, 60)) as opened:
        yield opened


def add(store, backend, size=1, backends=1):
    return store.add(next(IDS), backend, b"x" * size, backends)


def fill(store, backend, size=1, backends=1):
    """Add jobs until one is refused, and say how many fitted."""
    count = 0
    with suppress(StoreFull):
        while count < 100:
            add(store, backend, size, backends)
            count += 1
    return count


@pytest.mark.parametrize(("size", "whole", "reserve"), [(1, 12, 2), (200, 6, 1)], ids=["count", "bytes"])
def test_a_backend_may_use_the_whole_limit_and_later_ones_still_get_their_reserve(
    store, size, whole, reserve
):
    assert fill(store, "first", size) == whole
    assert store.used_ratio == 1
    assert [fill(store, id, size, backends=3) for id in ("first", "second", "third")] == [0, reserve, reserve]


def test_a_result_may_use_the_reserve_too(store):
    modest, greedy = add(store, "modest"), add(store, "greedy", 1199)
    store.finish(modest, "done", b"x" * 300, 2)
    with pytest.raises(StoreFull, match='"greedy" has 1 jobs of 1,199 bytes'):
        store.finish(greedy, "done", b"x" * 1200, 2)


def test_a_request_or_a_result_that_no_row_of_sqlite_could_hold_is_too_large(tmp_path):
    with closing(JobStore(tmp_path / "jobs.db", 12, 1 << 20, 60)) as store:
        store._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        longest = "x" * 128
        job = store.add(longest, longest, bytes(8976), owner=longest, namespace=longest)
        with pytest.raises(TooLarge, match="at most 8,976 bytes"):
            add(store, "b", size=10_000)
        with pytest.raises(TooLarge, match="at most 8,976 bytes"):
            store.finish(job, "done", bytes(10_000), backends=1)


def test_backends_that_come_and_go_cannot_grow_the_store_without_end(store):
    assert [fill(store, f"gone{number}") for number in range(4)] == [12, 6, 6, 0]


def test_the_totals_follow_every_write_and_a_restart(store, tmp_path):
    def totals(of):
        return {(total.backend, total.status): (total.jobs, total.bytes) for total in of.totals if total.jobs}

    done, deleted, queued = add(store, "a", 10), add(store, "a", 20), add(store, "a", 30)
    add(store, "b", 40)
    store.finish(done, "done", b"12345", 2)
    assert store.delete(JobFilter(id=deleted.id)) == [deleted.number]
    store.finish(deleted, "done", b"too late", 2)
    store.fail_queued("b", b"no")
    expected = {("a", "done"): (1, 5), ("a", "queued"): (1, 30), ("b", "failed"): (1, 2)}
    assert totals(store) == expected
    assert {total.status: total.finished for total in store.totals} == {"queued": 0, "done": 1, "failed": 1}
    assert [total.oldest for total in store.totals if total.status == "queued"] == [queued.created, None]
    with closing(JobStore(tmp_path / "jobs.db", 12, 1200, 60)) as reopened:
        assert totals(reopened) == expected


def test_an_earlier_release_can_still_write_the_file(store, tmp_path):
    store.add("private", "a", b"x", owner="team", namespace="team")
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as earlier, earlier:
        assert earlier.execute("SELECT * FROM jobs WHERE id = 'private'").fetchall() == []
        earlier.execute("DELETE FROM jobs")
        earlier.execute("INSERT INTO jobs VALUES (NULL, 'old', 'a', 'queued', 1, 9e9, '', 1, x'00')")
        assert earlier.execute("SELECT * FROM job_owners").fetchall() == []
    assert [(job.id, job.owner, job.content) for job in store.find(JobFilter())] == [("old", None, b"")]

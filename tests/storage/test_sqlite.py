"""The two connections that share state.db."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from storage.audit import AuditEntry, AuditStore
from storage.database import Database


@pytest.mark.slow
def test_an_audit_entry_waits_for_a_write_that_takes_longer_than_sqlites_default_timeout(tmp_path):
    file = tmp_path / "state.db"
    with (
        closing(Database(file)) as database,
        closing(AuditStore(file)) as audit,
        ThreadPoolExecutor() as pool,
    ):
        with database._transaction() as connection:
            connection.execute("INSERT INTO counters VALUES ('m', '1')")
            writing = pool.submit(audit.put, AuditEntry(id=1, actor="admin", action="import"))
            wait([writing], timeout=5.5)  # As a stalled disk would.
        writing.result()
        assert audit.last_id() == 1

"""The audit trail's table. It is in state.db, so every backup has it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from storage.sqlite import Sqlite

_DENIALS_KEPT = 10_000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS audit (
    id INTEGER PRIMARY KEY, actor TEXT NOT NULL, target TEXT NOT NULL, backend TEXT, model TEXT,
    outcome TEXT NOT NULL, entry TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS audit_by_outcome ON audit (outcome, actor, id);
"""

log = logging.getLogger("modelbay")


class AuditEntry(msgspec.Struct, frozen=True, kw_only=True):
    """`outcome` is succeeded, refused, failed, denied (by a token's check), cancelled, in_progress or
    interrupted. `reason` is the actor's own words, and `message` the server's. `request` has the arguments
    that were given, and `report` the replay, the evaluation and the trial that judged the change.
    """

    id: int = 0
    time: str = ""
    actor: str
    action: str
    target: str = ""
    reason: str | None = None
    outcome: str = "in_progress"
    message: str | None = None
    backend: str | None = None
    model: str | None = None
    digest: str | None = None
    request: dict[str, Any] | None = None
    request_id: str | None = None
    report: dict[str, Any] | None = None


class AuditFilter(msgspec.Struct, frozen=True):
    before: int | None = None
    target: str | None = None
    """It also matches an entry's backend, and its model by name or by name:version."""
    actor: str | None = None
    reader: str | None = None
    patterns: Sequence[str] = ()
    """With a `reader`: only that actor's entries, and those of the backends that match."""


class AuditStore(Sqlite):
    """One per server; any thread may use it. Only denials are ever deleted: each actor's oldest."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, _SCHEMA)
        try:
            self._run("UPDATE audit SET outcome = 'interrupted' WHERE outcome = 'in_progress'")
        except OSError as error:  # The server has to start on a full disk too.
            log.error("the audit entries of interrupted changes were not marked: %s", error)

    def last_id(self) -> int:
        [(last,)] = self._run("SELECT coalesce(max(id), 0) FROM audit")
        return int(last)

    def put(self, entry: AuditEntry) -> None:
        row = (entry.id, entry.actor, entry.target, entry.backend, entry.model, entry.outcome)
        with self._transaction() as connection:
            text = msgspec.json.encode(entry).decode()
            connection.execute("REPLACE INTO audit VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, text))
            if entry.outcome == "denied":
                denials = "SELECT id FROM audit WHERE outcome = 'denied' AND actor = ? ORDER BY id DESC"
                statement = f"DELETE FROM audit WHERE id IN ({denials} LIMIT -1 OFFSET ?)"
                connection.execute(statement, (entry.actor, _DENIALS_KEPT))

    def find(self, wanted: AuditFilter, limit: int) -> list[AuditEntry]:
        """Newest first."""
        conditions = ["TRUE"]
        values: list[Any] = []
        if wanted.before:
            conditions.append("id < ?")
            values.append(wanted.before)
        if wanted.target:
            conditions.append("? IN (target, backend, model, substr(model, 1, instr(model, ':') - 1))")
            values.append(wanted.target)
        if wanted.actor:
            conditions.append("actor = ?")
            values.append(wanted.actor)
        if wanted.reader:
            visible = ["actor = ?", *("backend GLOB ?" for _ in wanted.patterns)]
            conditions.append(f"({' OR '.join(visible)})")
            values += [wanted.reader, *wanted.patterns]
        statement = (
            f"SELECT outcome, entry FROM audit WHERE {' AND '.join(conditions)} ORDER BY id DESC LIMIT ?"
        )
        return [
            msgspec.structs.replace(msgspec.json.decode(text, type=AuditEntry), outcome=outcome)
            for outcome, text in self._run(statement, *values, limit)
        ]

"""The audit trail: who changed what and why, and what was refused. It outlives what it tells of."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import msgspec
from msgspec.structs import replace

from serving.access.callers import TOKEN_PREFIX, Caller
from serving.access.rate_limit import RateLimit
from serving.errors import DENIAL_CODES, ModelbayError
from serving.schemas import Report, now
from storage.audit import AuditEntry, AuditFilter, AuditStore

_MAX_ARGUMENT_BYTES = 16 << 10
_MAX_MESSAGE_LENGTH = 4000
_MAX_NAME_LENGTH = 300
_DENIALS_A_SECOND = 1
_DENIALS_AT_ONCE = 100
_SECRET = re.compile(f"{TOKEN_PREFIX}[0-9a-f]{{32,}}|AGE-SECRET-KEY-[0-9A-Z-]+".encode())
"""A key's token, or the identity that opens sealed models."""

log = logging.getLogger("modelbay")


class AuditTrail:
    """Owned by the service, on the event loop.

    It reads and writes on the thread that stores the backends' states, so an entry is on disk before the
    change that it tells of.
    """

    def __init__(self, store: AuditStore, writer: Executor) -> None:
        self._store = store
        self._writer = writer
        self._last_id = store.last_id()
        self._denials: defaultdict[str, RateLimit] = defaultdict(
            lambda: RateLimit(_DENIALS_A_SECOND, _DENIALS_AT_ONCE)
        )

    def change(self, actor: str, action: str, **details: Any) -> "Change":
        """`details` are those of `Change.describe`. Nothing is stored until it begins or ends."""
        change = Change(self, AuditEntry(actor=actor, action=action))
        change.describe(**details)
        return change

    async def read(self, wanted: AuditFilter, reader: Caller, limit: int) -> list[AuditEntry]:
        """Newest first. A key that is limited to some backends gets their entries, and its own."""
        if reader.patterns is not None:
            wanted = replace(wanted, reader=reader.name, patterns=reader.patterns)
        return await asyncio.wrap_future(self._writer.submit(self._store.find, wanted, limit))

    async def flush(self) -> None:
        await asyncio.wrap_future(self._writer.submit(lambda: None))

    def write(self, entry: AuditEntry) -> AuditEntry:
        """Store an entry in the background, over its earlier state. A new one is given its id and time."""
        if not entry.id:
            if entry.outcome == "denied" and not self._denials[entry.actor].take():
                return entry  # A flood of them must not keep the disk busy.
            self._last_id += 1
            entry = replace(entry, id=self._last_id, time=now())
        self._writer.submit(self._store_or_log, entry)
        return entry

    def _store_or_log(self, entry: AuditEntry) -> None:
        entry = _without_secrets(entry)
        try:
            self._store.put(entry)
        except OSError as error:  # A full disk must not stop a rollback, or the prune that frees it.
            shown = msgspec.json.encode(replace(entry, report=None)).decode()
            log.error("the audit entry was not stored (%s): %s", error, shown)


class Change:
    """One entry, until its outcome is known. Owned by a request or an operation, on the event loop."""

    def __init__(self, trail: AuditTrail, entry: AuditEntry) -> None:
        self.has_operation = False
        """If so, the operation ends it, which may be long after its request was answered."""
        self._trail = trail
        self._entry = entry

    def describe(self, *, request: Mapping[str, Any] | None = None, **texts: str | None) -> None:
        """Fill in fields of the entry. The target is the backend, or else the model, unless it is given."""
        details: dict[str, Any] = dict(texts)
        for key in details.keys() & {"target", "backend", "model"}:
            details[key] = details[key] and details[key][:_MAX_NAME_LENGTH]
        if request:
            details["request"] = {key: _unless_large(value) for key, value in request.items()}
        entry = replace(self._entry, **details)
        if "target" not in details and (details.get("backend") or details.get("model")):
            entry = replace(entry, target=entry.backend or entry.model or "")
        self._entry = entry

    def begin(self) -> None:
        """Store it as in progress, so that a crash cannot leave a change without its entry."""
        self._entry = self._trail.write(self._entry)

    def end(
        self, outcome: str = "succeeded", message: str | None = None, report: Report | None = None
    ) -> None:
        entry = replace(
            self._entry,
            outcome=outcome,
            message=message and message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode(),
            report=report and msgspec.to_builtins(report),
        )
        self._entry = self._trail.write(entry)


def _unless_large(value: Any) -> Any:
    return value if len(msgspec.json.encode(value)) <= _MAX_ARGUMENT_BYTES else "[too large]"


def _without_secrets(entry: AuditEntry) -> AuditEntry:
    """One that is pasted in the wrong place would be kept for good, where every reader can see it."""
    return msgspec.json.decode(_SECRET.sub(b"[secret]", msgspec.json.encode(entry)), type=AuditEntry)


def outcome_of(error: ModelbayError) -> str:
    if error.code in DENIAL_CODES:
        return "denied"
    return "failed" if error.code == "load_failed" or (error.status or 500) >= 500 else "refused"

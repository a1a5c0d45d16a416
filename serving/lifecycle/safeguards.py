"""What a backend judges new versions by: its policy, its labelled set and its sample of recent requests."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from backends.plugins.catalog import Catalog
from serving.concurrency import run_blocking, spawn, wait_for_event
from serving.errors import ModelbayError
from serving.evaluation.sets import LabelledSet
from serving.rollout import sample_file
from serving.rollout.checks import Checks
from serving.rollout.replay_buffer import ReplayBuffer
from serving.rollout.rules import Rules, rules_for
from settings.guards import Guards
from settings.policy import Policy, PolicyChanges
from storage.database import Database
from storage.errors import Damaged
from storage.evaluations import EvaluationStore, StoredSet
from storage.samples import SampleStore

_SAVE_SECONDS = 2.0
_SAVED_BYTES_PER_SECOND = 256 << 10

log = logging.getLogger("modelbay")


@dataclass(frozen=True)
class Stores:
    """What the safeguards of all backends share."""

    database: Database
    evaluations: EvaluationStore
    samples: SampleStore
    catalog: Catalog
    default_policy: Policy


class Safeguards:
    """Owned by a backend, on the event loop. They belong to its id: no switch or rollback changes them.

    Each change is stored before it is in force. A switch that is under way keeps what it began with.
    """

    def __init__(self, backend_id: str, stores: Stores, *, is_stored: bool) -> None:
        """This reads the disk, if the backend `is_stored`, which it is only as the server starts."""
        self.sample = ReplayBuffer()
        self.labelled: LabelledSet | None = None
        self._backend_id = backend_id
        self._stores = stores
        self._keys: dict[str, Any] = {}
        """Those of the policy that were set for this backend."""
        self._write_lock = asyncio.Lock()
        self._closed = asyncio.Event()
        self._saving: asyncio.Task[None] | None = None
        self._saved_changes = 0
        if is_stored:
            self._keys = stores.database.get("policies", backend_id) or {}
            if stored := stores.database.get("evaluations", backend_id):
                self.labelled = self._labelled(msgspec.convert(stored, StoredSet))
        self.policy = stores.default_policy.overlaid(self._keys)
        if is_stored and self.policy.keep_sample and (content := stores.samples.read(backend_id)):
            self.sample.restored = sample_file.decode(content)
        elif is_stored:
            stores.samples.delete(backend_id)
        self._keep_saving()

    @property
    def are_set(self) -> bool:
        """Whether anyone has asked for more than a switch checks by default."""
        return bool(self.labelled or self.policy.model_dump(exclude={"keep_sample"}, exclude_defaults=True))

    def rules(self, guards: Guards) -> Rules:
        for key in ("min_score", "max_score_drop"):
            if getattr(guards, key) is not None and not self.labelled:
                message = (
                    f'{key} needs an evaluation set; give "{self._backend_id}" one with `modelbay evaluation`'
                )
                raise ModelbayError("invalid_input", message, key)
        if self.labelled and not guards.force:
            return rules_for(self.policy, guards, higher_is_better=self.labelled.metric.higher_is_better)
        return rules_for(self.policy, guards)

    def checks(self, rules: Rules, *, is_dry_run: bool = False) -> Checks:
        return Checks(rules, self.labelled, self.sample, is_dry_run=is_dry_run)

    async def change_policy(self, changes: PolicyChanges, *, replaces: bool) -> None:
        async with self._write_lock:
            self._refuse_if_closed()
            keys = changes.applied_to({} if replaces else self._keys)
            policy = self._stores.default_policy.overlaid(keys)
            await run_blocking(self._stores.database.put, "policies", self._backend_id, keys)
            self._keys, self.policy = keys, policy
            if not policy.keep_sample:
                self._saved_changes = -1
                await run_blocking(self._stores.samples.delete, self._backend_id)
            self._keep_saving()

    async def change_set(
        self,
        stored: StoredSet | None,
        instead_of: LabelledSet | None,
        until_unused: Callable[[], Awaitable[None]],
    ) -> None:
        """Take a set that is in the store, or none. The files of the last one go after `until_unused`."""
        async with self._write_lock:
            self._refuse_if_closed()
            if instead_of and instead_of is not self.labelled:
                raise ModelbayError("version_conflict", "the evaluation set has just been changed; try again")
            database = self._stores.database
            unused = self.labelled.stored if self.labelled else None
            if (
                stored
                and unused
                and stored.digest == unused.digest
                and await run_blocking(self._is_whole, unused)
            ):
                stored, unused = replace(stored, folder=unused.folder), stored  # It keeps its cached answers.
            if stored:
                await run_blocking(database.put, "evaluations", self._backend_id, stored)
            else:
                await run_blocking(database.delete, "evaluations", self._backend_id)
            self.labelled = self._labelled(stored) if stored else None

        async def remove(folder: str) -> None:
            await until_unused()
            await run_blocking(self._stores.evaluations.remove, folder)

        if unused and not (stored and stored.folder == unused.folder):
            spawn(remove(unused.folder))

    async def close(self, *, forget: bool) -> None:
        """Call once the backend has stopped. Saves the sample, or else deletes all that is stored."""
        self._closed.set()
        if self._saving:
            await self._saving
        if forget:
            self.sample.trim(0)  # A backend from before the server's `gc.freeze` is never collected.
            async with self._write_lock:
                await run_blocking(self._delete_all)

    def _delete_all(self) -> None:
        self._stores.database.delete("policies", self._backend_id)
        self._stores.database.delete("evaluations", self._backend_id)
        self._stores.samples.delete(self._backend_id)
        if self.labelled:
            self._stores.evaluations.remove(self.labelled.stored.folder)

    def _keep_saving(self) -> None:
        if self.policy.keep_sample and not (self._saving and not self._saving.done()):
            self._saving = spawn(self._save_samples())

    async def _save_samples(self) -> None:
        """Save the sample when it has changed: a large one less often, and any once more at the end."""
        size = 0
        while self.policy.keep_sample and not self._closed.is_set():
            await wait_for_event(self._closed, _SAVE_SECONDS + size / _SAVED_BYTES_PER_SECOND)
            async with self._write_lock:
                if self.policy.keep_sample and self.sample.changes != self._saved_changes:
                    self._saved_changes = self.sample.changes
                    content = await run_blocking(sample_file.encode, self.sample.requests())
                    size = len(content)
                    try:
                        await run_blocking(self._stores.samples.write, self._backend_id, content)
                    except OSError as error:
                        log.error("the sample was not stored: %s", error, extra={"backend": self._backend_id})

    def _is_whole(self, stored: StoredSet) -> bool:
        try:
            self._stores.evaluations.open_rows(stored).close()
        except Damaged:
            return False
        return True

    def _labelled(self, stored: StoredSet) -> LabelledSet:
        return LabelledSet(stored, self._stores.evaluations, self._stores.catalog)

    def _refuse_if_closed(self) -> None:
        if self._closed.is_set():
            raise ModelbayError("backend_not_found", f'the backend "{self._backend_id}" has been stopped')

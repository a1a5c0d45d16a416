"""Keep all workers together within `memory_budget`. `admission` decides; this measures, queues and acts."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from serving.errors import ModelbayError
from serving.lifecycle.memory import refusals
from serving.lifecycle.memory.admission import (
    Allocation,
    AllocationState,
    Need,
    Verdict,
    choose_victims,
    competing,
    decide,
    total,
)
from serving.lifecycle.memory.footprints import Footprint, Footprints
from serving.lifecycle.memory.reservation import Reservation
from serving.pool.pool import Pool, PoolState
from serving.revisions import History

_REVIEW_INTERVAL = 0.5
_REVIEW_INTERVAL_WHEN_SHORT = 0.05
_MIN_IDLE_SECONDS = 0.1  # The gap between one client's requests is not idleness.
_SECONDS_BEFORE_PREEMPTING = 1.0  # How long a load waits for an idle backend before it takes a busy one.
_MAX_TIME_SLICE = 5.0
_LONG_REQUEST_SECONDS = 5.0


class ControllerView(Protocol):
    """What the budget sees of a backend's controller."""

    history: History
    active: Pool
    is_evicted: bool
    """Whether it has been told to sleep, and has not begun to."""

    @property
    def may_sleep(self) -> bool: ...

    @property
    def is_changing(self) -> bool: ...

    def current_pools(self) -> list[Pool]:
        """The active one, and a trial's other one."""

    def evict(self) -> None: ...


@dataclass
class _BackendUsage:
    """One backend's part of the budget."""

    controller: ControllerView
    reservations: list[Reservation] = field(default_factory=list)
    kept: int = 0
    """Bytes that stay its own until it serves again, so that it can go back to what it has unloaded."""


@dataclass(eq=False)
class _PendingLoad:
    """A load that waits for room."""

    controller: ControllerView
    pool: Pool
    need: Need
    footprint: Footprint
    workers: int
    is_wake: bool
    decided: asyncio.Future[Reservation]
    began: float = field(default_factory=time.monotonic)
    victims: set[str] = field(default_factory=set)
    """Those with long requests that sleep for it. If they could pass it, they would take the room back."""

    @property
    def timeout(self) -> float:
        return self.pool.settings.timeout if self.is_wake else self.pool.settings.load_timeout

    @property
    def has_expired(self) -> bool:
        """A wake waits for as long as any request does."""
        if self.is_wake and self.pool.queue.request_count:
            return False
        return time.monotonic() - self.began > self.timeout


class MemoryBudget:
    """Owned by the service, on the event loop. Controllers ask it before each load.

    Nothing is ever given back by hand: a pool counts until it has closed, however that comes about.
    """

    def __init__(self, limit: int, footprints: Footprints) -> None:
        self.limit = limit
        self._footprints = footprints
        self._loop = asyncio.get_running_loop()
        self._usages: dict[str, _BackendUsage] = {}
        self._pending: list[_PendingLoad] = []
        """Oldest first."""
        self._short_since: float | None = None
        self._next_review: asyncio.Handle | None = None

    def used(self) -> int:
        """The bytes that workers have, or that are reserved for them."""
        return total(self._measure())

    async def reserve(
        self,
        controller: ControllerView,
        pool: Pool,
        workers: int,
        *,
        replaces: bool = False,
        overcommit: bool = False,
    ) -> int:
        """Wait for room to load a pool, or raise `NoRoom`. Returns how many of the workers it may start.

        With `replaces`, the backend's other pools will be unloaded first. `overcommit` is for going back to
        a version that was running: it has room at once, and others sleep afterwards if they must.
        """
        if reservation := self._reservation_of(pool):
            return reservation.workers
        load = self._pending_load(controller, pool, workers, replaces=replaces)
        if overcommit:
            return self._admit(load, load.need.required).workers
        self._pending.append(load)
        self.review_soon()
        return (await load.decided).workers

    def raise_if_cannot_fit(self, controller: ControllerView, pool: Pool) -> None:
        """Raise `NoRoom` if `reserve` would do so at once."""
        need = self._pending_load(controller, pool, 1, replaces=False).need
        self._raise_if_refused(pool, need, self._measure())

    def accept(self, pool: Pool, *, overcommit: bool = False) -> None:
        """Count a loaded pool by what it really has. Raises `NoRoom` if no sleeping could make that fit."""
        reservation = self._reservation_of(pool)
        assert reservation
        size = reservation.measure()
        assert reservation.footprint
        self._footprints.record(pool.revision, reservation.footprint)
        self.review_soon()
        if not overcommit:
            allocations = [
                allocation for allocation in self._measure() if allocation.backend != pool.backend_id
            ]
            own = [other for other in self._usages[pool.backend_id].reservations if other.pool is not pool]
            allocations += [
                Allocation(pool.backend_id, other.size, AllocationState.PINNED) for other in own if other.size
            ]
            self._raise_if_refused(pool, Need(pool.backend_id, size, size), allocations)
        reservation.is_accepted = True

    def keeps_room_for(self, backend_id: str) -> bool:
        """Whether the backend has unloaded a running version for an operation, and does not serve yet."""
        usage = self._usages.get(backend_id)
        return bool(usage and usage.kept)

    def spare_workers(self, pool: Pool) -> int:
        """How many more workers a serving pool has room for. Nobody sleeps or waits for those."""
        free = self.limit - self.used()
        reservation = self._reservation_of(pool)
        if self._pending or not (reservation and reservation.footprint):
            return 0
        return max(0, free // reservation.footprint.peak)

    def review_soon(self) -> None:
        """Call when room may have come free, or a load may have been called off."""
        if self._next_review:
            self._next_review.cancel()
        self._next_review = self._loop.call_soon(self._review)

    # Pending loads

    def _pending_load(
        self, controller: ControllerView, pool: Pool, workers: int, *, replaces: bool
    ) -> _PendingLoad:
        footprint = self._footprints.estimate(pool.revision, controller.history[-1])
        need = Need(
            pool.backend_id,
            required=pool.settings.worker_range.initial * footprint.loaded,
            wanted=workers * max(footprint.loaded, footprint.peak),
            replaces=replaces or self.keeps_room_for(pool.backend_id),
        )
        is_wake = controller.may_sleep and not controller.is_changing
        return _PendingLoad(controller, pool, need, footprint, workers, is_wake, self._loop.create_future())

    def _review(self) -> None:
        """Decide the pending loads, in their order, and put backends to sleep for the next."""
        if self._next_review:
            self._next_review.cancel()
        # First, so that a bug below does not leave loads waiting for ever.
        self._next_review = self._loop.call_later(_REVIEW_INTERVAL, self._review)
        allocations = self._measure()
        shortfall = None
        waiting = {load.pool.backend_id for load in self._pending}
        held_back: set[str] = set()
        for load in list(self._pending):
            decision = decide(self.limit, load.need, allocations, waiting)
            is_next = shortfall is None and load.pool.backend_id not in held_back
            if load.pool.fault:  # It was called off.
                self._reject(load, ModelbayError("load_failed", load.pool.fault))
            elif decision.verdict is Verdict.REFUSE:
                self._reject(load, self._refusal(load.pool, load.need, decision.obstacles))
            elif decision.verdict is Verdict.ADMIT and is_next:
                self._pending.remove(load)
                self._short_since = None
                load.decided.set_result(self._admit(load, decision.size))
                allocations = self._allocations()
            elif load.has_expired:
                error = refusals.timed_out(self.limit, load.need, total(allocations), load.timeout)
                self._reject(load, error)
            elif decision.verdict is Verdict.WAIT and is_next:
                shortfall = decision.size + total(competing(load.need, allocations)) - self.limit
            elif decision.verdict is Verdict.DRAIN and is_next:
                load.victims.update(decision.victims)
                self._evict(decision.victims)
                allocations = self._allocations()

            if load.decided.done():
                waiting.discard(load.pool.backend_id)
            elif decision.verdict is not Verdict.DEFER:  # That may be for an operation of one of them.
                held_back |= load.victims
        self._free(max(shortfall or 0, total(allocations) - self.limit), allocations)

        if self._pending or self._short_since is not None:
            self._next_review.cancel()
            self._next_review = self._loop.call_later(_REVIEW_INTERVAL_WHEN_SHORT, self._review)
        elif not self._usages:
            self._next_review.cancel()

    def _admit(self, load: _PendingLoad, size: int) -> Reservation:
        initial = load.pool.settings.worker_range.initial
        workers = min(load.workers, max(initial, size // load.footprint.peak))
        reservation = Reservation(load.pool, workers, min(size, workers * load.footprint.peak))
        usage = self._usages.setdefault(load.pool.backend_id, _BackendUsage(load.controller))
        usage.controller = load.controller  # The id may have been stopped and started since the last review.
        if load.need.replaces:
            held = sum(other.size for other in usage.reservations)
            usage.kept = max(usage.kept, held, reservation.size)
        usage.reservations.append(reservation)
        self.review_soon()
        return reservation

    def _reject(self, load: _PendingLoad, error: ModelbayError) -> None:
        self._pending.remove(load)
        load.decided.set_exception(error)

    def _free(self, shortfall: int, allocations: list[Allocation]) -> None:
        if shortfall <= 0:
            self._short_since = None
            return
        now = time.monotonic()
        self._short_since = self._short_since or now
        may_preempt = now - self._short_since >= _SECONDS_BEFORE_PREEMPTING
        self._evict(choose_victims(shortfall, allocations, may_preempt=may_preempt))

    def _evict(self, backend_ids: Iterable[str]) -> None:
        for backend_id in backend_ids:
            self._usages[backend_id].controller.evict()

    def _raise_if_refused(self, pool: Pool, need: Need, allocations: list[Allocation]) -> None:
        decision = decide(self.limit, need, allocations)
        if decision.verdict is Verdict.REFUSE:
            raise self._refusal(pool, need, decision.obstacles)

    def _refusal(self, pool: Pool, need: Need, obstacles: tuple[Allocation, ...]) -> refusals.NoRoom:
        is_guess = not self._footprints.measured(pool.revision)
        return refusals.refusal(self.limit, need, obstacles, is_guess=is_guess)

    # Who holds what

    def _reservation_of(self, pool: Pool) -> Reservation | None:
        usage = self._usages.get(pool.backend_id)
        reservations = usage.reservations if usage else []
        return next((reservation for reservation in reservations if reservation.pool is pool), None)

    def _measure(self) -> list[Allocation]:
        """Read every worker's memory, and forget the pools that have closed."""
        for backend_id, usage in list(self._usages.items()):
            for reservation in list(usage.reservations):
                before = reservation.footprint
                reservation.update()
                if reservation.footprint and reservation.footprint is not before:
                    self._footprints.record(reservation.pool.revision, reservation.footprint)
                if reservation.pool.state is PoolState.CLOSED:
                    usage.reservations.remove(reservation)
            if not usage.controller.is_changing or (
                usage.reservations and usage.reservations[-1].pool.serving
            ):
                usage.kept = 0
            if not (usage.reservations or usage.kept):
                del self._usages[backend_id]
        return self._allocations()

    def _allocations(self) -> list[Allocation]:
        allocations = []
        for backend_id, usage in self._usages.items():
            controller = usage.controller
            size = sum(reservation.size for reservation in usage.reservations)
            if usage.kept:  # The new workers do not start before the old ones have gone.
                size = max([usage.kept, *(reservation.size for reservation in usage.reservations)])
            pinned = 0 if controller.may_sleep else _pinned_size(usage)
            allocations.append(Allocation(backend_id, pinned, AllocationState.PINNED))
            last_used = controller.active.queue.last_used_at
            allocations.append(
                Allocation(backend_id, size - pinned, _state_of(usage), last_used, _has_long_request(usage))
            )
        return [allocation for allocation in allocations if allocation.size > 0]


def _pinned_size(usage: _BackendUsage) -> int:
    current = usage.controller.current_pools()
    return sum(
        reservation.size
        for reservation in usage.reservations
        if reservation.is_accepted
        and reservation.pool in current
        and reservation.pool.state in (PoolState.LOADED, PoolState.SERVING)
    )


def _state_of(usage: _BackendUsage) -> AllocationState:
    """Of the part that is not pinned."""
    controller, active = usage.controller, usage.controller.active
    if controller.is_changing or not controller.may_sleep:
        return AllocationState.CHANGING
    pools = [reservation.pool for reservation in usage.reservations]
    if controller.is_evicted or active not in pools or active.fault:
        has_requests = any(pool.queue.request_count for pool in pools)
        return AllocationState.DRAINING if has_requests else AllocationState.UNLOADING
    if not active.serving or active.queue.has_early_requests:
        return AllocationState.WAKING
    if active.queue.idle_seconds >= _MIN_IDLE_SECONDS:
        return AllocationState.IDLE
    # It serves for as long as it took to load. Or two busy backends would answer one request for each load.
    load_seconds = active.queue.opened_at - usage.reservations[pools.index(active)].made_at
    time_slice = min(max(load_seconds, _MIN_IDLE_SECONDS), _MAX_TIME_SLICE)
    is_in_slice = time.monotonic() - active.queue.opened_at < time_slice
    return AllocationState.WAKING if is_in_slice else AllocationState.BUSY


def _has_long_request(usage: _BackendUsage) -> bool:
    ages = (reservation.pool.queue.oldest_age() for reservation in usage.reservations)
    return any(age >= _LONG_REQUEST_SECONDS for age in ages)

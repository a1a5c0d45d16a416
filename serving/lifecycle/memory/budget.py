"""Keep all workers together within `memory_budget`. `admission` decides; this measures, queues and acts."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Protocol

from serving.errors import ModelbayError
from serving.lifecycle.memory import refusals
from serving.lifecycle.memory.admission import (
    Holding,
    Need,
    Standing,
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
_SECONDS_BEFORE_INTERRUPTING = 1.0  # How long a load waits for an idle backend before it takes a busy one.


class Tenant(Protocol):
    """What the budget sees of a backend's controller."""

    history: History
    active: Pool
    is_evicted: bool
    """Whether it has been told to sleep, and has not begun to."""

    @property
    def may_sleep(self) -> bool: ...

    @property
    def is_changing(self) -> bool: ...

    def lasting_pools(self) -> list[Pool]:
        """The active one, and a trial's other one."""

    def evict(self) -> None: ...


@dataclass
class _Account:
    """One backend's part of the budget."""

    tenant: Tenant
    reservations: list[Reservation] = field(default_factory=list)
    kept: int = 0
    """Bytes that stay its own until it serves again, so that it can go back to what it has unloaded."""


@dataclass(eq=False)
class _Claim:
    """A load that waits for room."""

    tenant: Tenant
    pool: Pool
    need: Need
    footprint: Footprint
    workers: int
    is_wake: bool
    decided: asyncio.Future[Reservation]
    began: float = field(default_factory=time.monotonic)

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
        self._accounts: dict[str, _Account] = {}
        self._claims: list[_Claim] = []
        """Oldest first."""
        self._short_since: float | None = None
        self._next_review: asyncio.Handle | None = None

    def used(self) -> int:
        """The bytes that workers have, or that are reserved for them."""
        return total(self._measure())

    async def reserve(
        self, tenant: Tenant, pool: Pool, workers: int, *, replaces: bool = False, is_owed: bool = False
    ) -> int:
        """Wait for room to load a pool, or raise `NoRoom`. Returns how many of the workers it may start.

        With `replaces`, the backend's other pools will be unloaded first. A load that `is_owed` room goes
        back to a version that was running. It gets that at once, and others sleep afterwards if they must.
        """
        if reservation := self._reservation_of(pool):
            return reservation.workers
        claim = self._claim(tenant, pool, workers, replaces=replaces)
        if is_owed:
            return self._admit(claim, claim.need.required).workers
        self._claims.append(claim)
        self._review()
        return (await claim.decided).workers

    def raise_if_hopeless(self, tenant: Tenant, pool: Pool) -> None:
        """Raise `NoRoom` if `reserve` would do so at once."""
        need = self._claim(tenant, pool, 1, replaces=False).need
        self._raise_if_refused(pool, need, self._measure())

    def accept(self, pool: Pool, *, is_owed: bool = False) -> None:
        """Count a loaded pool by what it really has. Raises `NoRoom` if no sleeping could make that fit."""
        reservation = self._reservation_of(pool)
        assert reservation
        size = reservation.measure()
        assert reservation.footprint
        self._footprints.record(pool.revision, reservation.footprint)
        self.review_soon()
        if not is_owed:
            holdings = [holding for holding in self._measure() if holding.backend != pool.backend_id]
            own = [other for other in self._accounts[pool.backend_id].reservations if other.pool is not pool]
            holdings += [Holding(pool.backend_id, other.size, Standing.FIXED) for other in own if other.size]
            self._raise_if_refused(pool, Need(pool.backend_id, size, size), holdings)
        reservation.is_accepted = True

    def keeps_room_for(self, backend_id: str) -> bool:
        """Whether the backend has unloaded a running version for an operation, and does not serve yet."""
        account = self._accounts.get(backend_id)
        return bool(account and account.kept)

    def spare_workers(self, pool: Pool) -> int:
        """How many more workers a serving pool has room for. Nobody sleeps or waits for those."""
        free = self.limit - self.used()
        reservation = self._reservation_of(pool)
        if self._claims or not (reservation and reservation.footprint):
            return 0
        return max(0, free // reservation.footprint.peak)

    def review_soon(self) -> None:
        """Call when room may have come free, or a load may have been called off."""
        if self._next_review:
            self._next_review.cancel()
        self._next_review = self._loop.call_soon(self._review)

    # Claims

    def _claim(self, tenant: Tenant, pool: Pool, workers: int, *, replaces: bool) -> _Claim:
        footprint = self._footprints.estimate(pool.revision, tenant.history[-1])
        need = Need(
            pool.backend_id,
            required=pool.settings.worker_range.initial * footprint.loaded,
            wanted=workers * max(footprint.loaded, footprint.peak),
            replaces=replaces or self.keeps_room_for(pool.backend_id),
        )
        is_wake = tenant.may_sleep and not tenant.is_changing
        return _Claim(tenant, pool, need, footprint, workers, is_wake, self._loop.create_future())

    def _review(self) -> None:
        """Settle the claims that can be settled, in their order, and put backends to sleep for the next."""
        if self._next_review:
            self._next_review.cancel()
        # First, so that a bug below does not leave loads waiting for ever.
        self._next_review = self._loop.call_later(_REVIEW_INTERVAL, self._review)
        holdings = self._measure()
        shortfall = None
        for claim in list(self._claims):
            waiting = {other.pool.backend_id for other in self._claims}
            decision = decide(self.limit, claim.need, holdings, waiting)
            if claim.pool.fault:  # It was called off.
                self._turn_away(claim, ModelbayError("load_failed", claim.pool.fault))
            elif decision.verdict is Verdict.REFUSE:
                self._turn_away(claim, self._refusal(claim.pool, claim.need, decision.obstacles))
            elif decision.verdict is Verdict.ADMIT and shortfall is None:
                self._claims.remove(claim)
                self._short_since = None
                claim.decided.set_result(self._admit(claim, decision.size))
                holdings = self._holdings()
            elif claim.has_expired:
                error = refusals.timed_out(self.limit, claim.need, total(holdings), claim.timeout)
                self._turn_away(claim, error)
            elif decision.verdict is Verdict.WAIT and shortfall is None:
                shortfall = decision.size + total(competing(claim.need, holdings)) - self.limit
        self._free(max(shortfall or 0, total(holdings) - self.limit), holdings)

        if self._claims or self._short_since is not None:
            self._next_review.cancel()
            self._next_review = self._loop.call_later(_REVIEW_INTERVAL_WHEN_SHORT, self._review)
        elif not self._accounts:
            self._next_review.cancel()

    def _admit(self, claim: _Claim, size: int) -> Reservation:
        initial = claim.pool.settings.worker_range.initial
        workers = min(claim.workers, max(initial, size // claim.footprint.peak))
        reservation = Reservation(claim.pool, workers, min(size, workers * claim.footprint.peak))
        account = self._accounts.setdefault(claim.pool.backend_id, _Account(claim.tenant))
        account.tenant = claim.tenant  # The id may have been stopped and started since the last review.
        if claim.need.replaces:
            held = sum(other.size for other in account.reservations)
            account.kept = max(account.kept, held, reservation.size)
        account.reservations.append(reservation)
        self.review_soon()
        return reservation

    def _turn_away(self, claim: _Claim, error: ModelbayError) -> None:
        self._claims.remove(claim)
        claim.decided.set_exception(error)

    def _free(self, shortfall: int, holdings: list[Holding]) -> None:
        if shortfall <= 0:
            self._short_since = None
            return
        now = time.monotonic()
        self._short_since = self._short_since or now
        may_interrupt = now - self._short_since >= _SECONDS_BEFORE_INTERRUPTING
        for backend_id in choose_victims(shortfall, holdings, may_interrupt=may_interrupt):
            self._accounts[backend_id].tenant.evict()

    def _raise_if_refused(self, pool: Pool, need: Need, holdings: list[Holding]) -> None:
        decision = decide(self.limit, need, holdings)
        if decision.verdict is Verdict.REFUSE:
            raise self._refusal(pool, need, decision.obstacles)

    def _refusal(self, pool: Pool, need: Need, obstacles: tuple[Holding, ...]) -> refusals.NoRoom:
        is_guess = not self._footprints.measured(pool.revision)
        return refusals.refusal(self.limit, need, obstacles, is_guess=is_guess)

    # Who holds what

    def _reservation_of(self, pool: Pool) -> Reservation | None:
        account = self._accounts.get(pool.backend_id)
        reservations = account.reservations if account else []
        return next((reservation for reservation in reservations if reservation.pool is pool), None)

    def _measure(self) -> list[Holding]:
        """Read every worker's memory, and forget the pools that have closed."""
        for backend_id, account in list(self._accounts.items()):
            for reservation in list(account.reservations):
                before = reservation.footprint
                reservation.update()
                if reservation.footprint and reservation.footprint is not before:
                    self._footprints.record(reservation.pool.revision, reservation.footprint)
                if reservation.pool.state is PoolState.CLOSED:
                    account.reservations.remove(reservation)
            if not account.tenant.is_changing or (
                account.reservations and account.reservations[-1].pool.serving
            ):
                account.kept = 0
            if not (account.reservations or account.kept):
                del self._accounts[backend_id]
        return self._holdings()

    def _holdings(self) -> list[Holding]:
        holdings = []
        for backend_id, account in self._accounts.items():
            tenant = account.tenant
            size = sum(reservation.size for reservation in account.reservations)
            if account.kept:  # The new workers do not start before the old ones have gone.
                size = max([account.kept, *(reservation.size for reservation in account.reservations)])
            fixed = 0 if tenant.may_sleep else _lasting_size(account)
            holdings.append(Holding(backend_id, fixed, Standing.FIXED))
            holdings.append(
                Holding(backend_id, size - fixed, _standing(account), tenant.active.queue.last_used_at)
            )
        return [holding for holding in holdings if holding.size > 0]


def _lasting_size(account: _Account) -> int:
    lasting = account.tenant.lasting_pools()
    return sum(
        reservation.size
        for reservation in account.reservations
        if reservation.is_accepted
        and reservation.pool in lasting
        and reservation.pool.state in (PoolState.LOADED, PoolState.SERVING)
    )


def _standing(account: _Account) -> Standing:
    """Of the part that is not fixed."""
    tenant, active = account.tenant, account.tenant.active
    if tenant.is_changing or not tenant.may_sleep:
        return Standing.CHANGING
    pools = [reservation.pool for reservation in account.reservations]
    if tenant.is_evicted or active not in pools or active.fault:
        return Standing.DRAINING if any(pool.queue.request_count for pool in pools) else Standing.LEAVING
    has_just_opened = time.monotonic() - active.queue.opened_at < _MIN_IDLE_SECONDS
    if not active.serving or has_just_opened or active.queue.has_early_requests:
        return Standing.WAKING
    return Standing.IDLE if active.queue.idle_seconds >= _MIN_IDLE_SECONDS else Standing.BUSY

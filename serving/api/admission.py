"""Bound the requests and bytes that the server holds, so that no backend can use up the share of another."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from serving.errors import ModelbayError

_ALWAYS_READ_BYTES = 64 << 10  # The connection has buffered this much anyway.
_BATCH_DIVISOR = 4


@dataclass(slots=True, eq=False)
class Holdings:
    """What some requests hold. Their permits keep it up to date."""

    permits: int = 0
    requests: int = 0
    """The permits that have been admitted. The others are still reading their bodies."""
    bytes: int = 0


class Limiter:
    """The rules for `max_requests` and `max_queue_size`. Owned by the app, on the event loop.

    Half of each limit is reserved, in equal parts for each backend, and the other half is shared. A backend's
    only request is always let in, so that a large one is not starved by traffic elsewhere.
    """

    def __init__(
        self, max_requests: int, max_bytes: int, max_request_bytes: int, backends: Collection[str]
    ) -> None:
        self.total = Holdings()
        self.by_backend: defaultdict[str | None, Holdings] = defaultdict(Holdings)
        """Under None are the requests whose bodies have yet to name their backend."""
        self.shared_requests = max_requests // 2
        self.shared_bytes = max_bytes // 2
        """While the total is below these, nothing needs to be checked."""
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._max_request_bytes = max_request_bytes
        self._backends = backends

    @cached_property
    def for_batches(self) -> "Limiter":
        """Batches have smaller limits of their own, as they may wait long and must take no client's room."""
        max_requests, max_bytes = self._max_requests // _BATCH_DIVISOR, self._max_bytes // _BATCH_DIVISOR
        return Limiter(max_requests, max_bytes, self._max_request_bytes, self._backends)

    def check_request(self, own: Holdings) -> None:
        """Raise unless a backend may have one more request."""
        others = [holdings.requests for holdings in self._other_backends(own)]
        if own.requests and not _fits(self._max_requests, self.total.requests + 1, own.requests + 1, others):
            raise _full(f"max_requests ({self._max_requests})")

    def check_bytes(self, own: Holdings, size: int, held_by_request: int) -> None:
        """Raise unless a request may hold `size` more bytes."""
        if held_by_request + size > self._max_request_bytes:
            message = (
                f"the request and its answer need more than the {self._max_request_bytes:,} bytes that one "
                "may hold; send fewer inputs at once, or raise max_queue_size"
            )
            raise ModelbayError("too_large", message)
        total = self.total.bytes + size
        if own is self.by_backend[None]:  # It may turn out to be for any backend.
            if own.permits > 1 and total > self._max_bytes and held_by_request + size > _ALWAYS_READ_BYTES:
                message = f"the server is at its max_queue_size ({self._max_bytes:,} bytes); try again soon"
                raise ModelbayError("queue_full", message)
            return
        others = [holdings.bytes for holdings in self._other_backends(own)]
        if own.permits > 1 and not _fits(self._max_bytes, total, own.bytes + size, others):
            raise _full(f"max_queue_size ({self._max_bytes:,} bytes)")

    def _other_backends(self, own: Holdings) -> list[Holdings]:
        return [holdings for id in self._backends if (holdings := self.by_backend[id]) is not own]


def _fits(limit: int, total: int, own: int, others: list[int]) -> bool:
    """Whether a backend may hold `own`: within its reserve, or without touching the others' reserves."""
    reserve = limit // (2 * (len(others) + 1))
    unused_reserves = sum(max(0, reserve - used) for used in others)
    return own <= reserve or total + unused_reserves <= limit


def _full(limit: str) -> ModelbayError:
    return ModelbayError("queue_full", f"this backend has used its share of {limit}; try again soon")


class Permit:
    """One request's part of the limits, from its first byte until its answer has been sent.

    It is also the request's `Budget`. Only the event loop may use it.
    """

    __slots__ = ("_bytes", "_holdings", "_is_admitted", "_limiter")

    def __init__(self, limiter: Limiter, backend_id: str | None) -> None:
        self._limiter = limiter
        self._holdings = limiter.by_backend[backend_id]
        self._holdings.permits += 1
        self._is_admitted = False
        self._bytes = 0

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._bytes

    def charge(self, size: int) -> None:
        """Count bytes that have come or been made. Raises `queue_full` or `too_large`."""
        limiter = self._limiter
        if limiter.total.bytes + size > limiter.shared_bytes:
            limiter.check_bytes(self._holdings, size, self._bytes)
        limiter.total.bytes += size
        self._holdings.bytes += size
        self._bytes += size

    def refund(self, size: int) -> None:
        self._limiter.total.bytes -= size
        self._holdings.bytes -= size
        self._bytes -= size

    def admit(self, backend_id: str) -> None:
        """Count the request itself, once its body is whole. Raises `queue_full`."""
        limiter = self._limiter
        holdings = limiter.by_backend[backend_id]
        if holdings is not self._holdings:
            size = self._bytes
            self.release()
            self._holdings = holdings
            holdings.permits += 1
            self.charge(size)
        if not self._is_admitted:
            if limiter.total.requests >= limiter.shared_requests:
                limiter.check_request(holdings)
            limiter.total.requests += 1
            holdings.requests += 1
            self._is_admitted = True

    def release(self) -> None:
        """Give everything back. The permit is of no use afterwards, unless `admit` is moving it."""
        total, holdings = self._limiter.total, self._holdings
        total.bytes -= self._bytes
        holdings.bytes -= self._bytes
        holdings.permits -= 1
        self._bytes = 0
        if self._is_admitted:
            total.requests -= 1
            holdings.requests -= 1
            self._is_admitted = False

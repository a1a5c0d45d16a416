"""Bound the requests and bytes that the server holds, so that no backend can use up the share of another."""

from collections.abc import Sized

from serving.errors import ModelbayError

_ALWAYS_READ_BYTES = 64 << 10  # The connection has buffered this much anyway.


class _Account:
    """What the requests of one backend hold."""

    def __init__(self) -> None:
        self.permits = 0
        self.requests = 0
        """The permits that have been admitted. The others are still reading their bodies."""
        self.bytes = 0


class Limiter:
    """Enforces `max_requests` and `max_queue_size`, through permits. Owned by the app, on the event loop.

    Half of each limit is reserved, in equal parts for each backend, and the other half is shared. A backend's
    only request is always let in, so that a large one is not starved by traffic elsewhere.
    """

    def __init__(self, max_requests: int, max_bytes: int, max_request_bytes: int, backends: Sized) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._max_request_bytes = max_request_bytes
        self._backends = backends
        self._accounts: dict[str | None, _Account] = {}
        self._requests = 0
        self._bytes = 0

    def open(self, backend_id: str | None) -> _Account:
        account = self._accounts.get(backend_id)
        if not account:
            account = self._accounts[backend_id] = _Account()
        account.permits += 1
        return account

    def close(self, backend_id: str | None, account: _Account, requests: int, size: int) -> None:
        account.permits -= 1
        account.requests -= requests
        account.bytes -= size
        self._requests -= requests
        self._bytes -= size
        if not account.permits:
            del self._accounts[backend_id]

    def add_request(self, account: _Account) -> None:
        total = self._requests + 1
        if total > self._max_requests // 2 and account.requests:
            others = [each.requests for each in self._other_backends(account)]
            if not self._fits(self._max_requests, total, account.requests + 1, others):
                raise _full(f"max_requests ({self._max_requests})")
        account.requests += 1
        self._requests = total

    def add_bytes(self, account: _Account, size: int, held_by_request: int) -> None:
        if held_by_request + size > self._max_request_bytes:
            message = (
                f"the request and its answer need more than the {self._max_request_bytes:,} bytes that one "
                "may hold; send fewer inputs at once, or raise max_queue_size"
            )
            raise ModelbayError("too_large", message)
        total = self._bytes + size
        if total > self._max_bytes // 2 and account.permits > 1:
            if account is self._accounts.get(None):  # It may turn out to be for any backend.
                fits = total <= self._max_bytes or held_by_request + size <= _ALWAYS_READ_BYTES
            else:
                others = [each.bytes for each in self._other_backends(account)]
                fits = self._fits(self._max_bytes, total, account.bytes + size, others)
            if not fits:
                raise _full(f"max_queue_size ({self._max_bytes:,} bytes)")
        account.bytes += size
        self._bytes = total

    def remove_bytes(self, account: _Account, size: int) -> None:
        account.bytes -= size
        self._bytes -= size

    def _other_backends(self, account: _Account) -> list[_Account]:
        return [each for id, each in self._accounts.items() if id is not None and each is not account]

    def _fits(self, limit: int, total: int, own: int, others: list[int]) -> bool:
        """Whether a backend may hold `own`: within its reserve, or without touching the others' reserves."""
        count = max(len(self._backends), len(others) + 1)
        reserve = limit // (2 * count)
        unused_reserves = (count - 1) * reserve - sum(min(used, reserve) for used in others)
        return own <= reserve or total + unused_reserves <= limit


class Permit:
    """One request's part of the limits, from its first byte until its answer has been sent.

    It is also the request's `Budget`. Only the event loop may use it.
    """

    def __init__(self, limiter: Limiter, backend_id: str | None) -> None:
        """Without `backend_id`, the body has yet to say which backend it is for."""
        self._limiter = limiter
        self._backend_id = backend_id
        self._account = limiter.open(backend_id)
        self._requests = 0
        self._bytes = 0

    def charge(self, size: int) -> None:
        """Count bytes that have come or been made. Raises `queue_full` or `too_large`."""
        self._limiter.add_bytes(self._account, size, self._bytes)
        self._bytes += size

    def refund(self, size: int) -> None:
        self._limiter.remove_bytes(self._account, size)
        self._bytes -= size

    def admit(self, backend_id: str) -> None:
        """Count the request itself, once its body is whole. Raises `queue_full`."""
        if backend_id != self._backend_id:
            size = self._bytes
            self.release()
            self._backend_id = backend_id
            self._account = self._limiter.open(backend_id)
            self.charge(size)
        if not self._requests:
            self._limiter.add_request(self._account)
            self._requests = 1

    def release(self) -> None:
        """Call once, when the request is over."""
        self._limiter.close(self._backend_id, self._account, self._requests, self._bytes)
        self._requests = self._bytes = 0


def _full(limit: str) -> ModelbayError:
    return ModelbayError("queue_full", f"this backend has used its share of {limit}; try again soon")

"""The tokens that a server accepts: its named keys, and the two in its settings. Only hashes are stored."""

import asyncio
import hashlib
import math
import secrets
from dataclasses import dataclass

import msgspec

from serving import schemas
from serving.access.callers import TOKEN_PREFIX, Caller
from serving.access.rate_limit import RateLimit
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from settings.keys import KeySettings
from settings.server import ServerSettings
from storage.database import Database

_MAX_KEYS = 10_000


class _StoredKey(msgspec.Struct):
    """Part of the storage format. A token has 256 random bits, so a slow hash would add nothing."""

    key: schemas.Key
    sha256: str


class RateLimited(ModelbayError):
    def __init__(self, name: str, limit: RateLimit) -> None:
        self.retry_after = max(1, math.ceil(limit.seconds_to_wait))
        message = (
            f'the key "{name}" is limited to {limit.rate:g} request(s) a second; '
            f"try again in {self.retry_after} s"
        )
        super().__init__("rate_limited", message)


@dataclass(frozen=True, slots=True)
class Credential:
    """What one token stands for."""

    caller: Caller
    limit: RateLimit | None = None

    def count_request(self) -> None:
        if self.limit and not self.limit.take():
            raise RateLimited(self.caller.name, self.limit)


class Keys:
    """Owned by the service, on the event loop. A change is stored before it is in force."""

    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self._database = database
        self._write_lock = asyncio.Lock()
        self._stored: dict[str, _StoredKey] = {}
        self._by_hash: dict[bytes, Credential] = {}
        self._by_header: dict[bytes, Credential] = {}
        """A cache in memory of the tokens in use, as hashing at each request would slow a quick model."""
        for stored in database.all("keys").values():
            self._accept(msgspec.convert(stored, _StoredKey))
        if settings.predict_token:
            self._by_hash[_hash(settings.predict_token.encode())] = Credential(Caller("predict", "predict"))
        self.are_required = settings.admin_token_hash is not None
        """Without an admin token, every route is open."""
        if settings.admin_token_hash:
            self._by_hash[settings.admin_token_hash] = Credential(Caller("admin", "admin"))

    def authenticate(self, authorization: bytes) -> Credential:
        """Check an `Authorization` header. Lookups are by hash, so timing reveals nothing of a token."""
        if credential := self._by_header.get(authorization):
            return credential
        scheme, _, offered = authorization.strip().partition(b" ")
        token = offered.strip() if scheme.lower() == b"bearer" else b""
        if not (credential := self._by_hash.get(_hash(token))):
            problem = "the token is wrong, or has been revoked" if token else "a token is needed"
            message = f"{problem}; send `Authorization: Bearer TOKEN`, or set MODELBAY_TOKEN"
            raise ModelbayError("unauthorized", message)
        # Only the canonical header is cached, so a key has one entry. Admin tokens are never cached.
        if authorization == b"Bearer " + token and not credential.caller.has_role("admin"):
            self._by_header[authorization] = credential
        return credential

    def all(self) -> list[schemas.Key]:
        return [stored.key for _, stored in sorted(self._stored.items())]

    async def add(self, settings: KeySettings) -> schemas.NewKey:
        name = settings.name
        if not self.are_required:
            message = "this server has no admin token, so it would check no key; start it with MODELBAY_TOKEN"
            raise ModelbayError("invalid_input", message)
        async with self._write_lock:
            if name in self._stored:
                message = f'the key "{name}" exists; give another name, or revoke that one first'
                raise ModelbayError("key_exists", message, "name")
            if len(self._stored) >= _MAX_KEYS:
                raise ModelbayError("too_large", f"a server has at most {_MAX_KEYS:,} keys; revoke some")
            token = TOKEN_PREFIX + secrets.token_hex(32)
            key = schemas.Key(name, settings.role, settings.backends, settings.rate, schemas.now())
            stored = _StoredKey(key, _hash(token.encode()).hex())
            await run_blocking(self._database.put, "keys", name, stored)
            self._accept(stored)
        return schemas.NewKey(**msgspec.structs.asdict(key), token=token)

    async def revoke(self, name: str) -> schemas.Key:
        async with self._write_lock:
            if name not in self._stored:
                raise self._not_found(name)
            await run_blocking(self._database.delete, "keys", name)
            stored = self._stored.pop(name)
            del self._by_hash[bytes.fromhex(stored.sha256)]
            self._by_header.clear()
        return stored.key

    def _not_found(self, name: str) -> ModelbayError:
        credential = self._by_hash.get(_hash(name.encode()))
        if credential and credential.caller.name in self._stored:
            message = f'that is a token, not a name; its key is "{credential.caller.name}", so revoke that'
            return ModelbayError("not_found", message)
        return ModelbayError("not_found", f"there is no key {name[:200]!r}; `modelbay keys` lists them")

    def _accept(self, stored: _StoredKey) -> None:
        key = stored.key
        limit = RateLimit(key.rate, burst=max(1, key.rate)) if key.rate else None
        self._stored[key.name] = stored
        self._by_hash[bytes.fromhex(stored.sha256)] = Credential(
            Caller(key.name, key.role, key.backends), limit
        )


def _hash(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()

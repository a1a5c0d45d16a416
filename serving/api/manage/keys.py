"""Routes for named keys."""

from collections.abc import Sequence

from msgspec import Struct

from serving import schemas
from serving.api.routing import Routes
from serving.management import Management
from settings.keys import KeySettings, Role

routes = Routes()

_KEYS = "/api/v1/keys"


class Keys(Struct):
    keys: list[schemas.Key]


class Caller(Struct):
    """`backends` has the ids and patterns that it is limited to. Null means all."""

    name: str
    role: Role
    backends: Sequence[str] | None


@routes("GET", "/api/v1/caller", access="predict")
def read_caller(management: Management) -> Caller:
    """Who the request's token stands for."""
    caller = management.caller
    return Caller(caller.name, caller.role, caller.patterns)


@routes("GET", _KEYS)
def list_keys(management: Management) -> Keys:
    """Every named key, without its token."""
    return Keys(management.keys())


@routes("POST", _KEYS, action="add_key", statuses=(201,))
def add_key(management: Management, body: KeySettings) -> schemas.NewKey:
    """Make a key, which works at once. Only this answer has its token."""
    management.describe_change(target=body.name)
    return management.add_key(body)


@routes("DELETE", f"{_KEYS}/<key>", action="revoke_key")
def revoke_key(management: Management, key: str) -> schemas.Key:
    """Delete a key. Its next request is refused."""
    return management.revoke_key(key)

"""The form in which `keep_sample` stores recent requests. Their answers are not stored."""

import logging
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from backends.messages import Item
from serving.pool.request import Request

log = logging.getLogger("modelbay")


class _Stored(msgspec.Struct, omit_defaults=True):
    id: str
    items: list[Item]
    parameters: bytes
    item_parameters: Sequence[bytes] = ()
    outputs: tuple[str, ...] | None = None
    listed: bool = False


def encode(requests: Sequence[Request]) -> bytes:
    stored = []
    for request in requests:
        items = [replace(item, content=bytes(item.content)) for item in request.items]
        item_parameters = list(map(bytes, request.item_parameters))
        stored.append(
            _Stored(
                request.id, items, bytes(request.parameters), item_parameters, request.outputs, request.listed
            )
        )
    return msgspec.msgpack.encode(stored)


def decode(content: bytes) -> list[Request]:
    """A damaged file gives no requests: new ones will take their place."""
    try:
        stored = msgspec.msgpack.decode(content, type=list[_Stored])
    except msgspec.DecodeError as error:
        log.warning("a stored sample of requests is damaged, and is ignored: %s", error)
        return []
    return [Request(**msgspec.structs.asdict(request), purpose="copy", admitted=True) for request in stored]

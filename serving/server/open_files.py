"""Raise the limit on open files, and divide it between clients and the server's own needs."""

import resource
from contextlib import suppress

_WANTED = 1 << 20
_MAX_RESERVED = 4096


def raise_limit() -> int:
    """Returns how many connections the server can afford. The rest is for workers, databases and imports."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    limit = _WANTED if soft == resource.RLIM_INFINITY else soft
    return limit - min(limit // 4, _MAX_RESERVED)

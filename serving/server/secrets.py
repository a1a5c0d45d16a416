"""Keep the server's tokens from its workers, which run as the same user."""

import ctypes
import logging
import os
import sys

from serving.launchers.process import SECRET_VARIABLES
from settings.server import ServerSettings

_PR_SET_DUMPABLE = 4

log = logging.getLogger("modelbay")


def warn_of_token_in_file(settings: ServerSettings) -> None:
    """Call before `hide_tokens`. There is no flag for the token, so it is from its variable or the file."""
    if settings.token and not os.environ.get("MODELBAY_TOKEN", "").strip():
        log.warning(
            "the admin token is in the settings file, where any model's code can read it; "
            "replace it there by token_sha256, the hash that `printf %s TOKEN | sha256sum` prints"
        )


def hide_tokens() -> None:
    """Call once the settings are read, and before any process is started.

    /proc/PID/environ shows the variables that a process began with, whatever it has unset since. So their
    values are overwritten where they lie. A process that is not dumpable also cannot have its memory read or
    traced, except by root.
    """
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    for name in SECRET_VARIABLES:
        if address := libc.getenv(name.encode()):
            ctypes.memset(address, 0, len(ctypes.string_at(address)))
        os.environ.pop(name, None)
    if sys.platform == "linux":
        libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)

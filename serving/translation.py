"""Translate whatever the other packages raise into the error that a caller sees."""

import errno
import logging

from backends.errors import BundleError
from serving.errors import ModelbayError
from settings.checking import SettingsError
from storage.errors import StorageError

log = logging.getLogger("modelbay")


def translate(error: BaseException) -> ModelbayError:
    match error:
        case ModelbayError():
            return error
        case StorageError():
            return ModelbayError(error.code, str(error))
        case SettingsError():
            return ModelbayError("invalid_input", str(error), error.key)
        case BundleError():
            return ModelbayError("invalid_bundle", str(error))
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return ModelbayError("disk_full", "the server's disk is full; free some with `modelbay prune`")
    log.error("unexpected error", exc_info=error)
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return ModelbayError("internal_error", f"the server failed ({cause}); its log has the details")

"""Write a user's file atomically: it may replace the only other copy, so it must never be partial."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serving.errors import ModelbayError


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file to write, which replaces `target` if the block succeeds."""
    draft = target.parent / f".{target.name[:100]}.{os.getpid()}.part"
    try:
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        draft.touch(mode)
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise ModelbayError("invalid_input", f"cannot write {target}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()

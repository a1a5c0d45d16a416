"""The environments that have been built on one machine.

<id>/                 a virtual environment, complete from the moment that it appears
<id>/modelbay/pins    its packages
<id>/modelbay/<hash>  one for each set of requirements that has resolved to it
<id>/modelbay/unused  there since a sweep first found it unused
.cache/               uv's
.locks/               one for each first two digits of a hash of requirements
"""

import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import platformdirs

from backends.messages import Lock

UNUSED_SECONDS = 7 * 24 * 3600


class Store:
    """A view of the folder, with no state of its own. File locks coordinate the processes that share it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.cache = root / ".cache"
        self._locks = root / ".locks"

    @classmethod
    def of_node(cls) -> Self:
        """The store of a cluster's node, which has no storage folder."""
        return cls(platformdirs.user_cache_path("modelbay") / "environments")

    def resolved_before(self, inputs: str) -> str | None:
        """The id of the environment that these requirements last resolved to, if it is still here."""
        times = {}
        for marker in self.root.glob(f"[!.]*/modelbay/{inputs}"):
            with suppress(FileNotFoundError):
                times[marker.parts[-3]] = marker.stat().st_mtime
        return max(times, key=times.__getitem__, default=None)

    def hold(self, id: str, inputs: str) -> Lock | None:
        """Keep an environment from being swept for as long as this process lives. None if it is not here."""
        notes = self.root / id / "modelbay"
        with ExitStack() as on_failure, suppress(FileNotFoundError):
            descriptor = on_failure.enter_context(_locked(notes, fcntl.LOCK_SH))
            pins = (notes / "pins").read_text().split()  # This fails if a sweep had the lock first.
            (notes / "unused").unlink(missing_ok=True)
            os.set_inheritable(os.dup(descriptor), True)  # The copy keeps the lock, through an exec too.
            return Lock(id, inputs, tuple(pins))
        return None

    @contextmanager
    def building(self, inputs: str) -> Iterator[None]:
        """Wait for whoever builds the same requirements, and keep sweeps away meanwhile."""
        turn = self._locks / inputs[:2]
        turn.mkdir(parents=True, exist_ok=True)
        with _locked(self._locks, fcntl.LOCK_SH), _locked(turn, fcntl.LOCK_EX):
            yield

    def add(self, draft: Path, lock: Lock) -> None:
        """Move a finished environment in, unless an equal one is here. Call it within `building`."""
        target = self.root / lock.environment
        if not target.exists():
            (draft / "modelbay").mkdir()
            (draft / "modelbay/pins").write_text("\n".join(lock.pins) + "\n")
            os.sync()
            try:
                draft.rename(target)
            except OSError:
                if not target.exists():  # Else other requirements have just resolved to the same.
                    raise
        (target / "modelbay" / lock.inputs).touch()

    def sweep(self, keep: Collection[str] = (), known: Collection[str] | None = None) -> list[str]:
        """Remove environments that no worker holds, except those to `keep`. Returns their ids.

        One goes after a week unused, or at once if it is not among the `known`. None goes during a build.
        """
        removed = []
        with (
            suppress(FileNotFoundError, BlockingIOError),
            _locked(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            for environment in [*self.root.glob("[!.]*/")]:
                id = environment.name
                if id in keep:
                    (environment / "modelbay/unused").unlink(missing_ok=True)
                elif self._discard_if_unused(environment, at_once=known is not None and id not in known):
                    removed.append(id)
            if removed and self.cache.exists():  # It shares their files, whose space would not be freed.
                self._discard(self.cache)
        for trash in [*self.root.glob(".removed-*")]:
            shutil.rmtree(trash, ignore_errors=True)
        return removed

    def _discard_if_unused(self, environment: Path, *, at_once: bool) -> bool:
        notes = environment / "modelbay"
        with suppress(FileNotFoundError, BlockingIOError), _locked(notes, fcntl.LOCK_EX | fcntl.LOCK_NB):
            unused = notes / "unused"
            if at_once or (unused.exists() and time.time() - unused.stat().st_mtime > UNUSED_SECONDS):
                self._discard(environment)
                return True
            if not unused.exists():
                unused.touch()
        return False

    def _discard(self, folder: Path) -> None:
        """Take it out of sight in one step, so that an interrupted removal leaves no half of it in use."""
        folder.rename(self.root / f".removed-{uuid.uuid4().hex}")


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)

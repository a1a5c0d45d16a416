"""Memory that the server shares with one pool's local workers, for large inputs.

A socket copies an input twice, through pages that the kernel has to find each time. This is a memfd, so it
does not depend on /dev/shm, and a page exists only once it has been used.
"""

import fcntl
import io
import mmap
import os
import weakref
from dataclasses import dataclass

EXISTS_HERE = hasattr(os, "memfd_create")

_SIZE = 32 << 20


@dataclass(eq=False)
class Lease:
    """A range of a shared buffer. It is taken for as long as this object lives, whatever its views do.

    A request holds it, through its item's `Chunks`. A batcher holds it too, or that request, until the worker
    has answered. So a client that leaves cannot free a range that is still being read.
    """

    buffer: "SharedBuffer"
    end: int
    view: memoryview


class SharedBuffer:
    """The server's side. Owned by a pool, on the event loop. Any thread may drop a lease."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("modelbay-inputs", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._file = io.FileIO(self.descriptor, "r+")
        self._file.truncate(_SIZE)
        # If a worker could shrink it, the server's next write would be a fatal SIGBUS.
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = memoryview(mmap.mmap(self.descriptor, _SIZE))
        self._leases: dict[tuple[int, int], weakref.ref[Lease]] = {}
        """By their start and end."""

    def lease_for_body(self, size: int) -> Lease | None:
        """Bodies may wait long in the queue, so they leave half of the buffer for batches."""
        return self._lease(size, limit=len(self._memory) // 2)

    def lease_for_batch(self, size: int) -> Lease | None:
        return self._lease(size, limit=len(self._memory))

    def close(self) -> None:
        """Give no more leases. The memory is freed with the last one."""
        self._file.close()
        self._memory = memoryview(b"")

    def _lease(self, size: int, limit: int) -> Lease | None:
        """Take the first gap that fits, so that the same few pages are used again and again."""
        self._leases = {span: lease for span, lease in self._leases.items() if lease()}
        start = 0
        for taken_start, taken_end in sorted(self._leases):
            if start + size <= taken_start:
                break
            start = taken_end
        end = start + size
        if end > limit:
            return None
        lease = Lease(self, end, self._memory[start:end])
        self._leases[start, end] = weakref.ref(lease)
        return lease


def map_for_reading(descriptor: int) -> memoryview:
    """The worker's side. It closes the descriptor, so that the model's child processes do not inherit it."""
    with os.fdopen(descriptor, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

"""Memory that the server and one local worker share, for the large inputs of a batch.

A socket copies them twice, through pages that the kernel has to find each time. This is a memfd, so it does
not depend on /dev/shm, and a page exists only once it has been used. Each batch overwrites the one before.
"""

import fcntl
import mmap
import os

SIZE = 16 << 20


def create() -> int | None:
    """A file descriptor for both processes, or None where the system has no memfd."""
    if not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("modelbay-inputs", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, SIZE)
    # If a worker could shrink it, the server's next write would be a fatal SIGBUS.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor


def map_for_writing(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, SIZE)


def map_for_reading(descriptor: int) -> memoryview:
    """This closes the descriptor, so that the model's child processes do not inherit it."""
    with os.fdopen(descriptor, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), SIZE, access=mmap.ACCESS_READ))

"""Memory that the server and one local worker share, for the large inputs of a batch.

A socket copies them twice, through pages that the kernel has to find each time. This is a memfd, so it does
not depend on /dev/shm, and a page exists only once it has been used. Each batch overwrites the one before.
"""

import mmap
import os

from serving.worker.chunks import Buffer, Chunks, parts_of

SIZE = 16 << 20


def create() -> int | None:
    """A file descriptor for both processes, or None where the system has no memfd."""
    if not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("modelbay-inputs")
    os.ftruncate(descriptor, SIZE)
    return descriptor


def write(descriptor: int, offset: int, content: Buffer | Chunks) -> bool:
    """For the server. False if it does not fit. It maps nothing, so no worker can make it fault."""
    if offset + len(content) > SIZE:
        return False
    try:
        return os.pwritev(descriptor, parts_of(content), offset) == len(content)
    except OSError:
        return False


def view(descriptor: int) -> memoryview:
    """For the worker. It closes the descriptor."""
    with os.fdopen(descriptor, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), SIZE, access=mmap.ACCESS_READ))

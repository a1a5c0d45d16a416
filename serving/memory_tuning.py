"""Tune the interpreter's memory management, for the server and the workers."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For imports: the garbage collector takes a quarter of their time, and finds almost nothing."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def reuse_large_buffers() -> None:
    """Have glibc's malloc keep freed buffers of up to 8 MiB, and not fault their pages in for each request.

    It raises its thresholds to the largest block that has been freed so far. This one is never touched.
    """
    bytes(8 << 20)


def return_freed_memory() -> None:
    """Have glibc's malloc give back what is free. Converting a model leaves much of that behind."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

"""How much memory a process on this machine has."""

import re
from pathlib import Path
from typing import NamedTuple

_FIGURES = re.compile(rb"^VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB$", re.MULTILINE)


class MemoryUse(NamedTuple):
    """In bytes. Pages that it shares with other processes count in full."""

    resident: int
    peak: int


def read_memory(pid: int) -> MemoryUse | None:
    """Return None if the process has ended.

    These are counters that the kernel keeps, so the event loop may read them. A proportional share (PSS)
    would take a walk through the page tables, and would change whenever another worker starts or ends.
    """
    try:
        found = _FIGURES.search(Path(f"/proc/{pid}/status").read_bytes())
    except OSError:
        return None
    return MemoryUse(resident=int(found[2]) << 10, peak=int(found[1]) << 10) if found else None

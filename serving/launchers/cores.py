"""How many cores this process can really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU limits, in cores, of this process's cgroup and its parents. Unlimited is max or -1."""
    mount = root / "sys/fs/cgroup"
    own_group = Path()
    with suppress(OSError, StopIteration):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own_group = Path(next(line.removeprefix("0::/") for line in lines if line.startswith("0::/")))
    cgroup_v1_files = [mount / "cpu/cpu.cfs_quota_us", mount / "cpu/cpu.cfs_period_us"]
    for files in (
        cgroup_v1_files,
        *([mount / group / "cpu.max"] for group in (own_group, *own_group.parents)),
    ):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                yield quota / period

"""How many threads this process can really run at once."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def default_threads() -> int:
    """The physical cores that this process may run on, or its container's CPU quota if that is less."""
    return usable_cores(Path("/"), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None)


def usable_cores(root: Path, affinity: set[int] | None) -> int:
    """`default_threads` for the system whose /sys and /proc lie under `root`. Only Linux has an `affinity`."""
    if affinity is None:
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    cores = {_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in affinity}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """The whole CPUs allowed to this process's control group, and to each group above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            quota, _, period = (_read(folder / "cpu.max") or version_1).partition(" ")
            if quota.isdigit() and period.isdigit():
                yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

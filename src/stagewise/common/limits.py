"""The cores and the memory that this process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def allowed_cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)))


def allowed_cores() -> int:
    return min(len(allowed_cpus()), psutil.cpu_count(logical=False) or len(allowed_cpus()))


def usable_cores() -> int:
    """Return the number of cores that the CPU affinity and cgroups allow."""
    limits = [allowed_cores()]
    for folder, is_unified in _cgroups("cpu"):
        with contextlib.suppress(OSError, ValueError):  # it has no limit
            names = ["cpu.max"] if is_unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def usable_memory() -> int:
    """Return the bytes of memory that this host has, or fewer if a container or Slurm sets a limit."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())])


def available_memory() -> int:
    """Return how much of `usable_memory` no process is using now. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder, limit in _memory_limits():
        with contextlib.suppress(OSError):
            used = re.search(r"^(?:anon|total_rss) (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
            free.append(limit - int(used[1]) if used else limit)
    return min(free)


def _memory_limits() -> list[tuple[Path, int]]:
    limits = []
    for folder, is_unified in _cgroups("memory"):
        file = folder / ("memory.max" if is_unified else "memory.limit_in_bytes")
        with contextlib.suppress(OSError, ValueError):  # it has no limit
            limits.append((folder, int(file.read_text())))
    return limits


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of each of this process's cgroups and their ancestors, and whether it is cgroup v2."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            innermost = Path(path.lstrip("/"))
            yield from ((_CGROUPS / controllers / group, not controllers) for group in (innermost, *innermost.parents))

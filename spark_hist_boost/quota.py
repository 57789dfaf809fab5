"""How many CPUs and how much memory this process may use.

Three things can set a limit: the machine, the control group that a container's processes share, and
the process's own affinity and resource limits. Control groups are read from Linux's files, of
version 1 or 2. A limit that is not set, or cannot be read, is `NO_LIMIT`.
"""

import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

NO_LIMIT = sys.maxsize

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def cpus() -> int:
    """Return how many threads can run at once, under the affinity and any container's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in groups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match [word for name in files for word in _text(group / name).split()]:
            case [quota, period] if quota.isdecimal():
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def container_memory() -> int:
    """Return the bytes that this process's container may hold, in all of its processes."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = (_text(group / name).strip() for group in groups("memory") for name in files)
    return min((int(limit) for limit in limits if limit.isdecimal()), default=NO_LIMIT)


def machine_memory() -> int:
    """Return the bytes that the machine has free, or could free by dropping cached files."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _bytes_in("meminfo", "MemAvailable") or installed


def process_memory() -> int:
    """Return the bytes that this process may still allocate under its own limit on data."""
    return _room_under(resource.RLIMIT_DATA, "VmData")


def address_space() -> int:
    """Return the bytes that this process may still map. Files count too, so they are no way out."""
    return _room_under(resource.RLIMIT_AS, "VmSize")


def memory_in_use() -> int:
    """Return the bytes that this process holds and that no file backs."""
    return _bytes_in("self/status", "RssAnon")


def groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its ancestors, whose limits bind.

    In a container the first of them may not exist, since its own group is mounted as the root.
    """
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _room_under(kind: int, used: str) -> int:
    limit = resource.getrlimit(kind)[0]
    return NO_LIMIT if limit == resource.RLIM_INFINITY else limit - _bytes_in("self/status", used)


def _bytes_in(file: str, field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", _text(_PROC / file), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

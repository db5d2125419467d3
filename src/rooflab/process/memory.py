"""How much more memory this process may take."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the folder, the limit, the use, and the part of the use that is only a cache of files.
_CONTROLLERS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def room_under_ulimit() -> float:
    """The bytes that `ulimit -v` and `ulimit -d` still allow. Past these an allocation fails."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return math.inf
    process = psutil.Process()
    used = process.memory_info()
    limits = [(process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data)]
    return min((max(0, limit - taken) for limit, taken in limits if limit != psutil.RLIM_INFINITY), default=math.inf)


def _room_in_cgroups() -> Iterator[int]:
    """Of this process's cgroup and each one above it, as a container or a Slurm job has them."""
    for line in _MEMBERSHIP.read_text(encoding="utf-8").splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        root, limit, use, cache = _CONTROLLERS[controller]
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            with contextlib.suppress(OSError, ValueError):  # A group with no limit has no file, or the word "max".
                texts = [(_CGROUPS / root / folder / name).read_text("utf-8") for name in (limit, use, "memory.stat")]
                statistics = dict(row.split() for row in texts[2].splitlines())
                yield max(0, int(texts[0]) - int(texts[1]) + int(statistics.get(cache, 0)))


def free_memory() -> int:
    """The least of what the machine has free, and of what `ulimit` and cgroups allow."""
    return int(min(psutil.virtual_memory().available, room_under_ulimit(), *_room_in_cgroups()))

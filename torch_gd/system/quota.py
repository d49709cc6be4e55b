"""The memory and the CPU cores available to this process, under the cgroup limits of a container."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")

# For cgroup v2 and v1: the limit file, the usage file, and the page cache's keys in memory.stat.
MEMORY_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def get_total_memory() -> int:
    """Return the memory limit of this process, in bytes."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _iterate_memory_limits())])


def get_free_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    import psutil

    return min([psutil.virtual_memory().available, *(free_bytes for _, free_bytes in _iterate_memory_limits())])


def get_core_count() -> int:
    """Return how many threads can run concurrently under the CPU affinity and the CPU quota; at least 1."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for cgroup in _iterate_cgroups("cpu"):
        tokens = _read_tokens(cgroup / "cpu.max")
        if not tokens:  # cgroup v1
            tokens = _read_tokens(cgroup / "cpu.cfs_quota_us") + _read_tokens(cgroup / "cpu.cfs_period_us")
        if len(tokens) == 2 and tokens[0].isdecimal():  # "max" and -1 mean no quota
            quota, period = map(int, tokens)
            core_count = min(core_count, math.ceil(quota / period))
    return max(1, core_count)


def _iterate_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each cgroup's limit and free bytes. The page cache is reclaimable, so it counts as free."""
    for cgroup in _iterate_cgroups("memory"):
        for limit_file, usage_file, page_cache_keys in MEMORY_FILES:
            limit_tokens = _read_tokens(cgroup / limit_file)
            if limit_tokens and limit_tokens[0].isdecimal():
                limit = int(limit_tokens[0])
                usage_tokens = _read_tokens(cgroup / usage_file) or ["0"]
                stat_tokens = _read_tokens(cgroup / "memory.stat")
                statistics = dict(zip(stat_tokens[::2], stat_tokens[1::2], strict=False))
                used_bytes = int(usage_tokens[0]) - sum(int(statistics.get(key, 0)) for key in page_cache_keys)
                yield limit, max(0, limit - max(0, used_bytes))


def _iterate_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its ancestors, whose limits also apply."""
    for line in _read_tokens(CGROUP_MEMBERSHIP_FILE):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # v2 names no controller
            mount_point = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            relative_path = Path(path.lstrip("/"))
            for cgroup in (relative_path, *relative_path.parents):
                yield mount_point / cgroup


def _read_tokens(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []

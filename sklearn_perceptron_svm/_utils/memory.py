"""The memory that this process can still allocate, within the limits of the host, the process and its container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MAX_UNCHECKED_CACHE_SIZE = 256  # megabytes. Reading the limits would be a large part of a small fit's time.
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupLayout(NamedTuple):
    limit_file: str
    usage_file: str
    stat_prefix: str  # of the keys in memory.stat that include descendant groups


# By the controller's name, which is also its directory under the root: "memory" in cgroup v1, and empty in v2.
_CGROUP_LAYOUTS = {
    "memory": _CgroupLayout("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "": _CgroupLayout("memory.max", "memory.current", ""),
}


def get_available_memory() -> int:
    """Return the number of bytes that can be allocated and used without swapping or exceeding a limit."""
    import psutil  # Most fits never get here, and skip the import.

    available = [psutil.virtual_memory().available, *_get_cgroup_headrooms()]
    if hasattr(psutil, "RLIMIT_AS"):  # Linux and FreeBSD
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            soft_limit = process.rlimit(resource)[0]
            if soft_limit != psutil.RLIM_INFINITY:
                available.append(soft_limit - used_bytes)
    return max(min(available), 0)


def limit_cache_size(cache_size: float, n_workers: int = 1) -> float:
    """Return `cache_size`, in megabytes, reduced so that `n_workers` caches take at most half the available memory."""
    if cache_size <= _MAX_UNCHECKED_CACHE_SIZE:
        return cache_size
    return min(cache_size, get_available_memory() / 2**20 / 2 / n_workers)


def _get_cgroup_headrooms() -> Iterator[int]:
    """Yield the bytes left under the memory limit of this process's cgroup, and of each ancestor that has one."""
    try:
        memberships = _CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controller, group_path = membership.split(":", 2)
        if controller not in _CGROUP_LAYOUTS:
            continue
        group = Path(group_path.lstrip("/"))
        for ancestor in group, *group.parents:
            # A container may see only its own group, mounted at the root. Without a limit, v2's file holds "max".
            with suppress(OSError, ValueError):
                yield _read_headroom(_CGROUP_ROOT / controller / ancestor, _CGROUP_LAYOUTS[controller])


def _read_headroom(directory: Path, layout: _CgroupLayout) -> int:
    """Return a cgroup's limit less its usage. The page cache counts as free, since the kernel reclaims it."""
    limit = int((directory / layout.limit_file).read_text())
    usage = 0
    with suppress(OSError):  # The limit applies even if a sandbox hides these files.
        usage = int((directory / layout.usage_file).read_text())
        for line in (directory / "memory.stat").read_text().splitlines():
            key, value = line.split()
            if key in (f"{layout.stat_prefix}active_file", f"{layout.stat_prefix}inactive_file"):
                usage -= int(value)
    return limit - usage

"""How much DRAM this container may use, and each pool's share of it."""

from pathlib import Path

import psutil

from strata_vllm.config import GIB, ConfigError, Settings, format_size

_DEFAULT_SHARE = 0.25
_DEFAULT_MOST_PER_GPU = 64 * GIB
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By the controllers named in /proc/self/cgroup: the limit's file and the usage's.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def container_memory(membership: Path = Path("/proc/self/cgroup")) -> tuple[int, int]:
    """The most that this process's container may use, and how much of that is still to be had."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        limit_file, usage_file = _CGROUP_FILES[controllers]
        own = Path(path.lstrip("/"))
        for folder in (_CGROUP_ROOT / controllers / part for part in (own, *own.parents)):
            try:
                limit = int((folder / limit_file).read_text())
                used = int((folder / usage_file).read_text())
            except OSError, ValueError:  # not visible from here, or "max"
                continue
            total, available = min(total, limit), min(available, limit - used + _page_cache(folder))
    return total, available


def _page_cache(cgroup: Path) -> int:
    try:
        stat = dict(row.split() for row in (cgroup / "memory.stat").read_text().splitlines())
    except OSError, ValueError:  # sandboxes may show a limit and no statistics
        return 0
    # In version 1, only the totals take in the children, as the usage does.
    keys = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in keys)


def dram_per_pool(settings: Settings, pools: int, local_pools: int, ranks_per_pool: int) -> int:
    """Bytes for one of the server's pools. Refuses a size that would get the server killed."""
    total, available = container_memory()
    window = settings.staging_size if settings.disk_path else 0
    # The other ranks are pinning meanwhile, so what is free says little of their shares.
    rank_bytes = psutil.Process().memory_info().rss + window
    most = min(available - window, total // local_pools - ranks_per_pool * rank_bytes)
    if window > min(available, total // (local_pools * ranks_per_pool)):
        raise ConfigError(
            f"Strata's staging_size of {format_size(window)} for each rank does not fit: this "
            f"container may use {format_size(total)} of memory, of which {format_size(available)} "
            "is free. Lower staging_size, or give the container more memory."
        )
    if settings.dram_size is None:
        share = int(total * _DEFAULT_SHARE) // local_pools
        return max(0, min(share, _DEFAULT_MOST_PER_GPU * ranks_per_pool, most * 3 // 4))
    if settings.dram_size and settings.dram_size // pools > most:
        raise ConfigError(
            f"Strata's dram_size of {format_size(settings.dram_size)} does not fit: this container "
            f"may use {format_size(total)} of memory, which leaves "
            f"{format_size(max(most, 0) * pools)} for the cache. Lower dram_size, or give the "
            "container more memory."
        )
    return settings.dram_size // pools

"""How much memory is free."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrig._hardware import allocations, cgroups
from jaxrig._support.errors import MemoryLimitError

ALWAYS_FREE = 16 * 2**20
"""The bytes assumed to be free, since asking the system takes longer than a small job does."""
PREFIXES = ("", "k", "m", "g", "t")

# Per version: the files of the limits and of the use, and the prefix of the totals in memory.stat.
_CGROUP_FILES = {
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    2: (("memory.max", "memory.high"), "memory.current", ""),
}


def host_total() -> int:
    import psutil  # lazy, since it would slow start-up

    return int(psutil.virtual_memory().total)


def host_free(root: Path = Path("/")) -> float:
    """Return the free bytes: the least that the system, cgroups, `ulimit` or SLURM has left."""
    import psutil

    return min(
        [int(psutil.virtual_memory().available), *_cgroup_headroom(root), *_process_headroom()]
    )


def free(device: Any) -> float:
    if device.platform == "cpu":
        return host_free()
    stats = device.memory_stats() or {}
    return float(stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0))


def require(need: float, what: str, advice: str) -> None:
    """Raise `MemoryLimitError` unless `need` bytes are free. `what` is a plural noun phrase."""
    if need > ALWAYS_FREE and need > (room := host_free()):
        raise MemoryLimitError(
            f"{what} need {describe(need)}, and {describe(room)} is free. {advice}"
        )


def describe(size: float) -> str:
    """Format a number of bytes with three digits and a decimal prefix, as in "1.5 GB"."""
    size = float(f"{size:.3g}")  # round first, or 999.9 MB would print as "1e+03 MB"
    power = min(int(math.log(max(size, 1), 1000)), len(PREFIXES) - 1)
    return f"{size / 1000**power:.3g} {PREFIXES[power].upper().replace('K', 'k')}B"


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Yield the bytes left under the memory limit of each of this process's cgroups."""
    for version, folder in cgroups.folders("memory", root):
        limit_files, use_file, prefix = _CGROUP_FILES[version]
        texts = (cgroups.read_or_empty(folder / file).strip() for file in limit_files)
        limits = [int(text) for text in texts if text.isdecimal()]
        if limits and (used := cgroups.read_or_empty(folder / use_file).strip()).isdecimal():
            stat = _read_counters(folder / "memory.stat")
            cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield max(0, min(limits) - int(used) + cached)  # the page cache can be reclaimed


def _process_headroom() -> Iterator[int]:
    """Yield the bytes left under each `ulimit`, and under the SLURM allocation."""
    import psutil

    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield max(0, limit - taken)
    # A process that is past its allocation and still alive is not being held to it.
    if (room := (allocations.memory() or 0) - (used.rss - used.shared)) > 0:
        yield room


def _read_counters(path: Path) -> dict[str, int]:
    rows = map(str.split, cgroups.read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}

"""How much memory is free."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrig._hardware import cgroups

# Per version: the files of the limit and the use, and the prefix of the totals in memory.stat.
_CGROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def host_total() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def host_free(root: Path = Path("/")) -> float:
    """In bytes: the least of what the system and each control group have left."""
    kilobytes = _figures(root / "proc/meminfo").get("MemAvailable:")
    system = (host_total() or math.inf) if kilobytes is None else kilobytes * 1024
    return min([system, *_cgroup_room(root)])


def free(device: Any) -> float:
    if device.platform == "cpu":
        return host_free()
    stats = device.memory_stats() or {}
    return float(stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0))


def _cgroup_room(root: Path) -> Iterator[int]:
    for version, folder in cgroups.folders("memory", root):
        *files, prefix = _CGROUP_FILES[version]
        limit, used = (cgroups.read(folder / file).strip() for file in files)
        if limit.isdecimal() and used.isdecimal():
            stat = _figures(folder / "memory.stat")
            cached = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield max(0, int(limit) - int(used) + cached)  # cached files make way


def _figures(path: Path) -> dict[str, int]:
    rows = map(str.split, cgroups.read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}

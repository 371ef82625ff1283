"""The processor, and how many of its cores this process may use."""

import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from jaxrig._hardware import allocations, cgroups


def visible_cores() -> int:
    """Return how many cores this process can run on. XLA and BLAS size their pools by this."""
    return len(affinity()) or os.cpu_count() or 1


def affinity() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def share(cores: int, place: int, sharers: int) -> int:
    """Return process `place`'s share of `cores` among `sharers` processes, and at least one."""
    return max(1, cores // sharers + (place < cores % sharers))


def core_budget(root: Path = Path("/")) -> tuple[int, str]:
    """Return the least of the affinity, cgroup quota and scheduler allocation, with its name."""
    limits = [(visible_cores(), "affinity"), *_cgroup_quotas(root), *allocations.cores()]
    return min(limits, key=lambda limit: limit[0])


def _cgroup_quotas(root: Path) -> Iterator[tuple[int, str]]:
    for version, folder in cgroups.folders("cpu", root):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match " ".join(cgroups.read_or_empty(folder / file) for file in files).split():
            case [quota, period] if quota.isdecimal():
                yield math.ceil(int(quota) / int(period)), "cgroup quota"


@functools.cache
def _first_processor() -> dict[str, str]:
    block = cgroups.read_or_empty(Path("/proc/cpuinfo")).partition("\n\n")[0]
    fields = (line.partition(":") for line in block.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def model() -> str:
    fields = _first_processor()
    name = fields.get("model name") or fields.get("CPU part")
    return name or platform.processor() or platform.machine()


@functools.cache
def features() -> frozenset[str]:
    """Return the processor's instruction-set extensions, if the system lists them."""
    fields = _first_processor()
    return frozenset(fields.get("flags", fields.get("Features", "")).split())

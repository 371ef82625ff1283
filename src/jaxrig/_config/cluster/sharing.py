"""How the members of a cluster that are on one machine share its cores and its GPUs."""

import json
import os
import platform
from typing import Any, NamedTuple

import jax

from jaxrig._config.declarations import Choice, Rank
from jaxrig._hardware import allocations, cpu, vendors
from jaxrig._support import jax_internals, peers


class Place(NamedTuple):
    """A process's index among the processes that can use the same cores, or the same GPUs."""

    number: int = 0
    sharers: int = 1


_at_cores = Place()


def negotiate(local_process_id: Choice) -> None:
    """Find which processes share this one's cores and GPUs, and restrict JAX to its own GPUs.

    Every process must call this, after joining and before JAX starts.
    """
    global _at_cores
    visible = {name: vendors.visible_gpus(name) for name in vendors.GPU_PLATFORMS}
    # Under a cgroup, SLURM shows each task its own GPUs under the same numbers.
    resources = cpu.affinity(), [visible, os.environ.get("SLURM_STEP_GPUS")]
    is_known = local_process_id.value is not None
    pools = [json.dumps([platform.node() if is_known else peers.rank, part]) for part in resources]
    _at_cores, at_gpus = (Place(*found[peers.rank]) for found in peers.barrier(pools, _places))
    if not is_known:
        return
    chosen = local_process_id.value if local_process_id.rank > Rank.DEFAULT else None
    for name in (*visible, "oneapi"):
        option = f"jax_{name}_visible_devices"
        gpus = own_gpus(len(visible.get(name) or ()), at_gpus, chosen)
        if gpus and jax_internals.global_option(option) == "all":  # else the user has chosen
            jax.config.update(option, ",".join(map(str, gpus)))


def share_of_cores(cores: int, limit: str) -> int:
    """Return this process's share of `cores`, or all of them if `limit` is already per task."""
    return cores if allocations.is_per_task(limit) else cpu.share(cores, *_at_cores)


def own_gpus(count: int, place: Place, chosen: int | None) -> list[int] | None:
    """Return the indices of this process's GPUs, or `None` for all of them.

    `count` is the number of visible GPUs, or 0 if unknown. `chosen` is the user's local process id.
    """
    if chosen is not None:
        return [chosen % count if count else chosen]
    if place.sharers == 1:
        return None
    each = max(1, count // place.sharers)  # JAX needs the same count in every process
    first = place.number * each % count if count else place.number
    return list(range(first, first + each))


def _places(pools_by_rank: list[Any]) -> list[list[Place]]:
    """Return every process's `Place` for each resource. Processes with equal pools share it."""

    def within(pools: tuple[str, ...]) -> list[Place]:
        return [
            Place(pools[:rank].count(pool), pools.count(pool)) for rank, pool in enumerate(pools)
        ]

    return [within(pools) for pools in zip(*pools_by_rank, strict=True)]

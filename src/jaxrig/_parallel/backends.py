"""The backends, each as a list of `Lane`s that one thread apiece can feed with chunks."""

import dataclasses
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxrig import _timeline
from jaxrig._config import state
from jaxrig._hardware.devices import Device
from jaxrig._parallel import compiling, meshes
from jaxrig._parallel.compiling import Executable
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.program import Program

# XLA runs this many calls side by side on one CPU device.
_CALLS_PER_CPU_DEVICE = 32


@dataclasses.dataclass(frozen=True)
class Outcome:
    batches: int
    results: list[np.ndarray]
    ended: float


@dataclasses.dataclass(frozen=True)
class Lane:
    """A queue's worker, which takes one chunk at a time."""

    workers: tuple[str, ...]
    executable: Executable
    common: list[Array]
    sees_clock: bool
    """Whether a running chunk can be cut short."""

    def __call__(
        self, orders: np.ndarray, chunks: list[list[np.ndarray]], clock: np.ndarray
    ) -> list[Outcome]:
        (done, results), _ = self.executable.call((orders[0], chunks[0]), (clock, self.common))
        return [Outcome(int(np.asarray(done)), list(map(np.asarray, results)), time.perf_counter())]


class Wave(Lane):
    """`shard_map` or `pmap`, which takes a chunk for every device at once."""

    def __call__(
        self, orders: np.ndarray, chunks: list[list[np.ndarray]], clock: np.ndarray
    ) -> list[Outcome]:
        items = [np.stack(leaves) for leaves in zip(*chunks, strict=True)]
        (done, results), _ = self.executable.call((orders, items), (clock, self.common))
        endings = _watch(done) if _timeline.is_recording() else [0.0] * len(chunks)
        done, results = np.asarray(done), list(map(np.asarray, results))
        return [Outcome(int(done[i]), [y[i] for y in results], t) for i, t in enumerate(endings)]


def _watch(result: jax.Array) -> list[float]:
    """When each device finishes."""

    def wait(shard: Any) -> float:
        shard.data.block_until_ready()
        return time.perf_counter()

    shards = sorted(result.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    with ThreadPoolExecutor(len(shards)) as pool:
        return list(pool.map(wait, shards))


def load(program: Program, plan: Plan, common: list[Array]) -> list[Lane]:
    """Compile for the plan, and give its devices the common values."""
    loaded = []
    for devices in _homes(program, plan):
        shardings = _shardings(devices, common)
        placed = list(map(meshes.place, common, shardings))
        loaded.append((_compile(program, plan, devices, shardings), placed))
    # Devices that wait for each other must not see the clock move at different steps.
    sees_clock = plan.devices[0].platform == "cpu" and not program.cost.mesh_devices
    names = [f"{plan.devices[0].platform}:{d.id}" for d in plan.devices]
    if plan.backend != "queue":
        return [Wave(tuple(names), *loaded[0], sees_clock)]
    if sees_clock:
        names = [f"cpu:{worker}" for worker in range(plan.workers)]
    return [Lane((names[i],), *loaded[i % len(loaded)], sees_clock) for i in range(plan.workers)]


def executable_for(program: Program, plan: Plan, passed: list[Array]) -> Executable:
    """The first lane's, with no need for the prologue's results."""
    devices = _homes(program, plan)[0]
    common = [*passed, *[None] * len(program.prologue.outvars)]
    return _compile(program, plan, devices, _shardings(devices, common))


def _homes(program: Program, plan: Plan) -> list[tuple[Device, ...]]:
    """The devices of each executable."""
    if plan.backend != "queue" or program.cost.mesh_devices:
        return [plan.devices]
    count = len(plan.devices)
    if plan.devices[0].platform == "cpu":  # workers share devices, as each is compiled for anew
        count = math.ceil(min(plan.workers, state.current("cores")) / _CALLS_PER_CPU_DEVICE)
    return [(device,) for device in plan.devices[:count]]


def _shardings(devices: tuple[Device, ...], common: list[Array]) -> tuple[Sharding, ...]:
    """Data from `shard` stays where it is, if that is here. All else goes to every device."""
    everywhere = meshes.on_all(devices)
    if len(devices) == 1:
        return (everywhere,) * len(common)
    by_row = meshes.by_row(devices)
    return tuple(by_row if getattr(x, "sharding", None) == by_row else everywhere for x in common)


def _compile(
    program: Program, plan: Plan, devices: tuple[Device, ...], shardings: tuple[Sharding, ...]
) -> Executable:
    sizes, options = (plan.batch_size, plan.chunk_size), compiling.options_for(program, devices[0])
    return compiling.chunk(program, plan.backend, devices, sizes, shardings, options)

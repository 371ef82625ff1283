"""Chooses the backend, the workers and the batch size for a job."""

import dataclasses
import math

import jax
import jaxlib.version

from jaxrig import _jax_internals
from jaxrig._config import state
from jaxrig._hardware.devices import Device
from jaxrig._parallel import tracing
from jaxrig._parallel.cost import Cost, size_in_bytes
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.program import Program
from jaxrig._parallel.tracing import Trace

# Work is in the units of `cost`.
_TINY_WORK = 1_000_000  # about what it costs to set a second device going
_CHUNK_WORK = 4_000_000  # enough to hide the dispatch of one chunk
_CPU_CACHE_BYTES = 128 * 2**10  # for a batch's largest intermediate; several live at once
_ACCELERATOR_BATCH_BYTES = 256 * 2**20
_LARGEST_CPU_BATCH = 1024
_QUEUE_CHUNK_BYTES = 2**20
_WAVE_BYTES = 64 * 2**20
_SMALLEST_CAPACITY = 64

# jaxlib 0.10 hands a large LAPACK batch to XLA's thread pool and blocks on it. That deadlocks when
# every thread of the pool is running such a program. Its threshold is 200,000 operations, and
# the costliest routines count many times our `lapack_work`.
_LAPACK_BATCHES_BLOCK = jaxlib.version.__version_info__ < (0, 11, 2)
_BLOCKING_LAPACK_WORK = 200_000 // 64


@dataclasses.dataclass(frozen=True)
class Plan:
    backend: str
    devices: tuple[Device, ...]
    workers: int
    """One per device, except that a CPU queue has one per core."""
    batch_size: int
    capacity: int
    """The most items in one worker's chunk; a multiple of the batch size."""
    least_chunk: int = 1
    """The fewest items that are worth a dispatch."""


def plan(trace: Trace, job: Job, chosen: Options) -> Plan:
    """The plan for a call with concrete values."""
    cost = trace.program.cost
    devices = chosen.devices or _default_devices()
    on_cpu = devices[0].platform == "cpu"
    backend = chosen.backend or ("queue" if on_cpu or _needs_queue(cost, devices) else "shard_map")

    workers = len(devices)
    if backend == "queue" and on_cpu and chosen.devices is None:
        workers = max(workers, state.current("cores"))
    if _is_tiny(cost, job, chosen):
        backend, workers = "queue", 1
    workers = max(1, min(workers, job.length))

    # Sizes are rounded up to powers of two, so that near lengths share an executable.
    share = _round_up(job.length / workers)
    batch = min(chosen.batch_size or _batch_size(cost, on_cpu), share)
    if on_cpu and _would_deadlock(cost, batch):
        workers = 1

    chunk_bytes = _QUEUE_CHUNK_BYTES if backend == "queue" and on_cpu else _WAVE_BYTES
    rows = min(_round_down(chunk_bytes / _row_bytes(trace.program)), max(share, _SMALLEST_CAPACITY))
    least_chunk = 1 if cost.is_uneven or cost.is_foreign else _CHUNK_WORK / max(cost.work, 1)
    capacity = math.ceil(rows / batch) * batch
    return Plan(backend, devices[:workers], workers, batch, capacity, math.ceil(least_chunk))


def plan_staged(trace: Trace, job: Job, chosen: Options) -> Plan:
    """The plan for a call under a transformation: one chunk per device, of even batches."""
    if chosen.backend == "queue" and not tracing.nested.value:
        raise ValueError(
            "backend='queue' cannot run under jit, grad or vmap, because its threads need concrete "
            "values. Use backend='auto' or 'shard_map' here, or call it outside."
        )
    cost = trace.program.cost
    # All or one: JAX refuses a program that holds meshes over different devices.
    devices = chosen.devices or _default_devices()
    on_cpu = devices[0].platform == "cpu"
    if (
        tracing.nested.value
        or not jax.sharding.get_abstract_mesh().empty
        or job.length < 2
        or _is_tiny(cost, job, chosen)
        or (cost.is_foreign and chosen.backend is None)  # padding would repeat its calls
        or (on_cpu and cost.lapack_work and _LAPACK_BATCHES_BLOCK)  # an outer vmap may batch it
    ):
        devices = devices[:1]
    share = max(1, math.ceil(job.length / len(devices)))
    steps = math.ceil(share / (chosen.batch_size or _batch_size(cost, on_cpu)))
    batch = math.ceil(share / steps)
    return Plan(chosen.backend or "shard_map", devices, len(devices), batch, steps * batch)


def _default_devices() -> tuple[Device, ...]:
    """The local devices of the platform that `jax.default_device` names, that one first."""
    first = _jax_internals.option("jax_default_device")
    if first is None or isinstance(first, str):
        return tuple(jax.local_devices(backend=first))
    return (first, *(d for d in jax.local_devices(backend=first.platform) if d != first))


def _needs_queue(cost: Cost, devices: tuple[Device, ...]) -> bool:
    return len(devices) == 1 or cost.is_uneven or cost.is_foreign


def _is_tiny(cost: Cost, job: Job, chosen: Options) -> bool:
    is_ours_to_choose = chosen.backend is None and chosen.devices is None
    is_predictable = not (cost.is_uneven or cost.is_foreign)
    return is_ours_to_choose and is_predictable and cost.work * job.length < _TINY_WORK


def _batch_size(cost: Cost, on_cpu: bool) -> int:
    if cost.is_foreign:
        return 1
    if not on_cpu:
        return _round_down(_ACCELERATOR_BATCH_BYTES / cost.largest_intermediate)
    if cost.is_uneven:
        return 1  # in a batch, every item loops as long as the slowest and takes every branch
    # A batch reads a large shared matrix once, which repays leaving the cache.
    room = max(_CPU_CACHE_BYTES, cost.largest_factor // 4)
    batch = min(room / cost.largest_intermediate, _LARGEST_CPU_BATCH)
    if cost.lapack_work and _LAPACK_BATCHES_BLOCK:
        batch = min(batch, _BLOCKING_LAPACK_WORK / cost.lapack_work)
    return _round_down(batch)


def _would_deadlock(cost: Cost, batch: int) -> bool:
    is_batched = batch > 1 or cost.has_lapack_batch
    return _LAPACK_BATCHES_BLOCK and is_batched and batch * cost.lapack_work > _BLOCKING_LAPACK_WORK


def _row_bytes(program: Program) -> int:
    return max(1, sum(map(size_in_bytes, [*program.item_types, *program.result_types])))


def _round_up(size: float) -> int:
    return 1 << (max(1, math.ceil(size)) - 1).bit_length()


def _round_down(size: float) -> int:
    return 1 << max(1, int(size)).bit_length() - 1

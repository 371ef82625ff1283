"""Workers that run XLA executables, for the backends "queue", "shard_map" and "pmap".

Each worker is fed by one thread. A queue has a worker for each core or accelerator. The other
backends have a single `MeshWorker`, which runs all the devices in step.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jaxrig._compile import executables, lowering
from jaxrig._compile.backends import BatchFunction
from jaxrig._compile.executables import Executable, struct
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._config import state
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr.cost import size_in_bytes
from jaxrig._parallel import meshes
from jaxrig._parallel.host.buffers import Items, Results
from jaxrig._parallel.planning import memory, sizes
from jaxrig._parallel.planning.plan import Plan
from jaxrig._support import timeline
from jaxrig._support.type_aliases import Array

# XLA runs this many calls side by side on one CPU device.
_CALLS_PER_CPU_DEVICE = 32
_LIGHT_PROLOGUE_WORK = 100_000  # less than the dispatch of a chunk


class Outcome(NamedTuple):
    """The result of starting one chunk. Its arrays may still be being computed."""

    count: Array
    """The number of items that were computed, padding included."""
    results: Sequence[Array] | None
    """The chunk's results, or `None` if they were written straight into the buffer."""
    ended: float | None = None


@dataclasses.dataclass(frozen=True)
class QueueWorker:
    """A worker that runs one chunk at a time."""

    names: tuple[str, ...]
    """The labels for the timeline, one for each chunk that the worker takes at once."""
    devices: tuple[Device, ...]
    executable: Executable
    body_consts: list[Array]
    chunk_size: int
    is_preemptible: bool
    """Whether the schedule's clock can cut a running chunk short."""
    shortest_chunk_seconds = 0.005
    """The least time that a chunk should take, so that its dispatch is a small part of it."""

    def cut(self, items: Items, spans: list[range]) -> list[list[Array]]:
        """Cut a chunk for each span, and start moving it to the device that needs it."""
        return [items.chunk(span, self.chunk_size, meshes.on_all(self.devices)) for span in spans]

    def start(
        self, spans: list[range], chunks: list[list[Array]], now: int, clock: Array, buffer: Results
    ) -> list[Outcome]:
        """Dispatch the chunks. `now` is the value that `clock` had when the spans were taken."""
        request = np.array([len(spans[0]), now], np.int32)
        outcome, _ = self.executable.call((request, chunks[0]), (clock, self.body_consts))
        return [Outcome(*outcome)]


class MeshWorker(QueueWorker):
    """A worker for `shard_map` or `pmap`, which takes a chunk for every device at once."""

    def cut(self, items: Items, spans: list[range]) -> list[list[Array]]:
        routes = zip(spans, self.devices, strict=True)
        return [items.chunk(span, self.chunk_size, meshes.on_all((to,))) for span, to in routes]

    def start(
        self, spans: list[range], chunks: list[list[Array]], now: int, clock: Array, buffer: Results
    ) -> list[Outcome]:
        requests = np.array([(len(span), now) for span in spans], np.int32)
        items = [self._stack(leaves) for leaves in zip(*chunks, strict=True)]
        (done, results), _ = self.executable.call((requests, items), (clock, self.body_consts))
        endings = _finish_times(done) if timeline.is_recording() else [None] * len(chunks)
        rows = zip(endings, *map(self._unstack, (done, *results)), strict=True)
        return [Outcome(count, ys, ended) for ended, count, *ys in rows]

    def _stack(self, rows: Sequence[Array]) -> Array:
        if not hardware.is_accelerator(self.devices[0]):
            return np.stack(rows)
        shards = [jax.device_put(x, d)[None] for x, d in zip(rows, self.devices, strict=True)]
        return meshes.stack(shards, self.devices)

    def _unstack(self, stacked: jax.Array) -> Any:
        if not hardware.is_accelerator(self.devices[0]):
            return np.asarray(stacked)
        return [shard[0] for shard in _shards(stacked)]


def load(program: Program, plan: Plan, broadcast_args: list[Array]) -> list[QueueWorker]:
    """Run the prologue, and give each of the plan's workers its executable and constants."""
    device = meshes.local(plan.devices)[0]
    consts = [broadcast_args[i] for i in program.body_inputs]
    inputs = [broadcast_args[i] for i in program.prologue_inputs]
    if _repeats_prologue(program, device):
        consts += inputs
    elif program.prologue.eqns:
        inputs = [meshes.place(x, meshes.on_all((device,))) for x in inputs]
        consts += xla_prologue(program, device).call(*inputs)
    loaded = []
    for devices in _executable_devices(program, plan):
        shardings = _shardings(devices, consts)
        executable = _executable_for(program, plan, devices, shardings)
        loaded.append(
            (devices, executable, list(map(meshes.place, consts, shardings)), plan.chunk_size)
        )
    # Devices that meet in collectives cannot be preempted: each could stop at a different step.
    is_preemptible = not (hardware.is_accelerator(plan.devices[0]) or program.cost.mesh_devices)
    names = list(map(meshes.name, plan.devices))
    if plan.backend != "queue":
        return [MeshWorker(tuple(names), *loaded[0], is_preemptible)]
    if is_preemptible:
        names = [f"cpu:{worker}" for worker in range(plan.workers)]
    return [
        QueueWorker((names[i],), *loaded[i % len(loaded)], is_preemptible)
        for i in range(plan.workers)
    ]


def working_memory(program: Program, plan: Plan, broadcast_args: list[Array]) -> int:
    """Return the bytes that the plan's workers need, by XLA's analysis of their executables."""
    device, devices = meshes.local(plan.devices)[0], _executable_devices(program, plan)[0]
    consts = [broadcast_args[i] for i in program.body_inputs]
    consts += _const_types(program, device)[len(consts) :]
    shardings = _shardings(devices, consts)
    each = _executable_for(program, plan, devices, shardings).working_bytes
    if hardware.is_accelerator(device):  # one chunk is uploading, and two have been dispatched
        each += plan.chunk_size * (3 * program.item_bytes + program.result_bytes)
    else:  # a chunk's items may be copied twice
        each += plan.chunk_size * 2 * program.item_bytes
    if plan.backend != "queue" and len(plan.devices) > 1:
        each += sum(map(size_in_bytes, program.const_types))  # every device has a copy
    need = each * memory.sharing(device, max(plan.workers, len(plan.devices)))
    if program.prologue.eqns and not _repeats_prologue(program, device):
        need += xla_prologue(program, device).working_bytes
    return need


def xla_prologue(program: Program, device: Device) -> Executable:
    return lowering.prologue(program, CompileTarget.of(device), meshes.on_all((device,)))


def _repeats_prologue(program: Program, device: Device) -> bool:
    """Return whether the prologue is light enough to run in every chunk, saving a compilation."""
    is_light = sizes.is_below(_LIGHT_PROLOGUE_WORK, program.prologue_cost, 1)
    return is_light and not (hardware.is_accelerator(device) or program.cost.mesh_devices)


def _const_types(program: Program, device: Device) -> list[Any]:
    """Return the types of a chunk's constants, which are the prologue's inputs if it runs that."""
    if not _repeats_prologue(program, device):
        return program.const_types
    return [program.broadcast_types[i] for i in (*program.body_inputs, *program.prologue_inputs)]


def _executable_devices(program: Program, plan: Plan) -> list[tuple[Device, ...]]:
    """Return the devices of each executable that the plan needs."""
    if plan.backend != "queue" or program.cost.mesh_devices:
        return [plan.devices]
    count = len(plan.devices)
    if not hardware.is_accelerator(plan.devices[0]):  # use few, since each needs a compilation
        count = math.ceil(min(plan.workers, state.current("cores")) / _CALLS_PER_CPU_DEVICE)
    return [(device,) for device in plan.devices[:count]]


def _shardings(devices: tuple[Device, ...], consts: list[Array]) -> tuple[Sharding, ...]:
    """Return each constant's sharding: replicated, unless `shard` has put it on these devices."""
    everywhere = meshes.on_all(devices)
    if len(devices) == 1:
        return (everywhere,) * len(consts)
    by_row = meshes.row_sharded(devices)
    return tuple(by_row if getattr(x, "sharding", None) == by_row else everywhere for x in consts)


def _executable_for(
    program: Program, plan: Plan, devices: tuple[Device, ...], const_shardings: tuple[Sharding, ...]
) -> Executable:
    target = CompileTarget.of(devices[0], plan.lowering)
    batch, chunk = plan.batch_size, plan.chunk_size
    has_loop = not (
        hardware.is_accelerator(devices[0]) and plan.backend == "queue" and batch == chunk
    )
    return _compile(program, target, plan.backend, devices, batch, chunk, const_shardings, has_loop)


@executables.cached
def _compile(
    program: Program,
    target: CompileTarget,
    backend: str,
    devices: tuple[Device, ...],
    batch_size: int,
    chunk_size: int,
    const_shardings: tuple[Sharding, ...],
    has_loop: bool,
) -> Executable:
    """Compile the function of a chunk.

    It takes `((count, now), items)` and `(clock, consts)`. For `shard_map` and `pmap`, the first of
    these and the results have a leading axis over the devices.
    """
    own = everywhere = meshes.on_all(devices)
    lead: tuple[int, ...] = ()
    if backend != "queue":
        own, lead = meshes.row_sharded(devices), (len(devices),)
    pair = jax.core.ShapedArray((2,), np.int32)
    items = [struct(x, own, (*lead, chunk_size)) for x in program.item_types]
    consts = list(map(struct, _const_types(program, devices[0]), const_shardings))
    arguments = ((struct(pair, own, lead), items), (struct(pair, everywhere), consts))

    on_batch = lowering.lower(program, target)
    fn: meshes.DeviceFunction = functools.partial(_one_batch, on_batch)
    if has_loop:
        fn = functools.partial(_batch_loop, on_batch, program.result_types, batch_size)
    if _repeats_prologue(program, devices[0]):
        fn = functools.partial(_after_prologue, program, fn)
    jitted = jax.jit(meshes.spread(fn, backend, devices) if lead else fn, out_shardings=own)
    return executables.build(jitted, arguments, lowering.compiler_options(program, target))


def _after_prologue(
    program: Program, fn: meshes.DeviceFunction, own: Any, common: Any
) -> tuple[Any, Any]:
    (clock, given), count = common, len(program.body_inputs)
    return fn(own, (clock, [*given[:count], *program.run_prologue(*given[count:])]))


def _one_batch(on_batch: BatchFunction, own: Any, common: Any) -> tuple[Any, Any]:
    """Compute a one-batch chunk with no loop, whose test an accelerator would send to the host."""
    (_, items), (_, consts) = own, common
    return (np.int32(len(items[0])), on_batch(items, consts)), ()


def _batch_loop(
    on_batch: BatchFunction, result_types: list[Any], batch_size: int, own: Any, common: Any
) -> tuple[Any, Any]:
    """Compute a chunk's first `count` items, or fewer if the clock moves past `now`.

    The count is a run-time value, so one executable serves every length and skips the padding.
    Returns how many items were computed, and the chunk's results.
    """
    (request, items), (clock, consts) = own, common
    steps = len(items[0]) // batch_size
    batches = [x.reshape(steps, batch_size, *x.shape[1:]) for x in items]

    def should_continue(state: tuple[Array, list[Array]]) -> Array:
        (i, _), (count, now) = state, request
        # The clock's two cells are equal. Alternating stops XLA hoisting the read out of the loop.
        return (i * batch_size < count) & ((i == 0) | (_row(clock, i & 1) <= now))

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        i, results = state
        outputs = on_batch([_row(x, i) for x in batches], consts)
        return i + 1, [
            lax.dynamic_update_index_in_dim(y, new, i, 0, allow_negative_indices=False)
            for y, new in zip(results, outputs, strict=True)
        ]

    empty = [jnp.zeros((steps, batch_size, *y.shape), y.dtype) for y in result_types]
    done, results = lax.while_loop(should_continue, step, (np.int32(0), empty))
    return (done * batch_size, [y.reshape(steps * batch_size, *y.shape[2:]) for y in results]), ()


def _row(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def _finish_times(result: jax.Array) -> list[float]:
    """Wait for each device's shard of a result, and return the time at which it was ready."""

    def wait(shard: jax.Array) -> float:
        shard.block_until_ready()
        return time.perf_counter()

    shards = _shards(result)
    with ThreadPoolExecutor(len(shards)) as pool:
        return list(pool.map(wait, shards))


def _shards(stacked: jax.Array) -> list[jax.Array]:
    shards = sorted(stacked.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return [shard.data for shard in shards]

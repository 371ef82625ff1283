"""Builds and calls the JAX computation of `map_sum`, and of `map` under a transformation."""

import dataclasses
import functools
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import executables, lowering
from jaxrig._compile.executables import Executable
from jaxrig._compile.program import Program
from jaxrig._compile.target import CompileTarget
from jaxrig._hardware import blas, views
from jaxrig._hardware import devices as hardware
from jaxrig._hardware.devices import Device
from jaxrig._parallel import meshes, traces
from jaxrig._parallel.cluster import agreement, division
from jaxrig._parallel.inputs import Job
from jaxrig._parallel.options import Options
from jaxrig._parallel.planning import memory
from jaxrig._parallel.planning.plan import Task
from jaxrig._parallel.traced import callers_mesh, loop, placement, primitive
from jaxrig._parallel.traced.layout import Layout, cluster_layout
from jaxrig._parallel.traced.loop import LoopOptions, Results
from jaxrig._parallel.traces import Trace
from jaxrig._support import jax_internals, peers, timeline
from jaxrig._support.type_aliases import Array, PyTree

# Up to this size, items are handed to every device, which cuts out its own shard.
_SMALL_BYTES = 2**20


class _Computation(NamedTuple):
    """A function of the items and the broadcast arguments. Equal ones share an executable."""

    program: Program
    target: CompileTarget
    options: LoopOptions
    is_split: bool
    """Whether the items arrive already split into shards."""
    is_sum: bool

    def in_loop(self, items: list[Array], args: list[Array]) -> list[Array]:
        """Compute the results with the loop primitive."""
        program, layout = self.program, self.options.layout
        # In the loop, a `custom_vjp` of the broadcast arguments would see each batch's cotangent.
        has_shared_vjp = "custom_vjp_call" in program.prologue_cost.primitives
        if self.options.is_deterministic and self.is_sum and not has_shared_vjp:
            program = program.unhoisted()  # only arithmetic in the loop has a fixed order
        on_batch = lowering.lower(program, self.target, may_be_transformed=True)

        def body(mask: Array, batch: list[Array], consts: list[Array]) -> Results:
            # Stacked results are masked too, so that no cotangent reaches an item twice.
            results = [loop.where_rows(mask, y, jnp.zeros_like(y)) for y in on_batch(batch, consts)]
            return ([], [_widen(y).sum(0) for y in results]) if self.is_sum else (results, [])

        if not self.is_split and meshes.spans_processes(layout.devices):
            # Replicate the items, so that every process can read their gradient.
            items = jax.lax.with_sharding_constraint(items, meshes.on_all(layout.devices))
        shards = items if self.is_split else list(map(layout.split, items))
        stacked, summed = primitive.bind(body, self.options, shards, program.body_consts(args))
        if not self.is_sum:
            return list(map(layout.join, stacked))
        typed = zip(summed, program.result_types, strict=True)
        return [y.astype(t.dtype) if jnp.issubdtype(t.dtype, jnp.floating) else y for y, t in typed]

    def on_callers_mesh(
        self, partition: callers_mesh.Partition, items: list[Array], args: list[Array]
    ) -> list[Array]:
        """Compute the results with plain `vmap`, over the caller's mesh."""
        items = list(map(self.options.layout.join, items)) if self.is_split else items
        on_batch = lowering.lower(self.program, self.target, may_be_transformed=True)
        consts, batch_size = self.program.body_consts(args), self.options.batch_size
        return callers_mesh.evaluate(on_batch, partition, batch_size, self.is_sum, items, consts)


def evaluate(task: Task) -> PyTree:
    """Return a job's stacked results, or their sum if `options.reduce` is set."""
    job, options, trace, plan, _ = task
    program, args = trace.program, [*trace.captured, *job.broadcast_args]
    if job.length == 0:
        empty = [jnp.zeros((0, *y.shape), y.dtype) for y in program.result_types]
        return trace.rebuild([y.sum(0) for y in empty] if options.reduce else empty)

    layout = job.layout or Layout(job.length, plan.devices)
    target = CompileTarget.of(plan.devices[0], plan.lowering)
    loop_options = LoopOptions(
        layout=layout,
        backend=plan.backend,
        batch_size=plan.batch_size,
        is_batch_size_given=program.cost.needs_batch_of_one or options.batch_size is not None,
        reduce=options.reduce or "auto",
        is_deterministic=target.is_deterministic,
        max_memory=_memory_for_loop(program, layout, options.max_memory),
        is_pinned=plan._is_pinned,
    )
    items, is_split = _prepare_items(program, job, loop_options, args)
    computation = _Computation(program, target, loop_options, is_split, bool(options.reduce))
    if jax_internals.is_transforming() or program.cost.mesh_devices:
        jitted = _jitted(computation, plan._partition, program.fingerprint.rules)
        if len(plan.devices) == 1 or placement.is_staging():
            return trace.rebuild(jitted(items, args))
        if plan._is_pinned:
            move = functools.partial(placement.move_if_elsewhere, devices=plan.devices)
            return trace.rebuild(jitted(list(map(move, items)), list(map(move, args))))
        # Under `grad` or `vmap` alone this runs at once, so no array may be tied to one device.
        items = items if is_split else placement.uncommitted(items)
        return trace.rebuild(placement.uncommitted(jitted(items, placement.uncommitted(args))))
    return trace.rebuild(_run_sum(computation, items, trace.concrete_args(job)))


def cluster_devices(job: Job, options: Options, trace: Trace) -> tuple[Device, ...]:
    """Check that a cluster's processes share this sum, and return the devices that they offer.

    There are none if the sum keeps to this process, or if sharded data has fixed its devices.
    """
    if not options.spans_cluster:
        if job.layout and not traces.nested.value:
            division.refuse_local(job.layout.devices)
        return ()
    if job.layout and not meshes.spans_processes(job.layout.devices):
        return ()
    terms: dict[str, Any] = trace.cluster_digests(job) | {"options": f"reduce={options.reduce!r}"}
    if job.layout or trace.program.cost.mesh_devices:  # sharded data has chosen the devices
        agreement.check_same_call("map_sum", None, **terms)
        return ()
    own = options.devices or hardware.default_devices()
    return cluster_layout("map_sum", job.length, own, **terms).devices


def _memory_for_loop(program: Program, layout: Layout, max_memory: int | None) -> int | None:
    """Return `max_memory` less what the prologue takes on all devices. Raise if it cannot fit."""
    own = meshes.local(layout.devices)
    device, sharing = own[0], memory.sharing(own[0], len(own))
    need = sharing * (program.cost_with_prologue.all_intermediates - program.cost.all_intermediates)
    bound = memory.limit(max_memory, device, need)
    if need > bound / 4:  # the estimate is an upper bound, so compile to get the real figure
        with jax.core.eval_context():
            target, here = CompileTarget.of(device), meshes.on_all((device,))
            need = sharing * lowering.prologue(program, target, here).working_bytes
    if need >= bound:
        raise memory.limit_error(need, bound, 1, max_memory)
    return max_memory and max_memory - max(need, 0)


def _prepare_items(
    program: Program, job: Job, options: LoopOptions, args: list[Array]
) -> tuple[list[Array], bool]:
    """Return the items as the loop should get them, and whether they are split into shards."""
    layout = options.layout
    if job.layout:
        return job.items, True
    is_small = len(layout.devices) == 1 or job.length * program.item_bytes <= _SMALL_BYTES
    is_transforming = jax_internals.is_transforming()
    # JAX refuses a constant that lies in other processes.
    is_constant = is_transforming and meshes.spans_processes(layout.devices)
    if job.has_traced_items or is_small or is_constant:
        return job.whole_items(), False
    shards = [layout.place(x, t.dtype) for x, t in job.typed_items]
    if is_transforming and not options.is_pinned:
        is_beside_others = any(meshes.is_on_user_mesh(jax.typeof(x).sharding) for x in args)
        if is_beside_others or placement.is_staging():  # the program may run on other devices
            return list(map(np.asarray, shards)), True
    return shards, True


def _widen(y: Array) -> Array:
    """Convert floats narrower than float32 to it, so that they are summed accurately."""
    is_narrow = jnp.issubdtype(y.dtype, jnp.floating) and y.dtype.itemsize < 4
    return y.astype(np.float32) if is_narrow else y


@executables.cached
def _jitted(
    computation: _Computation, partition: callers_mesh.Partition | None, rules: Hashable
) -> Any:
    """Jit a computation. `rules` keys the cache, as equal programs can differ in derivatives."""
    if partition:
        return jax.jit(functools.partial(_Computation.on_callers_mesh, computation, partition))
    return jax.jit(functools.partial(_Computation.in_loop, computation))


@executables.cached
def _compiled(computation: _Computation) -> Executable:
    program, target, options, is_split, _ = computation
    layout, everywhere = options.layout, meshes.on_all(options.layout.devices)
    lead = (len(layout.devices), layout.rows) if is_split else (layout.length,)
    home = meshes.row_sharded(layout.devices) if is_split else everywhere
    items = [executables.struct(x, home, lead) for x in program.item_types]
    args = [executables.struct(x, everywhere) for x in program.broadcast_types]
    jitted = jax.jit(functools.partial(_Computation.in_loop, computation))
    return executables.build(jitted, (items, args), lowering.compiler_options(program, target))


def _run_sum(computation: _Computation, items: list[Array], args: list[Array]) -> list[Array]:
    """Run a sum of concrete values, through an executable that is compiled ahead of time."""
    devices = computation.options.layout.devices
    in_cluster = meshes.spans_processes(devices)
    options = dataclasses.replace(computation.options, returns_partials=in_cluster)
    executable = _compiled(computation._replace(options=options))
    everywhere = meshes.on_all(devices)
    home = meshes.row_sharded(devices) if computation.is_split else everywhere
    items = [meshes.place(x, home) for x in items]
    args = [meshes.place(x, everywhere) for x in args]
    on_accelerator, started = hardware.is_accelerator(devices[0]), time.perf_counter()
    with blas.single_threaded(if_=len(devices) > 1 and not on_accelerator):
        totals = jax.block_until_ready(executable.call(items, args))
    for device in meshes.local(devices):
        timeline.record(meshes.name(device), "compute", started, time.perf_counter())
    if in_cluster:
        peers.barrier()  # a collective would time out on a late process, or hang on a failed one
        _, totals = _combiner(options)(totals, ())
    default = hardware.default_devices()[0]
    return [
        meshes.uncommitted(y if on_accelerator else views.numpy_view(y), default) for y in totals
    ]


@executables.cached
def _combiner(options: LoopOptions) -> Any:
    """Return the collective that adds up the partial sums of a loop that `returns_partials`."""

    def combine(partials: list[Array], _: Any) -> Any:
        return (), [loop.combine(y, options, options.is_deterministic) for y in partials]

    return jax.jit(meshes.spread(combine, "shard_map", options.layout.devices))

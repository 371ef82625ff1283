"""A job as one JAX computation: `map_sum`, and `map` under `jit`, `grad` or `vmap`."""

import dataclasses
import functools
import time
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig import _jax_internals, _peers, _timeline
from jaxrig._config import state
from jaxrig._hardware import blas
from jaxrig._hardware.devices import Device
from jaxrig._parallel import (
    agreeing,
    cluster,
    compiling,
    digests,
    looping,
    memory,
    meshes,
    options,
    rules,
    tracing,
)
from jaxrig._parallel.inputs import Array, Job, PyTree
from jaxrig._parallel.layout import Layout
from jaxrig._parallel.loop_primitive import loop
from jaxrig._parallel.looping import LoopPlan, Results
from jaxrig._parallel.options import Options
from jaxrig._parallel.program import Program
from jaxrig._parallel.tracing import Trace

# Up to this size, items are handed to every device, which cuts out its own window.
_SMALL_BYTES = 2**20
# XLA may copy traced items to every device. They stay on one if the copies would pass this.
_MOST_COPIED_BYTES = 2**29


def evaluate(job: Job, chosen: Options, reduce: str | None) -> PyTree:
    """Stack the results, or sum them if there is a way to `reduce`."""
    trace = tracing.trace(job)
    program, shared = trace.program, [*trace.captured, *job.shared]
    spanned = _spanned_layout(trace, job, chosen, reduce)
    if job.length == 0:
        empty = [jnp.zeros((0, *y.shape), y.dtype) for y in program.result_types]
        return trace.rebuild([y.sum(0) for y in empty] if reduce else empty)

    layout = spanned or job.layout or _layout(program, job, chosen, reduce)
    plan = _plan(program, job, layout, chosen, reduce)
    items, is_split = _items(program, job, plan.layout)
    form = (program, plan, is_split, reduce is not None)
    if not jax.sharding.get_abstract_mesh().empty:
        return trace.rebuild(_under_users_mesh(*form, items, shared))
    if _jax_internals.is_transforming() or program.cost.mesh_devices:
        if len(devices := plan.layout.devices) > 1:
            items, shared = ([_release(x, devices) for x in xs] for xs in (items, shared))
        return trace.rebuild(_jitted(*form, program.fingerprint.rules)(items, shared))
    plan = dataclasses.replace(plan, stops_short=spanned is not None)
    return trace.rebuild(_run_sum(trace, job, plan, is_split, items))


def _spanned_layout(trace: Trace, job: Job, chosen: Options, reduce: str | None) -> Layout | None:
    """The layout of a sum over a cluster, once all processes have agreed to it."""
    if not chosen.is_shared:
        if job.layout and not tracing.nested.value:
            cluster.refuse_local(job.layout.devices)
        return None
    if job.layout and not cluster.spans_processes(job.layout.devices):
        return None
    terms: dict[str, Any] = digests.across_processes(trace, job) | {"options": f"{reduce=}"}
    if job.layout or trace.program.cost.mesh_devices:  # sharded data has chosen the devices
        agreeing.agree("map_sum", None, **terms)
        return job.layout
    own = chosen.devices or options.default_devices()
    return cluster.lay_out("map_sum", job.length, own, **terms)


def _layout(program: Program, job: Job, chosen: Options, reduce: str | None) -> Layout:
    cost = program.cost
    # All or one: JAX refuses a program that holds meshes over different devices.
    devices = chosen.devices or options.default_devices()
    is_open = not (chosen.backend or chosen.devices)
    copied = _is_traced(job) * job.length * program.item_bytes * len(devices)
    if (
        tracing.nested.value
        or cost.mesh_devices
        or not jax.sharding.get_abstract_mesh().empty
        or (
            is_open
            and reduce in (None, "auto")
            and rules.is_below(rules.TINY_WORK, cost, job.length)
        )
        or (is_open and copied > (chosen.max_memory or _MOST_COPIED_BYTES))
    ):
        devices = devices[:1]
    return Layout(job.length, devices)


def _is_traced(job: Job) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in job.items)


def _plan(
    program: Program, job: Job, layout: Layout, chosen: Options, reduce: str | None
) -> LoopPlan:
    cost = program.cost
    if job.layout and chosen.devices not in (None, meshes.local(layout.devices)):
        raise ValueError(
            f"devices names {len(chosen.devices)} devices, but xs was sharded over "
            f"{len(layout.devices)} others. Leave it out here, and give it to jaxrig.shard."
        )
    batch, _ = rules.batch_size(cost, layout.devices[0].platform == "cpu")
    given = 1 if cost.must_go_singly else chosen.batch_size
    return LoopPlan(
        layout=layout,
        backend="pmap" if chosen.backend == "pmap" else "shard_map",
        batch_size=given or (1 if cost.mesh_devices else batch),
        is_batch_size_given=given is not None,
        reduce=reduce or "auto",
        is_deterministic=state.current("deterministic"),
        max_memory=_left_by_prologue(program, layout, chosen.max_memory),
    )


def _left_by_prologue(program: Program, layout: Layout, max_memory: int | None) -> int | None:
    """Every device runs the prologue. Refuse it if it cannot fit."""
    own = meshes.local(layout.devices)
    device, sharing = own[0], memory.sharing(own[0], len(own))
    need = sharing * (program.cost_with_prologue.all_intermediates - program.cost.all_intermediates)
    bound = memory.limit(max_memory, device, need)
    if need > bound / 4:  # that was an upper bound, which costs no compilation
        with jax.core.eval_context():
            need = sharing * compiling.prologue(program, device, ()).working_bytes
    if need >= bound:
        raise memory.too_large(need, bound, 1, max_memory)
    return max_memory and max_memory - max(need, 0)


def _release(x: Array, devices: tuple[Device, ...]) -> Array:
    """Move an array that is known to be committed elsewhere. Under `jit`, nothing is known."""
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    is_elsewhere = (
        isinstance(value, jax.Array) and value.committed and value.devices() != set(devices)
    )
    return jax.device_put(x, meshes.on_all(devices)) if is_elsewhere else x


def _items(program: Program, job: Job, layout: Layout) -> tuple[list[Array], bool]:
    """The items, and whether they are in windows already."""
    if job.layout:
        return job.items, True
    is_small = len(layout.devices) == 1 or job.length * program.item_bytes <= _SMALL_BYTES
    # JAX refuses a constant that lies in other processes.
    is_constant = _jax_internals.is_transforming() and cluster.spans_processes(layout.devices)
    if _is_traced(job) or is_small or is_constant:
        return job.whole_items(), False
    return [layout.place(x, t.dtype) for x, t in zip(job.items, job.item_types, strict=True)], True


def _evaluate(
    program: Program,
    plan: LoopPlan,
    is_split: bool,
    is_sum: bool,
    items: list[Array],
    shared: list[Array],
) -> list[Array]:
    if plan.is_deterministic and is_sum:
        program = program.unhoisted()  # only the loop's arithmetic is kept in a fixed order

    def kernel(mask: Array, batch: list[Array], common: list[Array]) -> Results:
        # Stacked results are masked too, so that no cotangent reaches an item twice.
        results = [
            looping.where_rows(mask, y, jnp.zeros_like(y)) for y in program.on_batch(batch, common)
        ]
        return ([], [_widen(y).sum(0) for y in results]) if is_sum else (results, [])

    if not is_split and cluster.spans_processes(devices := plan.layout.devices):
        # So that every process can read a gradient for the items.
        items = jax.lax.with_sharding_constraint(items, meshes.on_all(devices))
    windows = items if is_split else list(map(plan.layout.split, items))
    stacked, summed = loop(kernel, plan, windows, program.prepare(shared))
    if not is_sum:
        return list(map(plan.layout.join, stacked))
    typed = zip(summed, program.result_types, strict=True)
    return [y.astype(t.dtype) if jnp.issubdtype(t.dtype, jnp.floating) else y for y, t in typed]


def _widen(y: Array) -> Array:
    is_narrow = jnp.issubdtype(y.dtype, jnp.floating) and y.dtype.itemsize < 4
    return y.astype(np.float32) if is_narrow else y


@compiling.cached
def _jitted(program: Program, plan: LoopPlan, is_split: bool, is_sum: bool, rules: Hashable) -> Any:
    """`rules` is in the key because equal programs can have different custom derivatives."""
    return jax.jit(functools.partial(_evaluate, program, plan, is_split, is_sum))


@compiling.cached
def _compiled_sum(
    program: Program, plan: LoopPlan, is_split: bool, options: compiling.CompilerOptions
) -> compiling.Executable:
    layout, everywhere = plan.layout, meshes.on_all(plan.layout.devices)
    lead = (len(layout.devices), layout.rows) if is_split else (layout.length,)
    home = meshes.by_row(layout.devices) if is_split else everywhere
    items = [compiling.struct(x, home, lead) for x in program.item_types]
    shared = [compiling.struct(x, everywhere) for x in program.shared_types]
    jitted = jax.jit(functools.partial(_evaluate, program, plan, is_split, True))
    return compiling.build(jitted, (items, shared), options)


def _run_sum(
    trace: Trace, job: Job, plan: LoopPlan, is_split: bool, items: list[Array]
) -> list[Array]:
    devices, program = plan.layout.devices, trace.program
    executable = _compiled_sum(program, plan, is_split, compiling.options_for(program, devices[0]))
    everywhere = meshes.on_all(devices)
    home = meshes.by_row(devices) if is_split else everywhere
    items = [meshes.place(x, home) for x in items]
    shared = [meshes.place(x, everywhere) for x in trace.concrete_shared(job)]
    started = time.perf_counter()
    with blas.single_threaded(if_=len(devices) > 1 and devices[0].platform == "cpu"):
        sums = jax.block_until_ready(executable.call(items, shared))
    for device in meshes.local(devices):
        _timeline.record(f"{device.platform}:{device.id}", "compute", started, time.perf_counter())
    if plan.stops_short:
        _peers.meet()  # a process that is late, or has failed, must not be met in a collective
        _, sums = _combiner(plan)(sums, ())
    return [_jax_internals.uncommitted(np.asarray(y), options.default_devices()[0]) for y in sums]


@compiling.cached
def _combiner(plan: LoopPlan) -> Any:
    def combine(partials: list[Array], _: Any) -> Any:
        return (), [looping.combine(y, plan, plan.is_deterministic) for y in partials]

    return jax.jit(meshes.spread(combine, "shard_map", plan.layout.devices))


def _under_users_mesh(
    program: Program,
    plan: LoopPlan,
    is_split: bool,
    is_sum: bool,
    items: list[Array],
    shared: list[Array],
) -> list[Array]:
    """In plain JAX, whose types follow how each value lies over that mesh."""
    items = list(map(plan.layout.join, items)) if is_split else items
    on_item = functools.partial(program.on_item, common=program.prepare(shared))
    if any(jax.typeof(x).sharding.spec[0] for x in items):  # no loop can run along such an axis
        results = jax.vmap(on_item)(items)
    else:
        batch = plan.batch_size if plan.batch_size > 1 else None
        results = jax.lax.map(
            jax.checkpoint(on_item) if is_sum else on_item, items, batch_size=batch
        )
    return [y.sum(0) if is_sum else y for y in results]

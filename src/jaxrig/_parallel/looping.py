"""A loop over batches on every device, as one traceable function. It has no derivative rules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxrig._parallel import compiling, cost, fencing, memory, meshes, reducing, rules, tracing
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.layout import Layout

Results = tuple[list[Array], list[Array]]
"""Those that are stacked by item, and those that are summed."""
Kernel = Callable[[Array, list[Array], list[Array]], Results]
"""From a mask of the items that count, a batch, and the common values. It takes any batch size."""

# Under `deterministic`, batches are sized as if there were this many devices.
_NOMINAL_DEVICES = 16


@dataclasses.dataclass(frozen=True)
class LoopPlan:
    layout: Layout
    backend: str
    batch_size: int
    is_batch_size_given: bool
    reduce: str
    is_deterministic: bool
    max_memory: int | None
    stops_short: bool = False
    """Whether to return each device's partial sums, for `combine` to add up later."""


def trace(
    kernel: Kernel, plan: LoopPlan, windows: list[Any], common: list[Any]
) -> tuple[ClosedJaxpr, int]:
    """The loop, given the types of its inputs, and how many of its results are stacked."""
    # Outside the mesh, since solvers such as optimistix's cannot be traced inside one.
    with tracing.nested(True):
        on_batch, result_types = _trace_within_memory(kernel, plan, windows, common)
    if plan.is_deterministic and result_types[1]:
        on_batch = fencing.fence(on_batch)
    loop = functools.partial(_on_all_devices, on_batch, result_types, plan)
    return jax.make_jaxpr(loop)(windows, common), len(result_types[0])


def _trace_within_memory(
    kernel: Kernel, plan: LoopPlan, windows: list[Any], common: list[Any]
) -> tuple[ClosedJaxpr, Results]:
    layout, own = plan.layout, meshes.local(plan.layout.devices)
    device, sharing = own[0], memory.sharing(own[0], len(own))

    def traced(batch: int) -> tuple[ClosedJaxpr, Results]:
        items = [jax.ShapeDtypeStruct((batch, *x.shape[2:]), x.dtype) for x in windows]
        mask = jax.ShapeDtypeStruct((batch,), bool)
        return jax.make_jaxpr(kernel, return_shape=True)(mask, items, common)

    widest = int(np.diff(layout.group_edges).min()) if plan.is_deterministic else layout.rows
    widest = max(widest, 1)  # a process may have brought no items
    batch = min(plan.batch_size, widest)
    on_batch, result_types = traced(batch)
    # Every batch adds to every sum, so large sums want fewer batches.
    growth = sum(map(cost.size_in_bytes, result_types[1])) // rules.CPU_CACHE_BYTES
    if growth > 1 and batch > 1 and not plan.is_batch_size_given:
        batch = min(rules.round_down(batch * growth), widest)
        on_batch, result_types = traced(batch)

    while True:
        each = cost.estimate(on_batch.jaxpr).all_intermediates
        bound = memory.limit(plan.max_memory, device, each * sharing)
        room = bound / (_NOMINAL_DEVICES if plan.is_deterministic else sharing)
        if each > room:  # that was an upper bound, which costs no compilation
            each = _analyse(on_batch, device)
        is_adjustable = batch > 1 and not plan.is_batch_size_given
        if each > room and is_adjustable and (plan.max_memory or not plan.is_deterministic):
            batch = rules.round_down(batch * room / each)
            on_batch, result_types = traced(batch)
        elif each * sharing > bound:
            raise memory.too_large(each * sharing, bound, batch, plan.max_memory)
        else:
            return on_batch, result_types


def _analyse(on_batch: ClosedJaxpr, device: Any) -> int:
    """A batch's own rows, its working memory, and the sums that it is added to."""
    inputs = tuple(compiling.struct(aval, meshes.on_all((device,))) for aval in on_batch.in_avals)
    with jax.core.eval_context():
        executable = compiling.build(jax.jit(jax.extend.core.jaxpr_as_fun(on_batch)), inputs, ())
    return executable.working_bytes + 2 * sum(map(cost.size_in_bytes, on_batch.out_avals))


def _on_all_devices(
    on_batch: ClosedJaxpr,
    result_types: Results,
    plan: LoopPlan,
    windows: list[Array],
    common: list[Array],
) -> Results:
    layout, num_devices = plan.layout, len(plan.layout.devices)
    (batch,) = on_batch.in_avals[0].shape
    sum_bytes = sum(map(cost.size_in_bytes, result_types[1]))
    # Adding group by group also keeps rounding small in a long sum.
    is_long = layout.length >= 8 * batch * layout.num_groups
    with jax.ensure_compile_time_eval():
        bounds = jnp.asarray(layout.bounds(bool(sum_bytes) and (plan.is_deterministic or is_long)))
    on_device = functools.partial(_on_device, on_batch, result_types, plan.is_deterministic)
    keeps_order = plan.is_deterministic and bool(sum_bytes)

    def on_mesh(own: Any, common: list[Array]) -> Results:
        stacked, partials = on_device(own, common)
        if plan.stops_short:
            return partials, []
        return stacked, [combine(y, plan, keeps_order) for y in partials]

    own = meshes.local(layout.devices)
    is_all_here = len(own) == num_devices
    if num_devices == 1:
        results = on_device((bounds[0], [x[0] for x in windows]), common)
        stacked, partials = jax.tree.map(lambda y: y[None], results)
    elif (
        is_all_here
        and own[0].platform == "cpu"
        and rules.would_deadlock(cost.estimate(on_batch.jaxpr))
    ):
        stacked, partials = lax.map(lambda own: on_device(own, common), (bounds, windows))
    else:
        return meshes.spread(on_mesh, plan.backend, layout.devices)((bounds, windows), common)
    if keeps_order:
        return stacked, [reducing.in_fixed_order(y, layout) for y in partials]
    return stacked, [y.sum((0, 1), dtype=y.dtype) for y in partials]


def combine(partials: Array, plan: LoopPlan, keeps_order: bool) -> Array:
    """On each device of the mesh: the total of every device's partial sums."""
    if keeps_order:
        return reducing.in_fixed_order(lax.all_gather(partials, meshes.AXIS), plan.layout)
    own = partials.sum(0, dtype=partials.dtype)
    return reducing.across_devices(own, plan.reduce, len(plan.layout.devices))


def _on_device(
    on_batch: ClosedJaxpr, result_types: Results, keeps_groups: bool, own: Any, common: list[Array]
) -> Results:
    """Returns the window's stacked results, and sums with a row for each group or one for all."""
    bounds, windows = own
    (batch,) = on_batch.in_avals[0].shape
    stacked_types, summed_types = result_types

    def rows(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, batch, allow_negative_indices=False)

    def zeros() -> list[Array]:
        return [jnp.zeros(y.shape, y.dtype) for y in summed_types]

    def on_group(so_far: Results, group: tuple[Array, Array]) -> tuple[Results, list[Array]]:
        (stacked, totals), (low, high) = so_far, group

        def step(i: Array, carry: Results) -> Results:
            # The last batch steps back over items already done, where others would pad.
            first = low + i * batch
            start = lax.max(lax.min(first, high - batch), np.zeros((), low.dtype))
            index = start + lax.iota(start.dtype, batch)
            mask = (index >= first) & (index < high)
            inputs = (mask, *(rows(x, start) for x in windows), *common)
            news = jax.extend.core.jaxpr_as_fun(on_batch)(*inputs)
            stacked, sums = carry
            stacked = [
                lax.dynamic_update_slice_in_dim(y, where_rows(mask, new, rows(y, start)), start, 0)
                for y, new in zip(stacked, news, strict=False)
            ]
            return stacked, [y + new for y, new in zip(sums, news[len(stacked) :], strict=True)]

        steps = (high - low + (batch - 1)) // batch
        stacked, sums = lax.fori_loop(np.zeros((), low.dtype), steps, step, (stacked, zeros()))
        if keeps_groups:
            return (stacked, totals), sums
        return (stacked, list(map(lax.add, totals, sums))), []

    empty = [jnp.zeros((len(windows[0]), *y.shape[1:]), y.dtype) for y in stacked_types]
    (stacked, totals), by_group = lax.scan(on_group, (empty, zeros()), (bounds[:-1], bounds[1:]))
    return stacked, by_group if keeps_groups else [y[None] for y in totals]


def where_rows(mask: Array, x: Array, otherwise: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(mask, x.shape, (0,)), x, otherwise)

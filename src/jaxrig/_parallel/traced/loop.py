"""The loop over batches on every device, as one traceable function.

`primitive` gives it its derivative and batching rules.
"""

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

from jaxrig._compile import executables
from jaxrig._hardware.devices import Device
from jaxrig._jaxpr import cost
from jaxrig._parallel import meshes, traces
from jaxrig._parallel.meshes import DeviceFunction
from jaxrig._parallel.planning import memory, sizes
from jaxrig._parallel.traced import sums
from jaxrig._parallel.traced.layout import Layout
from jaxrig._support.type_aliases import Array

Results = tuple[list[Array], list[Array]]
"""The results that are stacked by item, and the results that are summed."""
LoopBody = Callable[[Array, list[Array], list[Array]], Results]
"""A function of a mask of the valid items, a batch of any size, and the constants."""


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    """The parts of a `Plan` and its options that a loop hands on to its derivatives and `vmap`."""

    layout: Layout
    backend: str
    batch_size: int
    is_batch_size_given: bool
    reduce: str
    is_deterministic: bool
    max_memory: int | None
    is_pinned: bool
    """Whether the loop must use the layout's devices, rather than the enclosing program's."""
    returns_partials: bool = False
    """Whether to return each device's partial sums, for `combine` to add up later."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """A loop over batches. It is the parameter `spec` of the primitive."""

    body: LoopBody
    """The Python function, which the primitive's rules transform."""
    on_batch: ClosedJaxpr
    """The body, traced for the batch size that fits in memory."""
    result_types: Results
    options: LoopOptions
    num_shards: int
    """The number of leading operands that are shards. The rest are constants."""
    to_transpose: LoopBody | None = None
    """The body to transpose in reverse mode, if that is not `body` itself."""

    @property
    def num_stacked(self) -> int:
        return len(self.result_types[0])

    @functools.cached_property
    def devices(self) -> tuple[Device, ...]:
        """The devices that the loop would be spread over, or none if it must not be spread."""
        devices = self.options.layout.devices
        is_on_own_cpus = devices[0].platform == "cpu" and not meshes.spans_processes(devices)
        if len(devices) == 1 or (
            is_on_own_cpus and sizes.would_deadlock(cost.estimate(self.on_batch.jaxpr))
        ):
            return ()
        return devices

    def run(self, num_devices: int, shards: list[Array], consts: list[Array]) -> Results:
        """Compute the stacked results and the sums, in a program that has this many devices."""
        options, layout = self.options, self.options.layout
        (batch,) = self.on_batch.in_avals[0].shape
        has_sums = any(map(cost.size_in_bytes, self.result_types[1]))
        keeps_order = options.is_deterministic and has_sums
        # Adding group by group (blocked summation) also keeps rounding errors small in a long sum.
        is_long = layout.length >= 8 * batch * layout.num_groups
        with jax.ensure_compile_time_eval():
            own = jnp.asarray(layout.bounds(keeps_order or (has_sums and is_long))), shards
        on_shard = functools.partial(_on_shard, self)

        def on_mesh(own: Any, consts: list[Array]) -> Results:
            stacked, partials = on_shard(own, consts)
            if options.returns_partials:
                return partials, []
            return stacked, [combine(y, options, keeps_order) for y in partials]

        if num_devices == len(self.devices):
            where = self.devices if options.is_pinned else num_devices
            return meshes.spread(on_mesh, options.backend, where)(own, consts)
        stacked, partials = _in_turns(on_shard, num_devices if self.devices else 1, own, consts)
        if keeps_order:
            return stacked, [sums.in_fixed_order(y, layout) for y in partials]
        return stacked, [y.sum((0, 1), dtype=y.dtype) for y in partials]


def trace(body: LoopBody, options: LoopOptions, shards: list[Any], consts: list[Any]) -> Loop:
    """Trace a loop's body, given the types of its shards and its constants."""
    # Trace outside the mesh, since solvers such as optimistix's cannot be traced inside one.
    with traces.nested(True):
        on_batch, result_types = _trace_within_memory(body, options, shards, consts)
    if options.is_deterministic and result_types[1]:
        on_batch = sums.fence(on_batch)
    return Loop(body, on_batch, result_types, options, len(shards))


def _trace_within_memory(
    body: LoopBody, options: LoopOptions, shards: list[Any], consts: list[Any]
) -> tuple[ClosedJaxpr, Results]:
    """Trace the body, narrowing its batch until it fits the bound on memory."""
    layout, own = options.layout, meshes.local(options.layout.devices)
    device, sharing = own[0], memory.sharing(own[0], len(own))

    def traced(batch: int) -> tuple[ClosedJaxpr, Results]:
        items = [jax.ShapeDtypeStruct((batch, *x.shape[2:]), x.dtype) for x in shards]
        mask = jax.ShapeDtypeStruct((batch,), bool)
        return jax.make_jaxpr(body, return_shape=True)(mask, items, consts)

    widest = int(np.diff(layout.group_edges).min()) if options.is_deterministic else layout.rows
    widest = max(widest, 1)  # a process may have brought no items
    batch = min(options.batch_size, widest)
    on_batch, result_types = traced(batch)
    wider = min(sizes.for_large_sums(batch, sum(map(cost.size_in_bytes, result_types[1]))), widest)
    if wider != batch and not options.is_batch_size_given:
        batch = wider
        on_batch, result_types = traced(batch)

    while True:
        each = cost.estimate(on_batch.jaxpr).all_intermediates
        bound = memory.limit(options.max_memory, device, each * sharing)
        budget = bound / (sizes.NOMINAL_WORKERS if options.is_deterministic else sharing)
        if each > budget:  # the estimate is an upper bound, so compile to get the real figure
            each = _compiled_bytes(on_batch, device)
        is_adjustable = batch > 1 and not options.is_batch_size_given
        if each > budget and is_adjustable and (options.max_memory or not options.is_deterministic):
            batch = sizes.scaled(batch, budget / each)
            on_batch, result_types = traced(batch)
        elif each * sharing > bound:
            raise memory.limit_error(each * sharing, bound, batch, options.max_memory)
        else:
            return on_batch, result_types


def _compiled_bytes(on_batch: ClosedJaxpr, device: Any) -> int:
    """Return the bytes that a compiled batch needs, with its results and their accumulators."""
    inputs = tuple(executables.struct(aval, meshes.on_all((device,))) for aval in on_batch.in_avals)
    with jax.core.eval_context():
        executable = executables.build(jax.jit(jax.extend.core.jaxpr_as_fun(on_batch)), inputs, {})
    return executable.working_bytes + 2 * sum(map(cost.size_in_bytes, on_batch.out_avals))


def _in_turns(on_shard: DeviceFunction, num_devices: int, own: Any, consts: list[Array]) -> Any:
    """Compute every shard's results on `num_devices` devices, each taking shards in turn."""
    count = len(own[0])

    def on_device(own: Any, consts: list[Array]) -> Any:
        return lax.map(lambda shard: on_shard(shard, consts), own), ()

    def by_device(x: Array) -> Array:
        # The bounds of an added shard are zeros, so it has no items.
        padded = jnp.pad(x, [(0, -count % num_devices)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(num_devices, len(padded) // num_devices, *x.shape[1:])

    if count == 1:
        results = on_shard(jax.tree.map(lambda x: x[0], own), consts)
        results = jax.tree.map(lambda y: y[None], results)
    elif num_devices == 1:
        results, _ = on_device(own, consts)
    else:
        spread = meshes.spread(on_device, "shard_map", num_devices)
        results, _ = spread(jax.tree.map(by_device, own), consts)
        results = jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:count], results)
    return results


def combine(partials: Array, options: LoopOptions, keeps_order: bool) -> Array:
    """Inside the mesh, return the total of all the devices' partial sums."""
    if keeps_order:
        return sums.in_fixed_order(lax.all_gather(partials, meshes.AXIS), options.layout)
    own = partials.sum(0, dtype=partials.dtype)
    return sums.across_devices(own, options.reduce, len(options.layout.devices))


def _on_shard(loop: Loop, own: Any, consts: list[Array]) -> Results:
    """Loop over one shard. Return its stacked results, and its sums by group or as one row."""
    bounds, shards = own
    on_batch, keeps_groups = loop.on_batch, loop.options.is_deterministic
    (batch,) = on_batch.in_avals[0].shape
    stacked_types, summed_types = loop.result_types

    def rows(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, batch, allow_negative_indices=False)

    def zeros() -> list[Array]:
        return [jnp.zeros(y.shape, y.dtype) for y in summed_types]

    def on_group(so_far: Results, group: tuple[Array, Array]) -> tuple[Results, list[Array]]:
        (stacked, totals), (low, high) = so_far, group

        def step(i: Array, carry: Results) -> Results:
            # Instead of being padded, the last batch overlaps the one before, and masks that part.
            first = low + i * batch
            start = lax.max(lax.min(first, high - batch), np.zeros((), low.dtype))
            index = start + lax.iota(start.dtype, batch)
            mask = (index >= first) & (index < high)
            inputs = (mask, *(rows(x, start) for x in shards), *consts)
            outputs = jax.extend.core.jaxpr_as_fun(on_batch)(*inputs)
            stacked, partials = carry
            stacked = [
                lax.dynamic_update_slice_in_dim(y, where_rows(mask, new, rows(y, start)), start, 0)
                for y, new in zip(stacked, outputs, strict=False)
            ]
            terms = outputs[len(stacked) :]
            return stacked, [y + new for y, new in zip(partials, terms, strict=True)]

        steps = (high - low + (batch - 1)) // batch
        stacked, partials = lax.fori_loop(np.zeros((), low.dtype), steps, step, (stacked, zeros()))
        if keeps_groups:
            return (stacked, totals), partials
        return (stacked, list(map(lax.add, totals, partials))), []

    empty = [jnp.zeros((len(shards[0]), *y.shape[1:]), y.dtype) for y in stacked_types]
    (stacked, totals), by_group = lax.scan(on_group, (empty, zeros()), (bounds[:-1], bounds[1:]))
    return stacked, by_group if keeps_groups else [y[None] for y in totals]


def where_rows(mask: Array, x: Array, otherwise: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(mask, x.shape, (0,)), x, otherwise)

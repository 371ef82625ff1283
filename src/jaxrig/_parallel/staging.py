"""A job as one differentiable JAX computation, for calls under `jit`, `grad` or `vmap`."""

import functools
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from jaxrig._parallel.inputs import Array, Job
from jaxrig._parallel.planning import Plan
from jaxrig._parallel.program import Program
from jaxrig._parallel.spreading import Kernel, spread
from jaxrig._parallel.tracing import Trace


def stage(trace: Trace, job: Job, plan: Plan) -> list[Array]:
    if job.length == 0:
        return [jnp.zeros((0, *y.shape), y.dtype) for y in trace.program.result_types]
    # Kept by trace, not by program: equal programs can have different custom derivatives.
    if plan not in trace.staged:
        trace.staged[plan] = jax.jit(functools.partial(_evaluate, trace.program, plan))
    results: list[Array] = trace.staged[plan](job.items, [*trace.captured, *job.shared])
    return results


def _evaluate(program: Program, plan: Plan, items: list[Array], shared: list[Array]) -> list[Array]:
    def on_device(batches: list[Array], common: list[Array]) -> list[Array]:
        results: list[Array] = jax.lax.map(lambda batch: program.on_batch(batch, common), batches)
        return results

    length, common = len(items[0]), program.prepare(shared)
    if any(jax.typeof(x).sharding.spec[0] for x in items):
        return program.on_batch(items, common)  # the caller has sharded them, so no loop can run

    grid: tuple[int, ...] = (plan.capacity // plan.batch_size, plan.batch_size)
    kernel: Kernel = on_device
    if plan.workers > 1:
        types = [jax.ShapeDtypeStruct((*grid, *x.shape[1:]), x.dtype) for x in items]
        kernel = spread(
            _trace_here(on_device, types, program.common_types), plan.backend, plan.devices
        )
        grid = (plan.workers, *grid)
    padded = plan.workers * plan.capacity
    results = kernel([_pad(x, padded).reshape(*grid, *x.shape[1:]) for x in items], common)
    return [y.reshape(padded, *y.shape[len(grid) :])[:length] for y in results]


def _trace_here(kernel: Kernel, own_types: list[Any], common_types: list[Any]) -> Kernel:
    """Trace it now, outside the mesh."""
    closed = jax.make_jaxpr(jax.jit(kernel))(own_types, common_types)
    return lambda own, common: jax.extend.core.jaxpr_as_fun(closed)(*own, *common)


def _pad(x: Array, length: int) -> Array:
    """Repeat the last item: an invented one could make a NaN, or a loop that never ends."""
    if len(x) == length:
        return x
    copies = jnp.broadcast_to(jax.lax.stop_gradient(x[-1]), (length - len(x), *x.shape[1:]))
    return jnp.concatenate([x, copies])

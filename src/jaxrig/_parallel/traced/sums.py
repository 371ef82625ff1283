"""Adds up the devices' partial sums, in a fixed order under the `deterministic` setting."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from jaxrig._jaxpr.traversal import optimization_barrier, rewrite
from jaxrig._parallel.meshes import AXIS
from jaxrig._parallel.traced.layout import Layout

# From this size, a reduce-scatter and an all-gather beat an all-reduce.
_SCATTER_BYTES = 2**20


def across_devices(partial: jax.Array, method: str, num_devices: int) -> jax.Array:
    """Sum an array over the mesh, by the collective that `map_sum`'s `reduce` names."""
    if method == "auto":
        size = partial.size * partial.dtype.itemsize
        method = "reduce_scatter" if size >= _SCATTER_BYTES else "all_reduce"
    total: jax.Array
    if partial.size == 0:
        total = partial
    elif method == "all_reduce":
        total = lax.psum(partial, AXIS)
    elif method == "all_gather":
        total = lax.all_gather(partial, AXIS).sum(0, dtype=partial.dtype)
    else:
        padded = jnp.pad(partial.ravel(), (0, -partial.size % num_devices))
        own = lax.psum_scatter(padded, AXIS, tiled=True)
        total = lax.all_gather(own, AXIS, tiled=True)[: partial.size].reshape(partial.shape)
    return total


def in_fixed_order(partials: jax.Array, layout: Layout) -> jax.Array:
    """Add up sums of shape (devices, groups of a device, ...) by pairwise summation.

    The tree of additions depends only on the groups, and not on the devices.
    """
    counts = np.diff(layout.first_groups)
    devices, groups = np.nonzero(np.arange(partials.shape[1]) < counts[:, None])
    with jax.ensure_compile_time_eval():
        index = jnp.asarray(devices), jnp.asarray(groups)
    terms = partials[index]
    while len(terms) > 1:
        half = len(terms) // 2
        terms = jnp.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return terms[0]


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    # XLA may multiply by the reciprocal of a broadcast divisor, and jaxlib 0.10 drops barriers too
    # early to stop that. This divisor gives the same quotient, and is no broadcast.
    return jax.lax.div(x, jnp.where(jnp.isnan(x), x, y))


_divide_p = Primitive("jaxrig_div")
_divide_p.def_abstract_eval(lambda x, y: jax.lax.div_p.abstract_eval(x, y)[0])
mlir.register_lowering(_divide_p, mlir.lower_fun(_divide, multiple_results=False))


def fence(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Put an optimisation barrier after each float operation, so that XLA cannot rearrange them.

    XLA rearranges differently for one device and for several. The result can be compiled, but
    cannot be differentiated or batched.
    """
    fenced: ClosedJaxpr = rewrite(closed, _fence_each)
    return fenced


def _fence_each(eqns: list[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        raw = {v: Var(v.aval) for v in eqn.outvars if _is_rounded(v.aval) and not eqn.effects}
        primitive = _divide_p if raw and eqn.primitive is jax.lax.div_p else eqn.primitive
        yield eqn.replace(primitive=primitive, outvars=[raw.get(v, v) for v in eqn.outvars])
        yield from map(optimization_barrier, raw.values(), raw.keys())


def _is_rounded(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))

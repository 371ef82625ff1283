"""Adds up the devices' partial sums."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._parallel.layout import Layout
from jaxrig._parallel.meshes import AXIS

# From this size, it pays to have each device add up only its own part.
_SCATTER_BYTES = 2**20


def across_devices(partial: jax.Array, method: str, num_devices: int) -> jax.Array:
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
    """Add sums of shape (devices, groups of a device, ...) in pairs, in the order of the groups."""
    counts = np.diff(layout.first_groups)
    devices, groups = np.nonzero(np.arange(partials.shape[1]) < counts[:, None])
    with jax.ensure_compile_time_eval():
        index = jnp.asarray(devices), jnp.asarray(groups)
    terms = partials[index]
    while len(terms) > 1:
        half = len(terms) // 2
        terms = jnp.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return terms[0]

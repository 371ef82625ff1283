"""Converts users' arguments into arrays that the kernels can read, and helps with their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._inputs import labels, units
from jaxrig._inputs.arrays import as_array, in_native_order
from jaxrig._support import fork


def read(named: Mapping[str, Any]) -> list[Any]:
    """Convert arguments to arrays, except Python numbers, whose weak types promote nothing."""
    fork.refuse_if_forked()  # every kernel's call comes here first
    if not all(isinstance(x, jax.Array | float) for x in named.values()):
        labels.check({}, named)
        units.refuse_mixed(**named)
    return [
        x if type(x) in (bool, int, float) else in_native_order(as_array(x, name))
        for name, x in named.items()
    ]


def without_weak_types(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Give each Python float the precision of the other arrays, as Triton has no weak types."""
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = jnp.result_type(*floats, float)
    return [
        x.astype(dtype if x.dtype.kind == "f" else x.dtype) if x.weak_type else x for x in arrays
    ]


def as_operands(**named: Any) -> list[jax.Array]:
    """Convert the arguments to arrays, the first to the result's type, which is at least float32.

    The kernels convert the others as they read them, so data on the device is not copied.
    """
    arrays = read(named)
    dtype = jnp.result_type(*arrays, float)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{', '.join(named)} must be real, but one is complex.")
    dtype = jnp.promote_types(dtype, np.float32)
    first, *others = arrays
    return [
        jnp.asarray(first, dtype),
        *(jnp.asarray(x, None if _is_readable(x) else dtype) for x in others),
    ]


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return not x.weak_type and x.dtype.kind in "if"  # Triton has no unsigned pointers
    return isinstance(x, np.ndarray) and x.dtype == np.float32


def common_shape(**named: jax.Array) -> tuple[int, ...]:
    """Return the shape of the first or the second array, to which all must broadcast."""
    shapes = [x.shape for x in named.values()]
    for shape in shapes[:2]:
        if all(_fits(other, shape) for other in shapes):
            return shape
    first, second, *_ = named
    listed = ", ".join(f"{name} {x.shape}" for name, x in named.items())
    raise ValueError(
        f"The shapes do not match: {listed}. Each must broadcast to that of {first} or of {second}."
    )


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(n in (1, m) for n, m in pairs)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply at full precision, never in TF32.

    On an explicit mesh, JAX must be told the sharding of a sum over sharded rows.
    """
    left, right = jax.typeof(a).sharding, jax.typeof(b).sharding
    spec = jax.P(*tuple(left.spec)[:-1], *tuple(right.spec)[1:])
    sharding = left.update(spec=spec) if any(left.spec) else None
    return jnp.dot(a, b, precision="highest", out_sharding=sharding)


def nan_if_negative(x: jax.Array) -> jax.Array:
    """Return NaN where `x < 0` and zero elsewhere. A constant NaN would trip `debug_nans`."""
    return jnp.sqrt(jnp.minimum(jax.lax.stop_gradient(x), 0))


def with_stride(x: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, int]:
    """Broadcast `x` to a shape, as an array and its stride. One element has stride 0."""
    return (x, 0) if x.size == 1 else (jnp.broadcast_to(x, shape), 1)


def split_blocks(length: int, block: int, most_programs: int) -> tuple[int, int]:
    """Return how many programs share the blocks of an array, and how many blocks each takes."""
    blocks = -(-length // block)
    steps = -(-blocks // most_programs)
    return -(-blocks // steps), steps

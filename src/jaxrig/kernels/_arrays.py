"""Turns what users pass into JAX arrays that the kernels can read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._parallel import inputs


def as_array(x: Any, name: str) -> Any:
    """Python's numbers stay as they are: their types are weak, and promote nothing."""
    if isinstance(x, int | float) and not isinstance(x, np.generic):
        return x
    if isinstance(x, list | tuple) and any(isinstance(y, jax.Array) for y in x):
        return jnp.asarray(x)
    array = inputs._as_array(x, name, ())
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_operands(**named: Any) -> list[jax.Array]:
    """The first has the type of the result, float32 at the least.

    The kernels convert the others as they read them, so data on the device is not copied.
    """
    arrays = [as_array(x, name) for name, x in named.items()]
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
    """The shape of the first or the second array, to which all must broadcast."""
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


def with_step(x: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, int]:
    """An array that holds `x` broadcast to the shape, when it is read with this step."""
    return (x, 0) if x.size == 1 else (jnp.broadcast_to(x, shape), 1)


def split(length: int, block: int, most_programs: int) -> tuple[int, int]:
    """How many programs share the blocks of an array, and how many blocks each takes."""
    blocks = -(-length // block)
    steps = -(-blocks // most_programs)
    return -(-blocks // steps), steps

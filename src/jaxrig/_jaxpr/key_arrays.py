"""Arrays of JAX's random keys, which NumPy cannot read."""

from typing import Any

import jax


def is_key_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def key_bits(x: Any) -> Any:
    """Return the raw bits of an array of keys, and any other value as it is."""
    return jax.random.key_data(x) if is_key_array(x) else x

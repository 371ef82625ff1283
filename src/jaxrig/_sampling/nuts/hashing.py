"""Random numbers as a keyed hash of a counter, for NumPy's arrays and JAX's alike.

NUTS tosses a coin in every leapfrog step. Threefry would cost more than a small model's gradient,
and take XLA longer to compile than the rest of the sampler.
"""

from typing import Any

import numpy as np

from jaxrig._parallel.inputs import Array

Key = tuple[Array, Array]
"""Two words of 32 bits."""


def mix(x: Array) -> Array:
    """A bijection of uint32 in which each bit flips half of the others: Wellons's lowbias32."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
    return x ^ (x >> np.uint32(16))


def bits(key: Key, counter: Array) -> Array:
    return mix(mix(counter.astype(np.uint32) + key[0]) ^ key[1])


def fold_in(key: Key, number: Array) -> Key:
    return bits(key, 2 * number), bits(key, 2 * number + 1)


def uniform(key: Key, counter: Array, dtype: Any) -> Array:
    """Above 0, and at most 1."""
    whole = (bits(key, counter) >> np.uint32(1)).astype(np.int32)  # AVX2 cannot convert a uint32
    return (whole.astype(dtype) + 0.5) * 2.0**-31

"""A counter-based random number generator, for NumPy's arrays and JAX's alike.

NUTS needs a random number in every leapfrog step. Threefry would cost more than a small model's
gradient, and take XLA longer to compile than the rest of the sampler. So a number is two rounds of
an integer hash of its counter and a key.
"""

import functools
from typing import Any

import numpy as np

from jaxrig._compile.kernel.rules.keys import threefry_words
from jaxrig._jaxpr.key_arrays import key_bits
from jaxrig._support.type_aliases import Array

Key = tuple[Array, Array]
"""A key, as two words of 32 bits."""


def seeds(key: Array, *numbers: np.ndarray) -> np.ndarray:
    """Return the words of `jax.random.fold_in` of each array of numbers in turn, using NumPy."""
    halves = np.asarray(key_bits(key)).reshape(-1, 2, 1)  # some kinds of key have four words
    words = tuple(functools.reduce(lambda a, b: mix(a) ^ b, halves))
    for number in numbers:
        words = threefry_words(words[0], words[1], np.zeros_like(number), number)
    return np.stack(words, axis=1)


def mix(x: Array) -> Array:
    """Hash uint32 by Wellons's lowbias32, a bijection in which each bit flips half the others."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
    return x ^ (x >> np.uint32(16))


def bits(key: Key, counter: Array) -> Array:
    return mix(mix(counter.astype(np.uint32) + key[0]) ^ key[1])


def fold_in(key: Key, number: Array) -> Key:
    return bits(key, 2 * number), bits(key, 2 * number + 1)


def uniform(key: Key, counter: Array, dtype: Any) -> Array:
    """Return a uniform random number in (0, 1] for each counter."""
    integer = (bits(key, counter) >> np.uint32(1)).astype(np.int32)  # AVX2 cannot convert a uint32
    return (integer.astype(dtype) + 0.5) * 2.0**-31

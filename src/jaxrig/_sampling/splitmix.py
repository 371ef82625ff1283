"""SplitMix64 (Steele, Lea and Flood 2014) as a JAX key, for the random numbers within a chain.

NUTS splits a key and tosses a coin in every leapfrog step. With Threefry, each of those is a loop
of its own, and together they take XLA longer to compile than the rest of the sampler.
"""

import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._parallel.inputs import Array

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def seed_from(key: Array) -> Array:
    """From any JAX key."""
    return jax.random.bits(key, (2,), np.uint32)


def as_key(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed, impl=_IMPLEMENTATION)


def _outputs(seed: Array, shape: tuple[int, ...]) -> Array:
    """The generator's first outputs from this state."""
    counts = lax.iota(np.uint64, math.prod(shape)) + np.uint64(1)
    z = lax.bitcast_convert_type(seed, np.uint64) + counts * np.uint64(_GOLDEN_GAMMA)
    for shift, factor in _ROUNDS:
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return jnp.reshape(z ^ (z >> np.uint64(31)), shape)


def _split(seed: Array, shape: tuple[int, ...]) -> Array:
    with jax.enable_x64(True):
        return lax.bitcast_convert_type(_outputs(seed, shape), np.uint32)


def _bits(seed: Array, width: int, shape: tuple[int, ...]) -> Array:
    with jax.enable_x64(True):
        return (_outputs(seed, tuple(shape)) >> np.uint64(64 - width)).astype(f"uint{width}")


def _unused(*_: object) -> Array:
    raise TypeError("This key is only split and drawn from.")


_IMPLEMENTATION = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=_unused,
    split=_split,
    random_bits=_bits,
    fold_in=_unused,
    name="jaxrig_splitmix64",
    tag="splitmix",
)

"""The deviance and the random draws of the Poisson distribution."""

import jax
import jax.numpy as jnp

from jaxrig._jaxpr import poisson
from jaxrig._support.type_aliases import Array

ALLOWED = "a finite count that is not negative"


def allows(y: Array) -> Array:
    return (y >= 0) & (y < jnp.inf)


def deviance(y: jax.Array, mean: jax.Array) -> jax.Array:
    y_log_ratio = y * jnp.log(jnp.where(y > 0, y / mean, 1))
    return jnp.where(mean >= -tolerance(mean), 2 * (mean - y + y_log_ratio), jnp.nan)


def tolerance(mean: jax.Array) -> float:
    """Return how far outside its range rounding or an FFT may leave a mean that is valid."""
    return float(jnp.finfo(jnp.result_type(mean)).eps ** 0.5)


def draw(key: jax.Array, mean: jax.Array) -> jax.Array:
    """Draw counts. `jax.random.poisson` works in float32, so high rates take another sampler."""
    low_key, high_key = jax.random.split(key)
    is_low = mean <= poisson.LARGEST_EXACT_RATE
    low = jax.random.poisson(low_key, jnp.where(is_low, jnp.maximum(mean, 0), 0))
    return jnp.where(is_low, low, poisson.draw_at_high_rate(high_key, mean))

"""The Poisson distribution."""

import jax
import jax.numpy as jnp

from jaxrig._jaxpr import poisson
from jaxrig._parallel.inputs import Array

ALLOWED = "a finite count that is not negative"


def allows(y: Array) -> Array:
    return (y >= 0) & (y < jnp.inf)


def deviance(y: jax.Array, mean: jax.Array) -> jax.Array:
    y_log_ratio = y * jnp.log(jnp.where(y > 0, y / mean, 1))
    return jnp.where(mean >= -leeway(mean), 2 * (mean - y + y_log_ratio), jnp.nan)


def leeway(mean: jax.Array) -> float:
    """How far past the end of its range a mean may be, as rounding or an FFT can leave it."""
    return float(jnp.finfo(jnp.result_type(mean)).eps ** 0.5)


def draw(key: jax.Array, mean: jax.Array) -> jax.Array:
    low_key, high_key = jax.random.split(key)
    is_low = mean <= poisson.LARGEST_EXACT_RATE
    low = jax.random.poisson(low_key, jnp.where(is_low, jnp.maximum(mean, 0), 0))
    return jnp.where(is_low, low, poisson.draw_at_high_rate(high_key, mean))

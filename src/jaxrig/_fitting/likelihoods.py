"""The distributions of `y` about the model's mean."""

import abc
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

Name: TypeAlias = Literal["gaussian", "poisson", "bernoulli"]

# jax.random.poisson works in float32, which distorts the draws at high rates.
_LARGEST_EXACT_RATE = 1000


class Likelihood(abc.ABC):
    allowed: str
    """The values of `y`, in words."""

    @abc.abstractmethod
    def allows(self, y: Any) -> Any:
        """For NumPy's arrays as well as JAX's."""

    @abc.abstractmethod
    def deviance(self, y: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        """Of each point. It is not finite where the mean is impossible."""

    @abc.abstractmethod
    def standardise(
        self, y: jax.Array, mean: jax.Array, sigma: Any, margin: Any
    ) -> tuple[jax.Array, jax.Array]:
        """One over each point's standard deviation, and its residual in that unit.

        A mean is kept `margin` away from a `y` that has no variance.
        """

    @abc.abstractmethod
    def draw(self, key: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array: ...


class Gaussian(Likelihood):
    allowed = "finite"

    def allows(self, y: Any) -> Any:
        return abs(y) < jnp.inf

    def deviance(self, y: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        return self.standardise(y, mean, sigma, 0)[1] ** 2

    def standardise(
        self, y: jax.Array, mean: jax.Array, sigma: Any, margin: Any
    ) -> tuple[jax.Array, jax.Array]:
        return 1 / sigma, (y - mean) * (1 / sigma)

    def draw(self, key: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        return mean + jnp.multiply(sigma, jax.random.normal(key, mean.shape, mean.dtype))


class Poisson(Likelihood):
    allowed = "a finite count that is not negative"

    def allows(self, y: Any) -> Any:
        return (y >= 0) & (y < jnp.inf)

    def deviance(self, y: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        return jnp.where(mean >= 0, 2 * (mean - y + _y_log_ratio(y, mean)), jnp.nan)

    def standardise(
        self, y: jax.Array, mean: jax.Array, sigma: Any, margin: Any
    ) -> tuple[jax.Array, jax.Array]:
        mean = jnp.where(y > 0, mean, jnp.maximum(mean, margin))
        weight = lax.rsqrt(mean)
        return weight, (y - mean) * weight

    def draw(self, key: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        low_key, high_key = jax.random.split(key)
        is_low = mean <= _LARGEST_EXACT_RATE
        low = jax.random.poisson(low_key, jnp.where(is_low, mean, 0))
        # The Cornish-Fisher expansion, whose probabilities are within 0.02 / mean.
        z = jax.random.normal(high_key, mean.shape, mean.dtype)
        return jnp.where(is_low, low, jnp.round(mean + jnp.sqrt(mean) * z + (z**2 - 1) / 6))


class Bernoulli(Likelihood):
    allowed = "0 or 1"

    def allows(self, y: Any) -> Any:
        return (y == 0) | (y == 1)

    def deviance(self, y: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        chance = jnp.where(y == 1, mean, 1 - mean)
        return jnp.where((mean >= 0) & (mean <= 1), -2 * jnp.log(chance), jnp.nan)

    def standardise(
        self, y: jax.Array, mean: jax.Array, sigma: Any, margin: Any
    ) -> tuple[jax.Array, jax.Array]:
        hit = jnp.where(y == 1, mean, 1 - mean)
        miss = jnp.maximum(jnp.where(y == 1, 1 - mean, mean), margin)
        weight = lax.rsqrt(hit * miss)
        return weight, (2 * y - 1) * miss * weight

    def draw(self, key: jax.Array, mean: jax.Array, sigma: Any) -> jax.Array:
        return jax.random.bernoulli(key, mean).astype(mean.dtype)


def _y_log_ratio(y: jax.Array, mean: jax.Array) -> jax.Array:
    return y * jnp.log(jnp.where(y > 0, y / mean, 1))


LIKELIHOODS: dict[str, Likelihood] = {
    "gaussian": Gaussian(),
    "poisson": Poisson(),
    "bernoulli": Bernoulli(),
}

"""Gaussian errors with a covariance matrix, which are whitened by its Cholesky factor."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.runners import Caller
from jaxrig._fitting.inputs.bad_values import BadValues
from jaxrig._fitting.likelihoods.families import Family, Traits, Weigh
from jaxrig._inputs import arrays
from jaxrig._support.type_aliases import Array

_ASYMMETRY = 1e-5  # as a correlation; a matrix read from text has few digits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Correlated(Family):
    covariance: Array
    mask: Array = None
    whitener: Array = None
    """The inverse Cholesky factor for the points in `mask`. It is NaN if there is none."""

    @property
    def traits(self) -> Traits:
        return Traits("gaussian", is_gaussian=True, is_independent=False)

    def factored(self, run: Caller, weights: Array | None) -> Self:
        if self.whitener is not None or self.covariance is None:
            return self
        mask = np.ones(self.covariance.shape[-1], bool) if weights is None else weights
        whitener = run(_whitener, self.covariance, mask)
        return dataclasses.replace(self, mask=mask, whitener=whitener)

    def bad_values(self, y: Array | None, mask: Array, path: str = "") -> Iterator[BadValues]:
        yield from super().bad_values(y, mask, path)
        if self.whitener is not None:
            advice = (
                "An n x n sigma is the covariance of the n points. If it holds a row of errors for "
                "each of many sets, add 'sigma' to per_set."
            )
            is_bad = arrays.library(self.whitener).isnan(self.whitener).any()
            yield BadValues(f"sigma{path}", "not symmetric and positive definite", is_bad, advice)

    def deviance(self, y: jax.Array, mean: jax.Array) -> jax.Array:
        return self._whiten(y - mean) ** 2

    def standardise(self, y: jax.Array, mean: jax.Array, margin: Any) -> tuple[Weigh, jax.Array]:
        return self._whiten, self._whiten(y - mean)

    def draw(self, key: jax.Array, y: jax.Array, mean: jax.Array) -> tuple[jax.Array, None]:
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        return mean + jax.scipy.linalg.solve_triangular(self.whitener, noise, lower=True), None

    def magnitude(self, y: Array) -> Array:
        return abs(y * self.whitener.diagonal())

    def _whiten(self, values: jax.Array) -> jax.Array:
        return jnp.matmul(jnp.where(self.mask, values, 0), self.whitener.T, precision="highest")


def _whitener(covariance: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the inverse Cholesky factor, in which masked points are decoupled from the rest."""
    identity = jnp.eye(len(mask))
    covariance = jnp.where(mask & mask[:, None], covariance, identity)
    spread = jnp.sqrt(jnp.diag(covariance))
    is_symmetric = jnp.all(abs(covariance - covariance.T) <= _ASYMMETRY * spread * spread[:, None])
    whitener = jax.scipy.linalg.solve_triangular(
        jnp.linalg.cholesky(covariance), identity, lower=True
    )
    return jnp.where(is_symmetric, whitener, jnp.nan)

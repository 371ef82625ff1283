"""The problem of `fit` with a user's own likelihood, whose expected information is not known.

The Hessian is built in forward mode from the model's Jacobian. So it inherits the repairs of that
Jacobian, and the NaN of a masked point reaches no other point.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxrig._fitting.problems.newton import NewtonProblem
from jaxrig._fitting.problems.regression import Regression
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CustomRegression(NewtonProblem, Regression):
    second_derivative: Frozen | None
    """The model's second derivative from `derivatives.of_model_slopes`, if it has one."""

    def _nll(self, free: jax.Array, mean: jax.Array) -> jax.Array:
        return self._terms_at(free, mean).sum() / 2

    def _differentiable_mean(self, free: jax.Array, mean: jax.Array) -> jax.Array:
        """Move the mean just off 0 or 1, wherever the density's derivatives are 0 / 0 there."""
        limits, ones = jnp.finfo(mean.dtype), jnp.ones_like(mean)

        def slope(mean: jax.Array) -> jax.Array:
            return jax.jvp(lambda mean: self.point_deviances(free, mean), (mean,), (ones,))[1]  # type: ignore[no-any-return]

        moved = jnp.where(jnp.abs(mean) < limits.tiny**0.25, limits.tiny**0.25, mean)
        moved = jnp.where(mean == 1, 1 - limits.epsneg, moved)
        return jnp.where(jnp.isfinite(jax.jvp(slope, (mean,), (ones,))[1]), mean, moved)

    def _derivatives(self, free: jax.Array, basis: jax.Array) -> PyTree:
        mean, slopes = self.mean_and_slopes(free)
        inside = self._differentiable_mean(free, mean)
        directions = jnp.eye(len(free), dtype=free.dtype)

        def gradient(free: jax.Array, mean: jax.Array, slopes: jax.Array) -> PyTree:
            def along(*tangents: jax.Array) -> PyTree:
                return jax.jvp(self._nll, (free, mean), tangents)[1]

            return jax.vmap(along)(directions, slopes)

        first = self._nll(free, mean), gradient(free, inside, slopes)
        if (second := self.second_derivative) is None:
            return *first, None

        def column(direction: jax.Array) -> PyTree:
            step = self.whole(direction, jnp.zeros_like(self.start))
            changes = second(
                self.linearised, self.model, self.whole(free, self.start), self.x, step
            )
            changes = jnp.where(jnp.isfinite(changes), changes, 0)  # as at a repaired slope
            shift = jnp.tensordot(direction, slopes, 1, precision="highest")
            return jax.jvp(gradient, (free, inside, slopes), (direction, shift, changes))[1]

        return *first, lax.map(column, basis.T).T

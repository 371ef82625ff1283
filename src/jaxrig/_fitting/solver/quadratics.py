"""Two forms of the quadratic `|J s - r|^2` that stands in for the deviance near a point.

`Orthogonal` holds a factor of `J`, and `Normal` holds `J'J`. The second takes one pass over the
data and a third of the arithmetic, but loses twice as many digits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.linear_algebra import times
from jaxrig._parallel.inputs import Array

Columns: TypeAlias = Sequence[jax.Array] | jax.Array
"""Those of `J` and then `r`, each as a row."""


class Orthogonal(NamedTuple):
    """`|root s - residual|^2`."""

    root: Array
    residual: Array
    descent: Array
    """Minus half the gradient."""

    @classmethod
    def zeros(cls, size: int, dtype: Any) -> Self:
        return cls(np.zeros((size, size), dtype), np.zeros(size, dtype), np.zeros(size, dtype))

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls.of_triangle(linear_algebra.triangle(columns))

    @classmethod
    def of_triangle(cls, rows: jax.Array) -> Self:
        return cls(rows[:, :-1], rows[:, -1], times(rows[:, :-1].T, rows[:, -1]))

    def merged(self) -> Self:
        """The sum of those along a leading axis."""
        rows = jnp.concatenate([self.root, self.residual[..., None]], axis=-1)
        return self.of(rows.reshape(-1, rows.shape[-1]).T)

    @property
    def tolerance(self) -> float:
        """The fall of chi-squared that a search may forgo. In float64 it is 1e-8 sigma, squared."""
        return float(jnp.finfo(self.descent.dtype).eps ** 1.05)

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(jnp.sum(0 * self.root) + jnp.sum(0 * self.residual))

    @property
    def lengths(self) -> jax.Array:
        """The Euclidean norm of each column of `J`."""
        return linear_algebra.lengths(self.root)

    def curvature(self, step: jax.Array) -> jax.Array:
        """`|J step|^2`."""
        return jnp.sum(times(self.root, step) ** 2)

    def reduction(self, is_free: jax.Array | None) -> jax.Array:
        """How far the best step in the free parameters would lower it."""
        if is_free is None:
            return jnp.sum(self.residual**2)
        rows = linear_algebra.triangle(jnp.vstack([(self.root * is_free).T, self.residual]))
        return jnp.sum(rows[:, -1] ** 2)

    def after(self, step: jax.Array, is_free: jax.Array) -> Self:
        """As a function of the free parameters, once the others have taken this step."""
        residual = self.residual - times(self.root, step)
        return self._replace(root=self.root * is_free, residual=residual)

    def damped(self, penalty: jax.Array) -> jax.Array:
        """The triangle of this quadratic with `|penalty * s|^2` added."""
        zeros = jnp.zeros_like(penalty)
        columns = jnp.block([[self.root.T, jnp.diag(penalty)], [self.residual, zeros]])
        return linear_algebra.triangle(columns)

    def covariance_root(self) -> jax.Array:
        return linear_algebra.covariance_root(self.root)


class Normal(NamedTuple):
    """`s' information s - 2 descent' s`. The methods are those of `Orthogonal`."""

    information: Array
    descent: Array

    @classmethod
    def zeros(cls, size: int, dtype: Any) -> Self:
        return cls(np.zeros((size, size), dtype), np.zeros(size, dtype))

    @classmethod
    def of(cls, columns: Columns) -> Self:
        products = linear_algebra.products(columns)
        return cls(products[:, :-1], products[:, -1])

    def merged(self) -> Self:
        return type(self)(self.information.sum(0), self.descent.sum(0))

    @property
    def tolerance(self) -> float:
        """A digit less, which spares most fits a step."""
        return float(jnp.finfo(self.descent.dtype).eps ** 0.875)

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(jnp.sum(0 * self.lengths))

    @property
    def lengths(self) -> jax.Array:
        return jnp.sqrt(linear_algebra.diagonal(self.information))

    def curvature(self, step: jax.Array) -> jax.Array:
        return jnp.sum(step * times(self._symmetric, step))

    def reduction(self, is_free: jax.Array | None) -> jax.Array:
        free = self if is_free is None else self._restricted(self.descent, is_free)
        return jnp.sum(linear_algebra.cholesky_triangle(*free)[:, -1] ** 2)

    def after(self, step: jax.Array, is_free: jax.Array) -> Self:
        return self._restricted(self.descent - times(self._symmetric, step), is_free)

    def damped(self, penalty: jax.Array) -> jax.Array:
        damped = self.information + jnp.diag(penalty**2)
        return linear_algebra.cholesky_triangle(damped, self.descent)

    def corrected(self, step: jax.Array, change: Array, most_curvature: Array) -> Self:
        """By the BFGS update, for a step over which `descent` fell by `change`.

        `J'J` lacks the curvature that the residuals add, so its own steps converge only linearly.
        A step that is long, or far from what `J'J` foresaw, says too little about that.
        """
        foreseen = times(self._symmetric, step)
        assumed, found = jnp.sum(step * foreseen), jnp.sum(step * change)
        is_used = (assumed < most_curvature) & (found > 0.6 * assumed) & (found < 3 * assumed)
        old = jnp.outer(foreseen, foreseen * jnp.where(is_used, 1 / assumed, 0))
        new = jnp.outer(change, change * jnp.where(is_used, 1 / found, 0))
        return self._replace(information=self.information - old + new)

    def covariance_root(self) -> jax.Array:
        """NaN unless the normal equations leave the covariance most of its digits."""
        root = linear_algebra.cholesky_triangle(*self)[:, :-1]
        found = linear_algebra.invert_upper(root)
        inflation = jnp.sum(found**2, axis=1) * linear_algebra.diagonal(self.information)
        is_accurate = (inflation > 0) & (inflation < jnp.finfo(found.dtype).eps ** -0.4)
        return jnp.where(is_accurate.all(), found, jnp.nan)

    @property
    def _symmetric(self) -> jax.Array:
        return linear_algebra.symmetric(self.information)

    def _restricted(self, descent: jax.Array, is_free: jax.Array) -> Self:
        information = jnp.where(is_free & is_free[:, None], self.information, 0)
        return type(self)(information, jnp.where(is_free, descent, 0))


Quadratic: TypeAlias = Orthogonal | Normal

"""Two forms of the quadratic `|J s - r|^2` that models the deviance near a point.

`QRForm` holds the QR factorisation of `J`, and `NormalEquations` holds `J'J` and `J'r`. The second
takes one pass over the data and a third of the arithmetic, but squares the condition number. Both
have the same methods, so one Levenberg-Marquardt step serves as the QR solver and as the
normal-equations solver. The latter is the fast path, and leaves every hard case to the former.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.solver import linear_algebra
from jaxrig._fitting.solver.linear_algebra import matvec
from jaxrig._support.type_aliases import Array

Columns: TypeAlias = Sequence[jax.Array] | jax.Array
"""The columns of `J` and then `r`, each as a row."""


class QRForm(NamedTuple):
    """The quadratic `|root s - residual|^2`.

    If `J = Q R`, then `root` is `R` and `residual` is `Q'r`. In Newton's method, `root` is a square
    root of the modified Hessian, and is not triangular.
    """

    root: Array
    residual: Array
    descent: Array
    """Minus half the gradient of the deviance, which is `J'r`."""

    @classmethod
    def zeros(cls, size: int, dtype: Any) -> Self:
        return cls(np.zeros((size, size), dtype), np.zeros(size, dtype), np.zeros(size, dtype))

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls.of_triangle(linear_algebra.qr_triangle(columns))

    @classmethod
    def of_triangle(cls, rows: jax.Array) -> Self:
        return cls(rows[:, :-1], rows[:, -1], matvec(rows[:, :-1].T, rows[:, -1]))

    def merged(self) -> Self:
        """Return the sum of the quadratics along a leading axis, by a QR of their factors."""
        rows = jnp.concatenate([self.root, self.residual[..., None]], axis=-1)
        return self.of(rows.reshape(-1, rows.shape[-1]).T)

    @property
    def tolerance(self) -> float:
        """The decrement at which a search has converged. In float64 it is about (1e-8 sigma)^2."""
        return float(jnp.finfo(self.descent.dtype).eps ** 1.05)

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(jnp.sum(0 * self.root) + jnp.sum(0 * self.residual))

    @property
    def column_norms(self) -> jax.Array:
        """The Euclidean norm of each column of `J`."""
        return linear_algebra.column_norms(self.root)

    def curvature(self, step: jax.Array) -> jax.Array:
        """Return `|J step|^2`."""
        return jnp.sum(matvec(self.root, step) ** 2)

    def decrement(self, is_free: jax.Array | None) -> jax.Array:
        """Return how far the best step in the free parameters would lower the quadratic."""
        if is_free is None:
            return jnp.sum(self.residual**2)
        rows = linear_algebra.qr_triangle(jnp.vstack([(self.root * is_free).T, self.residual]))
        return jnp.sum(rows[:, -1] ** 2)

    def restricted(self, step: jax.Array, is_free: jax.Array) -> Self:
        """Return the quadratic in the free parameters, once the others have taken this step."""
        residual = self.residual - matvec(self.root, step)
        return self._replace(root=self.root * is_free, residual=residual)

    def damped(self, penalty: jax.Array) -> jax.Array:
        """Return the triangle `[R | z]` of this quadratic with `|penalty * s|^2` added."""
        zeros = jnp.zeros_like(penalty)
        columns = jnp.block([[self.root.T, jnp.diag(penalty)], [self.residual, zeros]])
        return linear_algebra.qr_triangle(columns)

    def covariance_root(self) -> jax.Array:
        return linear_algebra.covariance_root(self.root)


class NormalEquations(NamedTuple):
    """The quadratic `s' information s - 2 descent' s`. Its methods are documented in `QRForm`."""

    information: Array
    descent: Array

    @classmethod
    def zeros(cls, size: int, dtype: Any) -> Self:
        return cls(np.zeros((size, size), dtype), np.zeros(size, dtype))

    @classmethod
    def of(cls, columns: Columns) -> Self:
        gram = linear_algebra.gram(columns)
        return cls(gram[:, :-1], gram[:, -1])

    def merged(self) -> Self:
        return type(self)(self.information.sum(0), self.descent.sum(0))

    @property
    def tolerance(self) -> float:
        """A tolerance one digit looser than that of `QRForm`, which spares most fits a step."""
        return float(jnp.finfo(self.descent.dtype).eps ** 0.875)

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(jnp.sum(0 * self.column_norms))

    @property
    def column_norms(self) -> jax.Array:
        return jnp.sqrt(linear_algebra.diagonal(self.information))

    def curvature(self, step: jax.Array) -> jax.Array:
        return jnp.sum(step * matvec(self._symmetric, step))

    def decrement(self, is_free: jax.Array | None) -> jax.Array:
        free = self if is_free is None else self._masked(self.descent, is_free)
        return jnp.sum(linear_algebra.cholesky_triangle(*free)[:, -1] ** 2)

    def restricted(self, step: jax.Array, is_free: jax.Array) -> Self:
        return self._masked(self.descent - matvec(self._symmetric, step), is_free)

    def damped(self, penalty: jax.Array) -> jax.Array:
        damped = self.information + jnp.diag(penalty**2)
        return linear_algebra.cholesky_triangle(damped, self.descent)

    def bfgs_updated(self, step: jax.Array, change: Array, most_curvature: Array) -> Self:
        """Apply the BFGS update for a step over which `descent` fell by `change`.

        `J'J` lacks the curvature that the residuals add, so Gauss-Newton steps converge only
        linearly. The update is skipped if the step was long, or if its curvature was far from that
        of `J'J`.
        """
        predicted = matvec(self._symmetric, step)
        assumed, found = jnp.sum(step * predicted), jnp.sum(step * change)
        is_used = (assumed < most_curvature) & (found > 0.6 * assumed) & (found < 3 * assumed)
        old = jnp.outer(predicted, predicted * jnp.where(is_used, 1 / assumed, 0))
        new = jnp.outer(change, change * jnp.where(is_used, 1 / found, 0))
        return self._replace(information=self.information - old + new)

    def covariance_root(self) -> jax.Array:
        """Return a root of `(J'J)^-1`, or NaN if a variance inflation factor is too large."""
        root = linear_algebra.cholesky_triangle(*self)[:, :-1]
        found = linear_algebra.invert_upper(root)
        inflation = jnp.sum(found**2, axis=1) * linear_algebra.diagonal(self.information)
        is_accurate = (inflation > 0) & (inflation < jnp.finfo(found.dtype).eps ** -0.4)
        return jnp.where(is_accurate.all(), found, jnp.nan)

    @property
    def _symmetric(self) -> jax.Array:
        return linear_algebra.symmetric(self.information)

    def _masked(self, descent: jax.Array, is_free: jax.Array) -> Self:
        information = jnp.where(is_free & is_free[:, None], self.information, 0)
        return type(self)(information, jnp.where(is_free, descent, 0))


Quadratic: TypeAlias = QRForm | NormalEquations

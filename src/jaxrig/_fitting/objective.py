"""The problem of `minimize`: any negative log-likelihood, with its Hessian as the curvature."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting.arrays import BadValues
from jaxrig._fitting.problems import Problem, as_result
from jaxrig._fitting.solver import levenberg_marquardt, linear_algebra
from jaxrig._fitting.solver.levenberg_marquardt import Quadratic, Search
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._parallel.inputs import Array
from jaxrig._parallel.traced.layout import Sharded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Objective(Problem):
    nll: Callable[..., Array]
    args: tuple[Any, ...]

    def refuse_nans(self) -> None:
        """Called only after a failure, since `nll` may know to skip them."""
        args = jax.tree.map(
            lambda x: x.gather() if isinstance(x, Sharded) else x,
            self.args,
            is_leaf=lambda x: isinstance(x, Sharded),
        )
        for path, leaf in jax.tree.leaves_with_path(args):
            if isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact):
                name, mend = f"args{jax.tree_util.keystr(path)}", "Correct it, or leave it out."
                BadValues(name, leaf, np.isnan(leaf), mend).refuse()

    def _value(self, free: jax.Array) -> jax.Array:
        value = as_result(self.nll(self.params(free), *self.args), "nll", free.dtype)
        if value.shape:
            raise ValueError(f"nll returned shape {value.shape}. It must return the sum.")
        return value

    def _slope(self, free: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        value, slope = jax.value_and_grad(self._value)(free)
        return slope, (2 * value, -slope)

    def expansion(self) -> Callable[[jax.Array], Quadratic]:
        at_start = jnp.abs(2 * self._value(self.free(self.start)))

        def expand(free: jax.Array) -> Quadratic:
            hessian, (deviance, descent) = jax.jacfwd(self._slope, has_aux=True)(free)
            is_held = levenberg_marquardt.held(free, descent, self.free_bounds)
            values, vectors, scale = _spectrum(_uncoupled(hessian, is_held), descent)
            # With every curvature made positive, a step leads away from a saddle.
            sizes = jnp.sqrt(jnp.maximum(jnp.abs(values), linear_algebra.negligible(free.dtype)))
            return Quadratic(
                deviance=deviance,
                root=sizes[:, None] * vectors.T * scale,
                residual=jnp.where(scale > 0, descent / scale, descent) @ vectors / sizes,
                descent=descent,
                # A function that is tiny throughout is no log-likelihood, and sets its own scale.
                unit=jnp.minimum(1, jnp.maximum(at_start, jnp.abs(deviance))),
                rounding=16 * jnp.finfo(free.dtype).eps * jnp.abs(deviance),
                hessian=hessian,
            )

        return expand

    def uncertainty(self, search: Search) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
        hessian, descent = search.here.hessian, search.here.descent
        assert hessian is not None
        is_held = levenberg_marquardt.held(search.point, descent, self.free_bounds) & (descent != 0)
        values, vectors, scale = _spectrum(hessian, descent)
        least = linear_algebra.negligible(hessian.dtype)
        if self.bounds is not None:
            # Beyond a bound the function may curve downward. Then the rest are taken alone.
            alone = _spectrum(jnp.where(is_held | is_held[:, None], 0, hessian), descent)
            values, vectors, scale = jax.tree.map(
                lambda a, b: jnp.where(values[0] < -least, a, b), alone, (values, vectors, scale)
            )
        root = jnp.sqrt(jnp.where(values > least, values, 0))[:, None] * vectors.T * scale
        root = linear_algebra.triangle(jnp.vstack([root.T, jnp.zeros_like(descent)]))[:, :-1]
        is_saddle = values[0] < -(least**0.5)
        return linear_algebra.covariance(root), {FitStatus.NOT_A_MINIMUM: is_saddle}


def _uncoupled(hessian: jax.Array, is_held: jax.Array) -> jax.Array:
    return jnp.where((is_held | is_held[:, None]) & ~jnp.eye(len(hessian), dtype=bool), 0, hessian)


def _spectrum(hessian: jax.Array, descent: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The eigenvalues and eigenvectors in units that give a diagonal of ones, and those units."""
    scale = jnp.sqrt(jnp.abs(jnp.diag(hessian)))
    scale = jnp.where(scale == 0, jnp.abs(descent), scale)
    divisor = jnp.where(scale == 0, 1, scale)
    values, vectors = jnp.linalg.eigh(hessian / divisor / divisor[:, None])
    return values, vectors, scale

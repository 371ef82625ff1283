"""The base of the problems that take Newton's method, whose curvature is the Hessian."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrig._compile import routines
from jaxrig._compile.runners import Runner
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.solver import hessians, solution
from jaxrig._fitting.solver.hessians import Derivatives
from jaxrig._fitting.solver.quadratics import QRForm
from jaxrig._fitting.solver.solution import Solution
from jaxrig._fitting.solver.state import (
    Bounds,
    Expansion,
    Refinement,
    SearchState,
    Setup,
    initial_state,
    step_range,
)
from jaxrig._support.type_aliases import Array, PyTree

_DIFFERENCE_STEP = 1e-3  # in standard errors
_MAX_TUNINGS = 8


class NewtonProblem(Problem):
    @abc.abstractmethod
    def _derivatives(self, free: jax.Array, basis: jax.Array) -> PyTree:
        """Return half the deviance, its gradient, and its Hessian times `basis` if it has one."""

    def initial_state(self, start: Array) -> SearchState:
        return initial_state(start, QRForm, has_hessian=True)

    def expand(
        self, run: Runner, search: SearchState, setup: Setup
    ) -> tuple[Expansion, Refinement]:
        found = run(NewtonProblem._with_hessian, self, search.trial, search.refinement)
        return run(hessians.expand, found, search, setup.bounds, setup.noise)

    def conclude(self, run: Runner, search: SearchState, setup: Setup) -> Solution:
        is_contradicted = run(NewtonProblem._is_contradicted, self, search)
        return run(solution.from_hessian, search, is_contradicted, setup)

    def _with_hessian(self, free: jax.Array, refinement: Refinement) -> Derivatives:
        """Return the derivatives, with a Hessian from finite differences if there is no other."""
        value, gradient, product = self._derivatives(free, refinement.basis)
        eps = jnp.finfo(free.dtype).eps
        if product is not None:
            floor = box.noise.least_accurate_eigenvalue if (box := self.box) else eps**0.4
            return Derivatives(value, gradient, product, jnp.asarray(floor, free.dtype))
        product = _hessian_by_differences(
            lambda free: self._derivatives(free, refinement.basis)[1],
            free,
            refinement.basis,
            self.free_bounds,
            hessians.deviance_unit(value, refinement),
        )
        return Derivatives(value, gradient, product, eps**0.25)

    @routines.compact
    def _is_contradicted(self, search: SearchState) -> Array:
        return hessians.is_contradicted(search, self.deviance, self.free_bounds)


def _hessian_by_differences(
    gradient: Callable[[jax.Array], jax.Array],
    free: jax.Array,
    basis: jax.Array,
    bounds: Bounds,
    unit: jax.Array,
) -> jax.Array:
    """Return the Hessian times a basis, from central differences of the gradient.

    Each step is tuned until it is a small share of a standard error.
    """
    eps, (lower, upper) = jnp.finfo(free.dtype).eps, bounds or (None, None)

    def column(direction: jax.Array) -> jax.Array:
        def measure(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            _, step, _, tunings = state
            moves = jnp.clip(step * np.array([-1, 1]), *step_range(free, direction, bounds))
            ends = jnp.clip(free + jnp.outer(moves, direction), lower, upper)
            span = (ends[1, k] - ends[0, k]) / direction[k]
            found = jnp.diff(lax.map(gradient, ends), axis=0)[0] / jnp.where(span > 0, span, 1)
            factor = _DIFFERENCE_STEP * jnp.sqrt(unit / jnp.abs(jnp.sum(found * direction))) / step
            factor = jnp.where(jnp.isfinite(found).all(), jnp.clip(factor, 1e-3, 1e3), 1e-2)
            is_tuned = (factor > 0.1) & (factor < 10)
            return found, jnp.maximum(step * factor, 16 * eps * size), is_tuned, tunings + 1

        # Measure the step in the parameter with the largest relative change, which rounds least.
        sizes = jnp.where(direction != 0, jnp.abs(free / direction), jnp.inf)
        size, k = sizes.min(), sizes.argmin()
        step = jnp.where(size == 0, 1, size) * eps**0.33
        first: tuple[jax.Array, ...] = jnp.zeros_like(free), step, jnp.bool_(False), jnp.int32(0)
        return lax.while_loop(lambda s: ~s[2] & (s[3] < _MAX_TUNINGS), measure, first)[0]

    return lax.map(column, basis.T).T  # type: ignore[no-any-return]

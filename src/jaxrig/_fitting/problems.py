"""What is to be fitted, as a pytree, and its solution as a function that JAX can trace."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrig._fitting.parameters import ParameterLayout
from jaxrig._fitting.solver import levenberg_marquardt, restarts
from jaxrig._fitting.solver.linear_algebra import covariance_of, diagonal
from jaxrig._fitting.solver.search import (
    NEAR,
    SLIGHT,
    Bounds,
    Expansion,
    Search,
    first_that_holds,
    held,
    on_bound,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.host import revisions
from jaxrig._parallel.inputs import Array, PyTree

# Raise the number if a change to the solver moves the last digits of its results.
_SOLVER_SCOPE = f"{revisions.SCOPE}solver_3"


class Estimate(NamedTuple):
    """The fields of a `Fit`."""

    params: PyTree
    stderr: PyTree
    covariance: jax.Array
    deviance: jax.Array
    dof: jax.Array | None
    status: jax.Array
    at_bound: PyTree
    steps: jax.Array
    deviances: PyTree
    covariance_root: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Problem(abc.ABC):
    layout: ParameterLayout = dataclasses.field(metadata={"static": True})
    start: Array
    """Of every parameter, fixed or free, as are `bounds`."""
    bounds: Bounds
    max_steps: Array

    @abc.abstractmethod
    def begin(self) -> Search: ...

    @abc.abstractmethod
    def expansion(self) -> Callable[[jax.Array], Expansion]:
        """A function of the free parameters."""

    @abc.abstractmethod
    def deviance(self, free: jax.Array) -> jax.Array:
        """The deviance alone, without derivatives."""

    @property
    @abc.abstractmethod
    def cost(self) -> Cost:
        """Of the user's function and its derivatives."""

    @abc.abstractmethod
    def uncertainty(self, search: Search) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
        """A root of the free parameters' covariance, and what may be wrong with the minimum."""

    def refusals(self) -> dict[FitStatus, jax.Array]:
        """The reasons not to begin."""
        is_inside = jnp.isfinite(self.start)
        if self.bounds is not None:
            is_inside &= (self.bounds[0] <= self.start) & (self.start <= self.bounds[1])
        return {FitStatus.OUT_OF_BOUNDS: ~is_inside.all()}

    @property
    def dof(self) -> jax.Array | None:
        return None

    @property
    def estimates_sigma(self) -> bool:
        return False

    @property
    def can_be_lean(self) -> bool:
        return False

    def lean(self) -> Self:
        """To be solved by the normal equations, giving up on whatever is hard."""
        raise NotImplementedError

    def of_set(self, own: Mapping[str, PyTree]) -> Self:
        """With the fields of one of many sets."""
        return dataclasses.replace(self, **own)

    def deviances(self, free: jax.Array) -> PyTree:
        """Of each named data set, if there are any."""
        return None

    @property
    def free_bounds(self) -> Bounds:
        return self.bounds and (self.free(self.bounds[0]), self.free(self.bounds[1]))

    def free(self, vector: Array) -> Array:
        return self.layout.take_free(vector)

    def whole(self, free: jax.Array, rest: Array) -> jax.Array:
        """A vector of every parameter, with the fixed ones from `rest`."""
        return self.layout.put_free(free, rest)

    def params(self, free: jax.Array) -> PyTree:
        return self.layout.unravel(self.whole(free, self.start))

    @property
    def allowed_steps(self) -> jax.Array:
        is_refused = functools.reduce(jnp.logical_or, self.refusals().values())
        return jnp.where(is_refused, 0, self.max_steps)

    def descend(self, search: Search, max_steps: Array, pause_at: Array | None = None) -> Search:
        """Take Levenberg-Marquardt steps. Their end may need a review."""
        limits = self.free_bounds, max_steps, pause_at
        return levenberg_marquardt.run(search, self.expansion(), *limits)

    def needs_review(self, search: Search) -> Array:
        return restarts.needs_review(search, self.free_bounds)

    def review(self, search: Search) -> Search:
        return restarts.review(search, self.deviance, self.free_bounds)

    def solve(self, max_steps: Array) -> Search:
        """Descend and review in turn, from the start to the end."""
        limits = self.free_bounds, max_steps
        return restarts.run(self.begin(), self.expansion(), self.deviance, *limits)

    def settle(self, search: Search) -> Search:
        """A search that has ended, with the curvature that the covariance is to come from."""
        return search

    def estimate(self) -> Estimate:
        with jax.named_scope(_SOLVER_SCOPE):
            return self.conclude(self.settle(self.solve(self.allowed_steps)))

    def first_estimate(self) -> tuple[Estimate, jax.Array]:
        """The result of one descent, which compiles sooner, and whether `estimate` would agree."""
        search = self.descend(self.begin(), self.allowed_steps)
        estimate = self.conclude(self.settle(search))
        return estimate, self.is_final(search, estimate)

    def is_final(self, search: Search, estimate: Estimate) -> Array:
        return ~jnp.asarray(self.needs_review(search))

    def conclude(self, search: Search) -> Estimate:
        refusals, search = self.refusals(), search._replace(point=search.end)
        root, flaws = self.uncertainty(search)
        at_bound = on_bound(search.point, self.free_bounds)
        # A bound can switch a part of the model off, and its other parameters with it.
        # But a start at which nothing has any effect is no fit.
        is_excused = at_bound.any() & jnp.any(search.here.quadratic.lengths != 0)
        is_singular = ~jnp.isfinite(diagonal(root)).all() & ~is_excused
        flaws[FitStatus.SINGULAR] = is_singular | search.is_fading
        has_ended = search.status == FitStatus.CONVERGED.value
        flaws = {status: has_ended & holds for status, holds in flaws.items()}
        status = first_that_holds(refusals | flaws, otherwise=search.status)

        has_begun = status < FitStatus.BAD_START.value
        has_errors = (status == FitStatus.CONVERGED.value) | (status == FitStatus.SINGULAR.value)
        root = self._scaled_by_estimated_sigma(root, search.here.deviance)
        covariance, root = (
            jnp.where(has_errors, self._whole_matrix(x), jnp.nan)
            for x in (covariance_of(root), root)
        )
        values = jnp.where(has_begun, self.whole(search.point, self.start), jnp.nan)
        at_bound = self.whole(at_bound & has_begun, jnp.zeros(len(values), bool))
        return Estimate(
            params=self.layout.unravel(values),
            stderr=self.layout.unravel(jnp.sqrt(diagonal(covariance))),
            covariance=covariance,
            deviance=jnp.where(has_begun, search.here.deviance, jnp.nan),
            dof=self.dof,
            status=status,
            at_bound=self.layout.unravel(at_bound),
            steps=search.steps,
            deviances=jax.tree.map(
                lambda x: jnp.where(has_begun, x, jnp.nan), self.deviances(search.point)
            ),
            covariance_root=root,
        )

    def has_result(self, params: PyTree, deviance: Array, has_converged: Array) -> Array:
        """Whether any solver could have given this result, as one of an earlier jaxrig may have.

        It must lie within the bounds, have that deviance, and be stationary if it has converged.
        """
        point = self.free(self.layout.ravel(params))
        here, (lower, upper) = self.expansion()(point), self.free_bounds or (point, point)
        noise = 8 * here.rounding + 8 * here.cancellation(point)
        descent, lengths = here.quadratic.descent, here.quadratic.lengths
        is_level = descent**2 <= (10 * NEAR * here.unit + noise) * lengths**2
        is_level |= held(point, descent, self.free_bounds)
        is_same = jnp.abs(here.deviance - deviance) <= 10 * SLIGHT * here.unit + noise
        is_inside = jnp.all((lower <= point) & (point <= upper))
        return is_inside & is_same & (is_level.all() | ~has_converged)

    def _scaled_by_estimated_sigma(self, root: jax.Array, deviance: Array) -> jax.Array:
        if (dof := self.dof) is None or not self.estimates_sigma:
            return root
        return jnp.where((dof > 0) & ~jnp.isinf(root), root * jnp.sqrt(deviance / dof), jnp.inf)

    def _whole_matrix(self, matrix: jax.Array) -> jax.Array:
        for _ in range(2):
            matrix = self.whole(
                matrix, jnp.zeros((len(self.start), matrix.shape[1]), matrix.dtype)
            ).T
        return matrix

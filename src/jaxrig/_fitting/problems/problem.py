"""`Problem`, the base of everything that can be fitted, and the solver's loop.

A method that takes a `Runner` computes only through it. So it is traced whole under `jit` and in a
fused `map`, while on the host the user's function and the solver are compiled apart. There the
problem's arrays may have a leading axis of sets.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile import routines
from jaxrig._compile.runners import TRACED, Caller, Runner
from jaxrig._fitting.inputs.parameters import ParameterLayout
from jaxrig._fitting.models import black_box
from jaxrig._fitting.models.black_box import BlackBox
from jaxrig._fitting.problems.derivatives import Slopes
from jaxrig._fitting.solver import restarts
from jaxrig._fitting.solver.solution import Solution
from jaxrig._fitting.solver.state import (
    NEAR_MINIMUM,
    NEGLIGIBLE_FALL,
    RUNNING,
    Bounds,
    Expansion,
    Refinement,
    SearchState,
    Setup,
    active_bounds,
    first_status,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import Array, PyTree


class Estimate(NamedTuple):
    """The numerical fields of a `Fit`, which documents them."""

    params: PyTree
    stderr: PyTree
    covariance: Array
    deviance: Array
    dof: Array | None
    status: Array
    at_bound: PyTree
    steps: Array
    deviances: PyTree
    covariance_root: Array
    starts_reached: Array | None = None


class Penalty(Protocol):
    """A pytree that adds a term to the deviance. Its methods take the free parameters."""

    def value(self, free: jax.Array) -> jax.Array: ...

    def added_to(self, expansion: Expansion, free: jax.Array) -> Expansion: ...


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Problem(abc.ABC):
    """A deviance to minimise within bounds, as a pytree. The deviance is twice the `nll`.

    An argument named `free` is a vector of the parameters that are not fixed.
    """

    layout: ParameterLayout = dataclasses.field(metadata={"static": True})
    start: Array
    """The starting values of all parameters, fixed or free. `bounds` covers them all too."""
    bounds: Bounds
    max_steps: Array

    @abc.abstractmethod
    def initial_state(self, start: Array) -> SearchState:
        """Return the solver's state before it evaluates these free parameters."""

    @abc.abstractmethod
    def expand(
        self, run: Runner, search: SearchState, setup: Setup
    ) -> tuple[Expansion, Refinement | None]:
        """Return the expansion at a search's trial, and for Newton's method the next basis."""

    @abc.abstractmethod
    def conclude(self, run: Runner, search: SearchState, setup: Setup) -> Solution:
        """Return the status, the best values and the errors at a search's end."""

    @abc.abstractmethod
    def deviance(self, free: jax.Array) -> jax.Array:
        """Return the deviance alone, without derivatives."""

    def deviance_terms(self, free: jax.Array) -> jax.Array:
        """Return the terms that add up to the deviance: one for each point, if there are points."""
        return self.deviance(free)

    @abc.abstractmethod
    def deviance_terms_and_slopes(self, free: jax.Array) -> tuple[jax.Array, Slopes]:
        """Return `deviance_terms`, and their derivatives by each free parameter in turn."""

    @property
    @abc.abstractmethod
    def cost(self) -> Cost:
        """The estimated cost of the user's function and its derivatives."""

    @property
    @abc.abstractmethod
    def function(self) -> Frozen:
        """The user's model or `nll`."""

    @property
    def box(self) -> BlackBox | None:
        """The user's function if it is a black box, or else `None`."""
        return black_box.of(self.function)

    @property
    def estimates_sigma(self) -> bool:
        return False

    @property
    def allows_normal_equations(self) -> bool:
        return False

    def of_set(self, run: Caller, own: Mapping[str, PyTree]) -> Self:
        """Return the problem of one set, given the fields that differ from set to set."""
        return dataclasses.replace(self, **own)

    def deviances(self, run: Runner, free: Array, is_known: Array) -> PyTree:
        """Return the deviance of each named data set, if any. They are NaN unless `is_known`."""
        return None

    def setup(self) -> Setup:
        """Check the inputs and collect the solver's constants, with NumPy if they are concrete."""
        xp = arrays.library(self)
        is_inside = xp.isfinite(self.start)
        if self.bounds is not None:
            is_inside &= (self.bounds[0] <= self.start) & (self.start <= self.bounds[1])
        failures = self._data_failures() | {FitStatus.OUT_OF_BOUNDS: ~is_inside.all()}
        early_status = first_status(failures, otherwise=np.int32(RUNNING))
        allowed_steps = xp.where(early_status == RUNNING, self.max_steps, 0).astype(np.int32)
        start, flag = self.free(self.start), np.bool_(self.estimates_sigma)
        setup = Setup(start, self.free_bounds, early_status, allowed_steps, estimates_sigma=flag)
        if box := self.box:
            return setup._replace(noise=box.dtype.type(box.noise.relative))
        return setup

    def _data_failures(self) -> dict[FitStatus, Array]:
        """Return the conditions under which the data do not allow a fit."""
        return {}

    @property
    def free_bounds(self) -> Bounds:
        return self.bounds and (self.free(self.bounds[0]), self.free(self.bounds[1]))

    def free(self, vector: Array) -> Array:
        return self.layout.take_free(vector)

    def whole(self, free: Array, rest: Array) -> Array:
        """Return a vector of all parameters, with the fixed ones taken from `rest`."""
        return self.layout.put_free(free, rest)

    def params(self, free: jax.Array) -> PyTree:
        return self.layout.unravel(self.whole(free, self.start))

    def solve(
        self, run: Runner, *, penalty: Penalty | None = None, reviews: bool = True
    ) -> tuple[SearchState, Setup]:
        """Take Levenberg-Marquardt steps until the search ends.

        With `reviews`, an end that derivatives cannot confirm is probed, and the search may
        restart.
        """
        setup = run.also_numpy(type(self).setup, self)

        def step(search: SearchState) -> SearchState:
            there, refinement = self.expand(run, search, setup)
            if penalty is not None:
                there = run(type(penalty).added_to, penalty, there, search.trial)
            limits = setup.bounds, setup.allowed_steps, setup.noise
            return run.update(restarts.step, search, there, refinement, *limits)

        def review(search: SearchState) -> SearchState:
            return run.update(_review, search, self, penalty)

        def descend(search: SearchState) -> SearchState:
            return run.loop(lambda search: search.is_running, step, search)

        def attempt(search: SearchState) -> SearchState:
            return run.short_loop(lambda search: search.needs_review, review, descend(search))

        search = run.new_state(self.initial_state(setup.start))
        if not reviews:
            return descend(search), setup
        return run.short_loop(lambda search: search.is_running, attempt, search), setup

    def solution(self, run: Runner, *, reviews: bool = True) -> tuple[Solution, PyTree]:
        """Solve, and return the solution with the deviance of each named data set.

        It may not be final if it comes from the normal equations, or without `reviews`.
        """
        search, setup = self.solve(run, reviews=reviews)
        found = self.conclude(run, search, setup)
        return found, self.deviances(run, search.end, found.has_begun)

    def estimate(self, found: Solution, deviances: PyTree) -> Estimate:
        """Add the fixed parameters to a solution, in the form of `p0`. Leading axes are kept."""
        xp, unravel = arrays.library(found), self.layout.unravel

        def whole(free: Array, fixed: Array, is_known: Array) -> Array:
            if not self.layout.fixed:
                return free
            is_known = is_known.reshape(*is_known.shape, *[1] * (free.ndim - is_known.ndim))
            return self.whole(free, xp.where(is_known, fixed, xp.nan).astype(free.dtype))

        def whole_matrix(matrix: Array) -> Array:
            for _ in range(2):
                matrix = xp.swapaxes(whole(matrix, zeros, found.has_errors), -1, -2)
            return matrix

        zeros = xp.zeros(len(self.layout.labels), bool)
        return Estimate(
            params=unravel(whole(found.point, self.start, found.has_begun)),
            stderr=unravel(whole(found.stderr, zeros, found.has_errors)),
            covariance=whole_matrix(found.covariance),
            deviance=found.deviance,
            dof=found.dof,
            status=found.status,
            at_bound=unravel(self.whole(found.at_bound, zeros)),
            steps=found.steps,
            deviances=deviances,
            covariance_root=whole_matrix(found.covariance_root),
        )

    def at_start(self, run: Runner) -> Expansion:
        """Return the expansion at the start, using the routine that the steps have compiled."""
        setup = run.also_numpy(type(self).setup, self)
        return self.expand(run, self.initial_state(setup.start), setup)[0]

    def is_valid_result(self, params: PyTree, deviance: Array, has_converged: Array) -> Array:
        """Return whether any solver, such as an earlier jaxrig's, could have given this result.

        The result must lie within the bounds, have that deviance, and be stationary if it has
        converged.
        """
        point = self.free(self.layout.ravel(params))
        here = dataclasses.replace(self, start=self.whole(point, self.start)).at_start(TRACED)
        lower, upper = self.free_bounds or (point, point)
        noise = 8 * here.rounding + 8 * here.cancellation(point)
        descent, norms = here.quadratic.descent, here.quadratic.column_norms
        is_level = descent**2 <= (10 * NEAR_MINIMUM * here.unit + noise) * norms**2
        is_level |= active_bounds(point, descent, self.free_bounds)
        is_same = jnp.abs(here.deviance - deviance) <= 10 * NEGLIGIBLE_FALL * here.unit + noise
        is_inside = jnp.all((lower <= point) & (point <= upper))
        return is_inside & is_same & (is_level.all() | ~has_converged)


@routines.compact
def _review(search: SearchState, problem: Problem, penalty: Penalty | None) -> SearchState:
    """Run `restarts.review` on a problem's deviance, with any penalty added."""

    def deviance(free: jax.Array) -> jax.Array:
        return problem.deviance(free) + (0 if penalty is None else penalty.value(free))

    def nearby(free: jax.Array) -> jax.Array:
        """Return NaN far from the fit, where a black box such as a stiff ODE may never return."""
        size = jnp.maximum(jnp.abs(search.point), jnp.abs(search.start))
        is_near = jnp.all(jnp.abs(free - search.point) <= jnp.where(size > 0, size / 2, 1))
        unknown = jnp.full((), np.nan, free.dtype)
        return jax.lax.cond(is_near | search.is_misscaled, deviance, lambda _: unknown, free)  # type: ignore[no-any-return]

    return restarts.review(search, nearby if problem.box else deviance, problem.free_bounds)

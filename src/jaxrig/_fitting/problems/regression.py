"""The problem of `fit`: a model of the mean, with the expected information as its curvature.

The likelihood divides the Jacobian and the residuals by the standard deviation that `y` has at the
current mean. The solver's Gauss-Newton step on those is Fisher scoring.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.runners import Caller, Runner
from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.likelihoods.families import Family, value_checks
from jaxrig._fitting.models import callbacks
from jaxrig._fitting.problems import derivatives
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.solver import solution
from jaxrig._fitting.solver.quadratics import NormalEquations, QRForm, Quadratic
from jaxrig._fitting.solver.solution import Solution
from jaxrig._fitting.solver.state import (
    Expansion,
    Refinement,
    SearchState,
    Setup,
    initial_state,
    relative_error,
)
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._hardware import devices as hardware
from jaxrig._inputs import arrays
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.frozen import Frozen
from jaxrig._support.type_aliases import Array, PyTree

# The limits of `Regression.margin`: a share of the average count, and a number of events that is
# spread over all the points.
_MARGIN_SHARE, _MARGIN_EVENTS = 1e-3, 0.25
_MAX_NORMAL_EQUATIONS_STEPS = 50  # a fit that needs more is left to the QR solver


class Sums(NamedTuple):
    """The fields of an `Expansion` that take a pass over the points."""

    deviance: Array
    quadratic: Quadratic
    is_floored: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Problem):
    """The fit of a model of the mean to data `y`, under a likelihood."""

    data_layout: DataLayout = dataclasses.field(metadata={"static": True})
    uses_normal_equations: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether to use the normal equations instead of QR, and give up on hard cases."""
    model: Frozen
    """The function of the parameters and `x` that gives the mean, in the shape of `y`."""
    linearised: Frozen
    """The mean and its Jacobian, from `derivatives.of_model`."""
    x: PyTree
    y: Array
    """The data in the real form of `data_layout`, which `weights` has too."""
    likelihood: Family
    weights: Array | None
    """How many times each point counts: the mask, or a resample's multiplicities."""

    @property
    def allows_normal_equations(self) -> bool:
        return self.likelihood.traits.has_information and not self.box

    def of_set(self, run: Caller, own: Mapping[str, PyTree]) -> Self:
        likelihood = self.likelihood.updated(own.get("likelihood"))
        likelihood = likelihood.factored(run, own.get("weights", self.weights))
        return dataclasses.replace(self, **{**own, "likelihood": likelihood})

    @property
    def function(self) -> Frozen:
        return self.model

    @property
    def cost(self) -> Cost:
        return self.linearised.computation.cost

    @property
    def estimates_sigma(self) -> bool:
        return self.likelihood.traits.estimates_sigma

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood.traits.is_gaussian

    def total(self, values: Array) -> Array:
        """Return the weighted sum over the points."""
        return self.counted(values).sum()

    def counted(self, values: Array) -> Array:
        """Multiply by the weights. A masked point gives 0, even if its value is NaN."""
        if self.weights is None:
            return values
        return arrays.library(values, self.weights).where(self.weights, values * self.weights, 0)

    @property
    def dof(self) -> Array:
        xp, shape = arrays.library(self.weights), self.data_layout.shape
        count = (
            math.prod(shape) if self.weights is None else xp.broadcast_to(self.weights, shape).sum()
        )
        return xp.int32(count - len(self.layout.free))

    def setup(self) -> Setup:
        xp, setup = arrays.library(self), super().setup()
        dtype = self.layout.vector_type.dtype
        sizes = xp.asarray(self.likelihood.magnitude(xp.asarray(self.y, dtype)), dtype)
        size = xp.asarray(self.total(sizes), dtype)
        if self.uses_normal_equations:
            setup = setup._replace(
                allowed_steps=xp.minimum(setup.allowed_steps, _MAX_NORMAL_EQUATIONS_STEPS)
            )
        if not self.is_gaussian:
            return setup._replace(dof=self.dof, size=xp.maximum(size, 1))
        is_tiny = size * np.finfo(dtype).eps < solution.min_safe_square(size) ** 0.5
        length = xp.sqrt(self.total(sizes**2)).astype(dtype)
        return setup._replace(dof=self.dof, size=length, may_underflow=is_tiny & (size > 0))

    def _data_failures(self) -> dict[FitStatus, Array]:
        found = value_checks(self.likelihood, self.x, self.y, self.weights)
        is_bad = functools.reduce(operator.or_, (fault.is_bad.any() for fault in found))
        return {FitStatus.BAD_DATA: is_bad, FitStatus.TOO_FEW_POINTS: self.dof < 0}

    def mean(self, free: jax.Array) -> jax.Array:
        mean: jax.Array = self.model(self.params(free), self.x)
        return mean

    @property
    def observed(self) -> jax.Array:
        return jnp.asarray(self.y, float)

    def point_deviances(self, free: jax.Array, mean: jax.Array) -> jax.Array:
        return self.likelihood.at(self.params(free)).deviance(self.observed, mean)

    def deviance(self, free: jax.Array) -> jax.Array:
        return self.deviance_terms(free).sum()

    def deviance_terms(self, free: jax.Array) -> jax.Array:
        mean = callbacks.with_nan_on_error(self.model)(self.params(free), self.x)
        return self._terms_at(free, mean)

    def mean_and_slopes(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the mean, and its derivatives by each free parameter with any NaNs repaired."""
        mean, slopes = self._linearise(free)
        return mean, self._repaired(self._linearise, free, mean, slopes)

    def deviance_terms_and_slopes(self, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean, slopes = self.mean_and_slopes(free)
        along = functools.partial(
            jax.jvp, self._terms_at, (free, self._differentiable_mean(free, mean))
        )
        tangents = jnp.eye(len(free), dtype=free.dtype), slopes
        return self._terms_at(free, mean), jax.vmap(along)(tangents)[1]

    def _terms_at(self, free: jax.Array, mean: jax.Array) -> jax.Array:
        return self.counted(self.point_deviances(free, mean))  # type: ignore[no-any-return]

    def _differentiable_mean(self, free: jax.Array, mean: jax.Array) -> jax.Array:
        """Return the mean at which to differentiate the deviance."""
        return mean

    def deviances(self, run: Runner, free: Array, is_known: Array) -> PyTree:
        is_joint = self.data_layout.is_joint
        return run(Regression._deviance_by_data_set, self, free, is_known) if is_joint else None

    def _deviance_by_data_set(self, free: jax.Array, is_known: Array) -> PyTree:
        pieces = self.data_layout.split(self.deviance_terms(free))
        return self.data_layout.tree(jnp.where(is_known, x.sum(), jnp.nan) for x in pieces)

    def initial_state(self, start: Array) -> SearchState:
        return initial_state(start, self._form)

    @property
    def _form(self) -> type[Quadratic]:
        return NormalEquations if self.uses_normal_equations else QRForm

    def expand(
        self, run: Runner, search: SearchState, setup: Setup
    ) -> tuple[Expansion, Refinement | None]:
        return self._expand_at(run, search.trial, setup, is_last=False), None

    def conclude(self, run: Runner, search: SearchState, setup: Setup) -> Solution:
        def with_exact_information(search: SearchState) -> SearchState:
            exact = self._expand_at(run, search.end, setup, is_last=True).quadratic
            return run.update(solution.with_exact_information, search, exact)

        if not self.is_gaussian:
            search = run.short_loop(
                lambda search: search.here.is_floored, with_exact_information, search
            )
        return run(solution.from_information, search, setup)

    def _expand_at(self, run: Runner, free: Array, setup: Setup, is_last: bool) -> Expansion:
        """Return the expansion at a point. `is_last` asks for the information for the errors."""
        args = self, free, setup, np.bool_(is_last)
        return run.with_fallback(Regression._quick_expansion, Regression._expansion, *args)

    def _expansion(
        self, free: jax.Array, setup: Setup, is_last: Array, repairs: bool = True
    ) -> Expansion:
        sums = self.sums(free, self.margin(setup, is_last), self._linearise, repairs=repairs)
        return self.expansion_of(sums, setup)

    def _quick_expansion(
        self, free: jax.Array, setup: Setup, is_last: Array
    ) -> tuple[Expansion, Array]:
        """Return the expansion without repairing the Jacobian, and whether a repair is needed."""
        found = self._expansion(free, setup, is_last, repairs=False)
        has_nans = jnp.isfinite(found.deviance) & ~jnp.isfinite(found.quadratic.descent).all()
        return found, has_nans & (not self.uses_normal_equations)

    def margin(self, setup: Setup, is_last: Array) -> Array:
        """Return the floor on the variance of a count, or of a Bernoulli trial.

        The information of an empty bin grows without limit as its rate falls, and would halt the
        search. For the errors, the floor is only the rounding error of a mean that is a difference
        of cumulative counts.
        """
        if self.is_gaussian:
            return 0
        most = jnp.minimum(_MARGIN_SHARE * setup.size, _MARGIN_EVENTS) / self._points(setup)
        margin = jnp.minimum(most, _MARGIN_SHARE)
        rounding = jnp.finfo(margin.dtype).eps * setup.size
        return jnp.where(is_last, jnp.minimum(rounding, margin), margin)

    def _points(self, setup: Setup) -> Array:
        return setup.dof + len(self.layout.free)

    def expansion_of(self, sums: Sums, setup: Setup) -> Expansion:
        """Complete the sums with the deviance's unit and its rounding error."""
        deviance, quadratic, is_floored = sums
        unit, terms = jnp.ones_like(deviance), setup.size
        if self.is_gaussian:  # so that the overall size of sigma does not matter
            unit, terms = deviance / self._points(setup), setup.size * jnp.sqrt(deviance)
        rounding = 8 * relative_error(unit.dtype, setup.noise) * (terms + deviance)
        return Expansion(deviance, quadratic, unit, rounding, is_floored=is_floored)

    def sums(
        self, free: jax.Array, margin: Array, linearise: derivatives.Linearise, *, repairs: bool
    ) -> Sums:
        """Sum the deviance and the quadratic over the points. A masked point's NaN is left out."""
        y, (mean, slopes) = self.observed, linearise(free)
        if repairs and not self.uses_normal_equations:
            slopes = self._repaired(linearise, free, mean, slopes)
        weigh, residual = self.likelihood.standardise(y, mean, margin)

        def weighted(values: jax.Array) -> jax.Array:
            if self.weights is not None:
                root = 1 if self.weights.dtype == bool else jnp.sqrt(self.weights.astype(y.dtype))
                values = jnp.where(self.weights, values * root, 0)
            return values.reshape(*values.shape[: -y.ndim], -1)

        if isinstance(slopes, list) and len(slopes) <= self._most_separate_columns:
            quadratic = self._form.of([*(weighted(weigh(x)) for x in slopes), weighted(residual)])
        else:
            quadratic = self._form.of(
                weighted(jnp.concatenate([weigh(jnp.asarray(slopes)), residual[None]]))
            )
        is_floored: Array = np.False_
        if not self.is_gaussian:
            is_floored = self.likelihood.is_within_margin(mean, margin).any()
        return Sums(self.total(self.likelihood.deviance(y, mean)), quadratic, is_floored)

    @property
    def _most_separate_columns(self) -> int:
        """The most columns of the Jacobian to keep as separate arrays.

        Those are never stored as a matrix, but each pair of them adds equations to compile.
        """
        is_on_cpu = not hardware.is_accelerator(hardware.default_devices()[0])
        return 32 if self.uses_normal_equations and is_on_cpu else 12

    def _repaired(
        self, linearise: derivatives.Linearise, free: jax.Array, mean: jax.Array, slopes: Array
    ) -> jax.Array:
        mask = True if self.weights is None else self.weights > 0
        return derivatives.replace_nan_slopes(linearise, free, self.free_bounds, mean, slopes, mask)

    def _linearise(self, free: jax.Array) -> tuple[jax.Array, derivatives.Slopes]:
        values = self.whole(free, self.start)
        if box := self.box:
            return box.linearise(values, self.x, self.bounds)  # type: ignore[no-any-return]
        return callbacks.with_nan_on_error(self.linearised)(self.model, values, self.x)  # type: ignore[no-any-return]

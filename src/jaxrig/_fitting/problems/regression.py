"""The problem of `fit`: a model of the mean, with the expected information as its curvature."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._compile.runners import Caller, Runner
from jaxrig._fitting.inputs.data_layout import DataLayout
from jaxrig._fitting.likelihoods.families import Family, faults
from jaxrig._fitting.problems import callbacks, derivatives
from jaxrig._fitting.problems.problem import Problem
from jaxrig._fitting.solver import conclusions
from jaxrig._fitting.solver.conclusions import Solution, Survey
from jaxrig._fitting.solver.quadratics import Normal, Orthogonal, Quadratic
from jaxrig._fitting.solver.search import Expansion, Refinement, Search, begin
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree

# The information of an empty bin grows without limit as its rate falls, and would halt the search.
# So steps keep a mean away from certainty, by the lesser of a share of the average count and a
# number of events that is spread over all the points.
_MARGIN_SHARE, _MARGIN_EVENTS = 1e-3, 0.25
_MOST_LEAN_STEPS = 50


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Regression(Problem):
    data_layout: DataLayout = dataclasses.field(metadata={"static": True})
    is_lean: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether to use the normal equations, and give up on whatever is hard."""
    model: Frozen
    """From the parameters and `x` to the mean, in the shape of `y`."""
    linearised: Frozen
    """As from `derivatives.of_model`."""
    x: PyTree
    y: Array
    """In the real form of `data_layout`, as are `weights`."""
    likelihood: Family
    weights: Array | None
    """How many times each point counts: the mask, or a resample's multiplicities."""

    @property
    def can_be_lean(self) -> bool:
        return self.likelihood.traits.has_information

    def of_set(self, run: Caller, own: Mapping[str, PyTree]) -> Self:
        likelihood = self.likelihood.updated(own.get("likelihood"))
        likelihood = likelihood.factored(run, own.get("weights", self.weights))
        return dataclasses.replace(self, **{**own, "likelihood": likelihood})

    def lean(self) -> Self:
        return dataclasses.replace(self, is_lean=True)

    @property
    def cost(self) -> Cost:
        return self.linearised.computation.cost

    @property
    def estimates_sigma(self) -> bool:
        return self.likelihood.traits.estimates_sigma

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood.traits.is_gaussian

    @property
    def count(self) -> jax.Array:
        if self.weights is None:
            return jnp.int32(self.y.size)
        return self.total(jnp.ones(self.y.shape, jnp.int32)).astype(jnp.int32)

    @property
    def dof(self) -> jax.Array:
        return self.count - len(self.layout.free)

    def total(self, values: Array) -> jax.Array:
        """The sum over the points that count."""
        return jnp.sum(self._counted(values))

    def _counted(self, values: Array) -> Array:
        return values if self.weights is None else jnp.where(self.weights, values * self.weights, 0)

    def survey(self) -> Survey:
        survey, sizes = super().survey(), self.likelihood.magnitude(self.observed)
        size, may_underflow = self.total(sizes), np.False_
        if self.is_gaussian:
            rounding = size * jnp.finfo(size.dtype).eps
            may_underflow = (size > 0) & (rounding < conclusions.least_square(size) ** 0.5)
        return Survey(
            refusal=survey.refusal,
            allowed_steps=jnp.minimum(survey.allowed_steps, _MOST_LEAN_STEPS)
            if self.is_lean
            else survey.allowed_steps,
            dof=self.dof,
            size=jnp.sqrt(self.total(sizes**2)) if self.is_gaussian else jnp.maximum(size, 1),
            estimates_sigma=np.bool_(self.estimates_sigma),
            may_underflow=may_underflow,
        )

    def _refusals(self) -> dict[FitStatus, jax.Array]:
        found = faults(self.likelihood, self.x, self.y, self.weights)
        is_bad = functools.reduce(jnp.logical_or, (jnp.any(fault.is_bad) for fault in found))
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
        mean = callbacks.forgiving(self.model)(self.params(free), self.x)
        return self.total(self.point_deviances(free, mean))

    def deviances(self, run: Runner, free: Array, is_known: Array) -> PyTree:
        is_joint = self.data_layout.is_joint
        return run(Regression._of_each_set, self, free, is_known) if is_joint else None

    def _of_each_set(self, free: jax.Array, is_known: Array) -> PyTree:
        mean = callbacks.forgiving(self.model)(self.params(free), self.x)
        pieces = self.data_layout.split(self._counted(self.point_deviances(free, mean)))
        return self.data_layout.tree(jnp.where(is_known, x.sum(), jnp.nan) for x in pieces)

    def begin(self) -> Search:
        return begin(self.free(self.start), self._form)

    @property
    def _form(self) -> type[Quadratic]:
        return Normal if self.is_lean else Orthogonal

    def expand(
        self, run: Runner, search: Search, survey: Survey
    ) -> tuple[Expansion, Refinement | None]:
        return self._expand_at(run, search.trial, survey, is_last=False), None

    def conclude(self, run: Runner, search: Search, survey: Survey) -> Solution:
        exact = None
        if not self.is_gaussian:
            exact = self._expand_at(run, search.end, survey, is_last=True).quadratic
        return run(conclusions.by_information, search, exact, survey, self.free_bounds)

    def _expand_at(self, run: Runner, free: Array, survey: Survey, is_last: bool) -> Expansion:
        return run(Regression._expansion, self, free, survey, np.bool_(is_last))

    def _expansion(self, free: jax.Array, survey: Survey, is_last: Array) -> Expansion:
        return self.expansion_of(*self.sums(free, self.margin(survey, is_last)), survey)

    def margin(self, survey: Survey, is_last: Array) -> Array:
        """How far from certainty each mean is kept.

        For the errors it is only the rounding of a mean that is a difference of cumulative counts.
        """
        if self.is_gaussian:
            return 0
        most = jnp.minimum(_MARGIN_SHARE * survey.size, _MARGIN_EVENTS) / self._points(survey)
        margin = jnp.minimum(most, _MARGIN_SHARE)
        rounding = jnp.finfo(margin.dtype).eps * survey.size
        return jnp.where(is_last, jnp.minimum(rounding, margin), margin)

    def _points(self, survey: Survey) -> Array:
        return survey.dof + len(self.layout.free)

    def expansion_of(self, deviance: jax.Array, quadratic: Quadratic, survey: Survey) -> Expansion:
        unit, terms = jnp.ones_like(deviance), survey.size
        if self.is_gaussian:  # so that the overall size of sigma does not matter
            unit, terms = deviance / self._points(survey), survey.size * jnp.sqrt(deviance)
        return Expansion(
            deviance, quadratic, unit, 8 * jnp.finfo(unit.dtype).eps * (terms + deviance)
        )

    def sums(
        self, free: jax.Array, margin: Array, linearise: derivatives.Linearise | None = None
    ) -> tuple[jax.Array, Quadratic]:
        """The deviance and its quadratic. The NaN of a masked point reaches no other."""
        y, linearise = self.observed, linearise or self._linearise
        mean, slopes = linearise(free)
        if not self.is_lean:
            slopes = self._mended(linearise, free, mean, slopes)
        weigh, residual = self.likelihood.standardise(y, mean, margin)

        def weighted(values: jax.Array) -> jax.Array:
            if self.weights is not None:
                root = 1 if self.weights.dtype == bool else jnp.sqrt(self.weights.astype(y.dtype))
                values = jnp.where(self.weights, values * root, 0)
            return values.reshape(*values.shape[: -y.ndim], -1)

        if isinstance(slopes, list):
            quadratic = self._form.of([*(weighted(weigh(x)) for x in slopes), weighted(residual)])
        else:
            quadratic = self._form.of(weighted(jnp.concatenate([weigh(slopes), residual[None]])))
        return self.total(self.likelihood.deviance(y, mean)), quadratic

    def _mended(
        self, linearise: derivatives.Linearise, free: jax.Array, mean: jax.Array, slopes: Array
    ) -> jax.Array:
        counts = True if self.weights is None else self.weights > 0
        return derivatives.mend(linearise, free, self.free_bounds, mean, slopes, counts)

    def _linearise(self, free: jax.Array) -> tuple[jax.Array, derivatives.Slopes]:
        values = self.whole(free, self.start)
        return callbacks.forgiving(self.linearised)(self.model, values, self.x)  # type: ignore[no-any-return]

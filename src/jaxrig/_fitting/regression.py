"""The problem of `fit`: a model of the mean, with the expected information as its curvature."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrig._fitting import callbacks, derivatives
from jaxrig._fitting.bad_values import BadValues
from jaxrig._fitting.data_layout import DataLayout
from jaxrig._fitting.likelihoods.families import MEND, Family
from jaxrig._fitting.problems import Estimate, Problem
from jaxrig._fitting.solver import restarts
from jaxrig._fitting.solver.linear_algebra import diagonal
from jaxrig._fitting.solver.quadratics import Normal, Orthogonal, Quadratic
from jaxrig._fitting.solver.search import Expansion, Search, begin, choose
from jaxrig._fitting.solver.status import FitStatus
from jaxrig._inputs import arrays
from jaxrig._inputs.arrays import is_numeric
from jaxrig._jaxpr.cost import Cost
from jaxrig._parallel.frozen import Frozen
from jaxrig._parallel.inputs import Array, PyTree

# The information of an empty bin grows without limit as its rate falls, and would halt the search.
# So steps keep a mean away from certainty, by the lesser of a share of the average count and a
# number of events that is spread over all the points.
_MARGIN_SHARE, _MARGIN_EVENTS = 1e-3, 0.25
_MOST_GAIN = 0.01  # in the root of a parameter's information, from points that are all but certain
_MOST_LEAN_STEPS = 50


class Totals(NamedTuple):
    """Over the points that count."""

    points: jax.Array
    size: jax.Array
    """The scale of the deviance's rounding error, which for counts is their total."""

    @property
    def margin(self) -> jax.Array:
        """How far from certainty the steps keep each mean."""
        most = jnp.minimum(_MARGIN_SHARE * self.size, _MARGIN_EVENTS) / self.points
        return jnp.minimum(most, _MARGIN_SHARE)

    @property
    def least_margin(self) -> jax.Array:
        """The rounding error of a mean that is a difference of cumulative counts."""
        return jnp.minimum(jnp.finfo(self.size.dtype).eps * self.size, self.margin)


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

    def of_set(self, own: Mapping[str, PyTree]) -> Self:
        likelihood = self.likelihood.updated(own.get("likelihood"))
        likelihood = likelihood.factored(own.get("weights", self.weights))
        return dataclasses.replace(self, **{**own, "likelihood": likelihood})

    def lean(self) -> Self:
        return dataclasses.replace(self, is_lean=True)

    @property
    def cost(self) -> Cost:
        return self.linearised.computation.cost

    @property
    def allowed_steps(self) -> jax.Array:
        allowed = super().allowed_steps
        return jnp.minimum(allowed, _MOST_LEAN_STEPS) if self.is_lean else allowed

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

    def refusals(self) -> dict[FitStatus, jax.Array]:
        found = faults(self.likelihood, self.x, self.y, self.weights)
        is_bad = functools.reduce(jnp.logical_or, (jnp.any(fault.is_bad) for fault in found))
        ours = {FitStatus.BAD_DATA: is_bad, FitStatus.TOO_FEW_POINTS: self.dof < 0}
        return ours | super().refusals()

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

    def deviances(self, free: jax.Array) -> PyTree:
        if not self.data_layout.is_joint:
            return None
        mean = callbacks.forgiving(self.model)(self.params(free), self.x)
        pieces = self.data_layout.split(self._counted(self.point_deviances(free, mean)))
        return self.data_layout.tree(map(jnp.sum, pieces))

    def begin(self) -> Search:
        return begin(self.free(self.start), self._form)

    def needs_review(self, search: Search) -> Array:
        return np.False_ if self.is_lean else super().needs_review(search)

    def is_final(self, search: Search, estimate: Estimate) -> Array:
        if not self.is_lean:
            return super().is_final(search, estimate)
        is_clear = estimate.status == FitStatus.CONVERGED.value
        is_clear &= jnp.isfinite(diagonal(estimate.covariance)).all()
        is_clear &= ~restarts.is_level_on_bound(search, self.free_bounds).any()
        return is_clear | (estimate.status > FitStatus.BAD_START.value)

    @property
    def _form(self) -> type[Quadratic]:
        return Normal if self.is_lean else Orthogonal

    def totals(self) -> Totals:
        sizes = self.likelihood.magnitude(self.observed)
        if self.is_gaussian:
            return Totals(self.count, jnp.sqrt(self.total(sizes**2)))
        return Totals(self.count, jnp.maximum(self.total(sizes), 1))

    def expansion(self) -> Callable[[jax.Array], Expansion]:
        totals = self.totals()
        return lambda free: self.expansion_of(*self.sums(free, totals.margin), totals)

    def expansion_of(self, deviance: jax.Array, quadratic: Quadratic, totals: Totals) -> Expansion:
        unit, terms = jnp.ones_like(deviance), totals.size
        if self.is_gaussian:  # so that the overall size of sigma does not matter
            unit, terms = deviance / totals.points, totals.size * jnp.sqrt(deviance)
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

    def settle(self, search: Search) -> Search:
        if self.is_gaussian:
            return search
        return with_exact_information(search, self.sums(search.end, self.totals().least_margin)[1])

    def uncertainty(self, search: Search) -> tuple[jax.Array, dict[FitStatus, jax.Array]]:
        root = search.here.quadratic.covariance_root()
        if not self.is_gaussian:
            return root, {}
        # A deviance of nothing shows an exact fit only if the data's rounding would have shown.
        limits = jnp.finfo(search.point.dtype)
        size, least = self.total(self.likelihood.magnitude(self.observed)), 1000 * limits.tiny
        is_lost = (search.here.unit < least) & (size > 0) & (size * limits.eps < least**0.5)
        return root, {FitStatus.UNDERFLOW: is_lost}


def with_exact_information(search: Search, exact: Quadratic) -> Search:
    """Put the Fisher information in place of the steps' own, unless empty points dominate it.

    The two differ only by points that together expect less than one event. Those cannot really
    measure anything, though their information is infinite where a mean is 0 and its slope is not.
    """
    own = search.here.quadratic
    is_alike = jnp.all(jnp.abs(exact.lengths - own.lengths) <= _MOST_GAIN * own.lengths)
    return search.with_quadratic(choose(is_alike, exact, own))


def faults(likelihood: Family, x: PyTree, y: Array, weights: Array) -> Iterator[BadValues]:
    """Only of those arrays that are not `None`."""
    xp = arrays.library(x, y, likelihood, weights)
    counts = xp.asarray(True if weights is None else weights, bool)
    yield from likelihood.faults(y, counts)
    for path, leaf in jax.tree.leaves_with_path(x):
        if is_numeric(leaf):
            # Where a leaf does not line up with y, any masked point may excuse its NaN.
            lines_up = np.shape(leaf)[: counts.ndim] == counts.shape
            is_bad = (xp.isnan(leaf).T & (counts.T if lines_up else counts.all())).T
            yield BadValues(f"x{jax.tree_util.keystr(path)}", leaf, is_bad, MEND)
